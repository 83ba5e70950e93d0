"""`SqlOffsetConsumer` against a real broker and registry."""

import threading

from confluent_kafka import TopicPartition

from sprompts.daemon.kafka.prefix_state import PrefixState
from sprompts.daemon.runtime.offset_store import open_sql_offset_consumer
from sprompts.protocol.log_position import LogPosition
from sprompts.storage.offsets import advance_offsets, get_next_offsets
from sprompts.storage.outbox import get_unpublished_events


def test_reading_starts_at_the_stored_offsets_and_ignores_the_reported_ones(harness):
    harness.create_topics()
    for index in range(5):
        harness.produce("feedback", {"index": index}, partition=0)
    harness.flush()

    def open_consumer(on_assigned):
        topic = f"{harness.prefix}.feedback"
        settings = harness.build_settings()
        return open_sql_offset_consumer(
            settings, harness.registry, topic, purpose="test", on_assigned=on_assigned
        )

    assigned = threading.Event()
    with open_consumer(assigned.set) as consumer:
        assert not assigned.is_set()
        assert harness.wait_until(lambda: consumer.poll().records)[0].offset == 0
        assert assigned.is_set()
        with harness.registry.write() as db:
            advance_offsets(db, consumer.topic_info, {0: 3})
        consumer.report_offsets({0: 5})
        group_id = f"{harness.prefix}.test.{harness.registry.uuid}"

        def is_reported():
            consumer.poll()
            return consumer.admin.get_committed_offsets(consumer.topic_info, group_id) == {0: 5}

        harness.wait_until(is_reported)
    with open_consumer(assigned.set) as consumer:
        assert harness.wait_until(lambda: consumer.poll().records)[0].offset == 3


def test_records_that_were_fetched_but_not_stored_are_not_recorded_as_handled(harness):
    harness.create_topics()
    for index in range(5):
        harness.produce("feedback", {"index": index}, partition=0)
    harness.flush()
    topic = f"{harness.prefix}.feedback"
    with open_sql_offset_consumer(
        harness.build_settings(), harness.registry, topic, purpose="test", on_assigned=lambda: None
    ) as consumer:
        harness.wait_until(lambda: consumer.poll().positions.get(0) == 5)
        with harness.registry.write() as db:
            advance_offsets(db, consumer.topic_info, {0: 3})
        consumer.report_offsets({0: 5})
        handled = PrefixState(consumer.admin, harness.prefix).get_handled_positions(consumer.topic_info)
    assert handled[0] == LogPosition(3, leader_epoch=0)


def test_a_gap_is_recorded_only_after_the_held_records_are_stored(harness, caplog):
    topic = f"{harness.prefix}.feedback"

    def send_messages():
        for _ in range(3):
            harness.produce("feedback", bytes(3 << 20), partition=0)  # A fetch returns one of these.
        harness.flush()

    def get_stored_offset():
        with harness.registry.read() as db:
            return get_next_offsets(db, consumer.topic_info)[0]

    harness.create_topics()
    send_messages()
    with open_sql_offset_consumer(
        harness.build_settings(), harness.registry, topic, purpose="test", on_assigned=lambda: None
    ) as consumer:
        held_records = harness.wait_until(lambda: consumer.poll().records)
        send_messages()
        [deletion] = harness.admin.delete_records([TopicPartition(topic, 0, 5)]).values()
        deletion.result(30)
        harness.wait_until(
            lambda: held_records.extend(consumer.poll(read_ahead=True).records) or "expired" in caplog.text
        )
        assert get_stored_offset() == 0
        with harness.registry.write() as db:
            advance_offsets(db, consumer.topic_info, {0: len(held_records)})
        assert harness.wait_until(lambda: consumer.poll().records)[0].offset == 5
    [event] = get_unpublished_events(harness.registry).values()
    assert (event["type"], event["count"]) == ("data.lost", 5 - len(held_records))


def test_a_deferred_gap_is_recorded_while_another_partition_has_a_backlog(harness):
    topic = f"{harness.prefix}.feedback"
    backlog_count = 16
    harness.create_topics()
    harness.produce("feedback", b"first", partition=1)
    harness.flush()
    with open_sql_offset_consumer(
        harness.build_settings(), harness.registry, topic, purpose="test", on_assigned=lambda: None
    ) as consumer:
        records = harness.wait_until(lambda: consumer.poll().records)
        for _ in range(backlog_count):
            harness.produce("feedback", bytes(2 << 20), partition=0)  # A fetch returns one of these.
        harness.flush()
        for _ in range(3):
            harness.produce("feedback", b"expiring", partition=1)
        harness.flush()
        [deletion] = harness.admin.delete_records([TopicPartition(topic, 1, 3)]).values()
        deletion.result(30)

        def is_gap_recorded():
            polled_records = consumer.poll().records
            if get_unpublished_events(harness.registry):
                return True
            while polled_records:  # As ingest does, read ahead until a poll is empty.
                records.extend(polled_records)
                polled_records = consumer.poll(read_ahead=True).records
            return False

        harness.wait_until(is_gap_recorded)
    assert len(records) < backlog_count / 2
