"""Queries for recent changes, events and sessions. Their results stay small however old the registry is."""

import time
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, func, select

from sprompts.storage.schema import events, history, sessions
from sprompts.storage.timestamps import format_timestamp

DATA_LOSS_WINDOW_SECONDS = 86_400

_SESSION_OUTLINES = select(
    *sessions.c["id", "domain", "status", "parent_id", "sample_count", "reason", "created_at"]
)


@dataclass(frozen=True)
class SessionChange:
    """An entry of the session history."""

    time: float
    action: str
    session_id: int
    actor: str
    reason: str | None
    domain: str

    def to_json(self) -> dict[str, Any]:
        return {
            "time": format_timestamp(self.time),
            "action": self.action,
            "session": self.session_id,
            "actor": self.actor,
            "reason": self.reason,
            "domain": self.domain,
        }


@dataclass(frozen=True)
class DataLoss:
    """A `data.lost` event."""

    topic: str
    reason: str


@dataclass(frozen=True)
class SessionOutline:
    """A session without its classes, which may number thousands."""

    id: int
    domain: str
    status: str
    parent_id: int | None
    sample_count: int
    reason: str | None
    created_at: float

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "domain": self.domain,
            "status": self.status,
            "parent": self.parent_id,
            "samples": self.sample_count,
            "reason": self.reason,
            "created": format_timestamp(self.created_at),
        }


def find_last_change(db: Connection) -> SessionChange | None:
    """Return the latest change to any session. Exporting and pruning are not changes."""
    query = (
        select(*history.c["time", "action", "session_id", "actor", "reason"], sessions.c.domain)
        .join_from(history, sessions)
        .where(history.c.action.not_in(("export", "prune")))
        .order_by(history.c.id.desc())
        .limit(1)
    )
    row = db.execute(query).first()
    if row is None:
        return None
    return SessionChange(row.time, row.action, row.session_id, row.actor, row.reason, row.domain)


def find_recent_data_loss(db: Connection) -> DataLoss | None:
    """Return the latest loss of messages within DATA_LOSS_WINDOW_SECONDS."""
    query = (
        select(events.c.body)
        .where(events.c.time > time.time() - DATA_LOSS_WINDOW_SECONDS)
        .where(events.c.body["type"].as_string() == "data.lost")
        .order_by(events.c.id.desc())
        .limit(1)
    )
    body = db.scalar(query)
    return None if body is None else DataLoss(body["topic"], body["reason"])


def list_latest_events(db: Connection, limit: int) -> list[dict[str, Any]]:
    """Return the published JSON of the latest `limit` events, newest first."""
    return list(db.scalars(select(events.c.body).order_by(events.c.id.desc()).limit(limit)))


def list_latest_sessions(db: Connection, limit: int) -> list[SessionOutline]:
    """Return the latest `limit` sessions of any status, oldest first."""
    rows = db.execute(_SESSION_OUTLINES.order_by(sessions.c.id.desc()).limit(limit)).all()
    return [SessionOutline(*row) for row in reversed(rows)]


def list_held_sessions(db: Connection) -> list[SessionOutline]:
    """Return the sessions that wait for approval, oldest first."""
    query = _SESSION_OUTLINES.where(sessions.c.status == "held").order_by(sessions.c.id)
    return [SessionOutline(*row) for row in db.execute(query)]


def count_sessions_by_status(db: Connection) -> dict[str, int]:
    query = select(sessions.c.status, func.count()).group_by(sessions.c.status)
    return {row[0]: row[1] for row in db.execute(query)}
