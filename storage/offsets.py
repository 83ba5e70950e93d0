"""Consumer offsets, stored in SQL instead of Kafka so that they commit atomically with the consumed data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, delete, insert, select, update

from sprompts.errors import SpromptsError
from sprompts.protocol.log_position import UNKNOWN_EPOCH, LogPosition
from sprompts.protocol.topic_info import TopicInfo
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry
from sprompts.storage.schema import topic_offsets

MAX_CAUGHT_UP_GAP_SECONDS = 30
"""A longer gap between calls of `record_caught_up` means downtime or lag, and restarts idle timeouts."""


class TimeInterval(NamedTuple):
    """An interval in Unix seconds."""

    start: float
    end: float


@dataclass(frozen=True)
class ReadProgress:
    """How far a topic has been consumed."""

    topic_id: str = ""
    next_offsets: Mapping[int, int] = field(default_factory=dict)
    """By partition; 0 for a partition that has never been read."""
    caught_up: TimeInterval | None = None
    """The latest interval throughout which the consumer was caught up with every partition."""


class StoredPosition(NamedTuple):
    """One partition's row."""

    position: LogPosition | None
    """None if the partition has never been read."""
    replay_state: dict[str, Any] | None
    """The consumer's record of the offsets that it has skipped."""


def register_topic(
    registry: Registry, topic: TopicInfo, on_recreated: Callable[[Connection], None] | None = None
) -> bool:
    """Create an offset row for each partition of `topic` that has none.

    Returns:
        True if the topic was recreated. Its offsets are then reset, a `data.lost` event is added, and
        `on_recreated` is called, all in one transaction.
    """
    has_topic_name = topic_offsets.c.topic == topic.name
    with registry.write() as db:
        rows = db.execute(select(topic_offsets).where(has_topic_name)).all()
        recreated = any(row.topic_id != topic.id for row in rows)
        if recreated:
            db.execute(delete(topic_offsets).where(has_topic_name))
            add_event(db, "data.lost", topic=topic.name, reason="The topic was deleted and created again.")
            if on_recreated:
                on_recreated(db)
        first_new_partition = 0 if recreated else len(rows)
        for partition in range(first_new_partition, topic.partition_count):
            db.execute(insert(topic_offsets).values(topic=topic.name, topic_id=topic.id, partition=partition))
        return recreated


def get_next_offsets(db: Connection, topic: TopicInfo) -> dict[int, int | None]:
    """Return the next offset to read by partition; None for a partition that has never been read.

    Raises:
        SpromptsError: Another process has registered the topic under a different id.
    """
    return {row.partition: row.next_offset for row in _select_rows(db, topic)}


def get_stored_positions(db: Connection, topic: TopicInfo) -> dict[int, StoredPosition]:
    """Like `get_next_offsets`, but with each partition's leader epoch and replay state."""
    stored_positions = {}
    for row in _select_rows(db, topic):
        leader_epoch = UNKNOWN_EPOCH if row.leader_epoch is None else row.leader_epoch
        position = None if row.next_offset is None else LogPosition(row.next_offset, leader_epoch)
        stored_positions[row.partition] = StoredPosition(position, row.replay_state)
    return stored_positions


def get_replay_states(db: Connection, topic_name: str) -> dict[int, dict[str, Any] | None]:
    """Return each partition's replay state; none if the topic is not registered."""
    rows = db.execute(select(topic_offsets).where(topic_offsets.c.topic == topic_name))
    return {row.partition: row.replay_state for row in rows}


def advance_offsets(db: Connection, topic: TopicInfo, next_offsets: Mapping[int, int]) -> None:
    """Store `next_offsets` (partition to next offset) where they exceed the stored offsets.

    Offsets only increase, so a consumer that has not noticed losing its partitions cannot rewind them.
    """
    for partition, offset in next_offsets.items():
        is_lower = topic_offsets.c.next_offset.is_(None) | (topic_offsets.c.next_offset < offset)
        statement = update(topic_offsets).where(_match_partitions(topic, [partition]), is_lower)
        db.execute(statement.values(next_offset=offset))


def raise_leader_epochs(db: Connection, topic: TopicInfo, leader_epochs: Mapping[int, int]) -> None:
    """Store `leader_epochs` (partition to epoch) where they exceed the stored epochs."""
    for partition, epoch in leader_epochs.items():
        is_lower = topic_offsets.c.leader_epoch.is_(None) | (topic_offsets.c.leader_epoch < epoch)
        statement = update(topic_offsets).where(_match_partitions(topic, [partition]), is_lower)
        db.execute(statement.values(leader_epoch=epoch))


def set_position(db: Connection, topic: TopicInfo, partition: int, position: LogPosition) -> None:
    """Set the next offset and its leader epoch, even to lower ones."""
    leader_epoch = None if position.leader_epoch == UNKNOWN_EPOCH else position.leader_epoch
    statement = update(topic_offsets).where(_match_partitions(topic, [partition]))
    db.execute(statement.values(next_offset=position.offset, leader_epoch=leader_epoch))


def set_replay_state(db: Connection, topic: TopicInfo, partition: int, state: Mapping[str, Any]) -> None:
    statement = update(topic_offsets).where(_match_partitions(topic, [partition]))
    db.execute(statement.values(replay_state=state))


def record_caught_up(
    db: Connection, topic: TopicInfo, partitions: Collection[int], timestamp: float, *, resumed: bool
) -> None:
    """Record that every message sent to `partitions` before `timestamp` has been stored.

    This extends each partition's caught-up interval. A new interval starts if `resumed` (the consumer was
    restarted or paused), if the interval ended more than `MAX_CAUGHT_UP_GAP_SECONDS` earlier, or if the
    clock has been set back.
    """
    in_partitions = _match_partitions(topic, partitions)
    interval_end = topic_offsets.c.caught_up_until
    has_gap = interval_end.is_(None) | (interval_end < timestamp - MAX_CAUGHT_UP_GAP_SECONDS)
    is_in_future = (topic_offsets.c.caught_up_since > timestamp) | (
        interval_end > timestamp + MAX_CAUGHT_UP_GAP_SECONDS
    )
    starts_interval = in_partitions if resumed else in_partitions & (has_gap | is_in_future)
    db.execute(update(topic_offsets).where(starts_interval).values(caught_up_since=timestamp))
    db.execute(update(topic_offsets).where(in_partitions).values(caught_up_until=timestamp))


def get_read_progress(db: Connection, topic_name: str) -> ReadProgress:
    """Return the progress on a topic; an empty `ReadProgress` if the topic is not registered."""
    rows = db.execute(select(topic_offsets).where(topic_offsets.c.topic == topic_name)).all()
    if not rows:
        return ReadProgress()
    caught_up = None
    if all(row.caught_up_until is not None for row in rows):
        caught_up = TimeInterval(
            start=max(row.caught_up_since for row in rows), end=min(row.caught_up_until for row in rows)
        )
    next_offsets = {row.partition: row.next_offset or 0 for row in rows}
    return ReadProgress(rows[0].topic_id, next_offsets, caught_up)


def _select_rows(db: Connection, topic: TopicInfo) -> Sequence[Row[Any]]:
    rows = db.execute(select(topic_offsets).where(_match_topic(topic))).all()
    if not rows:
        raise SpromptsError(f"The topic {topic.name} was recreated while it was being read.")
    return rows


def _match_topic(topic: TopicInfo) -> ColumnElement[bool]:
    return (topic_offsets.c.topic == topic.name) & (topic_offsets.c.topic_id == topic.id)


def _match_partitions(topic: TopicInfo, partitions: Collection[int]) -> ColumnElement[bool]:
    return _match_topic(topic) & topic_offsets.c.partition.in_(partitions)
