"""Rebalances and the idle mode of `GroupConsumer`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
from kafka import TopicPartition
from kafka.structs import OffsetAndMetadata

from sprompts.daemon.kafka import group_consumer
from sprompts.daemon.kafka.admin import PARTITION_COUNT, open_topic_admin
from sprompts.daemon.kafka.group_consumer import GroupConsumer
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.protocol.log_position import LogPosition
from sprompts.protocol.topic_info import TopicInfo


def test_a_rejoin_for_new_metadata_completes_even_if_it_outlasts_a_poll(harness):
    settings = harness.build_settings()
    with open_topic_admin(settings) as admin:
        admin.ensure_topics([admin.topics.feedback])
        topic_info = admin.get_topic_info(admin.topics.feedback)
        consumer = GroupConsumer(settings, admin, topic_info, group_id=harness.prefix, on_gap=print)

        def is_assigned():
            return len(consumer.poll().positions) == PARTITION_COUNT and not consumer.is_joining

        with closing(consumer):
            harness.wait_until(is_assigned)
            # Simulate partitions that become known only after the first assignment.
            coordinator = consumer._consumer._coordinator
            coordinator._assignment_snapshot = {}
            # A paused poll is short enough for the rejoin to outlast it.
            harness.wait_until(lambda: consumer.poll(paused=True).reassigned or consumer.is_joining, 20)
            harness.wait_until(lambda: coordinator._join_task is None or coordinator._join_task.is_done)
            harness.wait_until(is_assigned, 20)


@pytest.fixture
def idle_consumer(harness, monkeypatch):
    """A consumer of the feedback topic that has just sent a fetch for the broker to hold."""
    monkeypatch.setattr(group_consumer, "IDLE_AFTER_SECONDS", 0.3)
    monkeypatch.setattr(group_consumer, "IDLE_FETCH_WAIT_SECONDS", 5)
    monkeypatch.setattr(group_consumer, "IDLE_POLL_TIMEOUT_SECONDS", 0.05)
    settings = harness.build_settings()
    with open_topic_admin(settings) as admin:
        admin.ensure_topics([admin.topics.feedback])
        topic_info = admin.get_topic_info(admin.topics.feedback)
        consumer = GroupConsumer(settings, admin, topic_info, group_id=harness.prefix, on_gap=print)
        with closing(consumer):
            harness.wait_until(lambda: consumer.poll() and consumer._consumer._manager.fetch_wait_seconds)
            yield consumer


def test_an_idle_consumer_receives_a_record_of_any_partition_from_its_held_fetch(harness, idle_consumer):
    with mock.patch.object(idle_consumer._consumer, "poll", side_effect=AssertionError("a full poll")):
        assert idle_consumer.poll().records == []
        threading.Timer(
            0.1, lambda: (harness.produce("feedback", b"0", partition=0), harness.flush())
        ).start()
        assert [record.value for record in idle_consumer.poll(timeout_seconds=20).records] == [b"0"]
    harness.produce("feedback", b"5", partition=5)
    harness.flush()
    [record] = harness.wait_until(lambda: idle_consumer.poll().records, 20)
    assert record.value == b"5"
    assert idle_consumer.poll().positions == {0: 1, 1: 0, 2: 0, 3: 0, 4: 0, 5: 1}


def test_leaving_the_idle_mode_wakes_the_heartbeat_loop(harness, idle_consumer):
    """kafka-python's `poll` spins from when a heartbeat is due until that loop has sent it."""
    coordinator = idle_consumer._consumer._coordinator
    heartbeat = coordinator.heartbeat
    heartbeat.config["heartbeat_interval_ms"] = 600_000
    with mock.patch.object(
        heartbeat, "time_to_next_heartbeat", wraps=heartbeat.time_to_next_heartbeat
    ) as spy:
        coordinator._heartbeat_wakeup.notify()
        harness.wait_until(lambda: spy.call_count >= 2)  # The loop now sleeps for that interval.
    last_send_time = heartbeat.last_send
    idle_consumer._idle_mode.set_enabled(False)
    harness.wait_until(lambda: heartbeat.last_send > last_send_time, 20)


def test_an_idle_consumer_returns_no_record_of_a_recreated_topic(harness, idle_consumer):
    topic = f"{harness.prefix}.feedback"
    harness.admin.delete_topics([topic])[topic].result(30)
    harness.wait_until(lambda: topic not in harness.admin.list_topics(timeout=30).topics)
    harness.create_topics()
    harness.produce("feedback", b"new")
    harness.flush()
    with pytest.raises(SpromptsError, match="was recreated"):
        harness.wait_until(lambda: idle_consumer.poll().records, 20)


class SlowSeekConsumer:
    """A `KafkaConsumer` stub whose seek to offset 0 waits for a seek to another offset, or for one second."""

    def __init__(self, partition):
        self.offset = None
        self.config = {"session_timeout_ms": 15_000}
        self._coordinator = SimpleNamespace(need_rejoin=lambda: False)
        self.placeholder_seek_started = threading.Event()
        self._partition = partition
        self._subscription = self
        self._real_seek_finished = threading.Event()

    def seek(self, partition, offset):
        if offset == 0:
            self.placeholder_seek_started.set()
            self._real_seek_finished.wait(1)
        self.offset = getattr(offset, "offset", offset)
        self._real_seek_finished.set()

    def assignment(self):
        return {self._partition}

    def all_consumed_offsets(self):
        return {self._partition: OffsetAndMetadata(self.offset or 0, "", -1)}

    def poll(self, timeout_ms):
        return {}

    def _ignore_call(self, *args, **kwargs):
        pass

    subscribe = pause = resume = group_metadata = _ignore_call


def test_a_poll_during_the_assignment_callback_keeps_the_start_offset(monkeypatch):
    topic_info = TopicInfo("requests", "topic-id", partition_count=1)
    partition = TopicPartition(topic_info.name, 0)
    kafka_consumer = SlowSeekConsumer(partition)
    monkeypatch.setattr(group_consumer, "IdleMode", mock.Mock(return_value=mock.Mock(is_enabled=False)))
    monkeypatch.setattr(group_consumer, "create_kafka_consumer", lambda *args, **kwargs: kafka_consumer)
    admin = SimpleNamespace(get_topic_info=lambda topic: topic_info)
    consumer = GroupConsumer(
        Settings(),
        admin,
        topic_info,
        group_id="group",
        on_gap=print,
        load_start_positions=lambda _: {0: LogPosition(42)},
    )
    with ThreadPoolExecutor(1) as network_thread:
        callback = network_thread.submit(consumer.on_partitions_assigned, [partition])
        assert kafka_consumer.placeholder_seek_started.wait(60)
        result = consumer.poll()
        callback.result()
    assert result.reassigned
    assert result.positions == {0: 42}
    assert kafka_consumer.offset == 42


class PositionStubConsumer(SlowSeekConsumer):
    """A `KafkaConsumer` stub whose `position` a test advances."""

    def seek(self, partition, offset):
        self.position = offset

    def all_consumed_offsets(self):
        return {self._partition: self.position} if isinstance(self.position, OffsetAndMetadata) else {}


def test_a_commit_keeps_the_start_epoch_while_records_of_an_earlier_epoch_are_fetched(monkeypatch):
    """A commit can lead the position. With the position's epoch, it would look like a truncated log."""
    topic_info = TopicInfo("requests", "topic-id", partition_count=1)
    partition = TopicPartition(topic_info.name, 0)
    kafka_consumer = PositionStubConsumer(partition)
    monkeypatch.setattr(group_consumer, "IdleMode", mock.Mock(return_value=mock.Mock(is_enabled=False)))
    monkeypatch.setattr(group_consumer, "create_kafka_consumer", lambda *args, **kwargs: kafka_consumer)
    start_positions = {0: LogPosition(240, 4)}
    consumer = GroupConsumer(
        Settings(),
        SimpleNamespace(get_topic_info=lambda topic: topic_info),
        topic_info,
        group_id="group",
        on_gap=print,
        load_start_positions=lambda _: start_positions,
    )
    consumer.on_partitions_assigned([partition])
    consumer.poll()
    kafka_consumer.position = OffsetAndMetadata(241, "", 3)
    consumer.poll()
    assert consumer.build_commit_entries({0: 256})[partition].leader_epoch == 4

    start_positions[0] = LogPosition(100, 2)
    consumer.on_partitions_assigned([partition])
    consumer.poll()
    assert consumer.build_commit_entries({0: 100})[partition].leader_epoch == 2
