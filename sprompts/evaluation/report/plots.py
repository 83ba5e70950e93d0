"""Computes the geometry of the report's plots, which the templates draw as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from sprompts.evaluation.results import AblationMetrics, EmbeddingPoint, MethodMetrics

MAX_MARKERS = 15
"""More markers cannot be distinguished, so all further classes or domains share one marker."""
SCATTER_SIZE = 400
"""The width and height of a scatter plot, in SVG units."""
_SCATTER_PADDING = 10

# The Okabe-Ito palette without yellow. Its length is coprime with that of SHAPES, so each pair is unique.
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#222")
SHAPES = (
    "m-3.2 0a3.2 3.2 0 1 0 6.4 0a3.2 3.2 0 1 0-6.4 0z",
    "m0-4 4 7h-8z",
    "m-2.8-2.8h5.6v5.6h-5.6z",
    "m-1.2-4h2.4v2.8h2.8v2.4h-2.8v2.8h-2.4v-2.8h-2.8v-2.4h2.8z",
    "m0-4.2 3.6 4.2-3.6 4.2-3.6-4.2z",
)
_DEFAULT_COLOR = "#b9bec9"
_DEFAULT_SHAPE = "m-1.5-1.5h3v3h-3z"


@dataclass(frozen=True)
class Axis:
    """A linear axis with ticks at integer percentages."""

    ticks: range

    def get_position(self, fraction: float, start: float, end: float) -> float:
        """Return the coordinate of `fraction`, given the first tick at `start` and the last at `end`."""
        first_tick = self.ticks[0]
        last_tick = self.ticks[-1]
        return round(start + (end - start) * (100 * fraction - first_tick) / (last_tick - first_tick), 1)


def build_axis(fractions: Iterable[float | None]) -> Axis:
    """Return an axis of at most six ticks that covers `fractions`, ignoring None.

    >>> list(build_axis([0.62, None, 0.97]).ticks), list(build_axis([1.0]).ticks)
    ([60, 70, 80, 90, 100], [99, 100])
    """
    percentages = [100 * fraction for fraction in fractions if fraction is not None]
    minimum = min(percentages, default=0)
    maximum = max(percentages, default=100)
    step = next((step for step in (1, 2, 5, 10, 20) if maximum - minimum <= 4 * step), 25)
    first_tick = min(step * math.floor(minimum / step), 100 - step)
    last_tick = max(step * math.ceil(maximum / step), first_tick + step)
    return Axis(range(first_tick, last_tick + 1, step))


def build_accuracy_axis(rows: Iterable[MethodMetrics | AblationMetrics]) -> Axis:
    """Return an axis that covers the accuracy and the interval of each of `rows`."""
    return build_axis(fraction for row in rows for fraction in (row.accuracy, *row.accuracy_interval))


@dataclass(frozen=True)
class ScatterSeries:
    """The points of a scatter plot that share a marker."""

    name: str | None
    """None for the series of all domains or classes that have no distinct marker."""
    color: str
    shape: str
    """An SVG path relative to the current point."""
    positions: list[tuple[int, int]] = field(default_factory=list)


def build_scatter_series(
    points: Sequence[EmbeddingPoint], group_by: Literal["domain", "class"], marked_names: Sequence[str]
) -> list[ScatterSeries]:
    """Group `points` into series and scale them to `SCATTER_SIZE`, preserving the aspect ratio.

    Each of `marked_names` gets a distinct marker, determined by its index. Empty series are omitted.
    """
    xs = [point.x for point in points]
    ys = [point.y for point in points]
    extent = max(max(xs) - min(xs), max(ys) - min(ys)) or 1
    scale = (SCATTER_SIZE - 2 * _SCATTER_PADDING) / extent
    center_x = (max(xs) + min(xs)) / 2
    center_y = (max(ys) + min(ys)) / 2
    series_by_name = {
        name: ScatterSeries(name, _COLORS[index % len(_COLORS)], SHAPES[index % len(SHAPES)])
        for index, name in enumerate(marked_names)
    }
    default_series = ScatterSeries(None, _DEFAULT_COLOR, _DEFAULT_SHAPE)
    for point in points:
        x = round(SCATTER_SIZE / 2 + scale * (point.x - center_x))
        y = round(SCATTER_SIZE / 2 - scale * (point.y - center_y))
        name = point.domain if group_by == "domain" else point.label
        series_by_name.get(name, default_series).positions.append((x, y))
    return [series for series in (*series_by_name.values(), default_series) if series.positions]
