"""Composites a transparent image over a background on which its content is visible."""

import numpy as np
from PIL import Image

_ANALYSIS_SIZE = 64
_EDGE_RATIOS = (0.15, 0.3)
"""The background goes from black to white between these ratios of edge contrast on white to that on black."""


def composite_over_background(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """Return the RGB `image` over white, or over a darker gray if white would hide most of its edges."""
    min_alpha, _ = alpha.getextrema()
    if min_alpha == 255:
        return image
    on_white = _composite_over_gray(image, alpha, 255)
    level = _select_background_level(on_white, alpha)
    return on_white if level == 255 else _composite_over_gray(image, alpha, level)


def _composite_over_gray(image: Image.Image, alpha: Image.Image, level: int) -> Image.Image:
    return Image.composite(image, Image.new("RGB", image.size, (level,) * 3), alpha)


def _select_background_level(on_white: Image.Image, alpha: Image.Image) -> int:
    factors = (max(1, alpha.width // _ANALYSIS_SIZE), max(1, alpha.height // _ANALYSIS_SIZE))
    white_pixels = np.asarray(on_white.reduce(factors), dtype=np.int16)
    black_pixels = white_pixels - (255 - np.asarray(alpha.reduce(factors), dtype=np.int16))[..., None]
    contrast_on_black = _sum_edge_contrast(black_pixels)
    if not contrast_on_black:
        return 255
    return round(np.interp(_sum_edge_contrast(white_pixels) / contrast_on_black, _EDGE_RATIOS, (0, 255)))


def _sum_edge_contrast(pixels: np.ndarray) -> int:
    """Sum the differences between adjacent `pixels` [height, width, 3], each in its most distinct channel."""
    channels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    return sum(int(np.abs(np.diff(channels, axis=axis)).max(axis=0).sum()) for axis in (1, 2))
