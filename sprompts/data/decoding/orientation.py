"""Reads and applies the EXIF orientation. Like a viewer, it ignores an EXIF block that is damaged."""

import struct

from PIL import ExifTags, Image

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_orientation(image: Image.Image) -> int | None:
    """Return the orientation in the metadata of `image`, or None if it is missing or damaged."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):
        return None


def parse_orientation(exif_block: bytes, xmp_packet: bytes = b"") -> int | None:
    """Return the orientation in `exif_block` or else in `xmp_packet`, or None if it is missing or damaged."""
    image = Image.Image()
    image.info.update(exif=exif_block, xmp=xmp_packet)
    return read_orientation(image)


def is_upright(orientation: int | None) -> bool:
    """Return whether `apply_orientation` has no effect for `orientation`."""
    return orientation not in _TRANSPOSITIONS


def get_upright_size(size: tuple[int, int], orientation: int | None) -> tuple[int, int]:
    """Return the width and height that an image of `size` has after `apply_orientation`."""
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else size


def apply_orientation(image: Image.Image, orientation: int | None) -> Image.Image:
    """Return `image` rotated or mirrored by `orientation`, or `image` itself if it is upright."""
    # `ImageOps.exif_transpose` also rewrites the EXIF block, which fails if any other tag is malformed.
    return image.transpose(_TRANSPOSITIONS[orientation]) if orientation in _TRANSPOSITIONS else image


def copy_upright(image: Image.Image) -> Image.Image:
    """Return a copy of `image` with its orientation applied, and only the metadata that affects colors."""
    image.load()  # Loading a TIFF applies and removes its orientation.
    upright = apply_orientation(image.copy(), read_orientation(image))
    upright.info = {key: image.info[key] for key in ("icc_profile", "transparency") if key in image.info}
    return upright
