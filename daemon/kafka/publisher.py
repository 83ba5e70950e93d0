"""A producer that tracks acknowledgments and bounds the number of unacknowledged bytes."""

import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from kafka import KafkaProducer, TopicPartition
from kafka.errors import KafkaError, KafkaTimeoutError, UnknownTopicOrPartitionError
from kafka.future import Future
from kafka.producer.future import FutureProduceResult, FutureRecordMetadata

from sprompts.daemon.kafka import connection
from sprompts.daemon.kafka.oversized import shrink_message
from sprompts.daemon.kafka.partitioner import select_partition
from sprompts.daemon.kafka.patches import (
    append_messages,
    force_close_producer,
    replace_oversized_messages,
    wake_sender,
)
from sprompts.daemon.kafka.records import Record
from sprompts.daemon.settings import Settings
from sprompts.protocol.dead_letter import DeadLetterKind, serialize_dead_letter
from sprompts.protocol.fields import Headers
from sprompts.protocol.topics import Topics

__all__ = ["FRAMING_BYTES", "Publisher", "SendFuture", "estimate_message_bytes"]

MAX_UNACKNOWLEDGED_BYTES = 32 << 20
# An upper bound on the size of a record and its batch, excluding the key, the value and the headers.
FRAMING_BYTES = 256
SHUTDOWN_ACK_TIMEOUT_SECONDS = 4


class BatchFuture(Future):
    """Succeeds once the broker has acknowledged `message_count` messages, and fails if one of them does."""

    def __init__(self, message_count: int) -> None:
        super().__init__()
        self._pending_count = message_count
        self._count_lock = threading.Lock()
        self._completed = threading.Event()

    def track_batch(self, batch_result: FutureProduceResult, message_count: int) -> None:
        """Follow a record batch that contains `message_count` of the messages."""
        batch_result.add_callback(self._record_result, message_count)

    def rebind(self, batch_result: FutureProduceResult, index: int) -> None:
        """kafka-python calls this for each message of a batch that it splits, and never completes that."""
        self.track_batch(batch_result, 1)

    def get(self, timeout: float) -> None:
        """Wait up to `timeout` seconds, and raise unless all messages are acknowledged."""
        if not self._completed.wait(timeout) and not self.is_done:
            raise KafkaTimeoutError(f"{self._pending_count} messages are unacknowledged after {timeout} s")
        if self.exception:
            raise self.exception

    def _record_result(self, message_count: int, result: tuple[int, int, Any]) -> None:
        _, _, get_record_error = result
        with self._count_lock:
            self._pending_count -= message_count
            if self.is_done or (self._pending_count and not get_record_error):
                return
            if get_record_error:
                self.failure(get_record_error(0))
            else:
                self.success(None)
            self._completed.set()


type SendFuture = FutureRecordMetadata | BatchFuture


class Publisher:
    """Sends messages asynchronously. Not thread-safe.

    A failed delivery raises from a later `send`, or from `wait_for_acks`. A response, event or dead letter
    that the broker refuses as too large does not fail: `shrink_message` replaces or skips it.
    """

    def __init__(self, settings: Settings, stopping: threading.Event | None = None, **config: Any) -> None:
        """Connect to the brokers.

        Args:
            settings: The brokers and their security options.
            stopping: Once set, a wait for an acknowledgment fails after `SHUTDOWN_ACK_TIMEOUT_SECONDS`.
            **config: Further keyword arguments for `KafkaProducer`.
        """
        self._stopping = stopping or threading.Event()
        self._producer = connection.create_client(
            KafkaProducer,
            settings,
            allow_auto_create_topics=False,
            metrics_enabled=False,
            batch_size=256 << 10,
            max_request_size=1 << 30,  # The broker enforces each topic's limit.
            max_block_ms=15_000,
            request_timeout_ms=20_000,
            delivery_timeout_ms=60_000,
            **config,
        )
        topics = Topics.from_prefix(settings.topic_prefix)
        output_topics = (topics.predictions, topics.events, topics.dead_letters)
        replace_oversized_messages(self._producer, output_topics, partial(shrink_message, topics))
        self._unacknowledged: deque[tuple[SendFuture, int]] = deque()
        self._unacknowledged_bytes = 0

    def prefetch_metadata(self, *topics: str) -> None:
        """Fetch the partitions of `topics` now, so that the first `send` does not wait for them."""
        for topic in topics:
            self._producer.partitions_for(topic)

    def send(self, topic: str, value: bytes, key: bytes | None = None, headers: Headers = ()) -> SendFuture:
        """Queue a message and return its future. Blocks while over `MAX_UNACKNOWLEDGED_BYTES` are queued."""
        future = self._producer.send(topic, value, key, list(headers))
        self._track_future(future, estimate_message_bytes(len(value), key, headers))
        return future

    def send_batch(self, topic: str, messages: Sequence[tuple[bytes, bytes]]) -> SendFuture:
        """Like `send` for each (key, value) of `messages`, at a fraction of the cost, with one future."""
        future = BatchFuture(len(messages))
        if not messages:
            future.success(None)
            return future
        partition_count = len(self._producer.partitions_for(topic))
        if not partition_count:
            raise UnknownTopicOrPartitionError(f"the topic {topic} has no partitions")
        messages_by_partition = defaultdict(list)
        byte_count = FRAMING_BYTES * len(messages)
        for message in messages:
            key, value = message
            messages_by_partition[select_partition(key, partition_count)].append(message)
            byte_count += len(key) + len(value)
        for partition, partition_messages in messages_by_partition.items():
            append_messages(self._producer, TopicPartition(topic, partition), partition_messages, future)
        wake_sender(self._producer)
        self._track_future(future, byte_count)
        return future

    def send_dead_letter(
        self, topic: str, record: Record, kind: DeadLetterKind, reason: str, max_message_bytes: int
    ) -> SendFuture:
        """Send a dead letter about `record`, with a copy of it if that fits within `max_message_bytes`."""
        max_value_bytes = max_message_bytes - FRAMING_BYTES
        return self.send(topic, serialize_dead_letter(record, kind, reason, max_value_bytes))

    def wait_for_acks(self) -> None:
        """Block until every sent message is acknowledged. Unlike `KafkaProducer.flush`, raise on failure."""
        while self._unacknowledged:
            self._wait_for_oldest_ack()

    def close(self) -> None:
        """Close the producer. Messages that are unacknowledged after one second are dropped."""
        try:
            self._producer.close(timeout=1)
        except KafkaError:
            force_close_producer(self._producer)

    def _track_future(self, future: SendFuture, byte_count: int) -> None:
        self._unacknowledged.append((future, byte_count))
        self._unacknowledged_bytes += byte_count
        while self._unacknowledged and (
            self._unacknowledged_bytes > MAX_UNACKNOWLEDGED_BYTES or self._unacknowledged[0][0].is_done
        ):
            self._wait_for_oldest_ack()

    def _wait_for_oldest_ack(self) -> None:
        future, byte_count = self._unacknowledged.popleft()
        self._unacknowledged_bytes -= byte_count
        while not future.succeeded():  # The producer fails the future after delivery_timeout_ms.
            try:
                future.get(timeout=SHUTDOWN_ACK_TIMEOUT_SECONDS)
            except KafkaTimeoutError:
                if future.is_done or self._stopping.is_set():
                    future.get(timeout=0)


def estimate_message_bytes(value_bytes: int, key: bytes | None, headers: Headers) -> int:
    """Return an upper bound on the size that the broker compares with `max.message.bytes`."""
    header_bytes = sum(len(name) + len(value or b"") for name, value in headers)
    return FRAMING_BYTES + value_bytes + len(key or b"") + header_bytes
