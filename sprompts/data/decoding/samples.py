"""Converts an array of gray or RGB samples, of any data type and with or without alpha, to 8 bits."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from sprompts.data.decoding.frame import STRIP_PIXELS
from sprompts.data.decoding.tone_curve import ToneCurve, fit_tone_curve

_MAX_MEASURED_PIXELS = 2**16
_UNDECLARED_OPAQUE_LEVELS = (255, 1023, 4095, 16383, 65535)
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def build_row_converter(
    samples: np.ndarray,
    *,
    declared_max: int | None = None,
    is_inverted: bool = False,
    is_premultiplied: bool = False,
) -> Callable[[np.ndarray], Image.Image]:
    """Return a function that converts any range of the rows of `samples` with the same tone curve.

    Args:
        samples: [height, width] or [height, width, channels]. The second of 2 or fourth of 4 is alpha.
        declared_max: The largest possible value, if the file declares one.
        is_inverted: Whether 0 is white.
        is_premultiplied: Whether the colors are multiplied by alpha.
    """
    if samples.dtype == np.uint8:
        return Image.fromarray
    samples = np.atleast_3d(samples)
    channel_count = samples.shape[2]
    color_count = 1 if channel_count < 3 else 3
    pixels = _subsample_pixels(samples)
    alpha_curves = []
    if channel_count > color_count:
        alpha_curves = [ToneCurve(255 / _find_opaque_level(pixels[:, -1]), 0)]
        pixels = pixels[pixels[:, -1] > 0]
    curve = fit_tone_curve(pixels[:, :color_count], declared_max)
    if is_inverted:
        curve = ToneCurve(-curve.gain, 255 - curve.offset, curve.chroma)
    curves = (curve.split_into_rgb() if curve.chroma else [curve] * color_count) + alpha_curves
    mode = _MODES[len(curves)].replace("A", "a") if is_premultiplied else _MODES[len(curves)]
    return partial(_convert_rows, curves=curves, mode=mode)


def apply_tone_curves(samples: np.ndarray, curves: list[ToneCurve]) -> np.ndarray:
    """Return `samples` [height, width, channels] as uint8, with one of `curves` per channel. NaN is 0."""
    result = np.empty(samples.shape, dtype=np.uint8)
    strip_height = 1 + STRIP_PIXELS // samples.shape[1]
    for top in range(0, len(samples), strip_height):
        rows = slice(top, top + strip_height)
        for channel, curve in enumerate(curves):
            with np.errstate(over="ignore", invalid="ignore"):
                values = np.multiply(samples[rows, :, channel], curve.gain, dtype=np.float64)
                values += curve.offset + 0.5
            result[rows, :, channel] = np.fmin(np.fmax(values, 0, out=values), 255, out=values)
    return result


def _convert_rows(rows: np.ndarray, curves: list[ToneCurve], mode: str) -> Image.Image:
    height, width = rows.shape[:2]
    rows = np.atleast_3d(rows)
    if rows.shape[2] < len(curves):  # A tinted frame has three curves for its gray channel.
        rows = rows[..., [0, 0, *range(rows.shape[2])]]
    image = Image.frombytes(mode, (width, height), apply_tone_curves(rows, curves).data)
    return image if mode.isupper() else image.convert(mode.upper())


def _subsample_pixels(samples: np.ndarray) -> np.ndarray:
    """Return about `_MAX_MEASURED_PIXELS` pixels [pixel count, channels] on a regular grid."""
    height, width, channel_count = samples.shape
    # An odd step visits all positions of a 2 x 2 sensor mosaic.
    step = math.ceil(math.sqrt(height * width / _MAX_MEASURED_PIXELS)) | 1
    return samples[::step, ::step].reshape(-1, channel_count)


def _find_opaque_level(alpha: np.ndarray) -> float:
    max_alpha = float(alpha.max())
    if max_alpha in _UNDECLARED_OPAQUE_LEVELS:
        return max_alpha
    return 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
