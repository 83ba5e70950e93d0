"""A full buffer, too many batches or classes, and the replay of the resulting dead letters."""

import json
import os

from confluent_kafka import TopicPartition

from sprompts.cli.main import run_command
from sprompts.core import batch_limits
from sprompts.daemon.operations.dead_letters import DeadLetterFilter, list_dead_letters, replay_dead_letters
from sprompts.daemon.runtime.status_messages import INGEST_PAUSED_MESSAGE
from sprompts.daemon.runtime.status_report import get_status_report
from sprompts.storage.batches.operations import complete_batch, discard_batch
from sprompts.storage.status.snapshot import get_status

MATCH_ALL = DeadLetterFilter()
TRAINING_ROLES = ["ingest", "learn"]


def get_buffer_usage(harness):
    return get_status(harness.registry).buffer


def get_buffer_problem(harness):
    return get_status_report(harness.registry).buffer_problem or ""


def send_ordered_batch(harness, domain, count=20):
    """Send `count` samples and their marker on one partition."""
    for index in range(count):
        harness.produce("train", harness.create_png(), partition=0, domain=domain, label="ab"[index % 2])
    harness.produce("train", {"domain": domain, "complete": True, "count": count}, partition=0)
    harness.flush()


def test_a_backlog_larger_than_the_buffer_pauses_ingest_and_loses_nothing(harness, stub_model, caplog):
    for domain in "abcd":
        send_ordered_batch(harness, domain)
    stub_model.block_training.set()
    max_buffer_bytes = 25 * len(harness.create_png())
    with harness.create_daemon(stub_model, TRAINING_ROLES, max_buffer_bytes=max_buffer_bytes) as daemon:
        harness.wait_until(lambda: get_buffer_usage(harness).paused and stub_model.training_started.is_set())
        assert harness.get_batch_states() == {"a": ("learning", 20), "b": ("open", 5)}
        assert "max_buffer_bytes" in get_buffer_problem(harness)
        assert daemon.get_unready_reason() is None
        stub_model.block_training.clear()
        harness.wait_until(
            lambda: len(harness.list_active_sessions()) == 4 and not get_buffer_usage(harness).byte_count
        )
    assert [session.sample_count for session in harness.list_active_sessions()] == [20] * 4
    assert list_dead_letters(harness.build_settings(), MATCH_ALL, include_settled=True) == []
    assert INGEST_PAUSED_MESSAGE in caplog.text
    assert not get_buffer_usage(harness).paused


def test_a_pause_does_not_count_as_idle_time_and_survives_a_rebalance(harness, stub_model, postgres_url):
    harness.database_url = postgres_url
    limits = {"max_buffer_bytes": 35 * len(harness.create_png()), "quiet_seconds": 1}
    send_ordered_batch(harness, "a")
    with harness.create_daemon(roles=["ingest"], **limits):
        harness.wait_until(lambda: harness.get_batch_states() == {"a": ("complete", 20)})
        harness.send_batch("b", count=30)
        harness.wait_until(lambda: get_buffer_usage(harness).paused)
        with harness.create_daemon(roles=["ingest"], **limits):  # Joining outlasts the idle timeout.
            harness.wait_until(lambda: "No daemon with the learn role" in get_buffer_problem(harness))
            assert harness.get_batch_states()["b"] == ("open", 15)
            with harness.create_daemon(stub_model, ["learn"]):
                harness.wait_until(lambda: len(harness.list_active_sessions()) == 2)
    assert [session.sample_count for session in harness.list_active_sessions()] == [20, 30]


def test_overflow_is_replayed_into_its_batch_once(harness, stub_model):
    settings = harness.build_settings()

    def count_settled_dead_letters():
        dead_letters = list_dead_letters(settings, MATCH_ALL, include_settled=True)
        return sum(dead_letter.is_settled for dead_letter in dead_letters)

    def wait_for_sessions(count):
        harness.wait_until(
            lambda: len(harness.list_active_sessions()) == count and not harness.list_batches()
        )

    limits = {"max_buffer_bytes": 20 * len(harness.create_png()), "max_open_batches": 1}
    with harness.create_daemon(stub_model, TRAINING_ROLES, **limits):
        send_ordered_batch(harness, "large", 30)
        for name in ("x", "y"):
            harness.produce(
                "train", harness.create_png(), partition=0, domain="excess", label="a", batch=name
            )
        harness.flush()
        harness.wait_until(lambda: get_buffer_usage(harness).overflowed_count == 11)
        harness.wait_until(lambda: "dead-letters replay" in (harness.list_batches()[0].reason or ""))
        kinds = [dead_letter.kind for dead_letter in list_dead_letters(settings, MATCH_ALL)]
        assert kinds == ["buffer_full"] * 10 + ["too_many_batches"]
        replay_dead_letters(settings, DeadLetterFilter(kind="buffer_full"))
        harness.wait_until(lambda: count_settled_dead_letters() == 10)
        assert len(list_dead_letters(settings, MATCH_ALL)) == 11
        assert harness.list_active_sessions() == []
    for _ in range(2):
        assert [result.error for result in replay_dead_letters(settings, MATCH_ALL)] == [None] * 11
    with harness.create_daemon(stub_model, TRAINING_ROLES):
        harness.wait_until(lambda: [batch.name for batch in harness.list_batches()] == ["x", "y"])
        for name in ("x", "y"):
            discard_batch(harness.registry, name)
        wait_for_sessions(1)
        assert replay_dead_letters(settings, MATCH_ALL) == []
        # Without the registry, the replay cannot tell that the dead letters are settled.
        assert len(replay_dead_letters(harness.build_settings(home=harness.home / "other"), MATCH_ALL)) == 11
        harness.send_batch("last", complete=True)
        wait_for_sessions(2)
    sample_counts = {session.domain: session.sample_count for session in harness.list_active_sessions()}
    assert sample_counts == {"large": 30, "last": 20}


def test_a_batch_larger_than_the_buffer_harms_only_itself_and_is_trained_in_parts(harness, stub_model):
    settings = harness.build_settings()
    with harness.create_daemon(stub_model, TRAINING_ROLES, max_buffer_bytes=30 * len(harness.create_png())):
        send_ordered_batch(harness, "large", 42)
        assert "dead-letters replay" in harness.wait_for_event("batch.held")["reason"]
        send_ordered_batch(harness, "small", 12)
        assert harness.wait_for_event("session.activated")["domain"] == "small"
        assert len(list_dead_letters(settings, MATCH_ALL)) == 12
        complete_batch(harness.registry, "large")
        replay_dead_letters(settings, MATCH_ALL)
        harness.wait_until(lambda: not harness.list_batches())
    trained_counts = [(domain, len(labels)) for domain, labels, _ in stub_model.training_calls]
    assert trained_counts == [("small", 12), ("large", 30), ("large", 12)]


def test_a_batch_from_an_empty_mount_is_held_and_trained_after_a_replay(harness, stub_model, tmp_path):
    mount = tmp_path / "mount"
    mount.mkdir()
    with harness.create_daemon(stub_model, TRAINING_ROLES, uri_prefixes=[str(mount)]):
        for index in range(12):
            harness.produce("train", b"", domain="d", label="ab"[index % 2], uri=mount / f"{index}.png")
        harness.flush()
        harness.send_batch("d", count=0, complete=True)
        assert "12 of its 12 samples were refused" in harness.wait_for_event("batch.held")["reason"]
        for index in range(12):
            (mount / f"{index}.png").write_bytes(harness.create_png())
        replay_dead_letters(harness.build_settings(), MATCH_ALL)
        assert harness.wait_for_event("session.activated")["samples"] == 12


def test_a_dead_letter_without_a_copy_is_replayed_from_its_topic_while_it_is_retained(harness, capsys):
    large_image = harness.create_png() + os.urandom(13 << 20)
    brokers = harness.build_settings().brokers
    flags = ["--home", str(harness.home), "--brokers", brokers, "--topic-prefix", harness.prefix]
    with harness.create_daemon(roles=["ingest"], max_buffer_bytes=1000):
        for partition in (0, 1):
            harness.produce("train", large_image, partition=partition, domain="d", label="a")
        harness.produce("dead-letters", b"not a dead letter")
        harness.flush()
        harness.wait_until(lambda: get_buffer_usage(harness).overflowed_count == 2)
    [deletion] = harness.admin.delete_records([TopicPartition(f"{harness.prefix}.train", 1, 1)]).values()
    deletion.result(30)
    assert (
        run_command(["dead-letters", "list", "--json", "--topic", "train", "--reason", "BUFFER FULL", *flags])
        == 0
    )
    assert [dead_letter["copied"] for dead_letter in json.loads(capsys.readouterr().out)] == [False, False]
    assert run_command(["dead-letters", "replay", *flags]) == 1
    output = capsys.readouterr()
    assert "Replayed 1 message(s)." in output.out
    assert f"no longer on {harness.prefix}.train" in output.err
    with harness.create_daemon(roles=["ingest"]):
        harness.wait_until(
            lambda: (
                [(batch.byte_count, batch.overflowed_count) for batch in harness.list_batches()]
                == [(len(large_image), 1)]
            )
        )


def test_a_replayed_request_keeps_its_id_and_is_listed_once(harness, trained_model):
    settings = harness.build_settings()
    with harness.create_daemon(trained_model, ["predict"]):
        harness.produce("requests", harness.create_png(), partition=2, domain="dusk")
        harness.flush()
        harness.wait_for_messages("dead-letters", 1)
        assert list_dead_letters(settings, DeadLetterFilter(topic="train")) == []
        [result] = replay_dead_letters(settings, DeadLetterFilter(kind="bad_request"))
        harness.wait_for_messages("dead-letters", 2)
        response_ids = [response["id"] for response in harness.wait_for_messages("predictions", 2)]
        assert response_ids == [f"{harness.prefix}.requests-2-0"] * 2
    [second_dead_letter] = list_dead_letters(settings, MATCH_ALL)
    assert second_dead_letter.id != result.dead_letter.id


def test_a_batch_with_too_many_classes_fails_and_does_not_block_its_domain(harness, stub_model, monkeypatch):
    monkeypatch.setattr(batch_limits, "MAX_CLASSES", 12)
    with harness.create_daemon(stub_model, TRAINING_ROLES):
        for label in range(13):
            harness.produce("train", harness.create_png(), domain="d", label=label)
        harness.send_batch("d", count=0, complete=True)
        assert "13 classes, and the limit is 12" in harness.wait_for_event("session.failed")["reason"]
        harness.send_batch("d", complete=True)
        harness.wait_until(harness.list_active_sessions)
    assert harness.get_batch_states() == {"d": ("failed", 13)}
