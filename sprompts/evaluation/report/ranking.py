"""Ranks the evaluated methods and selects those to recommend for serving."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from sprompts.core.options import MethodName
from sprompts.evaluation.results import MethodMetrics


@dataclass(frozen=True)
class Ranking:
    ranked: list[MethodMetrics]
    """All methods, in descending order of accuracy."""
    tied: list[MethodMetrics]
    """The other methods whose gap to the first is not statistically significant."""
    recommended: list[MethodMetrics]
    """The servable methods among the first and `tied`."""
    fallback: MethodMetrics | None
    """The most accurate servable method, if `recommended` is empty."""


def rank_methods(results: Sequence[MethodMetrics]) -> Ranking:
    # At equal accuracy, the method from which the gaps were measured ranks first.
    ranked = sorted(results, key=lambda result: (result.gap_to_best is not None, -result.accuracy))
    tied = [result for result in ranked[1:] if not result.gap_to_best or result.gap_to_best.interval[0] <= 0]
    recommended = [result for result in (ranked[0], *tied) if is_servable(result)]
    fallback = None if recommended else next(filter(is_servable, ranked), None)
    return Ranking(ranked=ranked, tied=tied, recommended=recommended, fallback=fallback)


def is_servable(result: MethodMetrics) -> bool:
    """Return whether the daemon can serve the method of `result`."""
    return result.method.partition(":")[0] in get_args(MethodName)
