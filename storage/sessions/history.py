"""The audit log of sessions: who did what to which session, when and why."""

import getpass
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, insert, select

from sprompts.storage.registry import Registry, request_checkpoint
from sprompts.storage.schema import history, sessions
from sprompts.storage.timestamps import format_timestamp


@dataclass(frozen=True)
class HistoryEntry:
    """One action on a session, as `sessions history` shows it."""

    id: int
    time: float
    action: str
    session_id: int | None
    actor: str
    reason: str | None
    revision: int | None
    """The revision that the action created; None if it left the active sessions unchanged."""
    added_ids: tuple[int, ...]
    removed_ids: tuple[int, ...]
    active_ids: tuple[int, ...]
    """The active sessions after the action."""
    domain: str | None

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "time": format_timestamp(self.time),
            "action": self.action,
            "session": self.session_id,
            "actor": self.actor,
            "reason": self.reason,
            "revision": self.revision,
            "added": list(self.added_ids),
            "removed": list(self.removed_ids),
            "in_service": list(self.active_ids),
            "domain": self.domain,
        }


def list_history(registry: Registry) -> list[HistoryEntry]:
    """Return all entries, oldest first."""
    query = select(history, sessions.c.domain).outerjoin(sessions).order_by(history.c.id)
    with registry.read() as db:
        return [
            HistoryEntry(
                id=row.id,
                time=row.time,
                action=row.action,
                session_id=row.session_id,
                actor=row.actor,
                reason=row.reason,
                revision=row.revision,
                added_ids=tuple(row.added_ids),
                removed_ids=tuple(row.removed_ids),
                active_ids=tuple(row.active_ids),
                domain=row.domain,
            )
            for row in db.execute(query)
        ]


def append_entry(
    db: Connection,
    action: str,
    session_id: int | None,
    reason: str | None,
    *,
    active_ids: Sequence[int],
    revision: int | None = None,
    added_ids: Sequence[int] = (),
    removed_ids: Sequence[int] = (),
) -> None:
    """Append an entry with the current time and actor. The parameters are the fields of `HistoryEntry`."""
    request_checkpoint(db)  # A plain copy of the SQLite file then includes the change.
    db.execute(
        insert(history).values(
            time=time.time(),
            action=action,
            session_id=session_id,
            actor=get_actor(),
            reason=reason,
            revision=revision,
            added_ids=added_ids,
            removed_ids=removed_ids,
            active_ids=active_ids,
        )
    )


def get_actor() -> str:
    """Return `user@host` for this process."""
    try:
        user = getpass.getuser()
    except OSError:  # A container may run under a user id that has no name.
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
