"""The per-image step of preprocessing. It needs no torch, and runs on any thread."""

import math
import struct
from dataclasses import dataclass, field

import numpy as np

from sprompts.data.decoding.jpeg import is_standard_jpeg, select_scale
from sprompts.data.decoding.jpeg_headers import parse_jpeg_headers
from sprompts.data.images import JPEG_SIGNATURE, decode_pixels
from sprompts.errors import InvalidImageError

MIN_TARGET_SIZE = 192
"""Lower resolutions are resized from the frame for this one, which is barely slower to decode."""
MIN_DEFERRED_SIDE = 256
"""A smaller JPEG is decoded on the host, where that costs little more than checking it."""
MAX_DEFERRED_SIDE = 4096
MAX_DEFERRED_ASPECT_RATIO = 2
"""This bounds the size of a deferred JPEG after it is downscaled by its shorter side."""
DEFERRED_BYTE_COUNTS = range(4 * 2**10, 8 * 2**20)


@dataclass(slots=True, weakref_slot=True, eq=False)
class LoadedImage:
    """A valid image file, ready to be resized in a batch."""

    data: bytes = field(repr=False)
    width: int
    height: int
    """The upright size in the file."""
    target_size: int
    """The highest resolution that the image was loaded for."""
    pixels: np.ndarray | None = field(repr=False)
    """uint8 [height, width, 3], downscaled if the image is large. None if decoding is left to a device."""

    @property
    def jpeg_scale(self) -> int:
        """The factor by which the host decoder downscales a JPEG of this size."""
        return select_scale(self.width, self.height, self.target_size)

    def get_remaining_scale(self, resolution: int) -> int:
        """Return the factor by which the JPEG decoder would have downscaled further for `resolution`.

        Averaging blocks of this size makes the resized image independent of `target_size`, up to rounding.
        Otherwise a session with a high resolution would change the input of all other sessions.
        """
        is_small = self.width < 2 * MIN_TARGET_SIZE
        if is_small or resolution >= self.target_size or not self.data.startswith(JPEG_SIGNATURE):
            return 1
        scale = self.jpeg_scale
        decoded_shape = (math.ceil(self.height / scale), math.ceil(self.width / scale), 3)
        if self.pixels is not None and self.pixels.shape != decoded_shape:  # A side was shortened as well.
            return 1
        return select_scale(self.width, self.height, max(resolution, MIN_TARGET_SIZE)) // scale

    def supports_resolution(self, resolution: int) -> bool:
        """Return whether loading discarded no detail that `resolution` needs."""
        if resolution <= self.target_size:
            return True
        if self.pixels is None:
            return select_scale(self.width, self.height, resolution) == self.jpeg_scale
        return self.pixels.shape[:2] == (self.height, self.width)


def load_image(data: bytes, target_size: int, defer_jpeg: bool = False) -> LoadedImage:
    """Validate and decode the image file `data` for resolutions up to `target_size`.

    With `defer_jpeg`, a standard JPEG of a photo's size is only validated.

    Raises:
        InvalidImageError: As `decode_image` does, with or without `defer_jpeg`.
    """
    target_size = max(target_size, MIN_TARGET_SIZE)
    if defer_jpeg and (size := _read_deferrable_size(data)):
        return LoadedImage(data, *size, target_size, None)
    pixels, (width, height) = decode_pixels(data, target_size)
    return LoadedImage(data, width, height, target_size, pixels)


def _read_deferrable_size(data: bytes) -> tuple[int, int] | None:
    """Return the width and height of `data` if it is a JPEG that a device can decode."""
    if len(data) not in DEFERRED_BYTE_COUNTS or not data.startswith(JPEG_SIGNATURE):
        return None
    try:
        headers = parse_jpeg_headers(data)
    except (InvalidImageError, struct.error, ValueError, IndexError):  # The host decoder reports the cause.
        return None
    short_side, long_side = sorted((headers.width, headers.height))
    max_side = min(MAX_DEFERRED_SIDE, MAX_DEFERRED_ASPECT_RATIO * short_side)
    if short_side < MIN_DEFERRED_SIDE or long_side > max_side or not is_standard_jpeg(data, headers):
        return None
    return headers.width, headers.height
