"""Converts an image to sRGB by its ICC profile."""

import functools
import io

from PIL import Image, ImageCms


def convert_to_srgb(image: Image.Image, icc_profile: bytes | None) -> Image.Image:
    """Return the color channels of `image` in mode RGB. Without an `icc_profile`, they are taken as sRGB."""
    if icc_profile:
        mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
        if transform := _build_srgb_transform(icc_profile, mode):
            return transform.apply(image.convert(mode))
    return image if image.mode == "RGB" else image.convert("RGB")


def is_srgb(icc_profile: bytes | None, mode: str) -> bool:
    """Return whether `convert_to_srgb` keeps the values of an image in `mode` that has `icc_profile`."""
    return not icc_profile or _build_srgb_transform(icc_profile, mode) is None


@functools.lru_cache(maxsize=8)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile is already sRGB, or is damaged. Viewers also ignore a damaged profile."""
    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if mode == "RGB" and ImageCms.getProfileDescription(source_profile).startswith("sRGB IEC61966"):
            return None
        # Without its one-pixel cache, a transform is safe to share between threads.
        flags = ImageCms.Flags.NOCACHE | ImageCms.Flags.BLACKPOINTCOMPENSATION
        srgb_profile = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(source_profile, srgb_profile, mode, "RGB", flags=flags)
    except (OSError, TypeError, ImageCms.PyCMSError):
        return None
