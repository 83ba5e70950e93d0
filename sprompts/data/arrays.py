"""Converts NumPy arrays and torch tensors to images, if their layout and value range are unambiguous."""

import sys
from typing import Any

import numpy as np
from PIL import Image

from sprompts.errors import InvalidImageError

_CHANNEL_COUNTS = (1, 3, 4)
_UNIT_RANGE_TOLERANCE = 0.5 / 255
"""Rounding errors may move a float this far outside 0 to 1 without changing its 8-bit value."""


def is_numeric_array(value: object) -> bool:
    """Return whether `value` is an array or a tensor of numbers. An array of paths or images is not."""
    is_array = hasattr(value, "__array__") and hasattr(value, "ndim") and hasattr(value, "dtype")
    # Only NumPy's dtypes have a `kind`, and only they can be text or objects.
    return is_array and getattr(getattr(value, "dtype", None), "kind", "f") in "biuf"


def convert_array(array: Any) -> bytes | Image.Image:
    """Return the image in `array`, or its bytes if it is an encoded file such as `cv2.imencode` returns.

    Raises:
        InvalidImageError: The axes, the channel order or the value range cannot be determined.
    """
    pixels = _convert_to_numpy(array)
    if pixels.ndim == 1 and pixels.dtype == np.uint8:
        return pixels.tobytes()
    if pixels.ndim not in (2, 3) or pixels.size == 0:
        raise InvalidImageError(
            f"the array has the shape {pixels.shape}, not [height, width] with or without an axis of channels"
        )
    if pixels.ndim == 3:
        pixels = _move_channels_last(pixels)
    if pixels.ndim == 2 and pixels.dtype.type is np.uint16:
        return Image.fromarray(pixels.astype(np.uint16))  # Is then read as a 16-bit file is.
    return Image.fromarray(_convert_to_8_bits(pixels))


def _convert_to_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # A torch tensor may need gradients, be on a GPU, or be bf16.
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array
    return np.asarray(array)


def _move_channels_last(pixels: np.ndarray) -> np.ndarray:
    """Return 3-dimensional `pixels` as [height, width, channels], or as [height, width] for one channel."""
    is_channels_first = pixels.shape[0] in _CHANNEL_COUNTS
    is_channels_last = pixels.shape[2] in _CHANNEL_COUNTS
    if is_channels_first and is_channels_last:
        raise InvalidImageError(
            f"the channels of an array of the shape {pixels.shape} may be its first or its last axis; "
            "pass a PIL image"
        )
    if is_channels_first:
        pixels = np.moveaxis(pixels, 0, -1)
    elif is_channels_last:
        _reject_possible_bgr(pixels)
    else:
        raise InvalidImageError(
            f"the array has the shape {pixels.shape}, with no first or last axis of 1, 3 or 4 channels; "
            "for a stack of grayscale images, pass list(array)"
        )
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def _reject_possible_bgr(pixels: np.ndarray) -> None:
    """Raise if `pixels` [height, width, channels] may come from OpenCV, which orders channels as BGR.

    An array does not record its channel order, and a model silently loses accuracy on the wrong one.
    """
    if "cv2" in sys.modules and pixels.shape[2] > 1 and not np.array_equal(pixels[..., 0], pixels[..., 2]):
        raise InvalidImageError(
            "the channel order of the array may be RGB or BGR, since this program imports OpenCV; "
            "pass PIL.Image.fromarray(rgb) or, for an array from OpenCV, cv2.imencode('.png', bgr)[1]"
        )


def _convert_to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Convert booleans, floats from 0 to 1, or whole numbers from 0 to 255."""
    if pixels.dtype == np.uint8:
        return pixels
    minimum = float(pixels.min())
    maximum = float(pixels.max())
    if pixels.dtype.kind in "bf" and minimum > -_UNIT_RANGE_TOLERANCE and maximum < 1 + _UNIT_RANGE_TOLERANCE:
        return np.rint(pixels.astype(np.float32) * 255).astype(np.uint8)
    if minimum >= 0 and maximum <= 255 and np.array_equal(pixels, np.rint(pixels)):
        return pixels.astype(np.uint8)
    raise InvalidImageError(
        f"the value range of the {pixels.dtype} array, {minimum:g} to {maximum:g}, is neither 0 to 1 nor "
        "whole numbers from 0 to 255; pass the pixels without normalization, or a PIL image"
    )
