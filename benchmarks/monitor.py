"""Measures the monitor's CPU time per prediction and per feedback message, including Kafka and SQLite.

    SPROMPTS_BROKERS=127.0.0.1:9092 python benchmarks/monitor.py 50000

It requires a running broker, on which it creates temporary topics and deletes them afterwards.
"""

import random
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import orjson
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient

from sprompts.core.identity import ModelIdentity
from sprompts.core.prediction import Prediction
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.daemon.kafka.admin import open_topic_admin
from sprompts.daemon.serve import Daemon
from sprompts.daemon.settings import Settings
from sprompts.monitors.drift import detect_declines
from sprompts.monitors.rolling import compute_rolling_metrics
from sprompts.protocol.predictions import build_response
from sprompts.storage.monitoring.accuracy import find_stale_session
from sprompts.storage.monitoring.live_metrics import LiveMetrics, load_live_metrics
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.revisions import activate_session

SESSION_COUNT = 4
TIMEOUT_SECONDS = 900
IDENTITY = ModelIdentity(method="one-pass", backbone="none", weights_digest="0", preprocessing="none")
TOP_CLASSES = tuple((label, random.random()) for label in ("dog", "elephant", "giraffe", "guitar", "horse"))


def activate_stub_sessions(registry: Registry) -> None:
    """Activate SESSION_COUNT sessions that have no tensors."""
    for index in range(SESSION_COUNT):
        session = Session(f"d{index}", ("dog", "horse"), 500, SessionDetails(500), tensors=b"")
        with registry.write() as db:
            activate_session(db, session, IDENTITY, parent_id=None)


def create_prediction(session_id: int) -> Prediction:
    label, confidence = TOP_CLASSES[0]
    return Prediction(
        label=label,
        confidence=confidence,
        top=TOP_CLASSES,
        domain="d",
        session=session_id,
        revision=SESSION_COUNT,
        distance=0.5,
        novel=False,
        novelty=0.5,
    )


def publish_messages(settings: Settings, topic: str, messages: Iterable[Mapping[str, Any]]) -> None:
    producer = Producer({"bootstrap.servers": settings.brokers, "queue.buffering.max.messages": 0})
    for message in messages:
        producer.produce(topic, orjson.dumps(message), key=message["id"])
    producer.flush()


def measure_monitor(
    settings: Settings,
    registry: Registry,
    *,
    message_kind: str,
    message_count: int,
    get_processed_count: Callable[[LiveMetrics], int],
) -> None:
    """Run a daemon until it has processed `message_count` messages, and print its CPU time per message."""
    with Daemon(settings, ["ingest"]):
        start_cpu_time = time.process_time()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        processed_count = 0
        while processed_count < message_count or find_stale_session(registry) is not None:
            if time.monotonic() > deadline:
                sys.exit(f"Only {processed_count:,} {message_kind} were processed in {TIMEOUT_SECONDS} s.")
            time.sleep(0.25)
            with registry.read() as db:
                processed_count = sum(map(get_processed_count, load_live_metrics(db).values()))
        cpu_seconds = time.process_time() - start_cpu_time
        database_bytes = settings.default_database_path.stat().st_size
    print(
        f"{message_count:,} {message_kind}: {1e6 * cpu_seconds / message_count:.1f} µs each; "
        f"the registry has {database_bytes / 1e6:.1f} MB"
    )


def main(message_count: int) -> None:
    # The first calls import river, which takes about a second and is excluded from the measurement.
    detect_declines([True])
    compute_rolling_metrics([("dog", "dog")])
    request_ids = [uuid.uuid4().hex for _ in range(message_count)]
    predictions = [create_prediction(session_id) for session_id in range(1, SESSION_COUNT + 1)]
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=Path(home), database_url=None, topic_prefix=uuid.uuid4().hex, http="off")
        with Registry(settings.get_registry_url()) as registry, open_topic_admin(settings) as admin:
            activate_stub_sessions(registry)
            admin.ensure_topics(admin.topics)
            try:
                responses = (
                    build_response(request_id, random.choice(predictions)) for request_id in request_ids
                )
                publish_messages(settings, admin.topics.predictions, responses)
                measure_monitor(
                    settings,
                    registry,
                    message_kind="predictions",
                    message_count=message_count,
                    get_processed_count=lambda metrics: metrics.counts.prediction_count,
                )
                feedback = ({"id": request_id, "label": "dog"} for request_id in request_ids)
                publish_messages(settings, admin.topics.feedback, feedback)
                measure_monitor(
                    settings,
                    registry,
                    message_kind="feedback messages",
                    message_count=message_count,
                    get_processed_count=lambda metrics: metrics.counts.labeled_count,
                )
            finally:
                admin_client = AdminClient({"bootstrap.servers": settings.brokers})
                for deletion in admin_client.delete_topics(list(admin.topics)).values():
                    deletion.result(30)


if __name__ == "__main__":
    main(int(sys.argv[1]))
