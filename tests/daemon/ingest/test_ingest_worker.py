"""The ingest role, with a real broker."""

import base64
import os
import subprocess
import sys
import time

from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import NewTopic

from sprompts.storage.batches.operations import discard_batch

INGEST_ROLE = ["ingest"]


def test_markers_and_the_idle_timeout_complete_batches_but_a_missing_count_does_not(harness, caplog):
    caplog.set_level("INFO")
    with harness.create_daemon(roles=INGEST_ROLE, quiet_seconds=2):
        harness.produce("train", {"domain": "early", "complete": True, "count": 20})
        harness.produce("train", {"domain": "short", "complete": True, "count": 25})
        harness.send_batch("early")
        harness.send_batch("short")
        harness.send_batch("uncounted", complete=True)
        harness.send_batch("idle")
        harness.send_batch("tiny", count=2)
        expected_states = {
            "early": ("complete", 20),
            "uncounted": ("complete", 20),
            "idle": ("complete", 20),
            "short": ("open", 20),
            "tiny": ("open", 2),
        }
        harness.wait_until(lambda: harness.get_batch_states() == expected_states)
        harness.wait_until(lambda: "5 of 25 samples are missing" in caplog.text)
    assert "(idle) is complete: it received no message for" in caplog.text


def test_invalid_messages_become_dead_letters_and_ingest_continues(harness):
    image = harness.create_png()
    encoded_image = base64.b64encode(image).decode()
    with harness.create_daemon(roles=INGEST_ROLE):
        harness.produce("train", None, key=b"k")
        harness.produce("train", b"{broken")
        harness.produce("train", image[:30], domain="d", label="a")
        harness.produce("train", image, domain="d")
        harness.produce("train", os.urandom((16 << 20) - 200).replace(b"{", b"x"), domain="d", label="a")
        headers = [(b"\xff", b"a header name that is not UTF-8"), ("domain", "d"), ("label", "a")]
        harness.producer.produce(f"{harness.prefix}.train", image, headers=headers)
        harness.produce("train", {"domain": "D", "label": 7, "image": encoded_image})
        harness.send_batch("d")
        harness.produce("train", {"domain": "d", "complete": True, "count": 25})
        dead_letters = harness.wait_for_messages("dead-letters", 5)
        harness.wait_until(
            lambda: (
                [(batch.status, batch.sample_count, batch.refused_count) for batch in harness.list_batches()]
                == [("complete", 22, 3)]
            )
        )
    assert len(dead_letters) == 5
    for dead_letter in dead_letters:
        assert dead_letter["reason"]
        assert dead_letter["topic"] == f"{harness.prefix}.train"
    originals = [dead_letter["original"] for dead_letter in dead_letters]
    assert encoded_image in [original["value"] for original in originals if original]
    assert originals.count(None) == 1


def test_compressed_and_committed_messages_are_stored_and_aborted_ones_are_not(harness):
    def send_samples(producer, count):
        for index in range(count):
            headers = {"domain": "d", "label": "ab"[index % 2]}
            producer.produce(f"{harness.prefix}.train", harness.create_png(), headers=headers)
        producer.flush(60)

    with harness.create_daemon(roles=INGEST_ROLE):
        for codec in ("gzip", "snappy", "lz4", "zstd"):
            send_samples(Producer(harness.client_config | {"compression.type": codec}), 6)
        producer = Producer(harness.client_config | {"transactional.id": harness.prefix})
        producer.init_transactions(60)
        for end_transaction, count in ((producer.commit_transaction, 4), (producer.abort_transaction, 9)):
            producer.begin_transaction()
            send_samples(producer, count)
            end_transaction(60)
        harness.send_batch("d", count=0, complete=True)
        harness.wait_until(lambda: any(batch.status == "complete" for batch in harness.list_batches()))
    assert harness.get_batch_states() == {"d": ("complete", 28)}


def test_a_restart_resumes_after_a_discarded_batch(harness):
    with harness.create_daemon(roles=INGEST_ROLE):
        harness.send_batch("first")
        harness.wait_until(lambda: harness.get_batch_states() == {"first": ("open", 20)})
        discard_batch(harness.registry, "first")
    harness.send_batch("second", complete=True)
    with harness.create_daemon(roles=INGEST_ROLE):
        harness.wait_until(lambda: harness.get_batch_states() == {"second": ("complete", 20)})


def test_expired_messages_and_a_recreated_topic_are_reported(harness):
    topic = f"{harness.prefix}.train"
    with harness.create_daemon(roles=INGEST_ROLE):
        harness.send_batch("d", count=6)
        harness.wait_until(lambda: harness.get_batch_states() == {"d": ("open", 6)})
    harness.send_batch("d", count=12, first_id=6)
    [deletion] = harness.admin.delete_records([TopicPartition(topic, 0, 3)]).values()
    deletion.result(30)
    with harness.create_daemon(roles=INGEST_ROLE):
        event = harness.wait_for_event("data.lost")
        assert (event["partition"], event["offset"], event["count"]) == (0, 1, 2)
        harness.wait_until(lambda: harness.get_batch_states() == {"d": ("open", 16)})
    harness.admin.delete_topics([topic])[topic].result(30)
    # The broker applies a deletion after it has responded, and accepts messages until then.
    harness.wait_until(lambda: topic not in harness.admin.list_topics(timeout=30).topics)
    harness.admin.create_topics([NewTopic(topic, 6)])[topic].result(30)
    harness.producer = Producer(harness.client_config)
    harness.send_batch("recreated", count=30)
    with harness.create_daemon(roles=INGEST_ROLE):
        harness.wait_until(lambda: harness.get_batch_states().get("recreated") == ("open", 30))
        harness.admin.delete_topics([topic])[topic].result(30)
        harness.wait_until(
            lambda: [event["type"] for event in harness.read_messages("events")].count("data.lost") == 3
        )


def test_ingest_and_the_client_do_not_import_torch(harness):
    script = (
        "import sys, sprompts.daemon.client.client\n"
        "from sprompts.daemon.serve import Daemon, Settings\n"
        "with Daemon(Settings.model_validate_json(sys.argv[1]), ['ingest']): print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, harness.build_settings().model_dump_json()]
    assert subprocess.check_output(command, text=True, timeout=120) == "False\n"


def test_consecutive_uploads_with_repeated_ids_and_duplicate_markers_form_separate_batches(harness):
    with harness.create_daemon(roles=INGEST_ROLE):
        for count in (20, 30, 30):
            harness.send_batch("d", count=count)
            for _ in range(2):
                harness.produce("train", {"domain": "d", "complete": True, "count": count})
            harness.flush()
            time.sleep(0.01)  # Only their timestamps distinguish the uploads.
        harness.wait_until(lambda: [batch.status for batch in harness.list_batches()][:3] == ["complete"] * 3)
    assert [batch.sample_count for batch in harness.list_batches()][:3] == [20, 30, 30]
