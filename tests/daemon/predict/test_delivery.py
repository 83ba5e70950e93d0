"""The delivery guarantees. The harness reads with confluent-kafka, which is read-committed by default."""

import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
from confluent_kafka import Producer, TopicPartition

from sprompts.daemon.kafka.admin import PARTITION_COUNT
from sprompts.daemon.predict.delivery import AtLeastOnceDelivery
from sprompts.daemon.serving import pipeline

PREDICT_ROLE = ["predict"]
EXACTLY_ONCE = {"delivery": "exactly-once"}


def send_requests(harness, request_ids):
    """Send a request for each id. Those whose id is a multiple of 10 are not images."""
    for request_id in request_ids:
        value = harness.create_png() if request_id % 10 else b"text"
        harness.produce("requests", value, partition=request_id % PARTITION_COUNT, id=request_id)
    harness.flush()


def read_to_end(harness, topic):
    """Return all messages on `topic`. Receiving a sentinel on each partition proves that all were read."""
    for partition in range(PARTITION_COUNT):
        harness.produce(topic, {}, key=b"end", partition=partition)
    harness.flush()
    harness.wait_until(
        lambda: sum(message["key"] == b"end" for message in harness.read_messages(topic)) == PARTITION_COUNT
    )
    return [message for message in harness.read_messages(topic) if message["key"] != b"end"]


def assert_delivered_exactly_once(harness, request_count):
    harness.wait_until(lambda: sum(harness.get_committed_request_offsets()) == request_count)
    response_counts = Counter(response["id"] for response in read_to_end(harness, "predictions"))
    assert response_counts == Counter(map(str, range(request_count)))
    assert len(read_to_end(harness, "dead-letters")) == request_count // 10


def test_each_response_is_delivered_once_across_rebalances(harness, trained_model):
    with harness.create_daemon(trained_model, PREDICT_ROLE, **EXACTLY_ONCE):
        for first_id in (0, 2000):
            second_model = type(trained_model)()
            send_requests(harness, range(first_id, first_id + 1000))
            with harness.create_daemon(second_model, PREDICT_ROLE, **EXACTLY_ONCE):
                send_requests(harness, range(first_id + 1000, first_id + 2000))
                harness.wait_until(lambda model=second_model: model.batch_sizes)
        assert_delivered_exactly_once(harness, 4000)


# A daemon that signals itself inside its first transaction with responses, on entering the given method of
# kafka-python's transaction manager.
FAULTY_DAEMON_SCRIPT = """
import os, runpy, sys, time
from kafka.producer.transaction_manager import TransactionManager
from sprompts.daemon.kafka import consumer, transactions
from sprompts.daemon.serve import Daemon
from sprompts.daemon.settings import Settings

conftest_path, settings_json, signal_number, method_name = sys.argv[1:]
assert consumer.SESSION_TIMEOUT_MS and transactions.TRANSACTION_TIMEOUT_MS
consumer.SESSION_TIMEOUT_MS = 6000
transactions.TRANSACTION_TIMEOUT_MS = 3000
original_method = getattr(TransactionManager, method_name)

def fail_once(self, *args):
    if self._partitions_in_transaction:
        setattr(TransactionManager, method_name, original_method)
        print("failing", flush=True)
        os.kill(os.getpid(), int(signal_number))
        time.sleep(0.1)
    return original_method(self, *args)

setattr(TransactionManager, method_name, fail_once)
model = runpy.run_path(conftest_path)["StubModel"]()
with Daemon(Settings.model_validate_json(settings_json), ["predict"], model=model):
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("fault_signal", "method_name"),
    [(signal.SIGKILL, "begin_commit"), (signal.SIGSTOP, "send_offsets_to_transaction")],
)
def test_a_daemon_killed_or_suspended_in_a_transaction_causes_no_duplicate(
    harness, trained_model, fault_signal, method_name
):
    harness.create_topics()
    send_requests(harness, range(300))
    conftest_path = Path(__file__).parents[1] / "conftest.py"
    settings_json = harness.build_settings(**EXACTLY_ONCE).model_dump_json(exclude_unset=True)
    arguments = [conftest_path, settings_json, str(int(fault_signal)), method_name]
    command = [sys.executable, "-c", FAULTY_DAEMON_SCRIPT, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as faulty_daemon:
        try:
            assert faulty_daemon.stdout.readline() == b"failing\n"
            assert harness.read_messages("predictions") == []
            with harness.create_daemon(trained_model, PREDICT_ROLE, **EXACTLY_ONCE):
                harness.wait_for_messages("predictions", 300)
            request_count = 300
            if fault_signal == signal.SIGSTOP:
                # Once resumed, it must discard its in-flight requests, and then serve alone.
                faulty_daemon.send_signal(signal.SIGCONT)
                send_requests(harness, range(300, 400))
                request_count = 400
            assert_delivered_exactly_once(harness, request_count)
        finally:
            faulty_daemon.kill()


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_transaction_markers_are_not_reported_as_lost_requests(harness, trained_model, caplog, delivery):
    topic = f"{harness.prefix}.requests"
    producer = Producer(harness.client_config | {"transactional.id": harness.prefix})
    with harness.create_daemon(trained_model, PREDICT_ROLE, delivery=delivery):
        producer.init_transactions(60)
        for end_transaction in (producer.commit_transaction, producer.abort_transaction):
            producer.begin_transaction()
            producer.produce(topic, harness.create_png(), partition=0)
            producer.flush(60)
            end_transaction(60)
        harness.wait_until(lambda: harness.get_committed_request_offsets()[0] == 4, 30)
    for deletion in harness.admin.delete_records([TopicPartition(topic, 0, 4)]).values():
        deletion.result(30)
    with harness.create_daemon(trained_model, PREDICT_ROLE, delivery=delivery):
        harness.request_predictions([harness.create_png()])
    assert len(harness.read_messages("predictions")) == 2
    assert "expired" not in caplog.text


def test_the_final_commit_is_skipped_while_the_output_thread_uses_the_publisher(
    harness, trained_model, monkeypatch, caplog
):
    publishing = threading.Event()
    release = threading.Event()
    final_commits = []

    def block_publishing(delivery, requests):
        publishing.set()
        release.wait(90)

    monkeypatch.setattr(pipeline, "JOIN_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(AtLeastOnceDelivery, "publish_responses", block_publishing)
    monkeypatch.setattr(AtLeastOnceDelivery, "commit_final_offsets", lambda delivery: final_commits.append(1))
    try:
        with harness.create_daemon(trained_model, PREDICT_ROLE):
            send_requests(harness, [1])
            assert publishing.wait(90)
    finally:
        release.set()
    assert final_commits == []
    assert "Publishing did not stop in time" in caplog.text
    assert sum(harness.get_committed_request_offsets()) == 0
