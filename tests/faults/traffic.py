"""Produces numbered samples and requests, and collects the daemon's output, using confluent-kafka."""

import io
import itertools
import json
import random
import re
import threading
import time
from collections import defaultdict

from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from PIL import Image

from sprompts.protocol.topics import Topics

PARTITION_COUNT = 6
BATCH_SIZE = 12
"""The number of valid samples in a batch."""
UNNAMED_BATCH_DOMAIN = "day"
"""The domain whose batches are sent without a batch name."""
INVALID_IMAGE = b"not an image"
SAMPLE_ID_PATTERN = re.compile(rb"<sample (\d+)>")


def find_sample_ids(data):
    """Return the ids of the samples whose bytes occur in `data`. Each sample ends in a tag with its id."""
    return [int(sample_id) for sample_id in SAMPLE_ID_PATTERN.findall(data)]


def create_image(domain, label, message_id):
    """Return a PNG with a background color set by `domain`, and a square whose color is set by `label`."""
    image = Image.new("RGB", (32, 32), tuple(random.Random(domain).randbytes(3)))
    left = message_id % 16
    top = message_id // 16 % 16
    image.paste("white" if label == "a" else "black", (left, top, left + 16, top + 16))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


class TrafficClient:
    """A producer and a read-committed consumer for the topics under `topic_prefix`.

    `client_config` holds further librdkafka properties for both.

    Attributes:
        sample_domains: The domain of each sample that was sent, by id.
        request_validity: Whether each request that was sent has a valid image, by id.
        responses: The messages read from the predictions topic, by request id, including duplicates.
        response_times: The monotonic time at which each request's first response was read, by request id.
        events: The events that were read, by event id.
        dead_letters: The dead letters that were read, by the original's (topic, partition, offset).
    """

    def __init__(self, brokers, topic_prefix, client_config=None):
        self.topics = Topics.from_prefix(topic_prefix)
        self.sample_domains = {}
        self.request_validity = {}
        self.responses = defaultdict(list)
        self.response_times = {}
        self.events = {}
        self.dead_letters = {}
        self._topic_prefix = topic_prefix
        self._client_config = {"bootstrap.servers": brokers, "log_level": 0, "reconnect.backoff.max.ms": 500}
        self._client_config |= client_config or {}
        self._producer = Producer(self._client_config | {"enable.idempotence": True, "message.timeout.ms": 0})
        self._delivery_errors = []
        self._consumer = None
        self._consumer_lock = threading.Lock()
        self._message_ids = itertools.count()

    def has_topics(self):
        existing_topics = AdminClient(self._client_config).list_topics(timeout=30).topics
        return all(topic in existing_topics for topic in self.topics)

    def send_batch(self, domain, *, send_marker=True):
        """Send BATCH_SIZE valid samples and an invalid one across all partitions, and then their marker."""
        sample_ids = [next(self._message_ids) for _ in range(BATCH_SIZE + 1)]
        batch_fields = {"domain": domain}
        if domain != UNNAMED_BATCH_DOMAIN:
            batch_fields["batch"] = f"from {sample_ids[0]}"
        for sample_id in sample_ids:
            label = "ab"[sample_id % 2]
            image = INVALID_IMAGE if sample_id == sample_ids[-1] else create_image(domain, label, sample_id)
            self.sample_domains[sample_id] = domain
            headers = {**batch_fields, "label": label, "id": str(sample_id)}
            value = image + b"<sample %d>" % sample_id
            self._produce(self.topics.train, value, sample_id % PARTITION_COUNT, headers)
        if send_marker:
            marker = {**batch_fields, "complete": True, "count": len(sample_ids)}
            self._produce(self.topics.train, json.dumps(marker), sample_ids[0] % PARTITION_COUNT, headers={})

    def send_request(self, domain, *, is_valid=True, partition=None):
        """Send a request with an image that looks like those of `domain`, and return its id."""
        request_id = next(self._message_ids)
        self.request_validity[request_id] = is_valid
        image = create_image(domain, "ab"[request_id % 2], request_id) if is_valid else INVALID_IMAGE
        if partition is None:
            partition = request_id % PARTITION_COUNT
        self._produce(self.topics.requests, image, partition, headers={"id": str(request_id)})
        return request_id

    def flush(self):
        assert self._producer.flush(120) == 0
        assert not self._delivery_errors

    def poll(self):
        """Add the available messages to `responses`, `events` and `dead_letters`."""
        with self._consumer_lock:
            for message in self._get_consumer().consume(10_000, 0.05):
                if not message.error():
                    self._record_message(message.topic(), json.loads(message.value()))
                else:  # After this error, the consumer no longer reads the partition.
                    assert message.error().code() != KafkaError._AUTO_OFFSET_RESET, message.error()

    def has_responses(self, request_ids):
        """Poll, and return whether each of `request_ids` has a response."""
        self.poll()
        return self.responses.keys() >= set(request_ids)

    def has_all_responses(self):
        """Poll, and return whether the ids of the responses are exactly those of the requests."""
        self.poll()
        return self.responses.keys() == self.request_validity.keys()

    def is_caught_up(self):
        """Poll, and return whether the consumer has reached the end of every partition."""
        self.poll()
        consumer = self._get_consumer()
        for position in consumer.position(consumer.assignment()):
            partition = TopicPartition(position.topic, position.partition)
            _, end_offset = consumer.get_watermark_offsets(partition, timeout=30)
            if max(position.offset, 0) < end_offset:
                return False
        return True

    def read_events(self, event_type):
        """Poll, and return the events of `event_type` that have been read so far."""
        self.poll()
        return [event for event in self.events.values() if event["type"] == event_type]

    def close(self):
        self._producer.purge()
        if self._consumer is not None:
            self._consumer.close()

    def delete_topics(self):
        admin = AdminClient(self._client_config)
        for deletion in admin.delete_topics(list(self.topics)).values():
            deletion.exception(30)

    def _produce(self, topic, value, partition, headers):
        self._producer.produce(
            topic, value, partition=partition, headers=headers, on_delivery=self._record_delivery
        )
        self._producer.poll(0)

    def _record_delivery(self, error, message):
        if error:
            self._delivery_errors.append(error)

    def _get_consumer(self):
        """Return the consumer. It is created on first use, when the topics exist."""
        if self._consumer is None:
            consumer_config = {
                "group.id": f"{self._topic_prefix}.user",
                "enable.auto.commit": False,
                "isolation.level": "read_committed",
                "auto.offset.reset": "error",
                "enable.partition.eof": True,
            }
            partitions = [
                TopicPartition(topic, partition, 0)
                for topic in (self.topics.predictions, self.topics.events, self.topics.dead_letters)
                for partition in range(PARTITION_COUNT)
            ]
            self._consumer = Consumer(self._client_config | consumer_config)
            self._consumer.assign(partitions)
        return self._consumer

    def _record_message(self, topic, body):
        if topic == self.topics.predictions:
            self.responses[int(body["id"])].append(body)
            self.response_times.setdefault(int(body["id"]), time.monotonic())
        elif topic == self.topics.events:
            self.events[body["id"]] = body
        else:
            self.dead_letters[body["topic"], body["partition"], body["offset"]] = body
