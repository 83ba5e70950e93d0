"""Workarounds for defects in kafka-python, and every access to its private attributes outside `failover`.

Review both modules when upgrading the library. Importing this one changes nothing: `install_patches` applies
the process-wide patches, and the other workarounds act on the client that they are given.
"""

import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.consumer.fetcher import ConsumerRecord, Fetcher
from kafka.errors import (
    IllegalStateError,
    KafkaConnectionError,
    KafkaTimeoutError,
    MessageSizeTooLargeError,
    NodeNotReadyError,
    RecordListTooLargeError,
    RetriableError,
)
from kafka.producer.producer_batch import ProducerBatch
from kafka.protocol.frame import KafkaBytes
from kafka.protocol.schemas import StructField
from kafka.record.default_records import DefaultRecordBatch
from kafka.record.memory_records import MemoryRecordsBuilder
from kafka.structs import ConsumerGroupMetadata, OffsetAndMetadata

from sprompts.daemon.kafka.failover import FailoverConnectionManager
from sprompts.daemon.kafka.oversized import Message
from sprompts.daemon.kafka.security import describe_security_error, diagnose_disconnect
from sprompts.daemon.settings import Settings

# Consecutive rejections by a broker that count as a security failure. A broker that is shutting down
# also closes the connection, but only once.
MAX_REJECTIONS = 3
RECEIVE_BYTES = 1 << 20

_original_compile_decoder = StructField.compiled_decode_from
_original_read_record = DefaultRecordBatch._read_msg
_original_append_records = Fetcher._append
_original_read_frame = KafkaBytes.read
_decoder_lock = threading.Lock()


def install_patches() -> None:
    """Patch kafka-python's response decoder and record reader for the whole process. Idempotent."""
    StructField.compiled_decode_from = _compile_decoder_with_lock
    KafkaBytes.read = _read_frame
    KafkaBytes.write = _write_frame
    DefaultRecordBatch._read_msg = _read_record_leniently
    Fetcher._append = _append_records_keeping_epoch


def _compile_decoder_with_lock(*args: Any, **kwargs: Any) -> Any:
    """Serialize decoder compilation, so that several clients can start concurrently in one process.

    kafka-python compiles the decoder of a response type on first use, and mutates shared state while it
    does. Two threads that overlap there cache a broken decoder, and the process never connects again.
    """
    with _decoder_lock:
        return _original_compile_decoder(*args, **kwargs)


def _read_frame(frame: KafkaBytes, byte_count: int | None = None) -> Any:
    """Return the body of a response as a view. kafka-python copies it twice, and it may have 16 MiB."""
    if byte_count is not None:
        return _original_read_frame(frame, byte_count)
    body = memoryview(frame)[frame.tell() :]
    frame.seek(len(frame))
    return body


def _write_frame(frame: KafkaBytes, data: bytes) -> None:
    """Write through a view, because assigning `bytes` to a slice of a `bytearray` copies them twice."""
    start = frame.tell()
    memoryview(frame)[start : start + len(data)] = data
    frame.seek(start + len(data))


def _read_record_leniently(batch: DefaultRecordBatch, *args: Any) -> Any:
    """Read a record even if one of its header names is not UTF-8.

    Brokers accept such a record. kafka-python fails on it at every fetch, which would block the partition
    permanently, and it has no option for this.
    """
    try:
        return _original_read_record(batch, *args)
    except UnicodeDecodeError:
        batch._buffer = _LenientBytes(batch._buffer)
        return _original_read_record(batch, *args)


def _append_records_keeping_epoch(fetcher: Fetcher, drained: Any, fetched: Any, *args: Any) -> Any:
    """Keep the leader epoch of a position when a fetch returns no record.

    kafka-python resets it to -1, after which neither it nor the broker can detect a truncated log.
    """
    state = fetcher._subscriptions.assignment.get(fetched.topic_partition)
    if fetched.leader_epoch < 0 and state and state.position:
        fetched.leader_epoch = state.position.leader_epoch
    return _original_append_records(fetcher, drained, fetched, *args)


class _LenientBytes(bytearray):
    """A buffer whose slices decode invalid UTF-8 to replacement characters."""

    def __getitem__(self, index: Any) -> Any:
        value = super().__getitem__(index)
        return _LenientBytes(value) if isinstance(index, slice) else value

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class DiagnosingConnectionManager(FailoverConnectionManager):
    """Records why bootstrapping fails, which the base class always reports as a timeout.

    It aborts bootstrapping once every bootstrap broker has rejected `MAX_REJECTIONS` connections.

    Attributes:
        rejection_message: A user-facing explanation of the rejections, or None.
    """

    def __init__(self, settings: Settings, net: Any, **options: Any) -> None:
        super().__init__(net, **options)
        self._settings = settings
        self._rejection_counts: Counter[Any] = Counter()
        self._last_errors: dict[Any, BaseException] = {}
        self.rejection_message: str | None = None

    def get_connection(self, node_id: Any, *args: Any, **options: Any) -> Any:
        """Chain the error of a failed connection to the `NodeNotReadyError` raised during its backoff."""
        try:
            return super().get_connection(node_id, *args, **options)
        except NodeNotReadyError as error:
            # `node_id` is None if every broker is in its backoff.
            latest_error = next(reversed(self._last_errors.values()), None)
            cause = latest_error if node_id is None else self._last_errors.get(node_id)
            raise error from cause

    async def _connect(self, node: Any, conn: Any, *, timeout_at: float, **options: Any) -> None:
        self._last_errors.pop(node.node_id, None)
        conn.close_future.add_errback(self._record_failure, node, conn)
        # kafka-python's TLS handshake has no timeout, and would block forever on an unresponsive port.
        timeout_task = self._net.call_at(timeout_at, lambda: conn.close(KafkaTimeoutError("connecting")))
        try:
            await super()._connect(node, conn, timeout_at=timeout_at, **options)
        finally:
            self._net.cancel(timeout_task)

    async def _build_transport(self, node: Any, timeout_at: float | None = None) -> Any:
        transport = await super()._build_transport(node, timeout_at)
        if self.ssl_enabled:
            # TLS writes 16 KiB at a time, and kafka-python copies the remaining data after each write
            # unless it is a memoryview.
            write = transport.write
            transport.write = lambda data: write(memoryview(data))
        transport._sock_recv = partial(_receive_available_bytes, transport)
        return transport

    def _record_failure(self, node: Any, connection: Any, error: BaseException) -> None:
        self._last_errors[node.node_id] = error
        if self.bootstrapped or self.closed:
            return
        message = describe_security_error(self._settings, error)
        was_tcp_connected = connection.parser is not None or "Handshake failed" in str(error)
        if was_tcp_connected and not message:
            received_response = connection.init_future.succeeded()
            message = diagnose_disconnect(self._settings, error, received_response=received_response)
        counts = self._rejection_counts
        counts[node.node_id] = counts[node.node_id] + 1 if message else 0
        if counts[node.node_id] >= MAX_REJECTIONS:
            self.rejection_message = message
        if all(counts[broker.node_id] >= MAX_REJECTIONS for broker in self.cluster.bootstrap_brokers()):
            self._net.call_soon(self.close)


def _receive_available_bytes(transport: Any) -> tuple[bytes, Exception | None]:
    """Return the bytes that have arrived on the socket of `transport`, or else the reason for a disconnect.

    kafka-python reads 4 KiB at a time, and after each read competes for the GIL. It also discards data that
    arrives together with a disconnect, such as a broker's rejection of a login.
    """
    chunks = []
    error = None
    try:
        while chunk := transport._sock.recv(RECEIVE_BYTES):
            chunks.append(chunk)
        error = KafkaConnectionError("socket disconnected")
    except BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError:
        pass
    except Exception as read_error:
        error = KafkaConnectionError(read_error)
    return b"".join(chunks), None if chunks else error  # The next read reports the disconnect again.


def request_group_rejoin(consumer: KafkaConsumer) -> None:
    """Mark the consumer's group membership as needing a rejoin.

    If a rejoin that new metadata triggered outlasts one poll, kafka-python otherwise abandons it, and the
    consumer never fetches again.
    """
    consumer._coordinator.request_rejoin()


def is_rejoin_needed(consumer: KafkaConsumer) -> bool:
    """Return whether the consumer's next poll joins its group again."""
    return bool(consumer._coordinator.need_rejoin())


def clear_cached_nodes(admin_client: KafkaAdminClient) -> None:
    """Make the client look up the controller and group coordinators again. It caches them permanently."""
    admin_client._controller_id = None
    admin_client._manager.cluster._coordinators.clear()


def replace_oversized_messages(
    producer: KafkaProducer, topics: Collection[str], shrink: Callable[[str, Message], Message | None]
) -> None:
    """Make the producer replace each message of `topics` that the broker refuses as too large.

    kafka-python splits a refused batch down to single messages, and then fails the whole producer or
    transaction. A replacement keeps the message's future, partition and sequence number.

    Args:
        producer: Has sent nothing yet.
        topics: On any other topic, the message's future fails with an error that names its size.
        shrink: Called on the sender thread with the topic and the message. If it returns None, the message is
            skipped, and its future succeeds. If it raises `MessageSizeTooLargeError`, the future fails.
    """
    sender = producer._sender
    dispatch_error = sender._dispatch_error

    def dispatch_or_replace(batch: Any, error: Exception, partition_response: Any) -> None:
        is_too_large = isinstance(error, MessageSizeTooLargeError | RecordListTooLargeError)
        if not is_too_large or batch.record_count > 1:
            dispatch_error(batch, error, partition_response)
            return
        topic = batch.topic_partition.topic
        if topic not in topics:
            reason = f"a message of {batch.records.size_in_bytes():,} bytes exceeds the limit of {topic}"
            dispatch_error(batch, type(error)(reason), partition_response)
            return
        [[record]] = batch.records.records()
        try:
            replacement = shrink(topic, Message(record.key, record.value))
        except MessageSizeTooLargeError as limit_error:
            dispatch_error(batch, limit_error, partition_response)
            return
        if replacement:
            builder = MemoryRecordsBuilder(magic=2, compression_type=0, batch_size=0)
            builder.append(record.timestamp, replacement.key, replacement.value, record.headers)
            is_transactional = producer.config["transactional_id"] is not None
            builder.set_producer_state(
                batch.producer_id, batch.producer_epoch, batch.base_sequence, is_transactional
            )
            builder.close()
            batch.records = builder
            dispatch_error(batch, RetriableError("the message was replaced"), partition_response)
        else:
            # A partition has one batch in flight at a time, so no later batch has a sequence number yet.
            producer._transaction_manager.set_sequence_number(batch.topic_partition, batch.base_sequence)
            partition_response.error_code = 0
            sender._complete_batch(batch, partition_response)

    sender._dispatch_error = dispatch_or_replace


def append_messages(
    producer: KafkaProducer, partition: TopicPartition, messages: Sequence[tuple[bytes, bytes]], future: Any
) -> None:
    """Like `KafkaProducer.send` for each (key, value), but with one lock, and one `BatchFuture` for all.

    The caller then calls `wake_sender`.
    """
    accumulator = producer._accumulator
    if producer.config["transactional_id"] is not None:
        producer._transaction_manager.maybe_add_partition_to_transaction(partition)
    timestamp_ms = int(1000 * time.time())
    remaining_index = 0
    with accumulator._tp_lock(partition):
        if accumulator._closed:
            raise IllegalStateError("the producer is closed")
        queue = accumulator._batches[partition]
        while True:
            if queue:  # A batch that is full, or is being retried, accepts no message.
                batch = queue[-1]
                start_index = remaining_index
                append = batch.records.append
                while remaining_index < len(messages) and append(timestamp_ms, *messages[remaining_index]):
                    remaining_index += 1
                if message_count := remaining_index - start_index:
                    batch._record_futures += [future] * message_count  # For `rebind`, if it is split.
                    future.track_batch(batch.produce_future, message_count)
            if remaining_index == len(messages):
                return
            builder = MemoryRecordsBuilder(
                magic=2, compression_type=0, batch_size=producer.config["batch_size"]
            )
            queue.append(ProducerBatch(partition, builder))
            accumulator._incomplete.add(queue[-1])


def wake_sender(producer: KafkaProducer) -> None:
    producer._sender.wakeup()


class IdleMode:
    """Lets a group consumer without traffic send fewer requests, and wait without running its poll loop.

    The broker responds to a held fetch as soon as a record arrives, so the mode adds no latency.
    """

    def __init__(self, consumer: KafkaConsumer, *, fetch_wait_ms: int, heartbeat_interval_ms: int) -> None:
        self.is_enabled = False
        self._consumer = consumer
        self._idle_heartbeat_interval_ms = heartbeat_interval_ms
        self._fetch_completed = threading.Event()
        self._awaited_fetches: list[Any] = []
        fetcher = consumer._fetcher
        create_requests = fetcher._create_fetch_requests

        def create_held_requests() -> Any:
            # A fetch that omits a partition delays that partition for as long as it is held.
            is_complete = len(fetcher._fetchable_partitions()) == len(consumer.assignment())
            is_held = self.is_enabled and is_complete
            wait_ms = fetch_wait_ms if is_held else consumer.config["fetch_max_wait_ms"]
            fetcher.config["fetch_max_wait_ms"] = wait_ms
            consumer._manager.fetch_wait_seconds = fetch_wait_ms / 1000 if is_held else 0
            return create_requests()

        fetcher._create_fetch_requests = create_held_requests

    @property
    def metadata_time(self) -> float:
        """The monotonic time of the last metadata update. One follows each error of a fetched partition."""
        return float(self._consumer._cluster._last_successful_refresh_ms / 1000)

    def set_enabled(self, is_enabled: bool) -> None:
        if is_enabled == self.is_enabled:
            return
        self.is_enabled = is_enabled
        coordinator = self._consumer._coordinator
        coordinator.heartbeat.config["heartbeat_interval_ms"] = (
            self._idle_heartbeat_interval_ms if is_enabled else self._consumer.config["heartbeat_interval_ms"]
        )
        # `poll` spins while a heartbeat is due, and the heartbeat loop may be sleeping for the idle interval.
        coordinator._heartbeat_wakeup.notify()

    def wait_for_records(self, timeout_seconds: float) -> dict[TopicPartition, list[ConsumerRecord]] | None:
        """Like `KafkaConsumer.poll`, but only wait for the fetches in flight. None if that is not enough."""
        consumer = self._consumer
        fetcher = consumer._fetcher
        fetches = list(fetcher._fetch_futures)
        leaders = set(map(consumer._cluster.leader_for_partition, consumer.assignment() - consumer.paused()))
        is_fetching = leaders <= fetcher._nodes_with_pending_fetch_requests
        if not is_fetching or is_rejoin_needed(consumer) or any(fetch.is_done for fetch in fetches):
            return None
        if fetches != self._awaited_fetches:
            self._awaited_fetches = fetches
            self._fetch_completed = completed = threading.Event()
            for fetch in fetches:
                fetch.add_both(lambda _: completed.set())
        if not fetcher._completed_fetches and not self._fetch_completed.wait(timeout_seconds):
            return {}
        return dict(fetcher.fetched_records()[0])


def send_next_fetches(consumer: KafkaConsumer) -> None:
    """Start fetching now. A poll that had to wait for its records leaves this to the next poll."""
    consumer._fetcher.send_fetches()


def get_consumer_positions(consumer: KafkaConsumer) -> dict[TopicPartition, OffsetAndMetadata]:
    """Like `KafkaConsumer.position` for every assigned partition, but with the leader epochs."""
    return consumer._subscription.all_consumed_offsets()


def seek_with_epoch(
    consumer: KafkaConsumer, partition: TopicPartition, offset: int, leader_epoch: int
) -> None:
    """Like `KafkaConsumer.seek`, but poll raises `LogTruncationError` if the epoch ends below `offset`."""
    consumer._subscription.seek(partition, OffsetAndMetadata(offset, "", leader_epoch))


def force_close_producer(producer: KafkaProducer) -> None:
    """Stop the sender thread, which `KafkaProducer.close` leaves running when it times out."""
    producer._sender.force_close()
    producer._closed = True


def send_offsets_to_transaction(
    producer: KafkaProducer,
    offsets: Mapping[TopicPartition, OffsetAndMetadata],
    group_metadata: ConsumerGroupMetadata,
    timeout_ms: int,
) -> None:
    """Like the producer's method of the same name, but with a timeout."""
    result = producer._transaction_manager.send_offsets_to_transaction(offsets, group_metadata)
    _wait_for_transaction_result(producer, result, timeout_ms)


def commit_transaction(producer: KafkaProducer, timeout_ms: int) -> None:
    """Like the producer's method of the same name, but with a timeout."""
    _wait_for_transaction_result(producer, producer._transaction_manager.begin_commit(), timeout_ms)


def abort_transaction(producer: KafkaProducer, timeout_ms: int) -> None:
    """Like the producer's method of the same name, but with a timeout."""
    _wait_for_transaction_result(producer, producer._transaction_manager.begin_abort(), timeout_ms)
    # kafka-python keeps rejected offsets, and would commit them with the next transaction.
    producer._transaction_manager._pending_txn_offset_commits.clear()


def _wait_for_transaction_result(producer: KafkaProducer, result: Any, timeout_ms: int) -> None:
    """Wait up to `timeout_ms`. The producer's public methods block forever if a request is lost."""
    producer._sender.wakeup()
    if not result.wait(timeout_ms):
        raise KafkaTimeoutError(f"a transaction request did not complete within {timeout_ms} ms")
