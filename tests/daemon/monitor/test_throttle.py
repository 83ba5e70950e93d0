"""The pauses of a monitor that shares its process with a predictor."""

import pytest

from sprompts.daemon.monitor import throttle


@pytest.mark.parametrize(
    ("enabled", "lag_seconds", "expected_seconds"), [(True, 5, 7.5), (True, 31, 1), (False, 5, 0)]
)
def test_the_pause_is_shorter_when_the_monitor_lags(monkeypatch, enabled, lag_seconds, expected_seconds):
    monkeypatch.setattr(throttle.time, "thread_time", iter([1, 1.5]).__next__)
    assert throttle.CpuThrottle(enabled=enabled).compute_pause_seconds(lag_seconds) == expected_seconds
