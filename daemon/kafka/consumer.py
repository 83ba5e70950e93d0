"""The consumer configuration, and a consumer that reads a topic without joining a group."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain

from kafka import KafkaConsumer, TopicPartition

from sprompts.daemon.kafka import connection
from sprompts.daemon.kafka.admin import TopicAdmin, list_topic_partitions
from sprompts.daemon.kafka.records import Record
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.topics import MAX_MESSAGE_BYTES

DEFAULT_POLL_TIMEOUT_SECONDS = 0.2
SESSION_TIMEOUT_MS = 15_000
SCAN_IDLE_TIMEOUT_SECONDS = 30


def create_kafka_consumer(
    settings: Settings, *, group_id: str | None, poll_timeout_seconds: float
) -> KafkaConsumer:
    """Create a read-committed consumer that never commits, resets offsets or creates topics by itself.

    The broker holds an empty fetch for `poll_timeout_seconds`.
    """
    return connection.create_client(
        KafkaConsumer,
        settings,
        group_id=group_id,
        enable_auto_commit=False,
        auto_offset_reset="none",
        isolation_level="read_committed",
        allow_auto_create_topics=False,
        metrics_enabled=False,
        metadata_max_age_ms=30_000,
        session_timeout_ms=SESSION_TIMEOUT_MS,
        heartbeat_interval_ms=1_000,
        # A fetch omits the partitions that have buffered records, and so delays busy partitions while it
        # waits on idle ones. Therefore every poll drains the buffer, and every response lists all partitions.
        max_poll_records=1 << 30,
        enable_incremental_fetch_sessions=False,
        fetch_max_wait_ms=round(1000 * poll_timeout_seconds),
        retry_backoff_ms=10,
        # The broker always returns the first message of a fetch, even if it exceeds these limits.
        max_partition_fetch_bytes=2 << 20,
        fetch_max_bytes=MAX_MESSAGE_BYTES,
    )


class TopicConsumer:
    """Reads all partitions of a topic. It joins no group and commits nothing. Not thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._consumer = create_kafka_consumer(
            settings, group_id=None, poll_timeout_seconds=DEFAULT_POLL_TIMEOUT_SECONDS
        )

    def close(self) -> None:
        self._consumer.close()

    def assign_topic(self, admin: TopicAdmin, topic: str, *, from_start: bool = False) -> None:
        """Position the consumer at the end of `topic`, or with `from_start` at its oldest message."""
        topic_info = admin.get_topic_info(topic)
        offsets = admin.get_beginning_offsets(topic_info) if from_start else admin.get_end_offsets(topic_info)
        partitions = list_topic_partitions(topic_info)
        self._consumer.assign(partitions)
        for partition, offset in zip(partitions, offsets, strict=True):
            self._consumer.seek(partition, offset)

    def poll(self) -> list[Record]:
        """Return the fetched records, waiting up to `DEFAULT_POLL_TIMEOUT_SECONDS` for the first."""
        records_by_partition = self._consumer.poll(timeout_ms=1000 * DEFAULT_POLL_TIMEOUT_SECONDS)
        return list(chain.from_iterable(records_by_partition.values()))

    def get_stable_end_offsets(self, topic_info: TopicInfo) -> list[int]:
        """Return each partition's end offset, or the first offset of its oldest open transaction."""
        partitions = list_topic_partitions(topic_info)
        end_offsets = self._consumer.end_offsets(partitions)
        return [end_offsets[partition] for partition in partitions]

    def scan_topic(
        self, admin: TopicAdmin, topic: str, positions: Collection[tuple[int, int]] | None = None
    ) -> Iterator[Record]:
        """Yield the records that `topic` contains now, up to any open transaction.

        Args:
            admin: Supplies the topic's partition count.
            topic: The full name of the topic.
            positions: If given, only the records at these (partition, offset) pairs are read. Those that
                the broker no longer retains are skipped.

        Raises:
            SpromptsError: The broker returned no record for `SCAN_IDLE_TIMEOUT_SECONDS`.
        """
        if positions is not None and not positions:
            return
        requested_offsets = defaultdict(list)
        for partition_index, offset in sorted(positions or ()):
            requested_offsets[partition_index].append(offset)
        topic_info = admin.get_topic_info(topic)
        partitions = list_topic_partitions(topic_info)
        beginning_offsets = self._consumer.beginning_offsets(partitions)
        end_offsets = self.get_stable_end_offsets(topic_info)
        target_offsets: dict[TopicPartition, Sequence[int]] = {}
        for partition, end_offset in zip(partitions, end_offsets, strict=True):
            offsets: Sequence[int] = range(beginning_offsets[partition], end_offset)
            if positions is not None:
                offsets = [offset for offset in requested_offsets[partition.partition] if offset in offsets]
            if offsets:
                target_offsets[partition] = offsets
        if target_offsets:
            yield from self._read_offsets(topic, target_offsets)

    def _read_offsets(
        self, topic: str, target_offsets: dict[TopicPartition, Sequence[int]]
    ) -> Iterator[Record]:
        """Yield the records at the sorted `target_offsets`, and remove each partition that is finished."""
        self._consumer.assign(list(target_offsets))
        self._consumer.resume(*target_offsets)
        for partition, offsets in target_offsets.items():
            self._consumer.seek(partition, offsets[0])
        last_record_time = time.monotonic()
        while target_offsets:
            records = self.poll()
            for record in records:
                offsets = target_offsets.get(TopicPartition(topic, record.partition), ())
                if _find_next_offset(offsets, record.offset) == record.offset:
                    yield record
            if records:
                last_record_time = time.monotonic()
            for partition, offsets in list(target_offsets.items()):
                position = self._consumer.position(partition)
                next_offset = _find_next_offset(offsets, position)
                if next_offset is None:
                    self._consumer.pause(partition)
                    del target_offsets[partition]
                elif next_offset > position:
                    self._consumer.seek(partition, next_offset)
            if target_offsets and time.monotonic() - last_record_time > SCAN_IDLE_TIMEOUT_SECONDS:
                raise SpromptsError(f"Kafka returned no record of {topic} for {SCAN_IDLE_TIMEOUT_SECONDS} s.")


def _find_next_offset(sorted_offsets: Sequence[int], min_offset: int) -> int | None:
    """Return the first of `sorted_offsets` that is at least `min_offset`, or None."""
    index = bisect_left(sorted_offsets, min_offset)
    return sorted_offsets[index] if index < len(sorted_offsets) else None
