"""The report behind `sprompts status` and the status page: a registry's status with three assessments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sprompts.daemon.runtime.status_messages import describe_finding, format_count, format_names
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.queries import SessionSummary
from sprompts.storage.status import findings
from sprompts.storage.status.recent import SessionChange
from sprompts.storage.status.snapshot import RegistryStatus, get_status
from sprompts.storage.timestamps import format_timestamp

type Level = Literal["good", "unknown", "warning", "bad"]

_ACTION_PARTICIPLES = {
    "activate": "activated",
    "approve": "approved",
    "delete": "deleted",
    "hold": "held for approval",
    "import": "imported",
    "reject": "rejected",
    "restore": "restored",
    "rollback": "rolled back",
}


@dataclass(frozen=True)
class Assessment:
    """The conclusion about one aspect of the status, and the sentences that support it."""

    level: Level
    headline: str
    details: Sequence[str]

    def to_json(self) -> dict[str, Any]:
        return {"level": self.level, "answer": self.headline, "details": list(self.details)}


@dataclass(frozen=True, kw_only=True)
class StatusReport:
    """A RegistryStatus together with its findings as text."""

    status: RegistryStatus
    health: Assessment
    accuracy: Assessment
    last_change: Assessment
    waiting_reason: str | None
    """Why requests stay on their topic. None if a predictor can consume them."""
    buffer_problem: str | None
    """Why training messages do not reach their batches. None if they do."""

    def to_json(self) -> dict[str, Any]:
        """Return the output of `sprompts status --json`."""
        status = self.status
        data_loss = status.data_loss
        return {
            "verdict": {
                "working": self.health.to_json(),
                "worse": self.accuracy.to_json(),
                "changed": self.last_change.to_json(),
            },
            "registry": status.location,
            "uuid": status.uuid,
            "identity": status.identity.to_json() if status.identity else None,
            "revision": status.revision,
            "sessions": [self._serialize_session(session) for session in status.active_sessions],
            "batches": [batch.to_json() for batch in status.batches],
            "buffer": {**status.buffer.to_json(), "trouble": self.buffer_problem},
            "daemons": [daemon.to_json() for daemon in status.daemons],
            "waiting": self.waiting_reason,
            "traffic": status.traffic.to_json(),
            "change": status.last_change.to_json() if status.last_change else None,
            "lost": f"{data_loss.topic}: {data_loss.reason}" if data_loss else None,
            "held": [session.to_json() for session in status.held_sessions],
            "session_counts": dict(status.session_counts),
        }

    def _serialize_session(self, session: SessionSummary) -> dict[str, Any]:
        metrics = self.status.live_metrics.get(session.id)
        return {**session.to_json(), "live": metrics.to_json() if metrics else None}


def get_status_report(registry: Registry) -> StatusReport:
    """Read the status of `registry` and assess it."""
    status = get_status(registry)
    blocker = findings.find_request_blocker(status)
    buffer_problems = findings.find_buffer_problems(status)
    return StatusReport(
        status=status,
        health=assess_health(status),
        accuracy=assess_accuracy(findings.summarize_accuracy(status.live_metrics_by_domain)),
        last_change=assess_last_change(status.last_change),
        waiting_reason=describe_finding(blocker) if blocker else None,
        buffer_problem=describe_finding(findings.BufferProblems(buffer_problems)) or None,
    )


def assess_health(status: RegistryStatus) -> Assessment:
    """Return the assessment that is shown under "Is it working?"."""
    warnings = [describe_finding(warning) for warning in findings.find_warnings(status)]
    if outage := findings.find_outage(status):
        return Assessment("bad", "No", [describe_finding(outage), *warnings])
    if warnings:
        return Assessment("warning", "Yes, but it needs attention", warnings)
    session_count = len(status.active_sessions)
    sessions = (
        format_count(session_count, "active session") if session_count else "Zero-shot, with no session yet"
    )
    predictions = format_count(status.traffic.prediction_count, "prediction")
    return Assessment("good", "Yes", [f"{sessions}; {predictions} in the last minute."])


def assess_accuracy(summary: findings.AccuracyFindings) -> Assessment:
    """Return the assessment that is shown under "Is it getting worse?"."""
    details = []
    if summary.drift_domains:
        details.append(f"Accuracy has fallen in {format_names(summary.drift_domains)}.")
    if summary.novelty_domains:
        details.append(
            f"Images unlike the training data are routed to {format_names(summary.novelty_domains)}."
        )
    if summary.accuracy is None:
        details.append("The active sessions have no feedback, so accuracy is not measured.")
    else:
        predictions = format_count(summary.labeled_count, "prediction")
        details.append(f"Accuracy is {summary.accuracy:.1%} on the latest {predictions} with feedback.")

    if summary.drift_domains:
        return Assessment("bad", "Yes, it is", details)
    if summary.novelty_domains:
        return Assessment("warning", "It may be", details)
    if summary.accuracy is None:
        return Assessment("unknown", "Not known", details)
    return Assessment("good", "No sign of it", details)


def assess_last_change(change: SessionChange | None) -> Assessment:
    """Return the assessment that is shown under "What changed?"."""
    if change is None:
        return Assessment("unknown", "Nothing yet", ["No session has been learned."])
    participle = _ACTION_PARTICIPLES.get(change.action, "changed")
    date_and_time = format_timestamp(change.time)[:19].replace("T", " ")
    details = [f"At {date_and_time} UTC, by {change.actor}."]
    if change.reason:
        details.append(change.reason)
    return Assessment("unknown", f"Session {change.session_id} ({change.domain}) was {participle}", details)
