"""Stores the markers of open and held batches."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, delete, func, insert, select, update

from sprompts.protocol.training import Marker
from sprompts.storage.schema import batches, markers, samples


class StoredMarker(NamedTuple):
    """A marker that ingest has read, with the id and the end offsets of the topic at that time."""

    id: int
    sent_at: float
    expected_count: int | None
    fresh: bool
    topic_id: str
    end_offsets: Sequence[int]
    normal_class: str | None = None


class BatchOptions(NamedTuple):
    """How a batch is trained. The fields are column keys of `batches`."""

    fresh: bool
    """It is trained without a parent session."""
    normal_class: str | None
    """None keeps that of the parent session."""


def add_marker(
    db: Connection, batch_id: int, marker: Marker, sent_at: float, topic_id: str, end_offsets: Sequence[int]
) -> None:
    """Store `marker` for an open batch, with the topic's current id and `end_offsets`."""
    if marker.batch:
        # A named batch keeps only the marker that was sent last, in whatever order they are read.
        if db.scalar(select(markers.c.id).where(markers.c.batch_id == batch_id, markers.c.sent_at > sent_at)):
            return
        delete_batch_markers(db, batch_id)
    db.execute(
        insert(markers).values(
            batch_id=batch_id,
            sent_at=sent_at,
            expected_count=marker.count,
            fresh=marker.fresh,
            topic_id=topic_id,
            end_offsets=list(end_offsets),
            normal_class=marker.normal,
        )
    )


def read_markers(db: Connection, *conditions: ColumnElement[bool]) -> defaultdict[int, list[StoredMarker]]:
    """Return the markers that match `conditions` by batch id, in the order sent."""
    markers_by_batch = defaultdict(list)
    for row in db.execute(select(markers).where(*conditions).order_by(markers.c.sent_at, markers.c.id)):
        marker = StoredMarker(
            id=row.id,
            sent_at=row.sent_at,
            expected_count=row.expected_count,
            fresh=row.fresh,
            topic_id=row.topic_id,
            end_offsets=row.end_offsets,
            normal_class=row.normal_class,
        )
        markers_by_batch[row.batch_id].append(marker)
    return markers_by_batch


def delete_batch_markers(db: Connection, batch_id: int) -> None:
    db.execute(delete(markers).where(markers.c.batch_id == batch_id))


def delete_markers(db: Connection, stored_markers: Sequence[StoredMarker]) -> None:
    db.execute(delete(markers).where(markers.c.id.in_([marker.id for marker in stored_markers])))


def expedite_markers(db: Connection) -> None:
    """Let each marker whose samples have all arrived stop waiting for ingest to reach its end offsets.

    If a backlog is larger than the buffer, ingest cannot reach them until completed batches free space.
    """
    received_count = (
        select(batches.c.sample_count + batches.c.refused_count)
        .where(batches.c.id == markers.c.batch_id)
        .scalar_subquery()
    )
    for row in db.execute(select(markers).where(markers.c.expected_count <= received_count)).all():
        if row.end_offsets and _count_samples_until(db, row.batch_id, row.sent_at) >= row.expected_count:
            db.execute(update(markers).where(markers.c.id == row.id).values(end_offsets=[]))


def resolve_batch_options(batch: Row[Any], batch_markers: Sequence[StoredMarker]) -> BatchOptions:
    """Return the options that `batch` is trained with if `batch_markers` end it.

    The new marker of a named batch overrides its earlier ones. The markers of an unnamed batch end separate
    uploads, any of which may request `fresh`; the last one that names a normal class decides that.
    """
    sources: Sequence[Any] = batch_markers if batch.name and batch_markers else [batch, *batch_markers]
    normal_classes = [source.normal_class for source in sources if source.normal_class]
    return BatchOptions(
        fresh=any(source.fresh for source in sources),
        normal_class=normal_classes[-1] if normal_classes else None,
    )


def _count_samples_until(db: Connection, batch_id: int, sent_at: float) -> int:
    """Count the batch's distinct samples that were sent at or before `sent_at`."""
    query = select(func.count(samples.c.key.distinct()))
    return db.execute(query.where(samples.c.batch_id == batch_id, samples.c.sent_at <= sent_at)).scalar_one()
