"""The limits that bound the memory and time of decoding. They are checked before any pixel is decoded."""

from sprompts.errors import InvalidImageError

MAX_PIXELS = 80_000_000
MAX_SIDE = 1_000_000
"""Each row has a fixed memory overhead, so an image one pixel wide can take gigabytes within MAX_PIXELS."""
MAX_DECODED_BYTES = 8 * MAX_PIXELS
"""The size of 16-bit RGBA at MAX_PIXELS. Only a TIFF can have more bytes per pixel."""
MAX_SCANS = 500
"""Each JPEG scan is a pass over the whole frame, and can be as short as 10 bytes. Encoders write about 10."""
MAX_SEGMENTS = 50_000
"""JPEG segments are parsed in Python, and can be as short as 4 bytes."""


def check_dimensions(width: int, height: int) -> None:
    """Raise `InvalidImageError` if an image of `width` x `height` pixels is empty or exceeds a limit."""
    if width * height > MAX_PIXELS:
        raise InvalidImageError(
            f"the image has {width:,} x {height:,} pixels; the limit is {MAX_PIXELS:,} in all"
        )
    if max(width, height) > MAX_SIDE:
        raise InvalidImageError(
            f"the image has {width:,} x {height:,} pixels; the limit is {MAX_SIDE:,} a side"
        )
    if min(width, height) < 1:
        raise InvalidImageError(f"the image's header is damaged: it declares {width:,} x {height:,} pixels")
