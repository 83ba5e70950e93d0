"""The order in which responses are published and request offsets committed, for each delivery guarantee."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import orjson

from sprompts.core.prediction import Prediction
from sprompts.daemon.kafka.admin import TopicAdmin
from sprompts.daemon.kafka.errors import CommitFailedError, KafkaError
from sprompts.daemon.kafka.group_consumer import GroupConsumer
from sprompts.daemon.kafka.publisher import Publisher, SendFuture
from sprompts.daemon.kafka.transactions import TransactionalPublisher
from sprompts.daemon.predict.kafka_request import KafkaRequest
from sprompts.daemon.predict.offset_tracker import Commit, OffsetTracker
from sprompts.protocol.predictions import build_response

# A response with a longer key might exceed its topic's size limit, and could then never be delivered.
MAX_KEY_BYTES = 64 << 10
# A transaction that is too large to commit before its timeout would be retried forever.
MAX_TRANSACTION_DEAD_LETTER_BYTES = 4 << 20
_NO_RESULT_MESSAGE = "The model returned no result."


class Delivery(ABC):
    """`publish_responses` runs on the pipeline's output thread, and the other methods on the consumer's.

    Attributes:
        tracker: The offset tracker of the current partition assignment.
    """

    def __init__(self, admin: TopicAdmin, publisher: Publisher, consumer: GroupConsumer) -> None:
        self.tracker = OffsetTracker({})
        self._topics = admin.topics
        self._publisher = publisher
        self._consumer = consumer
        self._max_dead_letter_bytes = admin.get_max_message_bytes(admin.topics.dead_letters)
        publisher.prefetch_metadata(self._topics.predictions, self._topics.dead_letters)

    def reset_tracker(self, start_offsets: dict[int, int]) -> None:
        """Close the tracker after a rebalance, and create one for the new assignment."""
        self.tracker.is_closed = True
        self.tracker = OffsetTracker(
            start_offsets,
            self._consumer.group_metadata,
            self._consumer.start_annotations,
            self._consumer.leader_epochs,
        )

    @abstractmethod
    def publish_responses(self, requests: Sequence[KafkaRequest]) -> None:
        """Publish the response to each completed request, and a dead letter for each that failed."""

    @abstractmethod
    def commit_offsets(self) -> None:
        """Commit periodically. The start offsets are committed too, so that a later expiry is detected."""

    @abstractmethod
    def commit_final_offsets(self) -> None:
        """Commit at a clean stop. It uses the publisher, so `publish_responses` must not be running."""

    def _select_current_requests(
        self, requests: Sequence[KafkaRequest]
    ) -> tuple[OffsetTracker, list[KafkaRequest]]:
        """Return the current tracker and its requests. The others stay uncommitted and are redelivered."""
        tracker = self.tracker
        return tracker, [request for request in requests if request.context.tracker is tracker]

    def _send_responses(self, requests: Sequence[KafkaRequest]) -> list[SendFuture]:
        responses = [_serialize_response(request) for request in requests]
        futures = [self._publisher.send_batch(self._topics.predictions, responses)]
        futures += [
            self._send_dead_letter(request)
            for request in requests
            if not isinstance(request.result, Prediction)
        ]
        return futures

    def _send_dead_letter(self, request: KafkaRequest) -> SendFuture:
        # A limit of 0 leaves out the copy of the record, which would lack its value.
        max_message_bytes = 0 if request.context.is_value_released else self._max_dead_letter_bytes
        reason = str(request.result or _NO_RESULT_MESSAGE)
        return self._publisher.send_dead_letter(
            self._topics.dead_letters, request.context.record, "bad_request", reason, max_message_bytes
        )


class _SentBatch(NamedTuple):
    futures: list[SendFuture]
    tracker: OffsetTracker
    request_offsets: list[tuple[int, int]]


class AtLeastOnceDelivery(Delivery):
    """Commits a request's offset some time after the broker has acknowledged its response."""

    def __init__(self, admin: TopicAdmin, publisher: Publisher, consumer: GroupConsumer) -> None:
        super().__init__(admin, publisher, consumer)
        self._sent_batches: deque[_SentBatch] = deque()

    def publish_responses(self, requests: Sequence[KafkaRequest]) -> None:
        tracker, requests = self._select_current_requests(requests)
        futures = self._send_responses(requests)
        self._sent_batches.append(_SentBatch(futures, tracker, _get_request_offsets(requests)))

    def commit_offsets(self) -> None:
        self._consumer.commit_offsets(*self._build_acknowledged_commit())

    def commit_final_offsets(self) -> None:
        self._publisher.wait_for_acks()
        with suppress(KafkaError):  # The group is rebalancing; a few responses will be repeated.
            self._consumer.commit_offsets(*self._build_acknowledged_commit(), wait=True)

    def _build_acknowledged_commit(self) -> Commit:
        """Return the commit of the requests whose responses are acknowledged. Raises if a delivery failed."""
        while self._sent_batches and all(future.is_done for future in self._sent_batches[0].futures):
            batch = self._sent_batches.popleft()
            for future in batch.futures:
                if future.failed():
                    raise future.exception
            batch.tracker.mark_processed(batch.request_offsets)
        return self.tracker.build_commit()


class ExactlyOnceDelivery(Delivery):
    """Commits responses and offsets in one transaction, which the broker rejects after a rebalance.

    A transaction begins only when its responses are computed, so a slow model never keeps one open.
    """

    def __init__(self, admin: TopicAdmin, publisher: TransactionalPublisher, consumer: GroupConsumer) -> None:
        super().__init__(admin, publisher, consumer)
        self._open_transaction = publisher.open_transaction
        self._transaction_lock = threading.Lock()
        self._last_commit: Commit | None = None

    def publish_responses(self, requests: Sequence[KafkaRequest]) -> None:
        tracker, requests = self._select_current_requests(requests)
        with self._transaction_lock:
            for chunk in _split_into_transactions(requests):
                self._run_transaction(tracker, chunk)

    def commit_offsets(self) -> None:
        # This uses a transaction too: a plain commit could be reordered with one, and rewind the offsets.
        if self._transaction_lock.acquire(blocking=False):
            try:
                self._run_transaction(self.tracker, [])
            finally:
                self._transaction_lock.release()

    def commit_final_offsets(self) -> None:
        self.commit_offsets()

    def _run_transaction(self, tracker: OffsetTracker, requests: Sequence[KafkaRequest]) -> None:
        tracker.mark_processed(_get_request_offsets(requests))
        commit = tracker.build_commit()
        if tracker.is_closed or not commit.offsets or (not requests and commit == self._last_commit):
            return
        # mark_processed() has advanced the offsets. If the transaction fails, close the tracker so that
        # they are never committed.
        try:
            with self._open_transaction(self._consumer.build_commit_entries(*commit), tracker.group_metadata):
                self._send_responses(requests)
            self._last_commit = commit
        except CommitFailedError:  # A rebalance, after which the next poll creates a new tracker.
            tracker.is_closed = True
        except BaseException:
            tracker.is_closed = True
            raise


def _serialize_response(request: KafkaRequest) -> tuple[bytes, bytes]:
    """Return the key and the value of the response to `request`."""
    key = request.context.record.key
    if key is None or len(key) > MAX_KEY_BYTES:
        key = str(request.id).encode()
    return key, orjson.dumps(build_response(request.id, request.result or _NO_RESULT_MESSAGE))


def _get_request_offsets(requests: Sequence[KafkaRequest]) -> list[tuple[int, int]]:
    return [(request.context.record.partition, request.context.record.offset) for request in requests]


def _split_into_transactions(requests: Sequence[KafkaRequest]) -> Iterator[Sequence[KafkaRequest]]:
    """Yield consecutive slices, ending each once its failed requests reach the dead letter byte limit."""
    start = 0
    dead_letter_bytes = 0
    for end, request in enumerate(requests, start=1):
        if not isinstance(request.result, Prediction):
            dead_letter_bytes += len(request.context.record.value or b"")
        if dead_letter_bytes >= MAX_TRANSACTION_DEAD_LETTER_BYTES or end == len(requests):
            yield requests[start:end]
            start = end
            dead_letter_bytes = 0
