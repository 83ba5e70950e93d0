"""Combines the heartbeats of all daemons into the traffic of the whole deployment."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sprompts.storage.heartbeats import Lag, RunningDaemon


@dataclass(frozen=True, kw_only=True)
class TrafficSummary:
    """The responses of the last minute, the current lag, and the dead letters since the daemons started."""

    response_count: int
    """Predictions and errors together."""
    error_count: int
    responses_per_second: float
    predictions_per_second: float
    mean_latency_seconds: float | None
    lag_by_topic: Mapping[str, Lag]
    dead_letter_counts: Mapping[str, int]

    @property
    def prediction_count(self) -> int:
        return self.response_count - self.error_count

    def to_json(self) -> dict[str, Any]:
        return {
            "answers": self.response_count,
            "errors": self.error_count,
            "rate": self.responses_per_second,
            "prediction_rate": self.predictions_per_second,
            "latency": self.mean_latency_seconds,
            "lag": {topic: lag.to_json() for topic, lag in self.lag_by_topic.items()},
            "dead_letters": dict(self.dead_letter_counts),
        }


def summarize_traffic(daemons: Sequence[RunningDaemon]) -> TrafficSummary:
    dead_letter_counts: Counter[str] = Counter()
    for daemon in daemons:
        dead_letter_counts.update(daemon.activity.dead_letter_counts)
    # Each daemon measures the lag of the whole topic, so the latest measurement is used and not a sum.
    lag_by_topic: dict[str, Lag] = {}
    for daemon in sorted(daemons, key=lambda daemon: daemon.reported_at):
        lag_by_topic.update(daemon.activity.lag_by_topic)
    windows = [daemon.activity.recent_traffic for daemon in daemons]
    response_count = sum(window.response_count for window in windows)
    latency_sum_seconds = sum(window.latency_sum_seconds for window in windows)
    return TrafficSummary(
        response_count=response_count,
        error_count=sum(window.error_count for window in windows),
        responses_per_second=sum(
            window.response_count / window.duration_seconds for window in windows if window.response_count
        ),
        predictions_per_second=sum(
            (window.response_count - window.error_count) / window.duration_seconds
            for window in windows
            if window.response_count
        ),
        mean_latency_seconds=latency_sum_seconds / response_count if response_count else None,
        lag_by_topic=lag_by_topic,
        dead_letter_counts=dead_letter_counts,
    )
