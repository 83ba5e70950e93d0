"""Reads the images of a batch for training, and erases them afterwards."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, Subquery, delete, func, select, update

from sprompts.data.lazy_samples import LazySamples
from sprompts.errors import SpromptsError
from sprompts.storage.batches.capacity import add_buffered_bytes
from sprompts.storage.registry import Registry
from sprompts.storage.schema import batches, samples

# The limits of one read, and of one erasing transaction.
CHUNK_ROWS = 500
CHUNK_BYTES = 16 << 20


def select_valid_samples(*conditions: ColumnElement[bool]) -> Subquery:
    """Select the latest valid row of each sample key, among the rows that match `conditions`."""
    recency_rank = func.row_number().over(
        partition_by=samples.c.key, order_by=(samples.c.sent_at.desc(), samples.c.id.desc())
    )
    columns = samples.c["id", "sent_at", "byte_count", "label", "label_key", "group"]
    ranked = (
        select(*columns, recency_rank.label("rank"))
        .where(*conditions, samples.c.label_key.is_not(None))
        .subquery()
    )
    return select(ranked).where(ranked.c.rank == 1).subquery()


class StoredSamples(LazySamples[Any]):
    """The valid samples of a batch, in the order sent. Only one chunk of images is in memory at a time."""

    def __init__(self, registry: Registry, batch_id: int) -> None:
        self._registry = registry
        self._images_by_row_id: dict[int, bytes] = {}
        self._next_sequential_index = 0
        valid = select_valid_samples(samples.c.batch_id == batch_id)
        query = select(*valid.c["id", "byte_count", "label", "group"]).order_by(valid.c.sent_at, valid.c.id)
        with registry.read() as db:
            super().__init__(db.execute(query).all())

    def _read_image(self, index: int) -> bytes:
        row_id = self.items[index].id
        if row_id not in self._images_by_row_id:
            self._load_chunk(start=index % len(self))
        if row_id not in self._images_by_row_id:
            raise SpromptsError("The batch was discarded during training.")
        return self._images_by_row_id[row_id]

    def _load_chunk(self, start: int) -> None:
        # The read-ahead doubles while access is sequential. Random access reads a single image.
        is_sequential = start == self._next_sequential_index
        max_rows = min(CHUNK_ROWS, 2 * len(self._images_by_row_id) + 1) if is_sequential else 1
        row_ids = [row.id for row in _limit_to_chunk_bytes(self.items[start : start + max_rows])]
        self._next_sequential_index = start + len(row_ids)
        with self._registry.read() as db:
            rows = db.execute(select(samples.c.id, samples.c.image).where(samples.c.id.in_(row_ids)))
            self._images_by_row_id = {row.id: row.image for row in rows}


def erase_finished_batches(registry: Registry) -> None:
    """Erase the images of learned and discarded batches. The next call resumes an interrupted erasure.

    A batch is marked as erased only once SQLite's write-ahead log has been truncated as well.
    """
    query = select(batches.c.id).where(
        batches.c.status.in_(("learned", "discarded")), batches.c.erased.is_(False)
    )
    with registry.read() as db:
        batch_ids = db.scalars(query).all()
    for batch_id in batch_ids:
        while _erase_chunk(registry, batch_id):
            pass
    if batch_ids and registry.truncate_wal():
        with registry.write() as db:
            db.execute(update(batches).where(batches.c.id.in_(batch_ids)).values(erased=True))


def _erase_chunk(registry: Registry, batch_id: int) -> int:
    """Delete one chunk of the batch's sample rows, and return their number."""
    # One short transaction per chunk, because ingest and rollbacks wait for the same lock.
    with registry.write() as db:
        query = select(samples.c.id, samples.c.byte_count).where(samples.c.batch_id == batch_id)
        chunk = _limit_to_chunk_bytes(db.execute(query.limit(CHUNK_ROWS)).all())
        add_buffered_bytes(db, -sum(row.byte_count for row in chunk))
        return db.execute(delete(samples).where(samples.c.id.in_([row.id for row in chunk]))).rowcount


def _limit_to_chunk_bytes(rows: Sequence[Row[*tuple[Any, ...]]]) -> Sequence[Row[*tuple[Any, ...]]]:
    """Return the shortest prefix of `rows` whose images total at least `CHUNK_BYTES`, or else all `rows`."""
    total_bytes = 0
    for row_count, row in enumerate(rows, 1):
        total_bytes += row.byte_count
        if total_bytes >= CHUNK_BYTES:
            return rows[:row_count]
    return rows
