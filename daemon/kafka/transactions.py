"""A producer that publishes messages and commits consumer offsets in one Kafka transaction."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from kafka import TopicPartition
from kafka.errors import CommitFailedError, KafkaError
from kafka.structs import ConsumerGroupMetadata, OffsetAndMetadata

from sprompts.daemon.kafka import patches
from sprompts.daemon.kafka.publisher import Publisher
from sprompts.daemon.settings import Settings

# The broker aborts a transaction of this age. Until then, one left by a dead process blocks consumers.
# It exceeds the time in which a cluster replaces a failed broker, which an open transaction thus survives.
TRANSACTION_TIMEOUT_MS = 15_000
# For the best-effort abort after an error, after which the producer is closed in any case.
ABORT_AFTER_ERROR_TIMEOUT_MS = 1_000
# A transaction retries at this interval until the broker has written the previous one's markers.
RETRY_BACKOFF_MS = 3


class TransactionalPublisher(Publisher):
    """Construction completes or aborts any transaction left open under the same `transactional_id`."""

    def __init__(self, settings: Settings, stopping: threading.Event, transactional_id: str) -> None:
        super().__init__(
            settings,
            stopping,
            transactional_id=transactional_id,
            transaction_timeout_ms=TRANSACTION_TIMEOUT_MS,
            retry_backoff_ms=RETRY_BACKOFF_MS,
        )
        try:
            self._producer.init_transactions()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def open_transaction(
        self, offsets: Mapping[TopicPartition, OffsetAndMetadata], group_metadata: ConsumerGroupMetadata
    ) -> Iterator[None]:
        """Commit the messages sent inside the block atomically with the consumer `offsets`.

        Raises:
            CommitFailedError: The group has rebalanced since `group_metadata`. The publisher remains
                usable; after any other error, it must be closed.
        """
        self._producer.begin_transaction()
        try:
            yield
            # After a delivery timeout, kafka-python may bump the producer epoch and then report an aborted
            # transaction as committed. Waiting for the acknowledgments raises that timeout first.
            self.wait_for_acks()
            patches.send_offsets_to_transaction(
                self._producer, offsets, group_metadata, TRANSACTION_TIMEOUT_MS
            )
        except CommitFailedError:
            patches.abort_transaction(self._producer, TRANSACTION_TIMEOUT_MS)
            raise
        except Exception:
            with suppress(KafkaError):
                patches.abort_transaction(self._producer, ABORT_AFTER_ERROR_TIMEOUT_MS)
            raise
        patches.commit_transaction(self._producer, TRANSACTION_TIMEOUT_MS)
