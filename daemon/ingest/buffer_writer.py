"""Stores training records in the batch buffer, and dead-letters the invalid and overflowing ones."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence

from sqlalchemy import Connection

from sprompts.daemon.ingest.validation import ValidatedRecord
from sprompts.daemon.kafka.admin import TopicAdmin
from sprompts.daemon.kafka.publisher import Publisher
from sprompts.daemon.kafka.records import Record, get_next_offsets
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.settings import Settings
from sprompts.protocol.dead_letter import DeadLetterKind, get_record_id, get_replayed_id
from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.training import Marker
from sprompts.storage.batches.buffer import store_records
from sprompts.storage.batches.capacity import BufferLimits, Overflow, OverflowCause
from sprompts.storage.batches.markers import expedite_markers
from sprompts.storage.batches.records import IngestRecord
from sprompts.storage.registry import Registry

logger = logging.getLogger(__name__)


class BufferWriter:
    """Writes one chunk at a time: call `stage_chunk`, then `store_staged_records` until it returns True.

    `complete_due_batches` is called when the buffer overflows, since a completed batch frees capacity.
    `check_offsets` is passed to `store_records`.
    """

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        *,
        admin: TopicAdmin,
        topic_info: TopicInfo,
        publisher: Publisher,
        metrics: ProcessMetrics,
        complete_due_batches: Callable[[], None],
        check_offsets: Callable[[Connection], None] | None = None,
    ) -> None:
        self._registry = registry
        self._admin = admin
        self._topic_info = topic_info
        self._publisher = publisher
        self._metrics = metrics
        self._complete_due_batches = complete_due_batches
        self._check_offsets = check_offsets
        self._limits = BufferLimits(settings.max_open_batches, settings.max_buffer_bytes)
        self._max_dead_letter_bytes = admin.get_max_message_bytes(admin.topics.dead_letters)
        self._overflow_reasons: dict[OverflowCause, str] = {
            "buffer_full": (
                "Buffer full: storing the message would exceed "
                f"max_buffer_bytes={settings.max_buffer_bytes:,}, and no buffered batch is complete."
            ),
            "too_many_batches": (
                "Too many open batches: opening another in this domain would exceed "
                f"max_open_batches={settings.max_open_batches:,}."
            ),
        }
        # Parallel lists of the staged records that are not stored yet.
        self._kafka_records: list[Record] = []
        self._ingest_records: list[IngestRecord] = []
        self._end_offsets: Sequence[int] = ()

    def stage_chunk(self, chunk: Sequence[ValidatedRecord]) -> None:
        """Replace the staged records with `chunk`, and publish the dead letters of its invalid records."""
        self._metrics.record_training_messages(len(chunk))
        self._kafka_records = [validated.record for validated in chunk]
        self._ingest_records = [_build_ingest_record(validated) for validated in chunk]
        has_marker = any(isinstance(validated.message, Marker) for validated in chunk)
        self._end_offsets = self._admin.get_end_offsets(self._topic_info) if has_marker else ()
        self._send_dead_letters(
            {
                index: ("bad_sample" if validated.message else "bad_message", validated.error)
                for index, validated in enumerate(chunk)
                if validated.error
            }
        )

    def store_staged_records(self) -> bool:
        """Store the staged records. Return False if some must wait until batches have left the buffer."""
        has_tried_completion = False
        while overflow := self._store_until_overflow(use_reserve=has_tried_completion):
            stored_count = min(overflow.causes)
            del self._kafka_records[:stored_count]
            del self._ingest_records[:stored_count]
            if overflow.draining and overflow.causes[stored_count] == "buffer_full":
                return False
            if has_tried_completion and stored_count == 0:
                self._dead_letter_overflow(overflow)
                continue
            # The records that were just stored may complete a batch, which frees capacity.
            with self._registry.write() as db:
                expedite_markers(db)
            self._complete_due_batches()
            has_tried_completion = True
        self._kafka_records = []
        self._ingest_records = []
        return True

    def _store_until_overflow(self, *, use_reserve: bool) -> Overflow | None:
        return store_records(
            self._registry,
            self._topic_info,
            self._ingest_records,
            next_offsets=get_next_offsets(self._kafka_records),
            end_offsets=self._end_offsets,
            limits=self._limits._replace(use_reserve=use_reserve),
            check_offsets=self._check_offsets,
        )

    def _dead_letter_overflow(self, overflow: Overflow) -> None:
        """Dead-letter the overflowing records up to the next marker that fits, which may free capacity."""
        failures: dict[int, tuple[DeadLetterKind, str]] = {}
        for index, record in enumerate(self._ingest_records):
            cause = overflow.causes.get(index)
            if cause == "buffer_full" and overflow.draining:
                break
            if cause:
                self._ingest_records[index] = record._replace(overflowed=True)
                if not record.dead_letter_id:
                    failures[index] = (cause, self._overflow_reasons[cause])
            elif isinstance(record.message, Marker):
                break
        self._send_dead_letters(failures)

    def _send_dead_letters(self, failures: Mapping[int, tuple[DeadLetterKind, str]]) -> None:
        """Publish a dead letter for each entry of `failures`: staged record index to kind and reason."""
        topic = self._admin.topics.dead_letters
        for index, (kind, reason) in failures.items():
            record = self._kafka_records[index]
            self._publisher.send_dead_letter(topic, record, kind, reason, self._max_dead_letter_bytes)
            self._ingest_records[index] = self._ingest_records[index]._replace(
                dead_letter_id=get_record_id(record)
            )
        # This must precede storing: once the offsets have advanced, the records are never read again.
        self._publisher.wait_for_acks()
        if failures:
            self._metrics.record_dead_letters(kind for kind, _ in failures.values())
            _, first_reason = failures[min(failures)]
            logger.warning(
                "%d training message(s) went to the dead letters. First reason: %s",
                len(failures),
                first_reason,
            )


def _build_ingest_record(validated: ValidatedRecord) -> IngestRecord:
    record = validated.record
    sent_at = record.timestamp / 1000 if record.timestamp > 0 else time.time()
    return IngestRecord(
        record.partition,
        record.offset,
        sent_at,
        validated.message,
        replay_of=get_replayed_id(record.headers),
        unreadable_label=validated.unreadable_label,
    )
