"""The result of every format's decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

STRIP_PIXELS = 2**18
"""Large frames are converted in strips of about this many pixels, so that they are never copied whole."""


@dataclass(slots=True)
class Frame:
    """A decoded frame, before downscaling, color management, compositing and rotation."""

    width: int
    height: int
    read_rows: Callable[[int, int], Image.Image]
    """Returns the rows from `top` up to but excluding `bottom`, with at most 8 bits per channel."""
    icc_profile: bytes | None = None
    orientation: int | None = None
    """The value of the EXIF tag."""
    pixels: np.ndarray | None = None
    """The whole frame, if it is an array of 8-bit gray or RGB values without alpha."""
    original_size: tuple[int, int] | None = None
    """The width and height in the file, if the decoder downscales."""

    @classmethod
    def from_image(cls, image: Image.Image, icc_profile: bytes | None, orientation: int | None) -> Self:
        """Wrap `image`, which has at most 8 bits per channel."""
        width, height = image.size

        def read_rows(top: int, bottom: int) -> Image.Image:
            return image if bottom - top == height else image.crop((0, top, width, bottom))

        return cls(width, height, read_rows, icc_profile, orientation)

    @classmethod
    def from_array(
        cls,
        samples: np.ndarray,
        convert_rows: Callable[[np.ndarray], Image.Image],
        icc_profile: bytes | None = None,
        orientation: int | None = None,
    ) -> Self:
        """Wrap `samples` [height, width, ...]. `convert_rows` converts a range of its rows to an image."""
        height, width = samples.shape[:2]
        return cls(
            width, height, lambda top, bottom: convert_rows(samples[top:bottom]), icc_profile, orientation
        )

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, icc_profile: bytes | None, orientation: int | None) -> Self:
        """Wrap the uint8 `pixels`, which are [height, width] or [height, width, 3]."""
        frame = cls.from_array(pixels, Image.fromarray, icc_profile, orientation)
        frame.pixels = pixels
        return frame
