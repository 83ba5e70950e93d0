"""`TransactionalPublisher` against a real broker."""

import threading
from contextlib import closing

import pytest
from kafka.structs import ConsumerGroupMetadata

from sprompts.daemon.kafka.admin import open_topic_admin
from sprompts.daemon.kafka.errors import CommitFailedError
from sprompts.daemon.kafka.group_consumer import GroupConsumer, get_predict_group_id
from sprompts.daemon.kafka.transactions import TransactionalPublisher


def test_a_rejected_transaction_commits_neither_messages_nor_offsets(harness):
    settings = harness.build_settings()
    group_id = get_predict_group_id(settings)
    with open_topic_admin(settings) as admin:
        admin.ensure_topics(admin.topics)
        topic_info = admin.get_topic_info(admin.topics.requests)
        with (
            closing(GroupConsumer(settings, admin, topic_info, group_id=group_id, on_gap=print)) as consumer,
            closing(TransactionalPublisher(settings, threading.Event(), group_id)) as publisher,
        ):
            harness.wait_until(lambda: consumer.poll().reassigned)
            metadata = consumer.group_metadata
            wrong_generation = ConsumerGroupMetadata(group_id, metadata.generation_id + 1, metadata.member_id)
            with (
                pytest.raises(CommitFailedError),
                publisher.open_transaction(consumer.build_commit_entries({0: 5}), wrong_generation),
            ):
                publisher.send(admin.topics.predictions, b'{"id": "rejected"}', b"key")
            with publisher.open_transaction(consumer.build_commit_entries({1: 7}), metadata):
                publisher.send(admin.topics.predictions, b'{"id": "committed"}', b"key")
    assert [response["id"] for response in harness.wait_for_messages("predictions", 1)] == ["committed"]
    assert harness.get_committed_request_offsets() == [0, 7, 0, 0, 0, 0]
