"""Fixtures that use the daemon as a user does: through another Kafka client and the documented messages."""

import io
import json
import threading
import time
import uuid
from contextlib import closing
from types import SimpleNamespace

import pytest
from PIL import Image

from sprompts.core.identity import ModelIdentity
from sprompts.core.prediction import Prediction
from sprompts.core.session import Sample, Session
from sprompts.core.session_details import SessionDetails
from sprompts.daemon.settings import Settings
from sprompts.data.images import decode_image
from sprompts.errors import NoSessionError
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.queries import list_sessions

PARTITION_COUNT = 6


class StubModel:
    """A stand-in for `Model` that computes nothing, for tests of the daemon rather than of the method.

    Attributes:
        training_calls: The domain, labels and parent of each completed `train_session` call.
        batch_sizes: The number of images in each `predict` call.
        training_started: Set when `train_session` is entered.
        block_training: While set, `train_session` reports progress and does not return.
        training_error: If not None, `train_session` raises it.
        device_error: If not None, every computation raises it, as after a sticky CUDA error.
    """

    FAILING_IMAGE_WIDTH = 13
    """`predict` raises for a batch that contains an image of this width."""

    device = SimpleNamespace(type="cpu")
    device_name = "cpu"
    batch_size = 64

    def __init__(self):
        self.identity = ModelIdentity("one-pass", "stub", weights_digest="0", preprocessing="none")
        self.sessions = {}
        self.revision = 0
        self.training_calls = []
        self.batch_sizes = []
        self.training_started = threading.Event()
        self.block_training = threading.Event()
        self.training_error = None
        self.device_error = None

    @property
    def is_ready(self):
        return bool(self.sessions)

    def train_session(self, domain, samples, *, parent=None, progress=None, **_):
        self.training_started.set()
        while self.block_training.is_set():
            progress(0.5)
            time.sleep(0.02)
        self.probe_backbone()
        if self.training_error:
            raise self.training_error
        self.training_calls.append((domain, [sample.label for sample in samples], parent))
        return Session(domain, ("a", "b"), len(samples), SessionDetails(len(samples)), b"tensors", b"sums")

    def activate_sessions(self, sessions, revision=0):
        self.sessions = sessions
        self.revision = revision

    def probe_backbone(self):
        if self.device_error:
            raise self.device_error

    def prepare_image(self, image):
        return decode_image(image)

    def get_image_preparer(self):
        return decode_image

    def predict(self, images, domains):
        self.probe_backbone()
        self.batch_sizes.append(len(images))
        if any(image.width == self.FAILING_IMAGE_WIDTH for image in images):
            raise RuntimeError("injected model failure")
        return [self._predict_for_domain(domain) for domain in domains]

    def _predict_for_domain(self, domain):
        for session_id, session in sorted(self.sessions.items(), reverse=True):
            if domain in (None, session.domain):
                return Prediction(
                    label="a",
                    confidence=1.0,
                    top=(("a", 1.0),),
                    domain=session.domain,
                    session=session_id,
                    revision=self.revision,
                    distance=0.0,
                    novel=False,
                    novelty=None,
                )
        return NoSessionError(f"No session serves {domain}.")


class DaemonHarness:
    """A private topic prefix and home directory, with confluent-kafka clients for them.

    Methods take a topic's name without the prefix, such as "train".
    """

    def __init__(self, broker, home):
        from confluent_kafka import Producer
        from confluent_kafka.admin import AdminClient

        self.prefix = f"t{uuid.uuid4().hex[:12]}"
        self.home = home
        self.database_url = None
        self.client_config = {"bootstrap.servers": broker, "log_level": 0}
        self.admin = AdminClient(self.client_config)
        self.producer = Producer(self.client_config | {"message.max.bytes": 32 << 20})
        self._consumers = {}
        self._messages = {}
        self._registry = None

    @staticmethod
    def wait_until(condition, timeout_seconds=90):
        """Return the first truthy result of `condition`."""
        deadline = time.monotonic() + timeout_seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
            time.sleep(0.05)
        return result

    @staticmethod
    def create_png(width=8):
        buffer = io.BytesIO()
        Image.new("RGB", (width, 8)).save(buffer, "PNG")
        return buffer.getvalue()

    def build_settings(self, **overrides):
        defaults = {
            "home": self.home,
            "brokers": self.client_config["bootstrap.servers"],
            "topic_prefix": self.prefix,
            "http": "off",
            "database_url": self.database_url,
        }
        return Settings(**defaults | overrides)

    def create_daemon(self, model=None, roles=(), **overrides):
        from sprompts.daemon.serve import Daemon

        return Daemon(self.build_settings(**overrides), roles, model=model)

    def create_topics(self):
        from sprompts.daemon.kafka.admin import open_topic_admin

        with open_topic_admin(self.build_settings()) as admin:
            admin.ensure_topics(admin.topics)

    @property
    def registry(self):
        self._registry = self._registry or Registry(self.build_settings().get_registry_url())
        return self._registry

    def list_active_sessions(self):
        return [session for session in list_sessions(self.registry) if session.status == "active"]

    def list_batches(self):
        return list_batches(self.registry)

    def get_batch_states(self):
        """Map the domain of each unfinished batch to its status and sample count."""
        return {batch.domain: (batch.status, batch.sample_count) for batch in self.list_batches()}

    def get_committed_request_offsets(self):
        """Return the predict group's committed offset for each partition, or 0 where there is none."""
        from confluent_kafka import Consumer, TopicPartition

        partitions = [TopicPartition(f"{self.prefix}.requests", index) for index in range(PARTITION_COUNT)]
        with closing(Consumer(self.client_config | {"group.id": f"{self.prefix}.predict"})) as consumer:
            return [max(0, partition.offset) for partition in consumer.committed(partitions, 60)]

    def produce(self, topic, value, key=None, partition=-1, **headers):
        """Queue a message. A dict `value` is encoded as JSON, and header values are converted to text."""
        value = json.dumps(value).encode() if isinstance(value, dict) else value
        header_list = [(name, str(header_value)) for name, header_value in headers.items()]
        self.producer.produce(f"{self.prefix}.{topic}", value, key, partition=partition, headers=header_list)

    def flush(self):
        assert self.producer.flush(60) == 0

    def send_batch(self, domain, count=20, first_id=0, **marker_fields):
        """Send `count` samples across all partitions, then a marker if `marker_fields` are given."""
        for sample_id in range(first_id, first_id + count):
            self.produce(
                "train",
                self.create_png(),
                partition=sample_id % PARTITION_COUNT,
                domain=domain,
                label="ab"[sample_id % 2],
                id=sample_id,
            )
        self.flush()
        if marker_fields:
            self.produce("train", {"domain": domain, **marker_fields})
            self.flush()

    def read_messages(self, topic):
        """Return the JSON bodies of all messages received on `topic` so far, each with its `key` added."""
        from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

        if topic not in self._consumers:
            options = {"group.id": "unused", "enable.auto.commit": False, "fetch.wait.max.ms": 50}
            consumer = Consumer(self.client_config | options)
            name = f"{self.prefix}.{topic}"
            consumer.assign(
                [TopicPartition(name, index, OFFSET_BEGINNING) for index in range(PARTITION_COUNT)]
            )
            self._consumers[topic] = consumer
            self._messages[topic] = []
        for message in self._consumers[topic].consume(10_000, 0.05):
            if not message.error():
                self._messages[topic].append({**json.loads(message.value()), "key": message.key()})
        return self._messages[topic]

    def wait_for_messages(self, topic, count):
        """Return all messages on `topic` once there are at least `count`."""
        return self.wait_until(lambda: len(self.read_messages(topic)) >= count and self._messages[topic])

    def wait_for_event(self, event_type):
        """Return the first event of `event_type`."""
        return self.wait_until(
            lambda: [event for event in self.read_messages("events") if event["type"] == event_type]
        )[0]

    def request_predictions(self, images, **headers):
        """Send a request for each of `images`, and return the responses in the same order."""
        request_ids = [uuid.uuid4().hex for _ in images]
        for request_id, image in zip(request_ids, images, strict=True):
            self.produce("requests", image, id=request_id, **headers)
        self.flush()
        self.wait_until(
            lambda: {response["id"] for response in self.read_messages("predictions")} >= set(request_ids)
        )
        responses = {response["id"]: response for response in self._messages["predictions"]}
        return [responses[request_id] for request_id in request_ids]

    def close(self):
        for consumer in self._consumers.values():
            consumer.close()
        if self._registry:
            self._registry.close()
        topics = [name for name in self.admin.list_topics(timeout=30).topics if name.startswith(self.prefix)]
        if topics:
            for deletion in self.admin.delete_topics(topics).values():
                deletion.result(30)


@pytest.fixture
def harness(broker, tmp_path):
    with closing(DaemonHarness(broker, tmp_path / "home")) as daemon_harness:
        yield daemon_harness


@pytest.fixture
def stub_model():
    return StubModel()


@pytest.fixture
def trained_model(harness, stub_model):
    """`stub_model`, with a session for the domain `day` in the harness's registry."""
    from sprompts.daemon.learn.training import learn_session

    samples = [Sample(harness.create_png(), "ab"[index % 2]) for index in range(20)]
    learn_session(harness.registry, stub_model, "day", samples)
    stub_model.training_started.clear()
    return stub_model
