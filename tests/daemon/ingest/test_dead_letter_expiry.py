"""The registry's row for a dead letter is deleted after Kafka has deleted the message, and never before."""

import pytest
from confluent_kafka import OFFSET_END, Producer, TopicPartition

from sprompts.daemon.ingest import dead_letter_expiry
from sprompts.daemon.ingest.dead_letter_expiry import DeadLetterExpiryWorker
from sprompts.daemon.kafka.admin import PARTITION_COUNT
from sprompts.daemon.operations.dead_letters import DeadLetterFilter, list_dead_letters, replay_dead_letters
from sprompts.storage.batches.dead_letters import get_replay_state
from sprompts.storage.status.snapshot import get_status


@pytest.fixture(autouse=True)
def _short_check_interval(monkeypatch):
    monkeypatch.setattr(dead_letter_expiry, "CHECK_INTERVAL_SECONDS", 0.2)


def get_pending_ids(harness):
    return get_replay_state(harness.registry, f"{harness.prefix}.train").pending_ids


def truncate_dead_letter_topic(harness):
    topic = f"{harness.prefix}.dead-letters"
    partitions = [TopicPartition(topic, index, OFFSET_END) for index in range(PARTITION_COUNT)]
    for deletion in harness.admin.delete_records(partitions).values():
        deletion.result(30)


def test_expired_dead_letters_are_deleted_unless_they_belong_to_an_open_batch(harness, database_url):
    harness.database_url = database_url
    image = harness.create_png()
    with harness.create_daemon(roles=["ingest"], max_buffer_bytes=len(image), max_open_batches=1):
        for domain in ("open", "open", "excess"):
            harness.produce("train", image, partition=0, domain=domain, label="a")
        harness.produce("train", b"no domain", partition=0)
        harness.flush()
        harness.wait_until(lambda: len(get_pending_ids(harness)) == 3)
        truncate_dead_letter_topic(harness)
        harness.produce("train", b"no domain either", partition=0)
        harness.flush()
        # An id is "partition-offset-timestamp".
        harness.wait_until(
            lambda: {pending_id.split("-")[1] for pending_id in get_pending_ids(harness)} == {"1", "4"}
        )
    dead_letters = list_dead_letters(harness.build_settings(), DeadLetterFilter())
    assert [dead_letter.offset for dead_letter in dead_letters] == [4]
    assert [(batch.domain, batch.overflowed_count) for batch in harness.list_batches()] == [("open", 1)]
    assert get_status(harness.registry).buffer.overflowed_count == 1


def test_a_dead_letter_is_kept_while_its_replay_is_unread(harness, monkeypatch):
    with harness.create_daemon(roles=["ingest"], max_buffer_bytes=1):
        harness.produce("train", harness.create_png(), domain="d", label="a")
        harness.flush()
        harness.wait_until(lambda: get_pending_ids(harness))
    replay_dead_letters(harness.build_settings(), DeadLetterFilter())
    truncate_dead_letter_topic(harness)
    worker = DeadLetterExpiryWorker(harness.build_settings(), harness.registry)
    has_ingest_caught_up = worker._has_ingest_caught_up
    check_results = []

    def record_check(timestamp):
        check_results.append(has_ingest_caught_up(timestamp))
        return check_results[-1]

    monkeypatch.setattr(worker, "_has_ingest_caught_up", record_check)
    worker.start()
    harness.wait_until(lambda: len(check_results) > 1)
    worker.stop()
    worker.join()
    with harness.create_daemon(roles=["ingest"]):
        harness.wait_until(lambda: [batch.sample_count for batch in harness.list_batches()] == [1])


def test_no_dead_letter_expires_while_a_transaction_is_open(harness):
    with harness.create_daemon(roles=["ingest"]):
        harness.produce("train", b"no domain", partition=0)
        harness.flush()
        harness.wait_until(lambda: get_pending_ids(harness))
    truncate_dead_letter_topic(harness)
    producer = Producer(harness.client_config | {"transactional.id": harness.prefix})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(f"{harness.prefix}.dead-letters", b"uncommitted")
    producer.flush(30)
    worker = DeadLetterExpiryWorker(harness.build_settings(), harness.registry)
    assert worker._find_expired_ids() == []
    producer.abort_transaction(30)
    assert harness.wait_until(worker._find_expired_ids) == list(get_pending_ids(harness))
