"""Decides from an image file's header whether decoding it would noticeably delay other requests."""

from sprompts.data.images import JPEG_SIGNATURE, read_pixel_count

MAX_INLINE_PIXELS = 4_000_000
MAX_INLINE_JPEG_PIXELS = 4 * MAX_INLINE_PIXELS
"""A large JPEG is decoded at a fraction of its resolution."""
MAX_UNCHECKED_JPEG_BYTES = 96 << 10
"""A color JPEG needs about this many bytes for `MAX_INLINE_JPEG_PIXELS`, even if it is blank."""


def is_large_image(image_bytes: bytes) -> bool:
    """Return whether the image has more pixels than the inline limit of its format."""
    if image_bytes.startswith(JPEG_SIGNATURE):
        return (
            len(image_bytes) > MAX_UNCHECKED_JPEG_BYTES
            and read_pixel_count(image_bytes) > MAX_INLINE_JPEG_PIXELS
        )
    return read_pixel_count(image_bytes) > MAX_INLINE_PIXELS
