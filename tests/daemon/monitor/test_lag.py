"""The estimate of how long a topic's oldest unprocessed message has waited."""

import pytest

from sprompts.daemon.monitor.lag import LagEstimator


def test_long_stall_is_measured_with_few_checkpoints():
    estimator = LagEstimator()
    for second in range(0, 100_000, 2):
        lag = estimator.measure_lag(second, next_offsets=[0], end_offsets=[second + 1])
    assert lag == (99_999, 99_998)
    assert len(estimator._checkpoints) < 600
    lag = estimator.measure_lag(100_000, next_offsets=[50_000], end_offsets=[100_000])
    assert lag.wait_seconds == pytest.approx(50_000, rel=0.03)
