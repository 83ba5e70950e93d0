"""Read-only queries on sessions. `revisions` changes which sessions are active."""

import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, literal, select

from sprompts.core import batch_limits
from sprompts.core.names import get_name_key, normalize_name
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.errors import CorruptSessionError, SpromptsError
from sprompts.storage.registry import Registry
from sprompts.storage.schema import batches, sessions, tensors
from sprompts.storage.sessions.columns import CLASSES_COLUMN, IS_PRUNED_COLUMN, SESSION_COLUMNS
from sprompts.storage.sessions.lineage import SessionGraph, SessionNode
from sprompts.storage.timestamps import format_timestamp

CHECKSUMS_KEY = "crc32"
"""The key in the `details` column that holds the checksums of the serving tensors and of the statistics."""

AUTO_PRUNE_KEY = "auto_prune"
"""The key in the `details` column that allows pruning by `rollback_depth`. Older versions did not set it."""

_SUMMARY_QUERY: Select[*tuple[Any, ...]] = select(
    *sessions.c["id", "domain", "status", "sample_count", "parent_id", "created_at", "reason"],
    CLASSES_COLUMN,
    IS_PRUNED_COLUMN,
)


@dataclass(frozen=True)
class SessionSummary:
    """A stored session as `sessions list` shows it."""

    id: int
    domain: str
    status: str
    sample_count: int
    classes: tuple[str, ...]
    parent_id: int | None
    created_at: float
    reason: str | None
    """Why it was rejected, held, rolled back or deleted."""
    is_pruned: bool
    """Its tensors have been freed, so it cannot be activated or exported."""

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "domain": self.domain,
            "status": self.status,
            "samples": self.sample_count,
            "classes": list(self.classes),
            "parent": self.parent_id,
            "created": format_timestamp(self.created_at),
            "reason": self.reason,
            "pruned": self.is_pruned,
        }


@dataclass(frozen=True)
class SessionInfo(SessionSummary):
    """A stored session as `sessions show` shows it."""

    batch_id: int | None
    details: Mapping[str, Any]
    """The stored JSON of its `SessionDetails`, unparsed so that it is shown even if corrupt or deleted."""

    def to_json(self) -> dict[str, Any]:
        return {
            **super().to_json(),
            "normal": self.details.get("normal"),
            "batch": self.batch_id,
            "details": dict(self.details),
        }


class ParentSession(NamedTuple):
    """The session from which a domain's next session is trained."""

    id: int
    session: Session


def list_sessions(registry: Registry, status: str | None = None) -> list[SessionSummary]:
    """Return all sessions, or those with the given `status`, oldest first."""
    query = _SUMMARY_QUERY if status is None else _SUMMARY_QUERY.where(sessions.c.status == status)
    with registry.read() as db:
        return [_build_summary(row) for row in db.execute(query.order_by(sessions.c.id))]


def get_session(registry: Registry, session_id: int) -> SessionInfo:
    """Return the description of a session, or raise `SpromptsError` if it does not exist."""
    with registry.read() as db:
        row = get_session_row(db, session_id)
        batch_id = db.scalar(select(batches.c.id).where(batches.c.session_id == session_id))
    return SessionInfo(
        **vars(_build_summary(row)), batch_id=batch_id, details=_strip_storage_keys(row.details)
    )


def get_session_row(db: Connection, session_id: int) -> Row[*tuple[Any, ...]]:
    """Return the row of a user-supplied `session_id`, or raise `SpromptsError`."""
    # An id outside the 32-bit range of the column would cause a database error.
    if abs(session_id) < 2**31:
        row = db.execute(
            select(*SESSION_COLUMNS, IS_PRUNED_COLUMN).where(sessions.c.id == session_id)
        ).first()
        if row is not None:
            return row
    raise SpromptsError(f"There is no session {session_id}.")


def find_active_row(db: Connection, domain_key: str) -> Row[Any] | None:
    """Return the row of the domain's active session, if it has one."""
    query = select(*SESSION_COLUMNS).where(sessions.c.domain_key == domain_key, sessions.c.status == "active")
    return db.execute(query).first()


def find_active_id(db: Connection, domain_key: str) -> int | None:
    """Return the id of the domain's active session, if it has one."""
    query = select(sessions.c.id).where(sessions.c.domain_key == domain_key, sessions.c.status == "active")
    return db.scalar(query)


def read_session_graph(db: Connection) -> SessionGraph:
    query = select(
        *sessions.c["id", "domain_key", "status", "parent_id", "activated_revision"], IS_PRUNED_COLUMN
    )
    return {row.id: SessionNode._make(row) for row in db.execute(query)}


def get_domain_spelling(db: Connection, domain: str) -> str:
    """Return `domain` as its first session or batch spells it; normalized if it has neither."""
    for table in (sessions, batches):
        query = select(table.c.domain).where(table.c.domain_key == get_name_key(domain)).order_by(table.c.id)
        if spelling := db.scalar(query.limit(1)):
            return spelling
    return normalize_name(domain)


def load_sessions(registry: Registry, session_ids: Collection[int]) -> dict[int, Session]:
    """Load sessions by id, with their serving tensors but without their statistics."""
    with registry.read() as db:
        return {session_id: load_session(db, session_id, with_statistics=False) for session_id in session_ids}


def load_active_sessions(registry: Registry) -> dict[int, Session]:
    """Load the active sessions by id, without their statistics. Corrupt sessions are skipped."""
    active_sessions = {}
    with registry.read() as db:
        for session_id in db.scalars(select(sessions.c.id).where(sessions.c.status == "active")).all():
            with suppress(CorruptSessionError):
                active_sessions[session_id] = load_session(db, session_id, with_statistics=False)
    return active_sessions


def load_parent(registry: Registry, domain: str) -> ParentSession | None:
    """Load the active session of `domain` with its statistics, if there is one."""
    with registry.read() as db:
        while (session_id := find_active_id(db, get_name_key(domain))) is not None:
            try:
                return ParentSession(session_id, load_session(db, session_id, with_statistics=True))
            except CorruptSessionError:
                # If it was deleted or pruned between the two statements, retry with its replacement.
                if db.scalar(select(sessions.c.status).where(sessions.c.id == session_id)) == "active":
                    raise
        return None


def load_session(db: Connection, session_id: int, *, with_statistics: bool) -> Session:
    """Load a session and verify the checksums of what was read.

    Raises:
        CorruptSessionError: Its tensors are missing or altered, or its details are malformed.
    """
    statistics = tensors.c.statistics if with_statistics else literal(b"")
    query = select(*SESSION_COLUMNS, tensors.c.serving, statistics.label("statistics")).join_from(
        sessions, tensors
    )
    row = db.execute(query.where(sessions.c.id == session_id)).first()
    if row is None:
        raise CorruptSessionError(session_id, "its tensors are missing")
    blobs = [row.serving, row.statistics] if with_statistics else [row.serving]
    if compute_checksums(*blobs) != get_stored_checksums(row.details)[: len(blobs)]:
        raise CorruptSessionError(session_id, "its bytes do not match the stored checksum")
    if not row.classes or not all(isinstance(name, str) for name in row.classes):
        raise CorruptSessionError(session_id, "its class names are malformed")
    return Session(
        domain=row.domain,
        classes=tuple(row.classes),
        sample_count=row.sample_count,
        details=parse_details(row),
        tensors=row.serving,
        statistics=row.statistics,
    )


def parse_details(row: Row[*tuple[Any, ...]]) -> SessionDetails:
    """Parse the `details` column of a session row, or raise `CorruptSessionError`."""
    try:
        return SessionDetails.from_json(_strip_storage_keys(row.details))
    except ValueError as error:
        raise CorruptSessionError(row.id, str(error)) from None


def get_stored_checksums(details: Mapping[str, Any]) -> list[int]:
    """Return the checksums in the `details` column; an empty list if they are missing or malformed."""
    checksums = details.get(CHECKSUMS_KEY)
    return checksums if isinstance(checksums, list) else []


def compute_checksums(*blobs: bytes) -> list[int]:
    return [zlib.crc32(blob) for blob in blobs]


def check_batch_size(
    class_counts: Mapping[str, int], parent: Session | None, normal_class: str | None = None
) -> str | None:
    """Return why `class_counts` (samples by class) cannot be trained from `parent`, or None.

    `normal_class` defaults to that of `parent`.
    """
    if parent is None:
        return batch_limits.check_batch_size(class_counts, normal_class=normal_class)
    return batch_limits.check_batch_size(
        class_counts,
        parent.classes,
        parent.details.total_sample_count,
        normal_class=normal_class or parent.details.normal_class,
    )


def _build_summary(row: Row[*tuple[Any, ...]]) -> SessionSummary:
    return SessionSummary(
        id=row.id,
        domain=row.domain,
        status=row.status,
        sample_count=row.sample_count,
        classes=tuple(row.classes),
        parent_id=row.parent_id,
        created_at=row.created_at,
        reason=row.reason,
        is_pruned=row.is_pruned,
    )


def _strip_storage_keys(details: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in details.items() if key not in (CHECKSUMS_KEY, AUTO_PRUNE_KEY)}
