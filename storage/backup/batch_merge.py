"""Plans and applies what a restore does to the batches. The target keeps all of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from sprompts.storage.backup.rows import RowValues, insert_rows, read_rows, remove_id
from sprompts.storage.backup.session_plan import assign_ids
from sprompts.storage.batches.dead_letters import find_awaiting_batch_id
from sprompts.storage.batches.queries import STORED_UNFINISHED_STATUSES
from sprompts.storage.batches.records import OPEN_STATUSES
from sprompts.storage.schema import batches, buffer, dead_letters, markers, samples


class BatchState(NamedTuple):
    """The columns of a batch that planning needs."""

    id: int
    domain_key: str
    name: str
    created_at: float
    status: str
    last_message_at: float
    byte_count: int

    @property
    def key(self) -> tuple[str, str, float]:
        """Equal for the same batch in any registry, whatever its id."""
        return self.domain_key, self.name, self.created_at

    @property
    def is_unfinished(self) -> bool:
        return self.status in STORED_UNFINISHED_STATUSES


@dataclass(frozen=True)
class BatchPlan:
    added_id_map: Mapping[int, int]
    """For the batches that the target lacks, the id in the target by id in the backup."""
    replaced_id_map: Mapping[int, int]
    """The same, for those whose version in the backup replaces the target's."""
    excluded_ids: tuple[int, ...]
    """Batches that are unfinished in the backup, and stay discarded."""

    @property
    def copied_id_map(self) -> dict[int, int]:
        return {**self.added_id_map, **self.replaced_id_map}


def read_batch_states(db: Connection) -> dict[int, BatchState]:
    query = select(
        *batches.c["id", "domain_key", "name", "created_at", "status", "last_message_at", "byte_count"]
    )
    return {row.id: BatchState(*row) for row in db.execute(query)}


def plan_batches(
    backup: Mapping[int, BatchState],
    target: Mapping[int, BatchState],
    last_reserved_id: int,
    *,
    is_related: bool,
    include_removed: bool = False,
) -> BatchPlan:
    """Plan to copy the batches that the target lacks, or has only in an earlier state.

    Args:
        last_reserved_id: An added batch whose id is not free gets one above this.
        is_related: The two registries have a common past, so an id has the same meaning in both.
        include_removed: Also copy the batches that the target has discarded.
    """
    target_by_key = {batch.key: batch for batch in target.values()}
    new_ids = []
    replaced_id_map = {}
    excluded_ids = []
    for batch in backup.values():
        current = target_by_key.get(batch.key)
        if current is None and is_related and _is_restarted(batch, target.get(batch.id)):
            current = target[batch.id]
        if current is None:
            if not (is_related and _was_emptied(batch, backup, target_by_key)):
                new_ids.append(batch.id)
        elif current.status == "discarded" and batch.is_unfinished:
            if include_removed:
                replaced_id_map[batch.id] = current.id
            else:
                excluded_ids.append(current.id)
        elif _is_later_state(batch, current):
            replaced_id_map[batch.id] = current.id
    added_id_map = assign_ids(new_ids, target.keys(), last_reserved_id)
    return BatchPlan(added_id_map, replaced_id_map, tuple(sorted(excluded_ids)))


def merge_batches(
    source: Connection, db: Connection, plan: BatchPlan, session_id_map: Mapping[int, int]
) -> None:
    """Apply `plan` with the rows of the backup `source`, and end every lease."""
    id_map = plan.copied_id_map
    for row in read_rows(source, batches):
        if row["id"] in id_map:
            values = row | {"id": id_map[row["id"]], "session_id": session_id_map.get(row["session_id"])}
            _copy_batch(source, db, row["id"], values)
    total_bytes = select(func.coalesce(func.sum(samples.c.byte_count), 0)).scalar_subquery()
    db.execute(update(buffer).values(byte_count=total_bytes))
    # The gate would compare a session in training with sessions that may no longer be active.
    db.execute(
        update(batches)
        .where(batches.c.status == "learning")
        .values(
            status="complete", lease_id=None, lease_expires_at=None, attempt_count=batches.c.attempt_count - 1
        )
    )


def merge_dead_letters(source: Connection, db: Connection, plan: BatchPlan, *, is_related: bool) -> None:
    """Copy the pending dead letters, except those that a related target may have replayed or discarded."""
    known_ids = set(db.scalars(select(dead_letters.c.id)))
    id_map = plan.copied_id_map
    copied_names = {
        (batch.domain_key, batch.name) for batch in read_batch_states(source).values() if batch.id in id_map
    }
    rows = []
    for row in source.execute(select(dead_letters)):
        values = dict(zip(dead_letters.c.keys(), row, strict=True))
        is_awaited = (row.domain_key, row.batch_name) in copied_names
        if (batch_id := find_awaiting_batch_id(source, row)) in id_map:
            is_awaited = True
            values["batch_name"] = row.batch_name.replace(str(batch_id), str(id_map[batch_id]))
        if row.id not in known_ids and (is_awaited or not is_related):
            rows.append(values)
    insert_rows(db, dead_letters, rows)


def _is_restarted(batch: BatchState, current: BatchState | None) -> bool:
    """Return whether `current` is `batch` after more messages have reset its `created_at`."""
    if current is None or not batch.is_unfinished:
        return False
    return (current.domain_key, current.name) == (
        batch.domain_key,
        batch.name,
    ) and current.created_at > batch.created_at


def _was_emptied(
    batch: BatchState,
    backup: Mapping[int, BatchState],
    target_by_key: Mapping[tuple[str, str, float], BatchState],
) -> bool:
    """Return whether the target removed the open `batch`: it had no images, or they joined held batches."""
    if batch.status not in OPEN_STATUSES:
        return False
    joined_byte_count = sum(
        max(target_by_key.get(held.key, held).byte_count - held.byte_count, 0)
        for held in backup.values()
        if held.status == "incomplete" and (held.domain_key, held.name) == (batch.domain_key, batch.name)
    )
    return batch.byte_count <= joined_byte_count


def _is_later_state(batch: BatchState, current: BatchState) -> bool:
    has_grown = batch.last_message_at > current.last_message_at and batch.byte_count > current.byte_count
    return current.is_unfinished and (has_grown or not batch.is_unfinished)


def _copy_batch(source: Connection, db: Connection, source_id: int, values: RowValues) -> None:
    batch_id = values["id"]
    for table in (samples, markers):
        db.execute(delete(table).where(table.c.batch_id == batch_id))
    db.execute(delete(batches).where(batches.c.id == batch_id))
    if values["status"] not in STORED_UNFINISHED_STATUSES:
        db.execute(insert(batches).values(values | {"erased": True}))
        return
    has_same_name = (batches.c.domain_key == values["domain_key"]) & (batches.c.name == values["name"])
    open_id = db.scalar(select(batches.c.id).where(has_same_name, batches.c.status == "open"))
    has_conflict = values["status"] == "open" and open_id is not None
    if has_conflict:
        reason = f"It was open in the backup, and batch {open_id} is open under the same name."
        values = values | {"status": "failed", "reason": reason, "ended_at": values["last_message_at"]}
    db.execute(insert(batches).values(values))
    for table in (samples,) if has_conflict else (samples, markers):
        rows = read_rows(source, table, table.c.batch_id == source_id)
        insert_rows(db, table, (remove_id(row) | {"batch_id": batch_id} for row in rows))
