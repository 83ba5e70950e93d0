"""Stores ingested records in open batches, in one transaction with the training topic's offsets."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Row, case, func, insert, select, update

from sprompts.core.names import get_name_key
from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.training import InvalidSample, Marker, TrainingSample
from sprompts.storage.batches.capacity import BufferLimits, Overflow, add_buffered_bytes, find_overflow
from sprompts.storage.batches.dead_letters import (
    find_awaiting_batch_id,
    find_replayed_rows,
    update_dead_letters,
)
from sprompts.storage.batches.markers import add_marker, delete_batch_markers
from sprompts.storage.batches.records import OPEN_STATUSES, IngestRecord
from sprompts.storage.offsets import advance_offsets, get_next_offsets
from sprompts.storage.registry import Registry
from sprompts.storage.schema import SQLITE_PAGE_PADDING, batches, samples
from sprompts.storage.sessions.admission import reject_if_held
from sprompts.storage.sessions.lineage import UNAPPROVED_STATUSES
from sprompts.storage.sessions.queries import get_domain_spelling


def store_records(
    registry: Registry,
    topic: TopicInfo,
    records: Sequence[IngestRecord],
    next_offsets: Mapping[int, int],
    end_offsets: Sequence[int] = (),
    limits: BufferLimits | None = None,
    check_offsets: Callable[[Connection], None] | None = None,
) -> Overflow | None:
    """Store `records` and advance the stored offsets. Records that were already stored are skipped.

    Args:
        next_offsets: By partition, the offset that follows `records`.
        end_offsets: The topic's current end offsets. A marker in `records` waits until they are reached.
        limits: The buffer's limits; None for no limits.
        check_offsets: Called first in the transaction. It raises if the stored offsets are not the caller's.

    Returns:
        None if all records fit. Otherwise those that do not, in which case only the records before the first
        of them are stored, and the offsets advance only that far.
    """
    with registry.write() as db:
        if check_offsets:
            check_offsets(db)
        new_records = _select_new_records(db, topic, records)
        overflow = find_overflow(db, new_records, limits) if limits else None
        if overflow:
            stop_index = min(overflow.causes)
            new_records = {index: record for index, record in new_records.items() if index < stop_index}
            next_offsets = {record.partition: record.offset + 1 for record in records[:stop_index]}

        byte_count = 0
        for batch_records in _group_by_batch(new_records.values()):
            in_sent_order = sorted(batch_records, key=lambda record: record.sent_at)
            first_message = in_sent_order[0].message
            assert first_message is not None
            if batch_id := in_sent_order[0].held_batch_id:
                update_batch(db, batch_id, last_message_at=time.time())
            else:
                batch_id = get_or_open_batch(db, first_message.domain, first_message.batch)
            byte_count += _add_samples(db, batch_id, batch_records)
            for record in in_sent_order:
                if isinstance(record.message, Marker):
                    add_marker(db, batch_id, record.message, record.sent_at, topic.id, end_offsets)
        add_buffered_bytes(db, byte_count)
        update_dead_letters(db, list(new_records.values()))
        advance_offsets(db, topic, next_offsets)
    return overflow


def get_or_open_batch(db: Connection, domain: str, name: str | None) -> int:
    """Return the id of the open batch with this `domain` and `name`, creating or reopening it if needed."""
    now = time.time()
    domain_key = get_name_key(domain)
    query = select(batches).where(batches.c.domain_key == domain_key, batches.c.name == (name or ""))
    # A held unnamed batch accepts no new messages, because they may belong to the next upload.
    batch = db.execute(query.where(batches.c.status.in_(OPEN_STATUSES if name else ["open"]))).first()
    if batch is None and name:
        # A producer corrects a failed, rejected or held batch by sending more messages under its name.
        is_correctable = batches.c.status.in_(("failed", *UNAPPROVED_STATUSES))
        batch = db.execute(query.where(is_correctable).order_by(batches.c.id)).first()
        if batch is not None:
            reject_if_held(db, batch.session_id, batch_id=batch.id, batch_action="sent again")
    if batch is None:
        return insert_batch(db, domain, name, status="open")
    if batch.status == "incomplete":
        update_batch(db, batch.id, last_message_at=now)
        return batch.id

    values: dict[str, Any] = {
        "status": "open",
        "last_message_at": now,
        "too_small": False,
        "attempt_count": 0,
        "session_id": None,
    }
    if batch.too_small or batch.status != "open":
        values["reason"] = None
    if batch.too_small:
        # Reset its markers and its age. Otherwise they would complete the batch as soon as it reaches the
        # minimum size, in the middle of the next upload.
        delete_batch_markers(db, batch.id)
        values["created_at"] = now
        # The count of the next marker need not include the samples up to this time.
        values["ended_at"] = db.scalar(
            select(func.max(samples.c.sent_at)).where(samples.c.batch_id == batch.id)
        )
    update_batch(db, batch.id, **values)
    return batch.id


def insert_batch(db: Connection, domain: str, name: str | None, **values: Any) -> int:
    """Insert a batch with the column `values`, and return its id."""
    now = time.time()
    statement = insert(batches).values(
        domain=get_domain_spelling(db, domain),
        domain_key=get_name_key(domain),
        name=name or "",
        created_at=now,
        last_message_at=now,
        **values,
    )
    return db.execute(statement.returning(batches.c.id)).scalar_one()


def update_batch(db: Connection, batch_id: int, **values: Any) -> None:
    db.execute(update(batches).where(batches.c.id == batch_id).values(**values))


def recount_batch(db: Connection, batch_id: int) -> None:
    """Recompute the batch's sample, refused and byte counts from its sample rows."""
    query = select(
        func.count(samples.c.key.distinct()),
        func.count(case((samples.c.label_key.is_not(None), samples.c.key)).distinct()),
        func.coalesce(func.sum(samples.c.byte_count), 0),
    )
    received_count, valid_count, byte_count = db.execute(query.where(samples.c.batch_id == batch_id)).one()
    db.execute(
        update(batches)
        .where(batches.c.id == batch_id)
        .values(sample_count=valid_count, refused_count=received_count - valid_count, byte_count=byte_count)
    )


def _select_new_records(
    db: Connection, topic: TopicInfo, records: Sequence[IngestRecord]
) -> dict[int, IngestRecord]:
    """Return `records` by index, except redeliveries and replays of dead letters that are not pending.

    A replayed record gets the partition, offset and timestamp of its original.
    """
    stored_offsets = get_next_offsets(db, topic)
    pending_rows = find_replayed_rows(db, records)
    new_records = {}
    for index, record in enumerate(records):
        if record.offset < (stored_offsets[record.partition] or 0):
            continue
        if not record.replay_of:
            new_records[index] = record
        elif original := pending_rows.pop(record.replay_of, None):
            # An invalid sample was counted as refused the first time, unless it overflowed then.
            already_counted = isinstance(record.message, InvalidSample) and original.domain_key is None
            replay = record._replace(
                partition=original.partition,
                offset=original.offset,
                sent_at=original.sent_at,
                message=None if already_counted else record.message,
            )
            new_records[index] = replay._replace(held_batch_id=_find_held_batch_id(db, replay, original))
    return new_records


def _find_held_batch_id(db: Connection, replay: IngestRecord, dead_letter: Row[Any]) -> int | None:
    """Return the id of the held unnamed batch in which the original of `replay` overflowed or was refused."""
    message = replay.message
    if dead_letter.domain_key is not None or not isinstance(message, TrainingSample) or message.batch:
        return find_awaiting_batch_id(db, dead_letter)
    query = select(batches.c.id).join_from(samples, batches)
    query = query.where(
        samples.c.key == _compute_sample_key(replay, message),
        samples.c.sent_at >= replay.sent_at,
        samples.c.label_key.is_(None),
        batches.c.status == "incomplete",
    )
    return db.scalar(query.order_by(samples.c.sent_at).limit(1))


def _group_by_batch(records: Iterable[IngestRecord]) -> Iterable[list[IngestRecord]]:
    """Group records by domain and batch name, omitting those that overflowed or belong to no batch."""
    groups = defaultdict(list)
    for record in records:
        if record.message and not record.overflowed:
            groups[get_name_key(record.message.domain), record.message.batch, record.held_batch_id].append(
                record
            )
    return groups.values()


def _add_samples(db: Connection, batch_id: int, records: Sequence[IngestRecord]) -> int:
    """Insert the samples among `records` into the batch, and return their total byte count."""
    records_and_rows = [
        (record, _build_sample_row(batch_id, record, record.message))
        for record in records
        if isinstance(record.message, TrainingSample | InvalidSample)
    ]
    if not records_and_rows:
        return 0
    rows = [row for _, row in records_and_rows]
    keys = {row["key"] for row in rows}
    query = select(*samples.c["batch_id", "key", "partition", "sent_at", "label_key"]).order_by(samples.c.id)
    # The batch is filtered in Python. Given that predicate, PostgreSQL estimates that a new batch is small,
    # and scans all of its rows on every call.
    stored_rows = [
        row for row in db.execute(query.where(samples.c.key.in_(keys))) if row.batch_id == batch_id
    ]

    latest_sent_at = {(row.key, row.partition): row.sent_at for row in stored_rows}
    padding = SQLITE_PAGE_PADDING if db.dialect.name == "sqlite" else None
    for record, row in records_and_rows:
        if not record.replay_of:
            # Of samples with the same id, the one with the latest `sent_at` is used. Within a partition the
            # offset order must decide instead of the producer's clock, so `sent_at` is made non-decreasing.
            key_and_partition = (row["key"], row["partition"])
            row["sent_at"] = max(row["sent_at"], latest_sent_at.get(key_and_partition, 0))
            latest_sent_at[key_and_partition] = row["sent_at"]
        row["padding"] = padding if row["image"] else None
    db.execute(insert(samples), rows)

    # The counts are incremented, because `recount_batch` takes time in proportion to the batch size.
    new_keys = keys - {row.key for row in stored_rows}
    stored_valid_keys = {row.key for row in stored_rows if row.label_key}
    new_valid_keys = {row["key"] for row in rows if row["label_key"]} - stored_valid_keys
    byte_count = sum(row["byte_count"] for row in rows)
    db.execute(
        update(batches)
        .where(batches.c.id == batch_id)
        .values(
            sample_count=batches.c.sample_count + len(new_valid_keys),
            refused_count=batches.c.refused_count + (len(new_keys) - len(new_valid_keys)),
            byte_count=batches.c.byte_count + byte_count,
        )
    )
    return byte_count


def _build_sample_row(
    batch_id: int, record: IngestRecord, sample: TrainingSample | InvalidSample
) -> dict[str, Any]:
    row = {
        "batch_id": batch_id,
        "key": _compute_sample_key(record, sample),
        "sent_at": record.sent_at,
        "partition": record.partition,
    }
    if isinstance(sample, InvalidSample):
        return row | {
            "label": record.unreadable_label,
            "label_key": None,
            "byte_count": 0,
            "image": None,
            "group": None,
        }
    return row | {
        "label": sample.label,
        "label_key": get_name_key(sample.label),
        "byte_count": len(sample.image),
        "image": sample.image,
        "group": sample.group,
    }


def _compute_sample_key(record: IngestRecord, sample: TrainingSample | InvalidSample) -> str:
    """Hash the domain, the batch name, and the sample's id or else its position. The result is stored."""
    if sample.id is None:
        identifier = f"at {record.partition} {record.offset} {float(record.sent_at)}"
    else:
        identifier = f"id {sample.id}"
    scoped_identifier = f"{get_name_key(sample.domain)}\n{sample.batch or ''}\n{identifier}"
    return hashlib.blake2b(scoped_identifier.encode(), digest_size=16).hexdigest()
