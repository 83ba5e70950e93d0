"""Heartbeats: the state that each running daemon periodically writes to the registry."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, insert, select

from sprompts.storage.registry import Registry
from sprompts.storage.schema import heartbeats
from sprompts.storage.timestamps import format_timestamp, get_database_time

HEARTBEAT_INTERVAL_SECONDS = 5
HEARTBEAT_TIMEOUT_SECONDS = 4 * HEARTBEAT_INTERVAL_SECONDS
"""A daemon whose last heartbeat is older than this counts as stopped."""


class Lag(NamedTuple):
    """The unprocessed messages of one topic."""

    message_count: int
    wait_seconds: float
    """How long the oldest of them is known to have waited."""

    def to_json(self) -> dict[str, Any]:
        return {"messages": self.message_count, "seconds": self.wait_seconds}


@dataclass(frozen=True)
class RecentTraffic:
    """The responses of one daemon in the last `duration_seconds`, which is about a minute."""

    duration_seconds: float = 0.0
    response_count: int = 0
    """Predictions and errors together."""
    error_count: int = 0
    latency_sum_seconds: float = 0.0


@dataclass(frozen=True)
class Activity:
    """The part of a heartbeat that comes from the daemon's process metrics."""

    recent_traffic: RecentTraffic = RecentTraffic()
    lag_by_topic: Mapping[str, Lag] = field(default_factory=dict)
    """Keyed by the topic name without its prefix."""
    dead_letter_counts: Mapping[str, int] = field(default_factory=dict)
    """Dead letters written since the daemon started, by kind."""


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    """The state of one daemon process."""

    roles: Sequence[str]
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    http_address: str | None = None
    device: str | None = None
    revision: int | None = None
    """The revision that it serves, if it has the predict role."""
    zero_shot: bool = False
    """Whether it can predict without a session, because the `classes` setting is set."""
    activity: Activity = Activity()
    failing_workers: Sequence[str] = ()
    """The names of the workers that cannot run now. The worker of a role has the name of that role."""
    last_error: str | None = None

    def to_json(self) -> dict[str, Any]:
        traffic = self.activity.recent_traffic
        return {
            "host": self.host,
            "pid": self.pid,
            "roles": list(self.roles),
            "http": self.http_address,
            "device": self.device,
            "revision": self.revision,
            "zero_shot": self.zero_shot,
            "recent": {
                "seconds": traffic.duration_seconds,
                "answers": traffic.response_count,
                "errors": traffic.error_count,
                "waited": traffic.latency_sum_seconds,
            },
            "lag": {topic: lag.to_json() for topic, lag in self.activity.lag_by_topic.items()},
            "dead_letters": dict(self.activity.dead_letter_counts),
            "down": list(self.failing_workers),
            "trouble": self.last_error,
        }


@dataclass(frozen=True, kw_only=True)
class RunningDaemon(Heartbeat):
    """The latest stored heartbeat of a daemon that has not timed out."""

    reported_at: float

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "seen": format_timestamp(self.reported_at)}


def write_heartbeat(registry: Registry, process_id: str, heartbeat: Heartbeat) -> None:
    """Replace the heartbeat of `process_id`, and delete the heartbeats that have timed out."""
    with registry.write() as db:
        now = get_database_time(db)
        db.execute(delete(heartbeats).where((heartbeats.c.id == process_id) | ~_is_current(now)))
        db.execute(insert(heartbeats).values(id=process_id, reported_at=now, report=heartbeat.to_json()))


def delete_heartbeat(registry: Registry, process_id: str) -> None:
    """Mark the daemon `process_id` as stopped, without waiting for its heartbeat to time out."""
    with registry.write() as db:
        db.execute(delete(heartbeats).where(heartbeats.c.id == process_id))


def list_running_daemons(db: Connection) -> list[RunningDaemon]:
    """Return the daemons with a heartbeat in the last HEARTBEAT_TIMEOUT_SECONDS, ordered by process id."""
    query = (
        select(heartbeats.c.report, heartbeats.c.reported_at)
        .where(_is_current(get_database_time(db)))
        .order_by(heartbeats.c.id)
    )
    return [_parse_heartbeat(report, reported_at) for report, reported_at in db.execute(query)]


def _is_current(now: float) -> ColumnElement[bool]:
    # A heartbeat from the future predates a backward step of the clock. A running daemon soon replaces it.
    return heartbeats.c.reported_at.between(now - HEARTBEAT_TIMEOUT_SECONDS, now + HEARTBEAT_TIMEOUT_SECONDS)


def _parse_heartbeat(report: Mapping[str, Any], reported_at: float) -> RunningDaemon:
    activity = Activity(
        recent_traffic=RecentTraffic(
            duration_seconds=report["recent"]["seconds"],
            response_count=report["recent"]["answers"],
            error_count=report["recent"]["errors"],
            latency_sum_seconds=report["recent"]["waited"],
        ),
        lag_by_topic={topic: Lag(lag["messages"], lag["seconds"]) for topic, lag in report["lag"].items()},
        dead_letter_counts=report["dead_letters"],
    )
    return RunningDaemon(
        roles=report["roles"],
        host=report["host"],
        pid=report["pid"],
        http_address=report["http"],
        device=report["device"],
        revision=report["revision"],
        zero_shot=report["zero_shot"],
        activity=activity,
        failing_workers=report["down"],
        last_error=report["trouble"],
        reported_at=reported_at,
    )
