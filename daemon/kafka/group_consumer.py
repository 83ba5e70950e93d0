"""A consumer group member that starts at offsets which the caller chooses, and reports lost messages."""

import heapq
import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from kafka import ConsumerRebalanceListener, TopicPartition
from kafka.errors import LogTruncationError, OffsetOutOfRangeError
from kafka.structs import ConsumerGroupMetadata, OffsetAndMetadata

from sprompts.daemon.kafka.admin import TopicAdmin, is_current_commit
from sprompts.daemon.kafka.consumer import DEFAULT_POLL_TIMEOUT_SECONDS, create_kafka_consumer
from sprompts.daemon.kafka.patches import (
    IdleMode,
    get_consumer_positions,
    is_rejoin_needed,
    request_group_rejoin,
    seek_with_epoch,
    send_next_fetches,
)
from sprompts.daemon.kafka.records import Record
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.protocol.log_position import UNKNOWN_EPOCH, LogPosition
from sprompts.protocol.topic_info import TopicInfo

logger = logging.getLogger(__name__)

TOPIC_CHECK_INTERVAL_SECONDS = 2
JOIN_POLL_TIMEOUT_SECONDS = 0.3
# A consumer is idle after this long without a record, a rebalance or a change of `paused`.
IDLE_AFTER_SECONDS = 5
IDLE_FETCH_WAIT_SECONDS = 5
IDLE_HEARTBEAT_INTERVAL_SECONDS = 4
IDLE_POLL_TIMEOUT_SECONDS = 1
ANNOTATION_SEPARATOR = "|"


class OffsetGap(NamedTuple):
    """The messages between the two offsets are gone from the log, so reading resumes at `resumed_offset`."""

    topic: str
    partition: int
    expected_offset: int
    resumed_offset: int
    resumed_epoch: int = UNKNOWN_EPOCH

    @property
    def is_truncation(self) -> bool:
        """Whether the log lost its tail, so that new messages reuse the offsets from `resumed_offset`."""
        return self.resumed_offset <= self.expected_offset

    @property
    def lost_count(self) -> int | None:
        """The number of expired messages, or None if the partition was truncated at its end."""
        return None if self.is_truncation else self.resumed_offset - self.expected_offset

    @property
    def reason(self) -> str:
        if self.is_truncation:
            return (
                "The partition has lost messages from its end; "
                f"reading continues at offset {self.resumed_offset}."
            )
        return f"{self.lost_count:,} messages expired before they were read."

    def to_event_fields(self) -> dict[str, Any]:
        """Return the fields of the `data.lost` event."""
        return {
            "topic": self.topic,
            "partition": self.partition,
            "offset": self.expected_offset,
            "count": self.lost_count,
            "reason": self.reason,
        }


class PollResult(NamedTuple):
    records: list[Record]
    """Merged by timestamp, and in offset order within each partition."""
    positions: dict[int, int]
    """The next offset of each assigned partition. It also skips transaction markers and aborted records."""
    reassigned: bool = False
    """Whether a rebalance has reset the positions to the start offsets, so that records may be repeated."""


def get_predict_group_id(settings: Settings) -> str:
    """Return the consumer group in which all daemons with the predict role read requests."""
    return f"{settings.topic_prefix}.predict"


class GroupConsumer(ConsumerRebalanceListener):
    """Reads one topic as a member of a consumer group. One thread calls `poll` and `commit_offsets`.

    Attributes:
        is_joining: Whether a rebalance is in progress. While it is, poll again immediately, because
            kafka-python discards a join that completes between two polls.
        group_metadata: The member id and generation of the latest assignment.
        start_annotations: By partition, the annotation that was committed with its start offset.
        leader_epochs: By partition, the highest leader epoch of its position since the latest assignment or
            truncation. A commit can lead the position, and with a lower epoch would look like a truncation.
    """

    def __init__(
        self,
        settings: Settings,
        admin: TopicAdmin,
        topic_info: TopicInfo,
        *,
        group_id: str,
        on_gap: Callable[[OffsetGap], None],
        load_start_positions: Callable[[Collection[int]], Mapping[int, LogPosition]] | None = None,
        poll_timeout_seconds: float = DEFAULT_POLL_TIMEOUT_SECONDS,
        paused_poll_timeout_seconds: float = 0.001,
        allows_duplicates: bool = False,
    ) -> None:
        """Connect and subscribe to the topic.

        Args:
            settings: The brokers and their security options.
            admin: Used to check the topic's id and its range of offsets.
            topic_info: The topic to read.
            group_id: The consumer group to join.
            on_gap: Called from `poll` when a partition's position has expired or has been truncated.
            load_start_positions: Called with the assigned partitions after each rebalance. A partition that
                it omits starts at its earliest offset. The default uses the group's committed offsets.
            poll_timeout_seconds: How long `poll` waits for a record, and the broker holds an empty fetch.
            paused_poll_timeout_seconds: How long `poll(paused=True)` blocks.
            allows_duplicates: Return the records that end an idle period without first checking the topic's
                id. That saves a round trip, but the records of a recreated topic are then read twice.
        """
        self.is_joining = True
        self.group_metadata: ConsumerGroupMetadata | None = None
        self.start_annotations: dict[int, str] = {}
        self.leader_epochs: dict[int, int] = {}
        self._admin = admin
        self._topic_info = topic_info
        self._on_gap = on_gap
        self._load_start_positions = load_start_positions or self._fetch_committed_positions
        self._poll_timeout_seconds = poll_timeout_seconds
        self._paused_poll_timeout_seconds = paused_poll_timeout_seconds
        self._allows_duplicates = allows_duplicates
        # The network thread takes this lock, so it must never be held across a request to the broker.
        self._assignment_lock = threading.Lock()
        self._is_seek_pending = False
        self._last_topic_check_time = time.monotonic()
        self._last_commit: dict[TopicPartition, OffsetAndMetadata] = {}
        self._consumer = create_kafka_consumer(
            settings, group_id=group_id, poll_timeout_seconds=poll_timeout_seconds
        )
        self._idle_mode = IdleMode(
            self._consumer,
            fetch_wait_ms=round(1000 * IDLE_FETCH_WAIT_SECONDS),
            # Three heartbeats per session timeout, so that one may be lost.
            heartbeat_interval_ms=min(
                1000 * IDLE_HEARTBEAT_INTERVAL_SECONDS, self._consumer.config["session_timeout_ms"] // 3
            ),
        )
        self._last_activity_time = time.monotonic()
        self._last_full_poll_time = time.monotonic()
        self._was_paused = False
        self._consumer.subscribe([topic_info.name], listener=self)

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self.is_joining = True
        request_group_rejoin(self._consumer)

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        # This runs on kafka-python's network thread and must not block, so it pauses the partitions at a
        # placeholder offset and leaves the real seek to `poll`. The lock keeps `poll` from seeking or
        # resuming partway through, after which the placeholder would overwrite the real offset.
        with self._assignment_lock:
            self._consumer.pause(*assigned)
            for partition in assigned:
                self._consumer.seek(partition, 0)
            self.group_metadata = self._consumer.group_metadata()
            self._is_seek_pending = True
            self.is_joining = False

    def poll(self, *, paused: bool = False, timeout_seconds: float | None = None) -> PollResult:
        """Return the fetched records. With `paused`, fetch nothing but remain a member of the group.

        `timeout_seconds` replaces the consumer's poll timeout, except during a rebalance.
        """
        now = time.monotonic()
        if self.is_joining or self._is_seek_pending or paused != self._was_paused:
            self._last_activity_time = now
            self._was_paused = paused
        is_idle = now - self._last_activity_time > IDLE_AFTER_SECONDS
        self._idle_mode.set_enabled(is_idle)
        last_change_time = self._idle_mode.metadata_time if is_idle else now - TOPIC_CHECK_INTERVAL_SECONDS
        if self._last_topic_check_time < last_change_time:
            self.check_topic_unchanged()
        try:
            records_by_partition = self._poll_records(paused, timeout_seconds)
        except LogTruncationError as error:
            records_by_partition = {}
            self._resume_after_gaps(error.divergent_offsets)
        except OffsetOutOfRangeError as error:
            records_by_partition = {}
            self._resume_after_gaps(dict.fromkeys(error.args[0]))
        with self._assignment_lock:
            positions = self._get_positions()
            reassigned = self._is_seek_pending
            self._is_seek_pending = False
        if reassigned:
            positions = self._seek_to_start_positions()
            records_by_partition = {}
        # A rebalance in progress has no positions, but commits for the old assignment still need the epochs.
        self.leader_epochs = self.leader_epochs | {
            partition: position.leader_epoch
            for partition, position in positions.items()
            if reassigned or position.leader_epoch >= self.leader_epochs.get(partition, UNKNOWN_EPOCH)
        }
        if records_by_partition:
            self._last_activity_time = time.monotonic()
            if is_idle and not self._allows_duplicates:
                self.check_topic_unchanged()
        records = heapq.merge(*records_by_partition.values(), key=lambda record: record.timestamp)
        offsets = {partition: position.offset for partition, position in positions.items()}
        return PollResult(list(records), offsets, reassigned)

    def check_topic_unchanged(self) -> None:
        """Raise `SpromptsError` if the topic's id or partition count has changed."""
        self._last_topic_check_time = time.monotonic()
        if self._admin.get_topic_info(self._topic_info.name) != self._topic_info:
            raise SpromptsError(f"The topic {self._topic_info.name} was recreated or given more partitions.")

    def commit_offsets(
        self, offsets: Mapping[int, int], annotations: Mapping[int, str] | None = None, *, wait: bool = False
    ) -> None:
        """Commit the next `offsets`, with their `annotations`, of those partitions that are still assigned.

        Without `wait`, the commit is asynchronous and a failure is ignored: it only causes redelivery.
        """
        assignment = self._consumer.assignment()
        entries = {
            partition: entry
            for partition, entry in self.build_commit_entries(offsets, annotations).items()
            if partition in assignment
        }
        if entries and wait:
            self._consumer.commit(entries, timeout_ms=5_000)
        elif entries and entries != self._last_commit:
            self._consumer.commit_async(entries)
        self._last_commit = entries

    def build_commit_entries(
        self, offsets: Mapping[int, int], annotations: Mapping[int, str] | None = None
    ) -> dict[TopicPartition, OffsetAndMetadata]:
        """Convert `offsets` (partition to next offset) to commit entries.

        An entry's metadata is the topic id, followed by the partition's entry in `annotations` if any.
        """
        entries = {}
        for partition, offset in offsets.items():
            metadata = self._topic_info.id
            if annotations and (annotation := annotations.get(partition)):
                metadata += ANNOTATION_SEPARATOR + annotation
            leader_epoch = self.leader_epochs.get(partition, UNKNOWN_EPOCH)
            topic_partition = TopicPartition(self._topic_info.name, partition)
            entries[topic_partition] = OffsetAndMetadata(offset, metadata, leader_epoch)
        return entries

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=3_000)

    def _poll_records(
        self, paused: bool, timeout_override: float | None
    ) -> dict[TopicPartition, list[Record]]:
        timeout_seconds = self._get_poll_timeout(paused, timeout_override)
        # A paused consumer has no fetch whose end would cause the full poll that keeps it in its group.
        is_full_poll_due = time.monotonic() - self._last_full_poll_time > 2 * IDLE_FETCH_WAIT_SECONDS
        if self._idle_mode.is_enabled and not is_full_poll_due:
            fetched_records = self._idle_mode.wait_for_records(timeout_seconds)
            if fetched_records is not None:
                return fetched_records
        self._last_full_poll_time = time.monotonic()
        with self._assignment_lock:
            if not self._is_seek_pending:
                pause_or_resume = self._consumer.pause if paused else self._consumer.resume
                pause_or_resume(*self._consumer.assignment())
        records: dict[TopicPartition, list[Record]] = self._consumer.poll(timeout_ms=1000 * timeout_seconds)
        if sum(map(len, records.values())) > 1:  # A lone record must not wait for this.
            send_next_fetches(self._consumer)
        return records

    def _get_poll_timeout(self, paused: bool, timeout_override: float | None) -> float:
        if self.is_joining or is_rejoin_needed(self._consumer):
            return JOIN_POLL_TIMEOUT_SECONDS
        if timeout_override is not None:
            return timeout_override
        if paused:
            return self._paused_poll_timeout_seconds
        return IDLE_POLL_TIMEOUT_SECONDS if self._idle_mode.is_enabled else self._poll_timeout_seconds

    def _fetch_committed_positions(self, partitions: Collection[int]) -> dict[int, LogPosition]:
        positions = {}
        self.start_annotations = {}
        for partition in partitions:
            topic_partition = TopicPartition(self._topic_info.name, partition)
            commit = self._consumer.committed(topic_partition, metadata=True, timeout_ms=15_000)
            if commit and is_current_commit(commit, self._topic_info):
                positions[partition] = LogPosition(commit.offset, commit.leader_epoch)
                if annotation := (commit.metadata or "").partition(ANNOTATION_SEPARATOR)[2]:
                    self.start_annotations[partition] = annotation
        return positions

    def _get_positions(self) -> dict[int, LogPosition]:
        return {
            topic_partition.partition: LogPosition(position.offset, position.leader_epoch)
            for topic_partition, position in get_consumer_positions(self._consumer).items()
        }

    def _seek_to_start_positions(self) -> dict[int, LogPosition]:
        """Seek each assigned partition, and return the positions.

        The first fetch of a partition validates its position, so one without a leader delays no other.
        """
        self.check_topic_unchanged()
        partitions = [topic_partition.partition for topic_partition in self._consumer.assignment()]
        start_positions = self._load_start_positions(partitions)
        beginning_offsets: Mapping[int, int] = {}
        if not start_positions.keys() >= set(partitions):
            beginning_offsets = self._admin.get_available_beginning_offsets(self._topic_info)
        positions = {
            partition: start_positions.get(partition, LogPosition(beginning_offsets.get(partition, 0)))
            for partition in partitions
        }
        for partition, position in positions.items():
            self._seek_partition(partition, position)
        return positions

    def _resume_after_gaps(self, divergences: Mapping[TopicPartition, OffsetAndMetadata | None]) -> None:
        """Report and pass the gap of each partition whose position the broker has rejected.

        Args:
            divergences: The first offset at which the log differs from what was read, or None if unknown.
        """
        with self._assignment_lock:
            if self._is_seek_pending:
                return
            positions = self._get_positions()
        self.check_topic_unchanged()
        beginning_offsets = self._admin.get_available_beginning_offsets(self._topic_info)
        end_offsets = self._admin.get_available_end_offsets(self._topic_info)
        for (topic, partition), divergence in divergences.items():
            if not (partition in positions and partition in beginning_offsets and partition in end_offsets):
                continue  # The next fetch of this partition fails in the same way.
            offset = positions[partition].offset
            if divergence:
                resumed = LogPosition(divergence.offset, divergence.leader_epoch)
                if resumed.offset >= offset:  # kafka-python can report a truncation twice.
                    continue
            else:
                resumed = LogPosition(min(max(offset, beginning_offsets[partition]), end_offsets[partition]))
            gap = OffsetGap(topic, partition, offset, resumed.offset, resumed.leader_epoch)
            logger.error("%s, partition %d: %s", topic, partition, gap.reason)
            self._on_gap(gap)
            self._seek_partition(partition, resumed)
            if gap.is_truncation:
                self.leader_epochs = self.leader_epochs | {partition: resumed.leader_epoch}

    def _seek_partition(self, partition: int, position: LogPosition) -> None:
        topic_partition = TopicPartition(self._topic_info.name, partition)
        seek_with_epoch(self._consumer, topic_partition, position.offset, position.leader_epoch)
