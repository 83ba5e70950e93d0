"""Holds a batch that may be incomplete, and finds the later messages that repair it.

Messages with a batch name, and replays, join their held batch when they are stored. All others first join the
domain's open unnamed batch.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, select

from sprompts.storage.batches.buffer import update_batch
from sprompts.storage.batches.completion_rules import (
    BatchTimer,
    CompletionRules,
    OpenBatch,
    SampleRow,
    compute_settle_seconds,
    count_distinct,
)
from sprompts.storage.batches.dead_letters import OVERFLOWED_COUNT_COLUMN, delete_overflow
from sprompts.storage.batches.markers import StoredMarker, delete_batch_markers
from sprompts.storage.batches.uploads import compute_image_digests, load_samples, select_latest_rows
from sprompts.storage.outbox import add_event
from sprompts.storage.schema import batches, markers

MAX_DELIVERY_DELAY_SECONDS = 300
"""How long a producer retries a message: the default `message.timeout.ms` of librdkafka."""

MAX_REPAIRABLE_BATCHES = 20
"""Only this many of a domain's latest held unnamed batches are compared with its new messages."""


class Repair(NamedTuple):
    """The messages of an open unnamed batch that belong to a held batch."""

    held_batch_id: int
    samples: Sequence[SampleRow]
    markers: Sequence[StoredMarker] = ()


def hold_batch(db: Connection, batch: Row[Any], reason: str) -> str | None:
    """Hold `batch`. Unless it is held already, add a `batch.held` event and return a log message."""
    update_batch(db, batch.id, status="incomplete", reason=reason, too_small=False)
    if batch.status == "incomplete":
        return None
    row = db.execute(select(batches).where(batches.c.id == batch.id)).one()
    fields = {
        "domain": row.domain,
        "name": row.name or None,
        "samples": row.sample_count,
        "reason": row.reason,
    }
    add_event(db, "batch.held", batch=row.id, **fields)
    return f"Batch {row.id} ({row.domain}) is held: {row.reason}."


def find_repair(
    db: Connection, domain_key: str, batch: OpenBatch, timer: BatchTimer, rules: CompletionRules
) -> Repair | None:
    """Return the messages of the open unnamed `batch` that belong to a held batch with an unmet count."""
    held_batches = _list_held_batches(db, domain_key)
    for held in held_batches:
        missing_count = held.expected_count - held.sample_count - held.refused_count
        if not missing_count:
            continue
        # Messages that were sent before the held batch's marker, and delivered after it.
        start_at = held.marker_sent_at - MAX_DELIVERY_DELAY_SECONDS
        late_samples = [
            sample
            for sample in batch.load_samples()
            if start_at <= sample.sent_at < held.marker_sent_at
            or (sample.sent_at == held.marker_sent_at and missing_count > 0)
        ]
        late_markers = [
            marker for marker in batch.markers if start_at <= marker.sent_at < held.marker_sent_at
        ]
        if late_samples or late_markers:
            return Repair(held.id, late_samples, late_markers)
    if held_batches and _is_missing_part(db, held_batches[-1], batch, timer, rules):
        return Repair(held_batches[-1].id, batch.load_samples())
    return None


def find_resent_batches(
    db: Connection, domain_key: str, rows: Sequence[SampleRow], expected_count: int
) -> Iterator[Row[Any]]:
    """Yield the held unnamed batches that the upload `rows`, with `expected_count`, sends again."""
    candidates = [
        held for held in _list_held_batches(db, domain_key) if held.expected_count == expected_count
    ]
    if not candidates:
        return
    keys = {row.key for row in rows}
    digests = set(compute_image_digests(db, rows))
    for held in candidates:
        held_rows = select_latest_rows(load_samples(db, held.id))
        has_refused_ids = all(row.key in keys for row in held_rows if not row.label_key)
        if held_rows and has_refused_ids and digests.issuperset(compute_image_digests(db, held_rows)):
            yield held


def discard_resent_batch(db: Connection, held: Row[Any], resend_id: int) -> None:
    update_batch(db, held.id, status="discarded", reason=f"it was sent again as batch {resend_id}")
    delete_batch_markers(db, held.id)
    delete_overflow(db, held)


def _is_missing_part(
    db: Connection, held: Row[Any], batch: OpenBatch, timer: BatchTimer, rules: CompletionRules
) -> bool:
    """Return whether `batch` has exactly the samples that `held` lacks, and its producer has stopped."""
    missing_count = held.expected_count - held.sample_count - held.refused_count
    if held.overflowed_count or not 0 < batch.received_count == missing_count:
        return False
    held_samples = load_samples(db, held.id)
    if count_distinct([*held_samples, *batch.load_samples()]) != held.expected_count:
        return False
    if batch.markers:
        is_repeated = all(marker.expected_count == held.expected_count for marker in batch.markers)
        return bool(held_samples) and is_repeated and timer.has_reached_end_offsets(batch.markers[0])
    return timer.is_idle(compute_settle_seconds(rules, held_samples, batch.load_samples()))


def _list_held_batches(db: Connection, domain_key: str) -> Sequence[Row[Any]]:
    """Return the domain's latest held unnamed batches that have a count, oldest first."""
    query = (
        select(
            batches,
            OVERFLOWED_COUNT_COLUMN,
            markers.c.expected_count,
            markers.c.sent_at.label("marker_sent_at"),
        )
        .join_from(batches, markers)
        .where(batches.c.domain_key == domain_key, batches.c.name == "", batches.c.status == "incomplete")
        .where(markers.c.expected_count.is_not(None))
        .order_by(markers.c.sent_at.desc())
    )
    return db.execute(query.limit(MAX_REPAIRABLE_BATCHES)).all()[::-1]
