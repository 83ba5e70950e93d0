"""The center crop of the S-Prompts paper. It needs no torch, so decoding processes can run it."""

import numpy as np
from PIL import Image

from sprompts.data.images import decode_image
from sprompts.data.loaded_image import LoadedImage


def crop_center(image: Image.Image, resolution: int, crop_fraction: float) -> np.ndarray:
    """Return the central square of `crop_fraction` times the shorter side, [resolution, resolution, 3]."""
    # One step, since resizing a very narrow image by its shorter side first would take gigabytes.
    half_length = min(image.size) * crop_fraction / 2
    center_x = image.width / 2
    center_y = image.height / 2
    box = (center_x - half_length, center_y - half_length, center_x + half_length, center_y + half_length)
    return np.asarray(image.resize((resolution, resolution), Image.Resampling.BICUBIC, box))


def load_center_crop(data: bytes, resolution: int, crop_fraction: float) -> LoadedImage:
    """Decode the image file `data` to its center crop. Raises `InvalidImageError`."""
    pixels = crop_center(decode_image(data, resolution), resolution, crop_fraction)
    return LoadedImage(data, resolution, resolution, resolution, pixels)
