"""Derives typed findings from a RegistryStatus, with pure functions. The daemon package turns them into text.

An outage means that requests get no predictions. A warning needs attention although predictions continue.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sprompts.storage.batches.queries import BatchInfo
from sprompts.storage.heartbeats import Lag
from sprompts.storage.monitoring.live_metrics import LiveMetrics
from sprompts.storage.status.recent import DataLoss, SessionOutline
from sprompts.storage.status.snapshot import RegistryStatus

MAX_LAG_SECONDS = 60
"""A topic is lagging once its oldest unprocessed message has waited this long."""
MAX_ERROR_FRACTION = 0.05


@dataclass(frozen=True)
class NoPredictor:
    """No running daemon has the predict role."""

    has_sessions: bool


@dataclass(frozen=True)
class NoActiveSession:
    """No session is active, and no predictor is configured for zero-shot predictions."""


@dataclass(frozen=True)
class AllPredictorsFailing:
    """The predict worker of every predictor is failing or still loading its model."""


@dataclass(frozen=True)
class RequestsStalled:
    """The requests topic is lagging, and there was no response in the last minute."""


@dataclass(frozen=True)
class AllRequestsFailed:
    """Every response of the last minute was an error."""


@dataclass(frozen=True)
class DaemonFailure:
    """The last error in the heartbeat of one or more daemons."""

    message: str


@dataclass(frozen=True)
class IngestPaused:
    """Ingest waits for buffer capacity."""

    has_learner: bool


@dataclass(frozen=True)
class BufferOverflow:
    """Training messages did not fit in the buffer, and their dead letters have not been replayed."""

    message_count: int


@dataclass(frozen=True)
class BufferProblems:
    """All reasons why training messages do not reach their batches."""

    problems: Sequence[IngestPaused | BufferOverflow]


@dataclass(frozen=True)
class HighErrorRate:
    """More than MAX_ERROR_FRACTION of the responses of the last minute were errors, but not all."""

    error_fraction: float


@dataclass(frozen=True)
class TopicLagging:
    topic: str
    lag: Lag


@dataclass(frozen=True)
class SessionsHeld:
    sessions: Sequence[SessionOutline]


@dataclass(frozen=True)
class BatchesBlocked:
    """Batches that stay in the buffer until an operator retries or discards them."""

    status: str
    batches: Sequence[BatchInfo]


@dataclass(frozen=True)
class BatchesIncomplete:
    """Open batches that are held because they may lack samples."""

    batches: Sequence[BatchInfo]


@dataclass(frozen=True)
class NoLearner:
    """A batch is complete, and no running daemon has the learn role."""


type Outage = NoPredictor | NoActiveSession | AllPredictorsFailing | RequestsStalled | AllRequestsFailed
type HealthWarning = (
    DaemonFailure
    | BufferProblems
    | HighErrorRate
    | TopicLagging
    | DataLoss
    | SessionsHeld
    | BatchesBlocked
    | BatchesIncomplete
    | NoLearner
)
type Finding = Outage | HealthWarning | IngestPaused | BufferOverflow


@dataclass(frozen=True, kw_only=True)
class AccuracyFindings:
    """The alarms and the overall live accuracy of the active sessions."""

    drift_domains: Sequence[str]
    novelty_domains: Sequence[str]
    labeled_count: int
    accuracy: float | None
    """Over the `labeled_count` predictions in the rolling windows of all sessions. None if there are none."""


def find_request_blocker(status: RegistryStatus) -> NoPredictor | NoActiveSession | None:
    """Return the reason why requests stay on their topic, or None if a predictor can consume them."""
    predictors = status.list_daemons_with_role("predict")
    if not predictors:
        return NoPredictor(has_sessions=bool(status.active_sessions))
    if not status.active_sessions and not any(daemon.zero_shot for daemon in predictors):
        return NoActiveSession()
    return None


def find_outage(status: RegistryStatus) -> Outage | None:
    """Return the reason why requests get no predictions, or None if they do."""
    if blocker := find_request_blocker(status):
        return blocker
    if all("predict" in daemon.failing_workers for daemon in status.list_daemons_with_role("predict")):
        return AllPredictorsFailing()
    traffic = status.traffic
    request_lag = traffic.lag_by_topic.get("requests")
    if request_lag and request_lag.wait_seconds >= MAX_LAG_SECONDS and not traffic.response_count:
        return RequestsStalled()
    if traffic.error_count == traffic.response_count > 0:
        return AllRequestsFailed()
    return None


def find_buffer_problems(status: RegistryStatus) -> list[IngestPaused | BufferOverflow]:
    """Return the reasons why training messages do not reach their batches."""
    problems: list[IngestPaused | BufferOverflow] = []
    if status.buffer.paused:
        problems.append(IngestPaused(has_learner=bool(status.list_daemons_with_role("learn"))))
    if status.buffer.overflowed_count:
        problems.append(BufferOverflow(status.buffer.overflowed_count))
    return problems


def find_warnings(status: RegistryStatus) -> Iterator[HealthWarning]:
    """Yield everything other than an outage that needs attention, in display order."""
    yield from dict.fromkeys(
        DaemonFailure(daemon.last_error) for daemon in status.daemons if daemon.last_error
    )
    if buffer_problems := find_buffer_problems(status):
        yield BufferProblems(buffer_problems)
    traffic = status.traffic
    if MAX_ERROR_FRACTION * traffic.response_count < traffic.error_count < traffic.response_count:
        yield HighErrorRate(traffic.error_count / traffic.response_count)
    for topic, lag in traffic.lag_by_topic.items():
        if lag.wait_seconds >= MAX_LAG_SECONDS:
            yield TopicLagging(topic, lag)
    if status.data_loss:
        yield status.data_loss
    if status.held_sessions:
        yield SessionsHeld(status.held_sessions)
    for batch_status in ("failed", "rejected"):
        if batches := [batch for batch in status.batches if batch.status == batch_status]:
            yield BatchesBlocked(batch_status, batches)
    if incomplete_batches := [batch for batch in status.batches if batch.is_held]:
        yield BatchesIncomplete(incomplete_batches)
    has_complete_batch = any(batch.status == "complete" for batch in status.batches)
    if has_complete_batch and not status.list_daemons_with_role("learn"):
        yield NoLearner()


def summarize_accuracy(metrics_by_domain: Mapping[str, LiveMetrics]) -> AccuracyFindings:
    """Collect the alarms of these domains, and average their accuracies, weighted by window size."""
    labeled_count = sum(metrics.window_size for metrics in metrics_by_domain.values())
    correct_count = sum(
        (metrics.accuracy or 0) * metrics.window_size for metrics in metrics_by_domain.values()
    )
    return AccuracyFindings(
        drift_domains=[domain for domain, metrics in metrics_by_domain.items() if metrics.has_drift_alarm],
        novelty_domains=[
            domain for domain, metrics in metrics_by_domain.items() if metrics.has_novelty_alarm
        ],
        labeled_count=labeled_count,
        accuracy=correct_count / labeled_count if labeled_count else None,
    )
