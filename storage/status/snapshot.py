"""Reads the status of a registry: its sessions, batches, buffer and daemons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sprompts.core.identity import ModelIdentity
from sprompts.storage.batches.capacity import BufferUsage, get_buffer_usage
from sprompts.storage.batches.queries import BatchInfo, list_batches
from sprompts.storage.heartbeats import RunningDaemon, list_running_daemons
from sprompts.storage.monitoring.live_metrics import LiveMetrics, load_live_metrics
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.identity import get_identity
from sprompts.storage.sessions.queries import SessionSummary, list_sessions
from sprompts.storage.sessions.revisions import get_current_revision
from sprompts.storage.status import recent
from sprompts.storage.status.recent import DataLoss, SessionChange, SessionOutline
from sprompts.storage.status.traffic import TrafficSummary, summarize_traffic


@dataclass(frozen=True, kw_only=True)
class RegistryStatus:
    """The state of a registry and of the daemons that use it."""

    location: str
    """The database URL without its password."""
    uuid: str
    identity: ModelIdentity | None
    revision: int
    active_sessions: Sequence[SessionSummary]
    live_metrics: Mapping[int, LiveMetrics]
    """By session id, for the active sessions that have made a prediction."""
    batches: Sequence[BatchInfo]
    """The unfinished batches."""
    buffer: BufferUsage
    daemons: Sequence[RunningDaemon]
    traffic: TrafficSummary
    last_change: SessionChange | None
    data_loss: DataLoss | None
    """The latest one within a day."""
    held_sessions: Sequence[SessionOutline]
    session_counts: Mapping[str, int]
    """The number of sessions of each status."""

    @property
    def live_metrics_by_domain(self) -> dict[str, LiveMetrics]:
        return {
            session.domain: self.live_metrics[session.id]
            for session in self.active_sessions
            if session.id in self.live_metrics
        }

    def list_daemons_with_role(self, role: str) -> list[RunningDaemon]:
        return [daemon for daemon in self.daemons if role in daemon.roles]


def get_status(registry: Registry) -> RegistryStatus:
    """Read the status without taking a lock. Its parts may therefore come from different commits."""
    revision = get_current_revision(registry)
    active_sessions = list_sessions(registry, "active")
    identity = get_identity(registry)
    batches = list_batches(registry)
    with registry.read() as db:
        daemons = list_running_daemons(db)
        return RegistryStatus(
            location=registry.location,
            uuid=registry.uuid,
            identity=identity,
            revision=revision.number,
            active_sessions=active_sessions,
            live_metrics=load_live_metrics(db, [session.id for session in active_sessions]),
            batches=batches,
            buffer=get_buffer_usage(db),
            daemons=daemons,
            traffic=summarize_traffic(daemons),
            last_change=recent.find_last_change(db),
            data_loss=recent.find_recent_data_loss(db),
            held_sessions=recent.list_held_sessions(db),
            session_counts=recent.count_sessions_by_status(db),
        )
