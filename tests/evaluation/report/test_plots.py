"""The geometry of the report's plots."""

from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.evaluation.report.plots import MAX_MARKERS, build_axis, build_scatter_series
from sprompts.evaluation.results import EmbeddingPoint


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=1))
def test_axis_covers_all_fractions(fractions):
    axis = build_axis(fractions)
    assert 0 <= axis.ticks[0] < axis.ticks[-1] <= 100
    assert len(axis.ticks) <= 6
    assert all(0 <= axis.get_position(fraction, 0, 100) <= 100 for fraction in fractions)


def test_markers_are_distinct_and_stable_per_name():
    names = [str(index) for index in range(MAX_MARKERS)]
    points = [EmbeddingPoint(index, -index, name, "cat") for index, name in enumerate(names)]
    all_series = build_scatter_series(points, "domain", names)
    assert len({(series.color, series.shape) for series in all_series}) == MAX_MARKERS
    assert (all_series[0].positions, all_series[-1].positions) == ([(10, 10)], [(390, 390)])
    [only_series] = build_scatter_series(points[-1:], "domain", names)
    assert (only_series.color, only_series.shape) == (all_series[-1].color, all_series[-1].shape)
