"""Reads the facts about an upload that the completion and hold rules need, and moves it between batches."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, batched, takewhile
from typing import Any

from sqlalchemy import Connection, Row, select, update

from sprompts.core import batch_limits
from sprompts.core.names import get_name_key
from sprompts.errors import TooManyClassesError
from sprompts.storage.batches.buffer import recount_batch, update_batch
from sprompts.storage.batches.completion_rules import MARKER_GRACE_SECONDS, SampleRow, count_distinct
from sprompts.storage.batches.holds.rules import EndedUpload
from sprompts.storage.batches.markers import BatchOptions, StoredMarker
from sprompts.storage.schema import batches, markers, samples
from sprompts.storage.sessions.queries import find_active_row

MAX_UPLOAD_PARTS = 100
"""A slow upload is recognized only if completion rules have split it into at most this many batches."""

_IDS_PER_STATEMENT = 500
_IMAGES_PER_READ = 16


def load_samples(db: Connection, batch_id: int) -> list[SampleRow]:
    """Return the sample rows of a batch in the order sent, without their images."""
    query = select(*samples.c[SampleRow._fields]).where(samples.c.batch_id == batch_id)
    return [SampleRow(*row) for row in db.execute(query.order_by(samples.c.sent_at, samples.c.id))]


def move_messages(
    db: Connection,
    rows: Sequence[SampleRow],
    moved_markers: Sequence[StoredMarker],
    *,
    source_id: int,
    target_id: int,
) -> None:
    """Move the sample `rows` and `moved_markers` from the batch `source_id` to the batch `target_id`."""
    for table, items in ((samples, rows), (markers, moved_markers)):
        for ids in batched([item.id for item in items], _IDS_PER_STATEMENT, strict=False):
            db.execute(update(table).where(table.c.id.in_(ids)).values(batch_id=target_id))
    recount_batch(db, source_id)
    recount_batch(db, target_id)


def mark_complete(db: Connection, batch_id: int, options: BatchOptions, *, ended_at: float | None) -> None:
    """Make the batch available for claiming. `ended_at`, or else the present, sets the training order."""
    ended_at = ended_at or time.time()
    update_batch(
        db, batch_id, status="complete", ended_at=ended_at, reason=None, too_small=False, **options._asdict()
    )


def check_minimum_size(
    db: Connection, batch: Row[Any], options: BatchOptions, *, rows: Sequence[SampleRow] | None = None
) -> str | None:
    """Return why the sample `rows` of `batch`, by default all, are too few to train on, or None.

    Unless `options.fresh`, the classes and samples of the domain's active session count toward the minimum.
    """
    rows = load_samples(db, batch.id) if rows is None else rows
    class_counts = Counter(row.label_key for row in select_latest_rows(rows) if row.label_key)
    known_classes = []
    known_sample_count = 0
    normal_class = options.normal_class
    if not options.fresh and (parent := find_active_row(db, batch.domain_key)):
        known_classes += parent.classes
        # Not parsed as `SessionDetails`: one corrupt session must not stop the completion of all batches.
        known_sample_count = parent.details.get("seen", parent.sample_count)
        if normal_class is None and parent.details.get("normal") in parent.classes:
            normal_class = parent.details["normal"]
    if normal_class is not None:
        # A batch that is still queued may add this class. If none does, the learn role fails this batch.
        known_classes.append(normal_class)
    try:
        return batch_limits.check_batch_size(
            class_counts, known_classes, known_sample_count, normal_class=normal_class
        )
    except TooManyClassesError:
        return None  # Complete it anyway: the learn role fails it immediately, with the reason and an event.


def select_latest_rows(rows: Sequence[SampleRow]) -> list[SampleRow]:
    """Return one of `rows` for each key: its latest valid row, or else a refused one."""
    valid_rows = {row.key: row for row in rows if row.label_key}
    return list(({row.key: row for row in rows} | valid_rows).values())


def compute_image_digests(db: Connection, rows: Sequence[SampleRow]) -> Iterator[bytes]:
    """Yield a hash of the image of each valid sample among `rows`."""
    for row_ids in batched([row.id for row in rows if row.label_key], _IMAGES_PER_READ, strict=False):
        for image in db.scalars(select(samples.c.image).where(samples.c.id.in_(row_ids))).all():
            yield hashlib.sha256(image).digest()


def repeats_previous_marker(db: Connection, batch: Row[Any], marker: StoredMarker) -> bool:
    """Return whether `marker` could also have ended the previous batch with the same domain and name."""
    for previous in _list_previous_batches(db, batch, limit=1):
        if (marker.fresh and not previous.fresh) or marker.normal_class not in (None, previous.normal_class):
            return False
        count = previous.sample_count + previous.refused_count
        count = db.scalar(select(markers.c.expected_count).where(markers.c.batch_id == previous.id)) or count
        # Duplicate samples without ids make a batch larger than its marker's count.
        is_recent = 0 <= marker.sent_at - (previous.ended_at or 0) <= MARKER_GRACE_SECONDS
        return marker.expected_count in (None, count) or (is_recent and (marker.expected_count or 0) < count)
    return False


def summarize_upload(
    db: Connection, batch: Row[Any], rows: Sequence[SampleRow], marker: StoredMarker | None, end_at: float
) -> EndedUpload:
    """Summarize the upload that consists of the sample `rows` of `batch`, and its overflow until `end_at`."""
    latest_rows = select_latest_rows(rows)
    class_counts = Counter(row.label_key for row in latest_rows if row.label_key)
    unreadable_counts = Counter(row.label for row in latest_rows if row.label and not row.label_key)
    expected_count = marker.expected_count if marker else None
    missing_count = 0 if expected_count is None else expected_count - len(latest_rows)
    previous_batches = _list_previous_batches(db, batch, limit=MAX_UPLOAD_PARTS)

    # Rules complete the first parts of an upload that pauses for longer than the idle timeout.
    parts = list(takewhile(lambda previous: previous.completed_by_rule, previous_batches))
    part_totals = accumulate(part.sample_count + part.refused_count for part in parts)
    is_remainder = missing_count in part_totals or (bool(parts) and not rows and expected_count is None)
    if is_remainder:
        missing_count = 0
    elif expected_count is not None and missing_count < 0:
        earlier_end_at = (previous_batches[0].ended_at or 0) if previous_batches else 0
        if batch.status == "open":
            earlier_end_at = max(earlier_end_at, batch.ended_at or 0)
        if batch.name or _is_surplus_explained(db, latest_rows, expected_count, earlier_end_at):
            missing_count = 0
    has_late_fresh = False
    if marker and marker.fresh:
        is_repaired = batch.status == "incomplete" and not missing_count
        has_late_fresh = is_remainder or (
            is_repaired and _has_later_batch(db, batch.domain_key, marker.sent_at)
        )
    return EndedUpload(
        valid_count=class_counts.total(),
        refused_count=len(latest_rows) - class_counts.total(),
        missing_count=missing_count,
        lost_class_counts={
            label: count
            for label, count in unreadable_counts.items()
            if count > class_counts[get_name_key(label)]
        },
        has_overflow=batch.overflow_sent_at is not None and batch.overflow_sent_at <= end_at,
        has_unverified_gap=batch.has_gap and expected_count is None,
        has_late_fresh=has_late_fresh,
    )


def _is_surplus_explained(
    db: Connection, rows: Sequence[SampleRow], expected_count: int, earlier_end_at: float
) -> bool:
    """Return whether the `rows` beyond `expected_count` are duplicates, or date from before `earlier_end_at`.

    The latter are replays, or an earlier upload that was too small to train on.
    """
    later_count = count_distinct([row for row in rows if row.sent_at > earlier_end_at])
    tied_count = count_distinct([row for row in rows if row.sent_at == earlier_end_at])
    if later_count <= expected_count <= later_count + tied_count:
        return True
    image_count = len(set(compute_image_digests(db, rows)))
    return image_count <= expected_count <= image_count + sum(not row.label_key for row in rows)


def _list_previous_batches(db: Connection, batch: Row[Any], limit: int) -> Sequence[Row[Any]]:
    """Return the batches before `batch` with the same domain and name, latest first."""
    query = select(batches).where(
        batches.c.domain_key == batch.domain_key, batches.c.name == batch.name, batches.c.id < batch.id
    )
    return db.execute(query.order_by(batches.c.id.desc()).limit(limit)).all()


def _has_later_batch(db: Connection, domain_key: str, ended_at: float) -> bool:
    """Return whether a batch of the domain that ended after `ended_at` has been queued for training."""
    query = select(batches.c.id).where(
        batches.c.domain_key == domain_key,
        batches.c.ended_at > ended_at,
        batches.c.status.in_(("complete", "learning", "learned")),
    )
    return db.scalar(query.limit(1)) is not None
