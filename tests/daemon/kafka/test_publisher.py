"""`Publisher.send_batch`, against a real broker and an independent client."""

from contextlib import closing

import orjson
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.errors import MessageSizeTooLargeError
from kafka.partitioner.default import murmur2
from kafka.producer.future import FutureProduceResult

from sprompts.daemon.kafka.admin import PARTITION_COUNT, open_topic_admin
from sprompts.daemon.kafka.consumer import TopicConsumer
from sprompts.daemon.kafka.partitioner import select_partition
from sprompts.daemon.kafka.publisher import BatchFuture, Publisher

SUCCESS_RESULT = (0, -1, None)


@settings(derandomize=True, deadline=None)
@given(st.binary(max_size=70), st.integers(1, 1_000))
def test_partitioner_equals_the_default_partitioner(key, partition_count):
    assert select_partition(key, partition_count) == (murmur2(key) & 0x7FFFFFFF) % partition_count


def test_batch_future_waits_for_every_part_of_a_split_batch():
    unsplit, split, first_half, second_half = (FutureProduceResult(None) for _ in range(4))
    future = BatchFuture(5)
    future.track_batch(unsplit, 2)
    future.track_batch(split, 3)
    for index, half in enumerate([first_half, first_half, second_half]):
        future.rebind(half, index)
    unsplit.success(SUCCESS_RESULT)
    second_half.success(SUCCESS_RESULT)
    assert not future.is_done
    first_half.success(SUCCESS_RESULT)
    assert future.succeeded()


def limit_message_size(harness, topic, byte_count):
    entry = ConfigEntry("max.message.bytes", str(byte_count), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    harness.admin.incremental_alter_configs([resource])[resource].result(30)
    harness.wait_until(
        lambda: (
            harness.admin.describe_configs([resource])[resource].result(30)["max.message.bytes"].value
            == str(byte_count)
        )
    )


@pytest.mark.parametrize("max_message_bytes", [1 << 20, 50_000], ids=["full batches", "split batches"])
def test_batches_arrive_once_and_in_order_on_the_partitions_of_their_keys(harness, max_message_bytes):
    topic = f"{harness.prefix}.predictions"
    messages = [(b"k%d" % (index % 7), orjson.dumps({"id": index, "x": "x" * 2_000})) for index in range(900)]
    with open_topic_admin(harness.build_settings()) as admin:
        admin.ensure_topics([topic])
        limit_message_size(harness, topic, max_message_bytes)
        with closing(Publisher(harness.build_settings())) as publisher:
            futures = [publisher.send_batch(topic, part) for part in (messages[:800], [], messages[800:])]
            publisher.wait_for_acks()
        with closing(TopicConsumer(harness.build_settings())) as consumer:
            records = list(consumer.scan_topic(admin, topic))
    assert all(future.succeeded() for future in futures)
    for partition in range(PARTITION_COUNT):
        assert [(record.key, record.value) for record in records if record.partition == partition] == [
            (key, value)
            for key, value in messages
            if (murmur2(key) & 0x7FFFFFFF) % PARTITION_COUNT == partition
        ]


def test_a_batch_fails_if_one_of_its_messages_is_refused(harness):
    topic = f"{harness.prefix}.train"
    with open_topic_admin(harness.build_settings()) as admin:
        admin.ensure_topics([topic])
    limit_message_size(harness, topic, 1_000)

    def publish_batch():
        with closing(Publisher(harness.build_settings())) as publisher:
            publisher.send_batch(topic, [(b"k", b"x" * length) for length in (10, 10, 2_000)])
            publisher.wait_for_acks()

    with pytest.raises(MessageSizeTooLargeError):
        publish_batch()
