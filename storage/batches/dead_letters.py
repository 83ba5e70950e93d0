"""Tracks the pending dead letters of the training topic: those that are neither replayed nor expired.

Ingest accepts a replayed message only if its dead letter is pending, so each takes effect at most once.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Text,
    case,
    cast,
    delete,
    exists,
    func,
    insert,
    literal,
    select,
    update,
)

from sprompts.core.names import get_name_key
from sprompts.storage.batches.records import OPEN_STATUSES, IngestRecord
from sprompts.storage.offsets import get_read_progress
from sprompts.storage.registry import Registry
from sprompts.storage.schema import batches, dead_letters, markers, samples

CHUNK_ROWS = 1_000
"""The maximum number of dead letters that one transaction expires."""


_BATCH_ID_PREFIX = "\t"
"""A held unnamed batch shares its empty name with later uploads, so its overflow has this prefix and its id
as `batch_name`. No name contains a control character."""

_OVERFLOW_NAME = case(
    (
        (batches.c.status == "incomplete") & (batches.c.name == ""),
        literal(_BATCH_ID_PREFIX) + cast(batches.c.id, Text),
    ),
    else_=batches.c.name,
)
_IS_OVERFLOW_OF_BATCH = (dead_letters.c.domain_key == batches.c.domain_key) & (
    dead_letters.c.batch_name == _OVERFLOW_NAME
)

OVERFLOWED_COUNT_COLUMN = (
    select(func.count())
    .select_from(dead_letters)
    .where(_IS_OVERFLOW_OF_BATCH)
    .scalar_subquery()
    .label("overflowed_count")
)
"""For a query on `batches`: the number of the batch's messages that overflowed."""

OVERFLOW_SENT_AT_COLUMN = (
    select(func.min(dead_letters.c.sent_at))
    .where(_IS_OVERFLOW_OF_BATCH)
    .scalar_subquery()
    .label("overflow_sent_at")
)
"""For a query on `batches`: when the first of the batch's overflowed messages was sent, or NULL."""


class ReplayState(NamedTuple):
    """How far ingest has read each partition, and the pending dead letters of the messages before that."""

    next_offsets: dict[int, int]
    pending_ids: set[str]


def get_replay_state(registry: Registry, topic_name: str) -> ReplayState:
    with registry.read() as db:
        # The offsets are read first, so a dead letter that is stored between the two reads counts as pending.
        next_offsets = dict(get_read_progress(db, topic_name).next_offsets)
        pending_ids = set(db.scalars(select(dead_letters.c.id)))
    return ReplayState(next_offsets, pending_ids)


def count_overflowed(db: Connection) -> int:
    """Count the pending dead letters that a buffer limit caused."""
    return db.execute(select(func.count()).where(dead_letters.c.domain_key.is_not(None))).scalar_one()


def find_replayed_rows(db: Connection, records: Sequence[IngestRecord]) -> dict[str, Row[Any]]:
    """Return the pending dead letters that `records` replay, by id."""
    replayed_ids = {record.replay_of for record in records if record.replay_of}
    if not replayed_ids:
        return {}
    rows = db.execute(select(dead_letters).where(dead_letters.c.id.in_(replayed_ids)))
    return {row.id: row for row in rows}


def update_dead_letters(db: Connection, records: Sequence[IngestRecord]) -> None:
    """Delete the dead letters that `records` replay, and insert those that were published for `records`."""
    new_rows = [_build_row(record) for record in records if record.dead_letter_id]
    replayed_ids = [record.replay_of for record in records if record.replay_of]
    # The new ids are deleted too: a recreated topic whose messages have no timestamps repeats ids.
    obsolete_ids = replayed_ids + [row["id"] for row in new_rows]
    if obsolete_ids:
        db.execute(delete(dead_letters).where(dead_letters.c.id.in_(obsolete_ids)))
    if new_rows:
        db.execute(insert(dead_letters), new_rows)


def find_awaiting_batch_id(db: Connection, dead_letter: Row[Any]) -> int | None:
    """Return the id of the held unnamed batch that waits for `dead_letter`, if there is one."""
    name = dead_letter.batch_name or ""
    if not name.startswith(_BATCH_ID_PREFIX):
        return None
    query = select(batches.c.id).where(batches.c.id == int(name.removeprefix(_BATCH_ID_PREFIX)))
    return db.scalar(query.where(batches.c.status == "incomplete"))


def assign_overflow(db: Connection, batch: Row[Any], held_batch_id: int, end_at: float = math.inf) -> None:
    """Make `held_batch_id` wait for the overflow of `batch` that was sent at or before `end_at`."""
    name = batch.name or f"{_BATCH_ID_PREFIX}{held_batch_id}"
    statement = update(dead_letters).where(_match_batch(batch), dead_letters.c.sent_at <= end_at)
    db.execute(statement.values(batch_name=name))


def detach_overflow(db: Connection, batch: Row[Any]) -> None:
    """Stop `batch` from waiting for its overflow, which can still be replayed into a later batch."""
    statement = update(dead_letters).where(_match_batch(batch))
    db.execute(statement.values(domain_key=None, batch_name=None))


def delete_overflow(db: Connection, batch: Row[Any]) -> None:
    """Delete the dead letters that `batch` waits for, so no replay restores part of a discarded upload."""
    db.execute(delete(dead_letters).where(_match_batch(batch)))


def expire_dead_letters(registry: Registry, dead_letter_ids: Sequence[str]) -> int:
    """Delete these dead letters and return how many were deleted.

    The overflow of an open batch is kept: the batch still lacks those messages, so it must keep waiting.
    An open batch that consists of refused samples is discarded once none of them can be replayed.
    """
    is_awaited = exists().where(_IS_OVERFLOW_OF_BATCH, batches.c.status.in_(OPEN_STATUSES))
    deleted_count = 0
    for start in range(0, len(dead_letter_ids), CHUNK_ROWS):
        in_chunk = dead_letters.c.id.in_(dead_letter_ids[start : start + CHUNK_ROWS])
        with registry.write() as db:
            deleted_count += db.execute(delete(dead_letters).where(in_chunk, ~is_awaited)).rowcount
    if deleted_count:
        with registry.write() as db:
            _discard_refused_batches(db)
    return deleted_count


def _discard_refused_batches(db: Connection) -> None:
    statement = update(batches).where(
        batches.c.status == "open",
        batches.c.sample_count == 0,
        batches.c.refused_count > 0,
        ~exists().where(markers.c.batch_id == batches.c.id),
        ~exists().where(_IS_OVERFLOW_OF_BATCH),
    )
    oldest_query = select(func.min(dead_letters.c.sent_at)).where(dead_letters.c.domain_key.is_(None))
    if (oldest_sent_at := db.scalar(oldest_query)) is not None:
        may_be_replayed = exists().where(
            samples.c.batch_id == batches.c.id, samples.c.sent_at >= oldest_sent_at
        )
        statement = statement.where(~may_be_replayed)
    db.execute(
        statement.values(status="discarded", reason="it had no valid sample, and its dead letters expired")
    )


def _match_batch(batch: Row[Any]) -> ColumnElement[bool]:
    name = batch.name or (f"{_BATCH_ID_PREFIX}{batch.id}" if batch.status == "incomplete" else "")
    return (dead_letters.c.domain_key == batch.domain_key) & (dead_letters.c.batch_name == name)


def _build_row(record: IngestRecord) -> dict[str, Any]:
    row = {
        "id": record.dead_letter_id,
        "partition": record.partition,
        "offset": record.offset,
        "sent_at": record.sent_at,
    }
    if record.overflowed and (message := record.message):
        name = message.batch or (f"{_BATCH_ID_PREFIX}{record.held_batch_id}" if record.held_batch_id else "")
        return row | {"domain_key": get_name_key(message.domain), "batch_name": name}
    return row | {"domain_key": None, "batch_name": None}
