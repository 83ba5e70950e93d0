"""A broker that loses the tail of its logs, as after a power failure: Kafka does not fsync by default."""

import os
from collections import Counter
from contextlib import ExitStack

import pytest
from confluent_kafka import Producer

from sprompts.daemon.kafka.admin import open_topic_admin
from sprompts.daemon.kafka.group_consumer import GroupConsumer
from sprompts.daemon.local_broker.broker import run_local_broker
from sprompts.daemon.local_broker.ports import find_free_port
from sprompts.storage.batches.operations import discard_batch

# Lets the restarted broker register without waiting for the killed one's session.
BROKER_PROPERTIES = "broker.heartbeat.interval.ms=300\nbroker.session.timeout.ms=2000\n"
ROLES = ["ingest", "predict"]


class LossyBroker(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self._directory = directory
        self._port = find_free_port()
        self._segment_sizes = {}
        self.address = self._start()

    def record_segment_sizes(self):
        patterns = ("data/*.train-*/*.log", "data/*.requests-*/*.log")
        paths = [path for pattern in patterns for path in self._directory.glob(pattern)]
        self._segment_sizes = {path: path.stat().st_size for path in paths}

    def restart_with_recorded_sizes(self):
        self.close()
        for path, size in self._segment_sizes.items():
            os.truncate(path, size)
        self._start()

    def _start(self):
        broker = self.enter_context(run_local_broker(self._directory, self._port, BROKER_PROPERTIES))
        self.callback(broker.process.kill)
        return broker.address


@pytest.fixture
def lossy_broker(tmp_path):
    with LossyBroker(tmp_path / "kafka") as broker:
        yield broker


@pytest.fixture
def broker(lossy_broker):
    return lossy_broker.address


def send_messages(harness, name, counts):
    """Send samples of the domain `name`, and as many requests. `counts` maps a partition to their number."""
    for partition, count in counts.items():
        for index in range(count):
            image = harness.create_png()
            harness.produce("train", image, partition=partition, domain=name, label="ab"[index % 2])
            harness.produce("requests", image, partition=partition, id=f"{name}-{partition}-{index}")
    harness.flush()


def wait_until_handled(harness, name, *, sample_count, response_count):
    harness.wait_until(lambda: harness.get_batch_states().get(name) == ("open", sample_count))
    harness.wait_for_messages("predictions", response_count)


def read_domains(harness, consumer, count):
    domains = []

    def poll_records():
        domains.extend(dict(record.headers)["domain"].decode() for record in consumer.poll().records)
        return len(domains) >= count

    harness.wait_until(poll_records)
    return Counter(domains)


def test_reading_resumes_where_a_truncated_log_diverges(harness, lossy_broker, trained_model):
    """Partition 0 is refilled beyond the stored offset, partition 1 below it, and partition 2 not at all."""
    settings = harness.build_settings()
    harness.create_topics()
    gaps = []
    with ExitStack() as stack:
        # Unlike the daemon, this consumer stays open through the loss.
        admin = stack.enter_context(open_topic_admin(settings))
        topic_info = admin.get_topic_info(admin.topics.train)
        consumer = GroupConsumer(settings, admin, topic_info, group_id="open", on_gap=gaps.append)
        stack.callback(consumer.close)
        with harness.create_daemon(trained_model, ROLES):
            send_messages(harness, "discarded", {0: 4, 1: 4, 2: 4})
            wait_until_handled(harness, "discarded", sample_count=12, response_count=12)
            discard_batch(harness.registry, "discarded")
            lossy_broker.record_segment_sizes()
            send_messages(harness, "lost", {0: 3, 1: 3, 2: 3})
            wait_until_handled(harness, "lost", sample_count=9, response_count=21)
            assert read_domains(harness, consumer, 21) == {"discarded": 12, "lost": 9}
        positions = consumer.poll().positions  # An empty fetch must not erase the leader epochs.
        consumer.commit_offsets(positions, wait=True)

        lossy_broker.restart_with_recorded_sizes()
        harness.producer = Producer(harness.client_config)
        send_messages(harness, "new", {0: 5, 1: 2})
        stack.enter_context(harness.create_daemon(trained_model, ROLES, delivery="exactly-once"))
        assert read_domains(harness, consumer, 7) == {"new": 7}
        wait_until_handled(harness, "new", sample_count=7, response_count=28)
        harness.wait_until(lambda: harness.get_committed_request_offsets()[:3] == [9, 6, 4])
        harness.wait_until(lambda: consumer.poll() and len(gaps) == 3)
        events = harness.wait_until(lambda: len(losses := list_losses(harness)) >= 6 and losses)

    assert sorted(gap[1:4] for gap in gaps) == [(0, 7, 4), (1, 7, 4), (2, 7, 4)]
    assert events == [(topic, partition, 7) for topic in ("requests", "train") for partition in range(3)]
    assert harness.get_batch_states().keys() == {"lost", "new"}
    response_counts = Counter(response["id"] for response in harness.read_messages("predictions"))
    assert list(response_counts.values()) == [1] * 28


def list_losses(harness):
    events = [event for event in harness.read_messages("events") if event["type"] == "data.lost"]
    return sorted(
        (event["topic"].rpartition(".")[2], event["partition"], event["offset"]) for event in events
    )
