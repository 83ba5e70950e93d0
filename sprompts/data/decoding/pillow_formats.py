"""Decodes the formats that Pillow reads correctly: WebP, GIF, BMP, AVIF, HEIC, and 8-bit TIFF and PNM."""

import io

import numpy as np
from PIL import Image, UnidentifiedImageError

from sprompts.data.decoding.frame import Frame
from sprompts.data.decoding.limits import check_dimensions
from sprompts.data.decoding.orientation import read_orientation
from sprompts.data.decoding.samples import build_row_converter
from sprompts.errors import InvalidImageError

# An allowlist, because some of Pillow's other plugins run external programs.
_PILLOW_FORMATS = ("JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_FORMAT_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF, PNM, AVIF or HEIC"
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def open_image(data: bytes) -> Image.Image:
    """Parse the header of the file `data` and check its dimensions, without decoding any pixel."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        if data[4:8] != b"ftyp" or data[8:12] not in _HEIF_BRANDS:
            raise InvalidImageError(f"not a {_FORMAT_NAMES} image, or its header is damaged") from None
        from pillow_heif import HeifImageFile  # Loads libheif, which most processes never need.

        image = HeifImageFile(io.BytesIO(data))
    check_dimensions(*image.size)
    return image


def read_size(data: bytes) -> tuple[int, int]:
    """Return the width and height in the header of the file `data`."""
    return open_image(data).size


def decode_frame(data: bytes, target_size: int | None) -> Frame:
    """Decode the first frame of the file `data` at full size, whatever `target_size` is."""
    image = open_image(data)
    image.load()
    if image.mode == "F":
        samples = np.asarray(image)
        return Frame.from_array(samples, build_row_converter(samples))
    orientation = read_orientation(image) if "exif" in image.info else None
    return Frame.from_image(image, image.info.get("icc_profile"), orientation)
