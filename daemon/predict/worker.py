"""The predict role's thread: feeds Kafka requests to the serving pipeline, and commits their offsets."""

import logging
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from sprompts.daemon.kafka.admin import TopicAdmin, open_topic_admin
from sprompts.daemon.kafka.group_consumer import GroupConsumer, OffsetGap, get_predict_group_id
from sprompts.daemon.kafka.publisher import Publisher
from sprompts.daemon.kafka.records import Record
from sprompts.daemon.kafka.transactions import TransactionalPublisher
from sprompts.daemon.models.served_model import ServedModel
from sprompts.daemon.predict.delivery import AtLeastOnceDelivery, Delivery, ExactlyOnceDelivery
from sprompts.daemon.predict.kafka_request import (
    KafkaContext,
    KafkaRequest,
    parse_record,
    release_large_values,
)
from sprompts.daemon.predict.offset_tracker import OffsetTracker
from sprompts.daemon.runtime.model_probe import probe_model
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.runtime.status_messages import NO_ACTIVE_SESSION_MESSAGE
from sprompts.daemon.runtime.worker import ModelFailureError, Worker
from sprompts.daemon.serving.decode_processes import DecodeProcesses, get_default_process_count
from sprompts.daemon.serving.pipeline import ServingPipeline
from sprompts.daemon.settings import Settings
from sprompts.daemon.uris.fetcher import UriFetcher
from sprompts.errors import SpromptsError
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry, StorageError

logger = logging.getLogger(__name__)

# Fetching pauses while this many requests, or about this many bytes, are waiting to be decoded.
MAX_PENDING_REQUESTS = 4_000
MAX_PENDING_BYTES = 64 << 20
COMMIT_INTERVAL_SECONDS = 0.5
# While fetching is paused, these bound the time between two polls.
MODEL_WAIT_SECONDS = 1
CAPACITY_WAIT_SECONDS = 0.2
NO_PARTITION_MESSAGE = (
    "This predictor is on standby, because the requests topic has fewer partitions than there are "
    "predictors; add partitions to use it."
)


class PredictWorker(Worker):
    """Consumes the request topic while `model` can predict, with the guarantee of `settings.delivery`.

    While the model fails or all its sessions are corrupt, the worker leaves the consumer group, so that other
    predictors take over its partitions.
    """

    def __init__(
        self, settings: Settings, registry: Registry, model: ServedModel, metrics: ProcessMetrics
    ) -> None:
        super().__init__("predict")
        self._settings = settings
        self._registry = registry
        self._model = model
        self._pipeline: ServingPipeline[KafkaContext] | None = None
        self._delivery: Delivery | None = None
        self._metrics = metrics
        self._uri_fetcher = UriFetcher(settings.uri_prefixes)
        self._was_model_ready = True
        self._group_id = get_predict_group_id(settings)
        # The consumer group fences a process that has lost its partitions, so this id need not be stable.
        self._transactional_id = f"{self._group_id}.{uuid.uuid4().hex}"

    def get_warning(self) -> str | None:
        warnings = [self._model.describe_corruption()]
        if pipeline := self._pipeline:
            warnings += pipeline.list_congestion_warnings()
        return " ".join(filter(None, warnings)) or None

    def stop(self) -> None:
        super().stop()
        self._model.notify_change()

    def run_until_stopped(self) -> None:
        while outage := self._model.describe_outage():
            self.last_error = outage
            if self.stopping.is_set():
                return
            self._model.wait_for_change(MODEL_WAIT_SECONDS)
        if self.last_error:  # A failing model must not rejoin the group.
            probe_model(self._model)
        with open_topic_admin(self._settings) as admin, ExitStack() as stack:
            admin.ensure_topics(admin.topics)
            consumer = stack.enter_context(closing(self._create_consumer(admin)))
            self._delivery = delivery = self._create_delivery(admin, consumer, stack)
            self._pipeline = pipeline = self._create_pipeline(delivery)
            with closing(pipeline):
                model_error = self._consume_requests(consumer, pipeline, delivery)
            if pipeline.is_output_running:  # It is still using the publisher, which is not thread-safe.
                logger.warning("Publishing did not stop in time; uncommitted requests will be read again.")
            else:
                delivery.commit_final_offsets()
            if model_error:
                raise model_error

    def _create_consumer(self, admin: TopicAdmin) -> GroupConsumer:
        topic_info = admin.get_topic_info(admin.topics.requests)
        return GroupConsumer(
            self._settings,
            admin,
            topic_info,
            group_id=self._group_id,
            on_gap=self._record_gap,
            allows_duplicates=self._settings.delivery == "at-least-once",
        )

    def _create_delivery(self, admin: TopicAdmin, consumer: GroupConsumer, stack: ExitStack) -> Delivery:
        """Create the delivery, and register its publisher with `stack` to be closed."""
        if self._settings.delivery == "exactly-once":
            transactional_publisher = TransactionalPublisher(
                self._settings, self.stopping, self._transactional_id
            )
            stack.callback(transactional_publisher.close)
            return ExactlyOnceDelivery(admin, transactional_publisher, consumer)
        publisher = Publisher(self._settings, self.stopping)
        stack.callback(publisher.close)
        return AtLeastOnceDelivery(admin, publisher, consumer)

    def _create_pipeline(self, delivery: Delivery) -> ServingPipeline[KafkaContext]:
        return ServingPipeline(
            self._model,
            self._uri_fetcher,
            self._metrics,
            max_batch_size=self._settings.request_batch or self._model.batch_size,
            linger_seconds=self._settings.request_wait_ms / 1000,
            on_completed=partial(self._publish_responses, delivery),
            on_decoded=release_large_values,
            decode_processes=DecodeProcesses(get_default_process_count(), self._model.get_image_preparer),
        )

    def _publish_responses(self, delivery: Delivery, requests: Sequence[KafkaRequest]) -> None:
        delivery.publish_responses(requests)
        self._metrics.record_responses(
            [request.result for request in requests],
            [request.context.record.timestamp for request in requests],
        )

    def _consume_requests(
        self, consumer: GroupConsumer, pipeline: ServingPipeline[KafkaContext], delivery: Delivery
    ) -> SpromptsError | None:
        """Return None once `stopping` is set, or the reason why the model can no longer predict."""
        last_commit_time = time.monotonic()
        capacity = MAX_PENDING_REQUESTS
        while not self.stopping.is_set():
            if isinstance(pipeline.failure, ModelFailureError):
                return pipeline.failure
            if pipeline.failure:
                raise pipeline.failure
            if outage := self._model.describe_outage():
                return SpromptsError(outage)
            is_model_ready = self._check_model_ready()
            paused = not is_model_ready or pipeline.pending_count >= capacity
            records, positions, reassigned = consumer.poll(paused=paused)
            if reassigned:
                pipeline.discard_pending_requests()
                delivery.reset_tracker(positions)
                self.ready.set()
                if not positions:
                    logger.warning(NO_PARTITION_MESSAGE)
            records = delivery.tracker.mark_fetched(records, positions)
            if records:
                capacity = _submit_records(pipeline, records, delivery.tracker)
            if time.monotonic() - last_commit_time >= COMMIT_INTERVAL_SECONDS:
                delivery.commit_offsets()
                last_commit_time = time.monotonic()
            if consumer.is_joining:
                continue
            if not is_model_ready:
                self._model.wait_for_change(MODEL_WAIT_SECONDS)
            elif paused:
                pipeline.wait_for_capacity(capacity, CAPACITY_WAIT_SECONDS)
        return None

    def _check_model_ready(self) -> bool:
        """Return whether the model can predict, and log a warning each time that it stops being able to."""
        is_ready = self._model.is_ready
        if self._was_model_ready and not is_ready:
            logger.warning(NO_ACTIVE_SESSION_MESSAGE)
        self._was_model_ready = is_ready
        return is_ready

    def _record_gap(self, gap: OffsetGap) -> None:
        if gap.is_truncation and self._delivery:
            self._delivery.tracker.mark_truncated(gap.partition, gap.resumed_offset)
        with suppress(StorageError), self._registry.write() as db:  # Serving continues without SQL.
            add_event(db, "data.lost", **gap.to_event_fields())


def _submit_records(
    pipeline: ServingPipeline[KafkaContext], records: Sequence[Record], tracker: OffsetTracker
) -> int:
    """Parse and submit `records`, and return how many requests of their mean size may be pending."""
    requests = [parse_record(record, tracker) for record in records]
    byte_count = 0
    for record, request in zip(records, requests, strict=True):
        byte_count += len(record.value or b"")
        if request.image_bytes is not record.value:  # A JSON request also holds its base64-decoded image.
            byte_count += len(request.image_bytes)
    pipeline.submit_requests(requests)
    mean_bytes = 1 + byte_count // len(records)
    return max(1, min(MAX_PENDING_REQUESTS, MAX_PENDING_BYTES // mean_bytes))
