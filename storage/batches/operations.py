"""The operator's actions on a batch: complete, retry and discard. Each returns the updated batch."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, update

from sprompts.core.names import normalize_name
from sprompts.errors import SpromptsError
from sprompts.storage.batches.buffer import insert_batch, update_batch
from sprompts.storage.batches.dead_letters import assign_overflow, delete_overflow, detach_overflow
from sprompts.storage.batches.holds.rules import OVERFLOW_REASON
from sprompts.storage.batches.markers import (
    BatchOptions,
    delete_batch_markers,
    read_markers,
    resolve_batch_options,
)
from sprompts.storage.batches.queries import (
    STORED_UNFINISHED_STATUSES,
    BatchInfo,
    BatchSelector,
    get_batch,
    get_batch_row,
)
from sprompts.storage.batches.records import OPEN_STATUSES
from sprompts.storage.batches.samples import erase_finished_batches
from sprompts.storage.batches.uploads import check_minimum_size, mark_complete
from sprompts.storage.registry import Registry
from sprompts.storage.schema import batches, markers
from sprompts.storage.sessions.admission import reject_if_held
from sprompts.storage.sessions.lineage import UNAPPROVED_STATUSES


def complete_batch(
    registry: Registry, selector: BatchSelector, *, fresh: bool = False, normal: str | None = None
) -> BatchInfo:
    """Complete an open batch as it is, even if it is held, unless it is too small.

    The overflow of a held batch becomes another held batch, which completes once it has been replayed.
    With `fresh`, it is trained without a parent session even if no marker requested that. `normal` replaces
    the normal class that a marker named, and empty text removes it.
    """
    with registry.write() as db:
        batch = _require_batch(db, selector, OPEN_STATUSES, action="completed")
        batch_markers = read_markers(db, markers.c.batch_id == batch.id)[batch.id]
        requested = resolve_batch_options(batch, batch_markers)
        options = BatchOptions(
            fresh or requested.fresh, _override_normal_class(requested.normal_class, normal)
        )
        if too_small_reason := check_minimum_size(db, batch, options):
            raise SpromptsError(f"Batch {batch.id} stays open: {too_small_reason.rstrip('.')}.")
        is_held = batch.status == "incomplete"
        mark_complete(db, batch.id, options, ended_at=None)
        update_batch(db, batch.id, completed_by_rule=not batch_markers and not is_held)
        delete_batch_markers(db, batch.id)
        if is_held and batch.overflowed_count:
            remainder_id = insert_batch(
                db, batch.domain, batch.name, status="incomplete", reason=OVERFLOW_REASON
            )
            assign_overflow(db, batch, remainder_id)
        else:
            detach_overflow(db, batch)
    return get_batch(registry, batch.id)


def retry_batch(registry: Registry, selector: BatchSelector, *, normal: str | None = None) -> BatchInfo:
    """Queue a failed, rejected or held batch for training again. `normal` is as in `complete_batch`."""
    with registry.write() as db:
        batch = _require_batch(db, selector, ("failed", *UNAPPROVED_STATUSES), action="retried")
        reject_if_held(db, batch.session_id, batch_id=batch.id, batch_action="retried")
        normal_class = _override_normal_class(batch.normal_class, normal)
        update_batch(db, batch.id, status="complete", attempt_count=0, reason=None, normal_class=normal_class)
    return get_batch(registry, batch.id)


def discard_batch(registry: Registry, selector: BatchSelector) -> BatchInfo:
    """Erase an unfinished batch without training on it. A worker that is training on it loses its lease."""
    with registry.write() as db:
        batch = _require_batch(db, selector, STORED_UNFINISHED_STATUSES, action="discarded")
        reject_if_held(db, batch.session_id, batch_id=batch.id, batch_action="discarded")
        statement = update(batches).where(batches.c.id == batch.id)
        db.execute(statement.values(status="discarded", lease_id=None, reason=None))
        delete_batch_markers(db, batch.id)
        if batch.status in OPEN_STATUSES:
            delete_overflow(db, batch)
    erase_finished_batches(registry)
    return get_batch(registry, batch.id)


def _override_normal_class(normal_class: str | None, override: str | None) -> str | None:
    if override is None:
        return normal_class
    return normalize_name(override) if override else None


def _require_batch(
    db: Connection, selector: BatchSelector, statuses: Sequence[str], *, action: str
) -> Row[Any]:
    """Return the selected batch if it has one of `statuses`. `action` completes "it cannot be ..."."""
    batch = get_batch_row(db, selector, statuses)
    if batch.status not in statuses:
        status = "open" if batch.status in OPEN_STATUSES else batch.status
        raise SpromptsError(f"Batch {batch.id} is {status}, so it cannot be {action}.")
    return batch
