"""The buffer's limits: which records exceed them, and whether waiting would free space."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import Connection, func, select, update

from sprompts.core.names import get_name_key
from sprompts.protocol.training import TrainingSample
from sprompts.storage.batches.dead_letters import count_overflowed
from sprompts.storage.batches.records import OPEN_STATUSES, IngestRecord
from sprompts.storage.schema import batches, buffer

PAUSE_TIMEOUT_SECONDS = 15
"""A pause that ingest has not recorded again for this long has ended, or its process has exited."""

SLOT_TIMEOUT_SECONDS = 300
"""A batch that has received no message for this long stays open, but frees its slot."""

type OverflowCause = Literal["buffer_full", "too_many_batches"]


class BufferLimits(NamedTuple):
    max_open_batches: int
    """The number of slots of each domain. An open named batch takes one with its first valid sample."""
    max_bytes: int
    use_reserve: bool = False
    """Whether small batches may exceed `max_bytes` while no batch is due to free space."""


class Overflow(NamedTuple):
    """The records that exceed the buffer's limits."""

    causes: Mapping[int, OverflowCause]
    """By the index of the record."""
    draining: bool
    """Some batch is due to be trained or erased, so waiting will free space."""


@dataclass(frozen=True)
class BufferUsage:
    byte_count: int
    open_batch_count: int
    paused: bool
    """Ingest is waiting for buffer space."""
    overflowed_count: int
    """The number of pending dead letters that a buffer limit caused."""

    def to_json(self) -> dict[str, Any]:
        return {
            "bytes": self.byte_count,
            "open_batches": self.open_batch_count,
            "paused": self.paused,
            "overflowed": self.overflowed_count,
        }


@dataclass
class _BatchUsage:
    byte_count: int
    needs_slot: bool


def find_overflow(
    db: Connection, records: Mapping[int, IngestRecord], limits: BufferLimits
) -> Overflow | None:
    """Return the `records` (by index) that exceed `limits` if the others are stored in order, or None.

    Markers and refused samples have nothing to train on, and never overflow.
    """
    total_bytes = db.execute(select(buffer.c.byte_count)).scalar_one()
    may_use_reserve = limits.use_reserve and not _is_draining(db)
    free_slots_by_domain: dict[str, int] = {}
    usage_by_batch: dict[tuple[str, str, int | None], _BatchUsage] = {}
    causes: dict[int, OverflowCause] = {}
    for index, record in records.items():
        sample = record.message
        if record.overflowed or not isinstance(sample, TrainingSample):
            continue
        domain_key = get_name_key(sample.domain)
        batch_key = (domain_key, sample.batch or "", record.held_batch_id)
        if batch_key not in usage_by_batch:
            usage_by_batch[batch_key] = _get_batch_usage(db, *batch_key)
        usage = usage_by_batch[batch_key]
        byte_count = len(sample.image)
        if total_bytes + byte_count > limits.max_bytes and not (
            may_use_reserve
            and fits_in_reserve(usage.byte_count + byte_count, total_bytes + byte_count, limits)
        ):
            causes[index] = "buffer_full"
            continue
        if usage.needs_slot:
            if domain_key not in free_slots_by_domain:
                free_slots_by_domain[domain_key] = limits.max_open_batches - _count_used_slots(db, domain_key)
            if free_slots_by_domain[domain_key] <= 0:
                causes[index] = "too_many_batches"
                continue
            free_slots_by_domain[domain_key] -= 1
            usage.needs_slot = False
        usage.byte_count += byte_count
        total_bytes += byte_count
    return Overflow(causes, _is_draining(db)) if causes else None


def fits_in_reserve(batch_bytes: int, total_bytes: int, limits: BufferLimits) -> bool:
    """Return whether a batch may grow to `batch_bytes` in a full buffer, which then holds `total_bytes`.

    The reserve is as large as `limits.max_bytes`. A batch may be only as large as the part of it that stays
    free, so the batch that filled the buffer gets none of it, and no batch can exhaust it.
    """
    return batch_bytes <= 2 * limits.max_bytes - total_bytes


def add_buffered_bytes(db: Connection, byte_count: int) -> None:
    """Add `byte_count`, which is negative after an erasure, to the buffer's total."""
    if byte_count:
        db.execute(update(buffer).values(byte_count=buffer.c.byte_count + byte_count))


def record_pause(db: Connection, paused: bool) -> None:
    """Record whether ingest is waiting for space. A pause expires after `PAUSE_TIMEOUT_SECONDS`."""
    db.execute(update(buffer).values(paused_at=time.time() if paused else None))


def get_buffer_usage(db: Connection) -> BufferUsage:
    row = db.execute(select(buffer)).one()
    return BufferUsage(
        byte_count=row.byte_count,
        open_batch_count=db.execute(
            select(func.count()).where(batches.c.status.in_(OPEN_STATUSES))
        ).scalar_one(),
        paused=abs(time.time() - (row.paused_at or 0)) < PAUSE_TIMEOUT_SECONDS,
        overflowed_count=count_overflowed(db),
    )


def _get_batch_usage(db: Connection, domain_key: str, name: str, held_batch_id: int | None) -> _BatchUsage:
    is_target = batches.c.status.in_(OPEN_STATUSES if name else ["open"])
    query = select(batches.c.byte_count).where(
        batches.c.domain_key == domain_key,
        batches.c.name == name,
        is_target if held_batch_id is None else batches.c.id == held_batch_id,
    )
    byte_count = db.scalar(query) or 0
    return _BatchUsage(byte_count, needs_slot=bool(name) and not byte_count)


def _count_used_slots(db: Connection, domain_key: str) -> int:
    query = select(func.count()).where(
        batches.c.domain_key == domain_key,
        batches.c.status == "open",
        batches.c.name != "",
        batches.c.sample_count > 0,
        batches.c.last_message_at > time.time() - SLOT_TIMEOUT_SECONDS,
    )
    return db.execute(query).scalar_one()


def _is_draining(db: Connection) -> bool:
    query = select(batches.c.id).where(
        batches.c.status.in_(("complete", "learning", "learned", "discarded")), batches.c.erased.is_(False)
    )
    return db.scalar(query.limit(1)) is not None
