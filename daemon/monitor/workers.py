"""The monitor's threads, which run with the ingest role: two topic consumers and the accuracy evaluation."""

import logging
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing

from sprompts.daemon.kafka.admin import TopicAdmin
from sprompts.daemon.kafka.publisher import Publisher
from sprompts.daemon.kafka.records import Record, get_next_offsets
from sprompts.daemon.monitor.detection import process_predictions, update_accuracy
from sprompts.daemon.monitor.throttle import CpuThrottle
from sprompts.daemon.runtime.offset_store import SqlOffsetConsumer, open_sql_offset_consumer
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.runtime.worker import Worker
from sprompts.daemon.settings import Settings
from sprompts.errors import InvalidMessageError
from sprompts.protocol.feedback import parse_feedback
from sprompts.protocol.predictions import hash_request_id, parse_prediction_summary
from sprompts.protocol.topics import Topics
from sprompts.storage.monitoring.accuracy import find_stale_session
from sprompts.storage.monitoring.join import FeedbackRow
from sprompts.storage.monitoring.recording import (
    ConsumedRecords,
    FeedbackRecord,
    PredictionRecord,
    store_feedback,
)
from sprompts.storage.monitoring.retention import prune_expired_data
from sprompts.storage.registry import Registry

logger = logging.getLogger(__name__)

# Request ids are hashed, so a transaction rewrites most pages of their index, however few records it has.
# After one with BUSY_RECORD_COUNT records, the next therefore collects them for up to MAX_COLLECTION_SECONDS.
MAX_RECORDS_PER_TRANSACTION = 20_000
BUSY_RECORD_COUNT = 1_000
MAX_COLLECTION_SECONDS = 2
BACKLOG_RECORD_COUNT = 5_000
"""After a poll with this many records, the next one follows without lingering."""
LINGER_SECONDS = 0.5
"""The pause after a poll, during which records accumulate, so that few transactions store them."""
PRUNE_INTERVAL_SECONDS = 60
MIN_EVALUATION_PAUSE_SECONDS = 0.02
"""Lets another writer acquire SQLite's lock between two evaluations."""
MAX_EVALUATION_PAUSE_SECONDS = 2


class TopicMonitor(Worker):
    """Consumes one topic into the registry.

    Each topic has its own thread and consumer group, so that a rebalance of one never waits for the other.
    With `throttle`, it accumulates lag instead of slowing down a predictor in the same process.
    """

    topic_suffix: str
    """The topic name without its prefix."""

    def __init__(
        self, settings: Settings, registry: Registry, metrics: ProcessMetrics, *, throttle: bool
    ) -> None:
        super().__init__(f"monitor of {self.topic_suffix}")
        self._settings = settings
        self._registry = registry
        self._metrics = metrics
        self._is_throttled = throttle

    @abstractmethod
    def _store_records(
        self, consumer: SqlOffsetConsumer, records: Sequence[Record], next_offsets: Mapping[int, int]
    ) -> None:
        """Store `records` and `next_offsets` in one transaction."""

    def run_until_stopped(self) -> None:
        topic = getattr(Topics.from_prefix(self._settings.topic_prefix), self.topic_suffix)
        with open_sql_offset_consumer(
            self._settings,
            self._registry,
            topic,
            purpose=f"monitor.{self.topic_suffix}",
            on_assigned=self.ready.set,
        ) as consumer:
            self._consume_topic(consumer)

    def _consume_topic(self, consumer: SqlOffsetConsumer) -> None:
        throttle = CpuThrottle(enabled=self._is_throttled)
        stored_positions: Mapping[int, int] = {}
        is_busy = False
        while not self.stopping.is_set():
            records, positions = self._collect_records(consumer, MAX_COLLECTION_SECONDS if is_busy else 0)
            is_busy = len(records) >= BUSY_RECORD_COUNT
            has_backlog = len(records) >= BACKLOG_RECORD_COUNT
            lag_seconds = time.time() - records[-1].timestamp / 1000 if has_backlog else 0
            while len(records) > MAX_RECORDS_PER_TRANSACTION:
                chunk = records[:MAX_RECORDS_PER_TRANSACTION]
                records = records[MAX_RECORDS_PER_TRANSACTION:]
                self._store_records(consumer, chunk, get_next_offsets(chunk))
                if self.stopping.wait(throttle.compute_pause_seconds(lag_seconds)):
                    return
            if records or positions != stored_positions:
                self._store_records(consumer, records, get_next_offsets(records) | positions)
                consumer.report_offsets(positions)
                stored_positions = positions
            pause_seconds = throttle.compute_pause_seconds(lag_seconds)
            if records and not consumer.is_joining:
                self.stopping.wait(pause_seconds if has_backlog else max(pause_seconds, LINGER_SECONDS))

    def _collect_records(
        self, consumer: SqlOffsetConsumer, timeout_seconds: float
    ) -> tuple[list[Record], dict[int, int]]:
        """Poll until a transaction is full, the traffic ends or `timeout_seconds` have passed.

        Returns:
            The records, and the positions after them.
        """
        deadline = time.monotonic() + timeout_seconds
        result = consumer.poll()
        records = result.records
        while result.records and len(records) < MAX_RECORDS_PER_TRANSACTION and time.monotonic() < deadline:
            has_backlog = len(result.records) >= BACKLOG_RECORD_COUNT
            if consumer.is_joining or self.stopping.wait(0 if has_backlog else LINGER_SECONDS):
                break
            result = consumer.poll(read_ahead=True)
            records = result.records if result.reassigned else records + result.records
        return records, result.positions


class PredictionMonitor(TopicMonitor):
    """Stores predictions and raises novelty alarms. It skips error responses and malformed records."""

    topic_suffix = "predictions"

    def _store_records(
        self, consumer: SqlOffsetConsumer, records: Sequence[Record], next_offsets: Mapping[int, int]
    ) -> None:
        now_ms = int(1000 * time.time())
        prediction_records = [
            PredictionRecord(record.partition, record.offset, _get_sent_ms(record, now_ms), prediction)
            for record in records
            if (prediction := parse_prediction_summary(record.value))
        ]
        consumed = ConsumedRecords(consumer.topic_info, prediction_records, next_offsets)
        events = process_predictions(self._registry, consumed, max_rows=self._settings.feedback_answers)
        for domain, alarm in events:
            logger.warning(
                "Novelty alarm: %.0f%% of the images routed to %s are novel.",
                100 * alarm.novel_fraction,
                domain,
            )


class FeedbackMonitor(TopicMonitor):
    """Stores feedback, and publishes a dead letter for each invalid message."""

    topic_suffix = "feedback"

    def _store_records(
        self, consumer: SqlOffsetConsumer, records: Sequence[Record], next_offsets: Mapping[int, int]
    ) -> None:
        now_ms = int(1000 * time.time())
        feedback_records = []
        invalid_records = []
        for record in records:
            try:
                feedback = parse_feedback(record.value, record.headers)
            except InvalidMessageError as error:
                invalid_records.append((record, str(error)))
                continue
            row = FeedbackRow(hash_request_id(feedback.id), _get_sent_ms(record, now_ms), feedback.label)
            feedback_records.append(FeedbackRecord(record.partition, record.offset, row))
        if invalid_records:
            self._publish_dead_letters(consumer.admin, invalid_records)
        consumed = ConsumedRecords(consumer.topic_info, feedback_records, next_offsets)
        store_feedback(self._registry, consumed, max_rows=self._settings.feedback_answers)

    def _publish_dead_letters(self, admin: TopicAdmin, invalid_records: Sequence[tuple[Record, str]]) -> None:
        topic = admin.topics.dead_letters
        max_message_bytes = admin.get_max_message_bytes(topic)
        with closing(Publisher(self._settings, self.stopping)) as publisher:
            for record, reason in invalid_records:
                publisher.send_dead_letter(topic, record, "bad_feedback", reason, max_message_bytes)
            publisher.wait_for_acks()
        self._metrics.record_dead_letters(["bad_feedback"] * len(invalid_records))


class AccuracyMonitor(Worker):
    """Updates the rolling metrics and drift alarms of sessions with new feedback, and prunes expired data."""

    def __init__(self, settings: Settings, registry: Registry, *, throttle: bool) -> None:
        super().__init__("monitor of accuracy")
        self._settings = settings
        self._registry = registry
        self._is_throttled = throttle

    def run_until_stopped(self) -> None:
        throttle = CpuThrottle(enabled=self._is_throttled)
        # Not at startup: after downtime, timely feedback must be consumed before its prediction is pruned.
        next_prune_time = time.monotonic() + PRUNE_INTERVAL_SECONDS
        while True:
            session_id = find_stale_session(self._registry)
            self.ready.set()
            if session_id is not None:
                self._evaluate_session(session_id)
            is_prune_due = time.monotonic() >= next_prune_time
            if is_prune_due:
                has_more_to_prune = prune_expired_data(
                    self._registry,
                    max_age_hours=self._settings.feedback_hours,
                    max_rows=self._settings.feedback_answers,
                )
                if not has_more_to_prune:
                    next_prune_time = time.monotonic() + PRUNE_INTERVAL_SECONDS
            if session_id is None and not is_prune_due:
                self.wait_for_work()
            throttle_seconds = min(throttle.compute_pause_seconds(), MAX_EVALUATION_PAUSE_SECONDS)
            if self.stopping.wait(max(throttle_seconds, MIN_EVALUATION_PAUSE_SECONDS)):
                return

    def _evaluate_session(self, session_id: int) -> None:
        for domain, decline in update_accuracy(self._registry, session_id):
            logger.warning(
                "The accuracy of %s has fallen from %.0f%% to %.0f%%.",
                domain or "zero-shot predictions",
                100 * decline.previous_accuracy,
                100 * decline.accuracy,
            )


def _get_sent_ms(record: Record, now_ms: int) -> int:
    """Return the record's timestamp, or `now_ms` if the producer set none or its clock is ahead."""
    return record.timestamp if 0 < record.timestamp < now_ms else now_ms
