"""The ingest role's thread: reads the training topic into the batch buffer."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial

from sqlalchemy import Connection

from sprompts.daemon.ingest.buffer_writer import BufferWriter
from sprompts.daemon.ingest.catch_up_tracker import CatchUpTracker
from sprompts.daemon.ingest.read_ahead import ReadAheadValidator
from sprompts.daemon.ingest.validation import ValidatedRecord
from sprompts.daemon.kafka.group_consumer import OffsetGap
from sprompts.daemon.kafka.publisher import Publisher
from sprompts.daemon.runtime.offset_store import SqlOffsetConsumer, open_sql_offset_consumer
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.runtime.status_messages import INGEST_PAUSED_MESSAGE
from sprompts.daemon.runtime.worker import Worker
from sprompts.daemon.settings import Settings
from sprompts.daemon.uris.fetcher import UriFetcher
from sprompts.errors import SpromptsError
from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.topics import Topics
from sprompts.protocol.training import Marker
from sprompts.storage.batches.capacity import record_pause
from sprompts.storage.batches.gaps import flag_open_batches, lower_end_offsets
from sprompts.storage.offsets import advance_offsets
from sprompts.storage.registry import Registry

logger = logging.getLogger(__name__)

# A completion check takes longer the more batches are open. After each one, reading continues for at least
# this multiple of its duration.
COMPLETION_BACKOFF_FACTOR = 10


class IngestWorker(Worker):
    """`complete_due_batches` is called whenever new records may have completed a batch.

    `is_timeout_due` is passed to `CatchUpTracker`.
    """

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        metrics: ProcessMetrics,
        complete_due_batches: Callable[[], None],
        is_timeout_due: Callable[[], bool],
    ) -> None:
        super().__init__("ingest")
        self._settings = settings
        self._registry = registry
        self._metrics = metrics
        self._complete_due_batches = complete_due_batches
        self._is_timeout_due = is_timeout_due
        self._uri_fetcher = UriFetcher(settings.uri_prefixes)
        self._next_completion_time = 0.0

    def run_until_stopped(self) -> None:
        topic = Topics.from_prefix(self._settings.topic_prefix).train
        with (
            open_sql_offset_consumer(
                self._settings,
                self._registry,
                topic,
                purpose="ingest",
                on_assigned=self.ready.set,
                on_missed=_flag_batches,
            ) as consumer,
            closing(Publisher(self._settings, self.stopping)) as publisher,
            closing(ReadAheadValidator(consumer, self._uri_fetcher)) as validator,
        ):
            writer = BufferWriter(
                self._settings,
                self._registry,
                admin=consumer.admin,
                topic_info=consumer.topic_info,
                publisher=publisher,
                metrics=self._metrics,
                check_offsets=consumer.check_stored_offsets,
                complete_due_batches=partial(self._record_and_complete_batches, consumer),
            )
            self._consume_records(consumer, validator, writer)

    def _consume_records(
        self, consumer: SqlOffsetConsumer, validator: ReadAheadValidator, writer: BufferWriter
    ) -> None:
        catch_up_tracker = CatchUpTracker(self._registry, consumer, self._is_timeout_due)
        stored_positions: Mapping[int, int] = {}
        while not self.stopping.is_set():
            chunks, positions, reassigned, _ = validator.poll()
            if reassigned:
                catch_up_tracker.mark_interrupted()
            if not self._store_chunks(chunks, consumer, writer, catch_up_tracker):
                validator.discard_next_poll()
                continue
            if positions != stored_positions:
                if not consumer.has_stored_offsets(positions):  # They also pass transaction markers.
                    with self._registry.write() as db:
                        consumer.check_stored_offsets(db)
                        advance_offsets(db, consumer.topic_info, positions)
                stored_positions = positions
                consumer.report_offsets(positions)
                self._complete_batches_with_backoff()
            catch_up_tracker.update_positions(positions)

    def _store_chunks(
        self,
        chunks: Iterable[list[ValidatedRecord]],
        consumer: SqlOffsetConsumer,
        writer: BufferWriter,
        catch_up_tracker: CatchUpTracker,
    ) -> bool:
        """Store the `chunks` of one poll. Return False if a stop or a rebalance left some unstored."""
        for chunk in chunks:
            if self.stopping.is_set():
                return False
            has_marker = any(isinstance(validated.message, Marker) for validated in chunk)
            if has_marker and not _has_all_leaders(consumer):
                catch_up_tracker.mark_interrupted()
                logger.warning(
                    "A partition of %s has no leader; ingest waits at a marker until it has one.",
                    consumer.topic_info.name,
                )
                if not self._pause_until(consumer, partial(_has_all_leaders, consumer)):
                    return False
            writer.stage_chunk(chunk)
            if not _store_staged_records(consumer, writer):
                catch_up_tracker.mark_interrupted()
                if not self._pause_until_stored(consumer, writer):
                    return False
        return True

    def _pause_until_stored(self, consumer: SqlOffsetConsumer, writer: BufferWriter) -> bool:
        """Stop fetching until the staged records are stored. Return False on a stop or a rebalance."""
        logger.warning("%s", INGEST_PAUSED_MESSAGE)

        def retry_store() -> bool:
            self._record_pause(paused=True)
            return _store_staged_records(consumer, writer)

        self._record_pause(paused=True)
        is_stored = self._pause_until(consumer, retry_store)
        self._record_pause(paused=False)
        if is_stored:
            logger.info("Ingest has resumed.")
        return is_stored

    def _pause_until(self, consumer: SqlOffsetConsumer, condition: Callable[[], bool]) -> bool:
        """Poll without fetching until `condition` returns True. Return False on a stop or a rebalance."""
        while not self.stopping.is_set():
            result = consumer.poll(paused=True)
            if result.records:
                raise SpromptsError(
                    "Kafka delivered messages of a paused partition; they will be read again."
                )
            if result.reassigned:
                return False
            if not consumer.is_joining and condition():
                return True
        return False

    def _record_pause(self, *, paused: bool) -> None:
        with self._registry.write() as db:
            record_pause(db, paused=paused)

    def _record_and_complete_batches(self, consumer: SqlOffsetConsumer) -> None:
        consumer.record_handled_positions()
        self._complete_due_batches()

    def _complete_batches_with_backoff(self) -> None:
        start_time = time.monotonic()
        if start_time >= self._next_completion_time:
            self._complete_due_batches()
            end_time = time.monotonic()
            self._next_completion_time = end_time + COMPLETION_BACKOFF_FACTOR * (end_time - start_time)


def _flag_batches(db: Connection, topic_info: TopicInfo, gap: OffsetGap | None) -> None:
    """Keep the open batches from being learned without the messages that were lost or skipped."""
    flag_open_batches(db)
    if gap and gap.is_truncation:
        lower_end_offsets(db, topic_info.id, gap.partition, gap.resumed_offset)


def _has_all_leaders(consumer: SqlOffsetConsumer) -> bool:
    """Return whether every partition's end offset is available, which storing a marker requires."""
    end_offsets = consumer.admin.get_available_end_offsets(consumer.topic_info)
    return len(end_offsets) == consumer.topic_info.partition_count


def _store_staged_records(consumer: SqlOffsetConsumer, writer: BufferWriter) -> bool:
    """Store the records that fit, and record them as handled at once. Return whether all were stored."""
    is_stored = writer.store_staged_records()
    consumer.record_handled_positions()
    return is_stored
