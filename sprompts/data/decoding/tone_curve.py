"""Selects the linear map from a high-bit-depth frame's values to the range 0 to 255.

A file rarely declares which values are black and white, so the map is a blend of two kinds:

- A frame that fills a standard range, such as 12 bits or 0 to 1, is scaled by that range, as in a viewer.
- Any other frame, such as a thermal one, is stretched. Its mean brightness is then an increasing function of
  its mean value alone. That ranks any two levels, but too coarsely for a backbone to tell 10 K apart, so a
  narrow band of gray values also gets a tint whose hue turns with the level.

The blend weights are continuous, so similar frames get similar maps.
"""

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

_TRIMMED_FRACTION = 0.001
"""The fraction of pixels at each end of the histogram that have no effect on the map."""
_MIN_PIXELS_TO_TRIM = 64
_FILL_GAP_RATIO = 4
"""An extreme value is a fill value if its distance from the others exceeds this multiple of their range."""
_MIN_UNFILLED_FRACTION = 0.1
_HEADROOM_FRACTION = 0.85
"""A stretch uses this much of the room around the mean, so that a small hot spot still stands out."""
_MIN_RELATIVE_DEVIATION = 2**-10
_MIN_INTEGER_DEVIATION = 16
"""These two cap the gain, so that the noise of a uniform frame is not stretched to full contrast."""
_TINT_RADIUS = 14
_NEUTRAL_KELVINS = 300
_HUE_TURNS_PER_DECADE = 10
"""An integer, so that a temperature has the same hue in units of 1, 0.1 and 0.01 K. A turn is about 70 K."""
_CELSIUS_HUE_TURNS = ((-273, -7.35), (27, -3), (100, -1.94), (200, -1.76))
"""(value, turns) below 200, where floats are taken as degrees Celsius. It joins the logarithmic scale."""

# (mean value, mean brightness). The steep segments are ambient temperatures, in the units that radiometric
# cameras write: 0.1 K and 0.01 K as uint16, and degrees Celsius or kelvins as floats.
_UINT16_BRIGHTNESS = (
    (0, 0),
    (128, 24),
    (512, 40),
    (2630, 50),
    (3330, 85),
    (26315, 110),
    (33315, 180),
    (65535, 255),
)
_DEFAULT_BRIGHTNESS = (
    (-32768, 32),
    (-1000, 40),
    (-20, 48),
    (60, 104),
    (263, 114),
    (333, 170),
    (4095, 182),
    (26315, 190),
    (33315, 212),
    (65535, 218),
    (2**32, 224),
)


@dataclass(frozen=True, slots=True)
class ToneCurve:
    """Maps a value to `gain * value + offset`."""

    gain: float
    offset: float
    chroma: complex = 0
    """The tint of a gray frame, as Cr + Cb * 1j in JPEG's YCbCr."""

    def split_into_rgb(self) -> list["ToneCurve"]:
        """Return a curve per channel. Together they add `chroma` and leave the luma unchanged."""
        red = self.chroma.real
        blue = self.chroma.imag
        shifts = (1.402 * red, -0.714 * red - 0.344 * blue, 1.772 * blue)
        return [ToneCurve(self.gain, self.offset + shift) for shift in shifts]


@dataclass(frozen=True, slots=True)
class _Levels:
    """Statistics of a frame without its outliers."""

    low: float
    mean: float
    high: float
    min_deviation: float


def fit_tone_curve(pixels: np.ndarray, declared_max: int | None = None) -> ToneCurve:
    """Return the map for a frame.

    Args:
        pixels: A sample of the frame's visible pixels [pixel count, channels], in the file's data type.
        declared_max: The value of white, if the file declares one.
    """
    levels = _measure_levels(pixels)
    is_uint16 = pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2
    # Most programs declare 65,535 for any 16-bit data, so it only rules out the smaller standard ranges.
    if declared_max and declared_max != 65535:
        return _fit_known_range(levels, declared_max)
    mean_values, brightnesses = zip(*(_UINT16_BRIGHTNESS if is_uint16 else _DEFAULT_BRIGHTNESS), strict=True)
    brightness = float(np.interp(levels.mean, mean_values, brightnesses))
    curve = _stretch(levels, brightness)
    if pixels.shape[1] == 1:
        chroma = _select_chroma(levels, is_float=pixels.dtype.kind == "f")
        curve = replace(curve, chroma=chroma * _ramp(brightness, 255, 215))  # White has no room for a tint.
    for white in [declared_max] if declared_max else _list_standard_whites(pixels.dtype):
        weight = _ramp(levels.low / white, -0.25, -0.1) * _ramp(levels.high / white, 1.5, 1.1)
        if white > 1:  # No other unit is common between 0 and 1, so a frame there need not fill the range.
            weight *= _ramp((levels.high - levels.low) / white, 0.25, 0.5)
            weight *= _ramp(levels.low / white, 0.7, 0.5)
        if weight:
            curve = _blend(curve, _fit_known_range(levels, white), weight)
    return curve


def _list_standard_whites(dtype: np.dtype) -> Sequence[int]:
    if dtype.kind == "f":
        return (1, 255, 4095, 65535)
    # Machine vision cameras write 12-bit values into 16-bit files without declaring it.
    if dtype.itemsize == 2:
        return (4095, np.iinfo(dtype).max)
    return (255, 4095, 65535, np.iinfo(dtype).max)


def _measure_levels(pixels: np.ndarray) -> _Levels:
    channel_count = pixels.shape[1]
    values = pixels[np.isfinite(pixels)].astype(np.float64)
    values = _drop_fill_values(np.sort(values)) if values.size else np.zeros(1)
    pixel_count = values.size // channel_count
    if pixel_count >= _MIN_PIXELS_TO_TRIM:
        trimmed_count = channel_count * math.ceil(pixel_count * _TRIMMED_FRACTION)
        values = values[trimmed_count:-trimmed_count]
    mean = float(values.mean())
    smallest_deviation = np.finfo(np.float32).tiny if pixels.dtype.kind == "f" else _MIN_INTEGER_DEVIATION
    min_deviation = max(abs(mean) * _MIN_RELATIVE_DEVIATION, float(smallest_deviation))
    return _Levels(float(values[0]), mean, float(values[-1]), min_deviation)


def _drop_fill_values(values: np.ndarray) -> np.ndarray:
    """Drop the extremes of the sorted `values` if they mark missing data, like -9999 or a stuck column."""
    start = int(np.searchsorted(values, values[0], side="right"))
    stop = int(np.searchsorted(values, values[-1], side="left"))
    if stop - start < _MIN_UNFILLED_FRACTION * values.size or values[start] == values[stop - 1]:
        return values
    max_gap = _FILL_GAP_RATIO * (values[stop - 1] - values[start])
    has_low_fill = values[start] - values[0] > max_gap
    has_high_fill = values[-1] - values[stop - 1] > max_gap
    return values[start if has_low_fill else 0 : stop if has_high_fill else None]


def _fit_known_range(levels: _Levels, white: float) -> ToneCurve:
    """Scale 0 to `white`, widened by any overshoot. A narrow band far above 0 also gets more contrast."""
    black = min(0, levels.low)
    gain = 255 / (max(white, levels.high) - black)
    linear = ToneCurve(gain, -gain * black)
    stretched = _stretch(levels, gain * (levels.mean - black))
    if levels.low <= 0 or stretched.gain <= gain:
        return linear
    return _blend(linear, stretched, _ramp(levels.low / levels.high, 0.5, 0.75))


def _stretch(levels: _Levels, brightness: float) -> ToneCurve:
    """Map the mean to `brightness`, with the highest gain that leaves headroom at both ends."""
    gain = (255 - brightness) / max(levels.high - levels.mean, levels.min_deviation)
    if levels.low < levels.mean:
        gain = min(gain, brightness / (levels.mean - levels.low))
    gain *= _HEADROOM_FRACTION
    return ToneCurve(gain, brightness - gain * levels.mean)


def _select_chroma(levels: _Levels, is_float: bool) -> complex:
    """Return a point on a circle through gray. It fades to gray for a wide band, and for one near 0."""
    low_turns, mean_turns, high_turns = map(_compute_hue_turns, (levels.low, levels.mean, levels.high))
    weight = _ramp(high_turns - low_turns, 1.5, 0.75)
    weight *= _ramp(max(levels.low, -levels.high), 0, 2) if is_float else _ramp(levels.low, 200, 400)
    return weight * _TINT_RADIUS * 1j * (cmath.exp(-1j * math.tau * mean_turns) - 1)


def _compute_hue_turns(value: float) -> float:
    values, turns = zip(*_CELSIUS_HUE_TURNS, strict=True)
    if value < values[-1]:
        return float(np.interp(value, values, turns))
    return _HUE_TURNS_PER_DECADE * math.log10(value / _NEUTRAL_KELVINS)


def _blend(first: ToneCurve, second: ToneCurve, second_weight: float) -> ToneCurve:
    first_weight = 1 - second_weight
    return ToneCurve(
        gain=first_weight * first.gain + second_weight * second.gain,
        offset=first_weight * first.offset + second_weight * second.offset,
        chroma=first_weight * first.chroma + second_weight * second.chroma,
    )


def _ramp(value: float, zero_at: float, one_at: float) -> float:
    """Interpolate linearly from 0 at `zero_at` to 1 at `one_at`, and stay constant beyond them."""
    return min(1.0, max(0.0, (value - zero_at) / (one_at - zero_at)))
