"""A consumer whose offsets are stored in the registry, in the same transactions as the data that it reads.

After each transaction it also records them in Kafka (`PrefixState`), so that a new or restored registry skips
what has been handled. That record never leads the registry, so a crash between the two writes loses nothing.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace

from sqlalchemy import Connection

from sprompts.daemon.kafka.admin import TopicAdmin, open_topic_admin
from sprompts.daemon.kafka.group_consumer import GroupConsumer, OffsetGap, PollResult
from sprompts.daemon.kafka.prefix_state import PrefixState
from sprompts.daemon.runtime.skipped_ranges import SkippedRanges, plan_start
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.protocol.log_position import LogPosition
from sprompts.protocol.topic_info import TopicInfo
from sprompts.storage.offsets import (
    get_next_offsets,
    get_stored_positions,
    raise_leader_epochs,
    register_topic,
    set_position,
    set_replay_state,
)
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry

logger = logging.getLogger(__name__)

# Longer than the default, because every empty fetch and poll takes CPU time from the backbone.
POLL_TIMEOUT_SECONDS = 1
PAUSED_POLL_TIMEOUT_SECONDS = 0.5
READ_AHEAD_TIMEOUT_SECONDS = 0.05
IDLE_OFFSET_CHECK_INTERVAL_SECONDS = 30
"""How often polls that return nothing new check whether the registry was restored."""

type MissedCallback = Callable[[Connection, TopicInfo, OffsetGap | None], None]


class _GapDeferredError(Exception):
    """Leaves a partition at its expired position, so that a later fetch reports the gap again."""


class SqlOffsetConsumer:
    """Starts at the registry's offsets after each rebalance, unless another registry has read further.

    It records what it skips as a `data.skipped` event, and any gap in the log as a `data.lost` event. The
    caller advances the stored offsets in the transaction that stores the records, and then calls
    `report_offsets`. Create one with `open_sql_offset_consumer`.

    Attributes:
        admin: The admin client of this consumer, which its thread may also use.
        topic_info: The topic's name, id and partition count when the consumer was created.
    """

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        admin: TopicAdmin,
        topic: str,
        *,
        purpose: str,
        on_assigned: Callable[[], None],
        on_missed: MissedCallback | None,
    ) -> None:
        self.admin = admin
        self.topic_info = admin.get_topic_info(topic)
        self._registry = registry
        self._on_assigned = on_assigned
        self._on_missed = on_missed
        self._prefix_state = PrefixState(admin, settings.topic_prefix)
        # These are keyed by the assigned partitions.
        self._skipped_ranges: dict[int, SkippedRanges] = {}
        self._stored_offsets: dict[int, int] = {}
        self._stored_epochs: dict[int, int] = {}
        self._handled_positions: dict[int, LogPosition] = {}
        self._checked_positions: Mapping[int, int] = {}
        self._next_offset_check_time = 0.0
        self._is_caller_holding_records = False
        self._is_gap_deferred = False
        if register_topic(registry, self.topic_info, on_recreated=self._report_missed):
            logger.warning("The topic %s was recreated; reading it from its beginning.", topic)
        if settings.replay:
            self._request_replay()
        self._consumer = GroupConsumer(
            settings,
            admin,
            self.topic_info,
            group_id=f"{settings.topic_prefix}.{purpose}.{registry.uuid}",
            on_gap=self._record_gap,
            load_start_positions=self._load_start_positions,
            poll_timeout_seconds=POLL_TIMEOUT_SECONDS,
            paused_poll_timeout_seconds=PAUSED_POLL_TIMEOUT_SECONDS,
        )

    @property
    def is_joining(self) -> bool:
        """Whether a rebalance is in progress, during which the caller must poll again without delay."""
        return self._consumer.is_joining

    def poll(self, *, paused: bool = False, read_ahead: bool = False) -> PollResult:
        """Return the fetched records. Unless an argument is set, the caller has stored all earlier ones.

        Args:
            paused: Fetch nothing, but remain a member of the group.
            read_ahead: Wait only `READ_AHEAD_TIMEOUT_SECONDS` for a record. Nothing is read while a gap is
                unrecorded, since its partition would otherwise stall for as long as another has a backlog.

        Raises:
            SpromptsError: The topic was recreated or the registry restored, so the consumer must be closed.
        """
        if read_ahead and self._is_gap_deferred:
            return PollResult([], dict(self._checked_positions))
        self._is_caller_holding_records = paused or read_ahead
        timeout_seconds = READ_AHEAD_TIMEOUT_SECONDS if read_ahead else None
        try:
            result = self._consumer.poll(paused=paused, timeout_seconds=timeout_seconds)
        except _GapDeferredError:
            return PollResult([], dict(self._checked_positions))
        if result.reassigned:
            self._is_gap_deferred = False
            self._on_assigned()
        if result.records:
            self._consumer.check_topic_unchanged()
        if (
            result.records
            or result.positions != self._checked_positions
            or time.monotonic() >= self._next_offset_check_time
        ):
            with self._registry.read() as db:
                self.check_stored_offsets(db)
            self._checked_positions = result.positions
            self._next_offset_check_time = time.monotonic() + IDLE_OFFSET_CHECK_INTERVAL_SECONDS
        self._store_leader_epochs(result.positions)
        replays = {
            partition: skipped for partition, skipped in self._skipped_ranges.items() if skipped.replay_end
        }
        if not replays:
            return result
        records = [
            record
            for record in result.records
            if record.partition not in replays or replays[record.partition].should_read(record.offset)
        ]
        return result._replace(records=records)

    def check_stored_offsets(self, db: Connection) -> None:
        """Raise `SpromptsError` if a stored offset has gone back, since storing more would hide that."""
        self._check_next_offsets(get_next_offsets(db, self.topic_info))

    def has_stored_offsets(self, offsets: Mapping[int, int]) -> bool:
        """Return whether the registry had reached `offsets` at the last `record_handled_positions`."""
        return all(self._stored_offsets.get(partition, -1) >= offset for partition, offset in offsets.items())

    def check_topic_unchanged(self) -> None:
        """Raise `SpromptsError` if the topic's id or partition count has changed."""
        self._consumer.check_topic_unchanged()

    def report_offsets(self, offsets: Mapping[int, int]) -> None:
        """Record the registry's offsets as handled, and commit `offsets` for Kafka's lag tools."""
        self.record_handled_positions()
        self._consumer.commit_offsets(offsets)

    def record_handled_positions(self) -> None:
        """Copy the registry's positions to Kafka where they have changed, and wait for the broker."""
        with self._registry.read() as db:
            stored_positions = get_stored_positions(db, self.topic_info)
        self._check_next_offsets(
            {index: row.position.offset for index, row in stored_positions.items() if row.position}
        )
        changed_positions = {}
        for partition, skipped in self._skipped_ranges.items():
            if position := stored_positions[partition].position:
                self._stored_offsets[partition] = position.offset
                handled = skipped.get_handled_position(position)
                if handled != self._handled_positions.get(partition):
                    changed_positions[partition] = handled
        self._set_handled_positions(changed_positions)

    def close(self) -> None:
        self._consumer.close()

    def _check_next_offsets(self, next_offsets: Mapping[int, int | None]) -> None:
        if any((next_offsets.get(index) or 0) < offset for index, offset in self._stored_offsets.items()):
            raise SpromptsError(
                f"The registry's offsets of {self.topic_info.name} went back, as after a restore; restarting."
            )

    def _request_replay(self) -> None:
        """Mark every partition, so that each ingester replays its own after this consumer has joined."""
        with self._registry.write() as db:
            for partition, stored in get_stored_positions(db, self.topic_info).items():
                skipped = replace(SkippedRanges.from_json(stored.replay_state), is_replay_requested=True)
                set_replay_state(db, self.topic_info, partition, skipped.to_json())

    def _load_start_positions(self, partitions: Collection[int]) -> dict[int, LogPosition]:
        # Kafka is read before SQL, so another ingester's last transaction cannot look like a skip.
        self._handled_positions = self._prefix_state.get_handled_positions(self.topic_info)
        beginning_offsets = self.admin.get_available_beginning_offsets(self.topic_info)
        plans = {}
        with self._registry.write() as db:
            stored_positions = get_stored_positions(db, self.topic_info)
            for partition in partitions:
                stored, replay_state = stored_positions[partition]
                plan = plan_start(
                    stored or LogPosition(beginning_offsets.get(partition, 0)),
                    SkippedRanges.from_json(replay_state),
                    self._handled_positions.get(partition),
                )
                if plan.position != stored:
                    set_position(db, self.topic_info, partition, plan.position)
                set_replay_state(db, self.topic_info, partition, plan.skipped.to_json())
                plans[partition] = plan
            if skipped_count := sum(len(plan.newly_skipped) for plan in plans.values()):
                self._report_skipped(db, skipped_count)
        self._skipped_ranges = {partition: plan.skipped for partition, plan in plans.items()}
        self._stored_offsets = {partition: plan.position.offset for partition, plan in plans.items()}
        self._stored_epochs = {partition: plan.position.leader_epoch for partition, plan in plans.items()}
        self.record_handled_positions()
        replayed = [plan.skipped.ranges for plan in plans.values() if plan.skipped.replay_end]
        if replay_count := sum(len(offsets) for ranges in replayed for offsets in ranges):
            logger.info("Replaying %d skipped message(s) of %s.", replay_count, self.topic_info.name)
        return {partition: plan.position for partition, plan in plans.items()}

    def _report_skipped(self, db: Connection, count: int) -> None:
        topic = self.topic_info.name
        reason = (
            f"{count:,} message(s) of {topic} were skipped, because another registry, or this one before a "
            "restore, has handled them. To read them anyway, restart with `sprompts serve --replay`."
        )
        logger.warning("%s", reason)
        add_event(db, "data.skipped", topic=topic, count=count, reason=reason)
        self._report_missed(db)

    def _report_missed(self, db: Connection, gap: OffsetGap | None = None) -> None:
        if self._on_missed:
            self._on_missed(db, self.topic_info, gap)

    def _store_leader_epochs(self, partitions: Collection[int]) -> None:
        """Store new epochs before their records. A stored epoch that lags would look like a truncation."""
        new_epochs = {
            partition: epoch
            for partition in partitions
            if (epoch := self._consumer.leader_epochs[partition]) > self._stored_epochs.get(partition, epoch)
        }
        if new_epochs:
            with self._registry.write() as db:
                self.check_stored_offsets(db)
                raise_leader_epochs(db, self.topic_info, new_epochs)
            self._stored_epochs |= new_epochs

    def _record_gap(self, gap: OffsetGap) -> None:
        self._is_gap_deferred = self._is_caller_holding_records and not gap.is_truncation
        if self._is_gap_deferred:
            raise _GapDeferredError  # With the offset past the gap, the held records would count as stored.
        partition = gap.partition
        position = LogPosition(gap.resumed_offset, gap.resumed_epoch)
        skipped = self._skipped_ranges[partition]
        stored_offset = self._stored_offsets[partition]
        if gap.is_truncation:
            skipped = skipped.truncate(gap.resumed_offset)
            position = position._replace(offset=min(stored_offset, gap.resumed_offset))
            # Kafka's record goes back first, so that it does not lead the registry after a crash.
            self._set_handled_positions({partition: skipped.get_handled_position(position)})
        with self._registry.write() as db:
            self.check_stored_offsets(db)
            set_position(db, self.topic_info, partition, position)
            set_replay_state(db, self.topic_info, partition, skipped.to_json())
            add_event(db, "data.lost", **gap.to_event_fields())
            self._report_missed(db, gap)
        if gap.is_truncation and (self._is_caller_holding_records or stored_offset < gap.expected_offset):
            # Storing the records and positions that the caller holds would pass over the new tail.
            raise SpromptsError(
                f"The topic {gap.topic} was truncated while records were unstored; restarting."
            )
        self._skipped_ranges[partition] = skipped
        self._stored_offsets[partition] = position.offset
        self._stored_epochs[partition] = position.leader_epoch

    def _set_handled_positions(self, positions: Mapping[int, LogPosition]) -> None:
        if positions:
            self._prefix_state.set_handled_positions(self.topic_info, positions)
            self._handled_positions |= positions


@contextmanager
def open_sql_offset_consumer(
    settings: Settings,
    registry: Registry,
    topic: str,
    *,
    purpose: str,
    on_assigned: Callable[[], None],
    on_missed: MissedCallback | None = None,
) -> Iterator[SqlOffsetConsumer]:
    """Create any missing topics and yield a consumer. A `KafkaError` in the block becomes a `SpromptsError`.

    Args:
        settings: The brokers, the topic prefix and `replay`.
        registry: Stores the offsets.
        topic: The full name of the topic to read.
        purpose: The middle part of the group id, such as "ingest".
        on_assigned: Called from `poll` after each rebalance.
        on_missed: Called in the transaction that passes lost or skipped messages, with their gap if it
            is one range of one partition.
    """
    with open_topic_admin(settings) as admin:
        admin.ensure_topics(admin.topics)
        consumer = SqlOffsetConsumer(
            settings, registry, admin, topic, purpose=purpose, on_assigned=on_assigned, on_missed=on_missed
        )
        with closing(consumer):
            yield consumer
