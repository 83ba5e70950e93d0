"""Read-only queries on batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, select

from sprompts.core.names import get_name_key, normalize_name
from sprompts.errors import SpromptsError
from sprompts.storage.batches.dead_letters import OVERFLOWED_COUNT_COLUMN
from sprompts.storage.batches.holds.rules import OVERFLOW_REASON
from sprompts.storage.batches.markers import StoredMarker, read_markers, resolve_batch_options
from sprompts.storage.batches.records import OPEN_STATUSES
from sprompts.storage.registry import Registry
from sprompts.storage.schema import batches
from sprompts.storage.sessions.lineage import UNAPPROVED_STATUSES
from sprompts.storage.timestamps import format_timestamp

UNFINISHED_STATUSES = ("open", "complete", "learning", "failed", *UNAPPROVED_STATUSES)
"""The statuses of a batch whose images are kept: all except `learned` and `discarded`."""

STORED_UNFINISHED_STATUSES = (*UNFINISHED_STATUSES, "incomplete")
"""For SQL conditions: `UNFINISHED_STATUSES`, and the stored status of an open batch that is held."""

type BatchSelector = int | str
"""A batch id, or a batch name or domain that matches exactly one unfinished batch."""

_MAX_ID_DIGITS = 9  # A longer number may exceed the 32-bit range of the id column.
_BATCH_QUERY = select(batches, OVERFLOWED_COUNT_COLUMN).order_by(batches.c.id)


@dataclass(frozen=True)
class BatchInfo:
    """A batch as `batches list` shows it."""

    id: int
    domain: str
    name: str | None
    status: str
    sample_count: int
    """The number of distinct valid samples."""
    refused_count: int
    """The number of distinct invalid samples."""
    overflowed_count: int
    """The number of its messages that a buffer limit sent to the dead letters; 0 unless it is open."""
    expected_count: int | None
    """The count of its last marker, while it is open."""
    missing_count: int
    byte_count: int
    """The size of its images; 0 once they are erased."""
    fresh: bool
    reason: str | None
    """What it waits for, or why it failed or was rejected or held."""
    progress: float | None
    """The completed fraction of training, while its status is `learning`."""
    session_id: int | None
    created_at: float
    is_held: bool = False
    """It is open and has ended, but may be incomplete. `reason` gives the cause and the remedy."""
    normal_class: str | None = None
    """The normal class that its marker names."""

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "domain": self.domain,
            "name": self.name,
            "status": self.status,
            "held": self.is_held,
            "samples": self.sample_count,
            "refused": self.refused_count,
            "overflowed": self.overflowed_count,
            "expected": self.expected_count,
            "missing": self.missing_count,
            "bytes": self.byte_count,
            "fresh": self.fresh,
            "normal": self.normal_class,
            "reason": self.reason,
            "progress": self.progress,
            "session": self.session_id,
            "created": format_timestamp(self.created_at),
        }


def list_batches(registry: Registry, *, include_finished: bool = False) -> list[BatchInfo]:
    """Return the unfinished batches, or all batches if `include_finished`, oldest first."""
    query = (
        _BATCH_QUERY
        if include_finished
        else _BATCH_QUERY.where(batches.c.status.in_(STORED_UNFINISHED_STATUSES))
    )
    with registry.read() as db:
        rows = db.execute(query).all()
        markers_by_batch = read_markers(db)
    return [_build_batch_info(row, markers_by_batch[row.id]) for row in rows]


def get_batch(registry: Registry, selector: BatchSelector) -> BatchInfo:
    """Return the batch that `selector` identifies, or raise `SpromptsError`."""
    with registry.read() as db:
        row = get_batch_row(db, selector)
        return _build_batch_info(row, read_markers(db)[row.id])


def get_batch_row(
    db: Connection, selector: BatchSelector, statuses: Sequence[str] = STORED_UNFINISHED_STATUSES
) -> Row[Any]:
    """Return the row that `selector` identifies, or raise `SpromptsError` if none or several match.

    An id matches a batch of any status. A name or a domain matches only batches with one of `statuses`.
    """
    text = str(selector)
    may_be_id = text.isdecimal() and len(text) <= _MAX_ID_DIGITS
    if may_be_id and (row := db.execute(_BATCH_QUERY.where(batches.c.id == int(text))).first()):
        return row
    name = normalize_name(text)
    has_domain_or_name = (batches.c.domain_key == get_name_key(name)) | (batches.c.name == name)
    rows = db.execute(_BATCH_QUERY.where(has_domain_or_name, batches.c.status.in_(statuses))).all()
    if not rows:
        public_statuses = " or ".join(status for status in statuses if status != "incomplete")
        qualifier = "" if may_be_id or statuses == STORED_UNFINISHED_STATUSES else f"{public_statuses} "
        raise SpromptsError(f"There is no {qualifier}batch {text}; `sprompts batches list` shows them.")
    if len(rows) > 1:
        batch_ids = ", ".join(str(row.id) for row in rows)
        raise SpromptsError(f"{text} matches the batches {batch_ids}; give one id.")
    return rows[0]


def _build_batch_info(row: Row[Any], markers: Sequence[StoredMarker]) -> BatchInfo:
    expected_count = markers[-1].expected_count if markers else None
    is_open = row.status in OPEN_STATUSES
    options = resolve_batch_options(row, markers)
    return BatchInfo(
        id=row.id,
        domain=row.domain,
        name=row.name or None,
        status="open" if is_open else row.status,
        sample_count=row.sample_count,
        refused_count=row.refused_count,
        overflowed_count=row.overflowed_count if is_open else 0,
        expected_count=expected_count,
        missing_count=max(0, (expected_count or 0) - row.sample_count - row.refused_count),
        byte_count=0 if row.erased else row.byte_count,
        fresh=options.fresh,
        reason=_describe_reason(row),
        progress=row.progress if row.status == "learning" else None,
        session_id=row.session_id,
        created_at=row.created_at,
        is_held=row.status == "incomplete",
        normal_class=options.normal_class,
    )


def _describe_reason(row: Row[Any]) -> str | None:
    if row.status == "incomplete":
        return f"held: {row.reason}"
    if row.status == "open":
        # Completion stores no reason for a named batch without a marker, or while a batch is too small.
        if row.overflowed_count and (row.too_small or not row.reason):
            return OVERFLOW_REASON
        return row.reason or "waiting for its marker"
    return row.reason or ("waiting for a learner" if row.status == "complete" else None)
