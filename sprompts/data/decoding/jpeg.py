"""Decodes JPEG with simplejpeg, which reports missing data. Pillow paints it gray if any marker follows."""

import re

import numpy as np
import simplejpeg
from PIL import Image

from sprompts.data.decoding import pillow_formats
from sprompts.data.decoding.color import is_srgb
from sprompts.data.decoding.frame import Frame
from sprompts.data.decoding.jpeg_headers import END_OF_IMAGE, JpegHeaders, parse_jpeg_headers
from sprompts.data.decoding.orientation import parse_orientation
from sprompts.errors import InvalidImageError

_MAX_FINAL_ZERO_BYTES = 4
"""Further zeros at the end of a file are padding. A decoder would turn them into pixels."""
_LOOKAHEAD_BYTES = 16
"""libjpeg reads up to 8 bytes beyond the last code that it needs."""
_DATA_LOSS_WARNING = re.compile(r"premature end|bad \w+ code|instead of RST", re.IGNORECASE)
_SURPLUS_DATA_WARNING = "extraneous bytes before marker 0xd9"
_COLOR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
"""By component count."""
_MAX_SCALE = 8
_STANDARD_LAYOUTS = {("YCbCr", "444"), ("YCbCr", "422"), ("YCbCr", "420"), ("Gray", "Gray")}
"""The color spaces and chroma subsamplings that every decoder supports."""


def read_size(data: bytes) -> tuple[int, int]:
    """Return the width and height in the header of the JPEG file `data`."""
    headers = parse_jpeg_headers(data)
    return headers.width, headers.height


def select_scale(width: int, height: int, target_size: int | None) -> int:
    """Return the largest of 1, 2, 4 and 8 that divides `width` and `height` to at least `target_size`."""
    max_scale = min(width, height) // target_size if target_size else 1
    return 1 if max_scale < 2 else min(_MAX_SCALE, 1 << (max_scale.bit_length() - 1))


def decode_frame(data: bytes, target_size: int | None, *, needs_color: bool = True) -> Frame:
    """Decode the JPEG file `data`, scaled down by up to 8 while both sides stay at least `target_size`.

    Without `needs_color`, the frame may be gray. The compressed data of all components is still checked.
    """
    headers = parse_jpeg_headers(data)
    color_space = _COLOR_SPACES.get(headers.component_count)
    if color_space is None:
        raise InvalidImageError(f"a JPEG with {headers.component_count} components is not supported")
    if color_space == "RGB" and not needs_color:
        color_space = "GRAY"
    if not data.endswith(END_OF_IMAGE):
        data = _strip_padding(data) + END_OF_IMAGE
    scale = select_scale(headers.width, headers.height, target_size)
    decoded = _decode_pixels(data, headers, scale, color_space)
    orientation = parse_orientation(headers.exif_block, headers.xmp_packet) if headers.exif_block else None
    if isinstance(decoded, np.ndarray):
        frame = Frame.from_pixels(decoded, headers.icc_profile, orientation)
    else:
        frame = Frame.from_image(decoded, headers.icc_profile, orientation)
    frame.original_size = (headers.width, headers.height)
    return frame


def is_standard_jpeg(data: bytes, headers: JpegHeaders) -> bool:
    """Return whether `data` is an intact, upright baseline JPEG in sRGB, which any decoder reads alike.

    This reads all of the compressed data, because other decoders need not report that some is missing.
    """
    if not headers.is_baseline or headers.scan_count > 1 or not data.endswith(END_OF_IMAGE):
        return False
    # Decoders differ in what they find in a damaged EXIF block, so the orientation must be explicit.
    if headers.exif_block and parse_orientation(headers.exif_block) != 1:
        return False
    if not is_srgb(headers.icc_profile, "L" if headers.component_count == 1 else "RGB"):
        return False
    try:
        if simplejpeg.decode_jpeg_header(data)[2:] not in _STANDARD_LAYOUTS:
            return False
        _decode_strictly(data, headers, _MAX_SCALE, "GRAY")
    except (ValueError, KeyError):  # KeyError is for a subsampling that simplejpeg has no name for.
        return False
    return True


def _decode_pixels(
    data: bytes, headers: JpegHeaders, scale: int, color_space: str
) -> np.ndarray | Image.Image:
    try:
        return _decode_strictly(data, headers, scale, color_space)
    except ValueError as error:
        if _DATA_LOSS_WARNING.search(str(error)):
            raise InvalidImageError(f"the JPEG is truncated or damaged ({error})") from error
        has_surplus = _SURPLUS_DATA_WARNING in str(error)
    unterminated = data[: data.index(END_OF_IMAGE, headers.last_scan_offset)]
    if has_surplus and len(unpadded := _strip_padding(unterminated)) < len(unterminated):
        return _decode_pixels(unpadded + END_OF_IMAGE, headers, scale, color_space)
    # Pillow accepts harmless defects, such as the stray bytes that webcams write. Without the end marker, it
    # raises an error if the scan ends before the last row. It needs the marker if there are several scans.
    image = pillow_formats.open_image(
        unterminated + bytes(_LOOKAHEAD_BYTES) if headers.scan_count == 1 else data
    )
    image.draft(None, (image.width // scale, image.height // scale))
    image.load()
    return image


def _strip_padding(data: bytes) -> bytes:
    return data[: len(data.rstrip(b"\0")) + _MAX_FINAL_ZERO_BYTES]


def _decode_strictly(
    data: bytes, headers: JpegHeaders, scale: int, color_space: str
) -> np.ndarray | Image.Image:
    """Raises `ValueError` at libjpeg's first warning, and for sampling factors that TurboJPEG lacks."""
    min_width = (headers.width + scale - 1) // scale
    min_height = (headers.height + scale - 1) // scale
    pixels = simplejpeg.decode_jpeg(data, color_space, min_width=min_width, min_height=min_height)
    if color_space == "CMYK":  # It is stored inverted.
        height, width, _ = pixels.shape
        return Image.frombytes("CMYK", (width, height), pixels.data, "raw", "CMYK;I")
    return pixels[..., 0] if color_space == "GRAY" else pixels
