"""The learn role, with a real broker and a stub model."""

import errno

import pytest

from sprompts.storage.batches.leases import MAX_ATTEMPTS
from sprompts.storage.batches.operations import discard_batch, retry_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.batches.samples import StoredSamples
from sprompts.storage.registry import StorageError
from sprompts.storage.sessions.revisions import roll_back_sessions

TRAINING_ROLES = ["ingest", "learn"]


def list_batch_statuses(harness):
    return [batch.status for batch in harness.list_batches()]


def test_serving_and_ingest_continue_during_training(harness, trained_model):
    image = harness.create_png()
    trained_model.block_training.set()
    with harness.create_daemon(trained_model, lease_seconds=1):
        harness.send_batch("night", complete=True)
        harness.wait_until(trained_model.training_started.is_set)
        assert {response["domain"] for response in harness.request_predictions([image] * 5)} == {"day"}
        harness.send_batch("dusk")
        harness.wait_until(
            lambda: (
                [(batch.sample_count, batch.progress) for batch in harness.list_batches()]
                == [(20, 0.5), (20, None)]
            )
        )
        trained_model.block_training.clear()
        harness.wait_until(lambda: harness.request_predictions([image])[0]["domain"] == "night")
        learned_batch = list_batches(harness.registry, include_finished=True)[0]
        harness.wait_until(lambda: len(StoredSamples(harness.registry, learned_batch.id)) == 0)


def test_a_stop_releases_the_batch_and_the_next_start_trains_on_it(harness, stub_model):
    stub_model.block_training.set()
    with harness.create_daemon(stub_model, TRAINING_ROLES):
        harness.send_batch("night", complete=True)
        harness.wait_until(stub_model.training_started.is_set)
    assert list_batch_statuses(harness) == ["complete"]
    stub_model.block_training.clear()
    with harness.create_daemon(stub_model, ["learn"]):
        assert harness.wait_for_event("session.activated")["samples"] == 20


def test_training_is_repeated_if_the_parent_is_rolled_back(harness, trained_model):
    trained_model.block_training.set()
    with harness.create_daemon(trained_model, TRAINING_ROLES):
        harness.send_batch("DAY", complete=True)
        harness.wait_until(trained_model.training_started.is_set)
        roll_back_sessions(harness.registry)
        trained_model.block_training.clear()
        [session] = harness.wait_until(harness.list_active_sessions)
    assert session.domain == "day"
    assert session.parent_id is None
    parents = [parent for _, _, parent in trained_model.training_calls[1:]]
    assert [parent and parent.statistics for parent in parents] == [b"sums", None]


def test_a_failed_batch_can_be_retried_and_discarding_a_batch_cancels_its_training(harness, stub_model):
    stub_model.training_error = MemoryError("out of memory")
    with harness.create_daemon(stub_model, TRAINING_ROLES):
        harness.send_batch("night", complete=True)
        assert "out of memory" in harness.wait_for_event("session.failed")["reason"]
        assert list_batch_statuses(harness) == ["failed"]
        stub_model.training_error = None
        retry_batch(harness.registry, "night")
        harness.wait_until(harness.list_active_sessions)

        stub_model.block_training.set()
        harness.send_batch("dusk", complete=True)
        harness.wait_until(lambda: list_batch_statuses(harness) == ["learning"])
        discard_batch(harness.registry, "dusk")
        harness.send_batch("dawn", complete=True)
        harness.wait_until(lambda: list_batch_statuses(harness) == ["learning"])
    assert [session.domain for session in harness.list_active_sessions()] == ["night"]


@pytest.mark.parametrize("outage", [OSError(errno.ENOSPC, "No space left"), StorageError("No space left.")])
def test_a_full_disk_neither_fails_a_batch_nor_blocks_another(harness, stub_model, outage, monkeypatch):
    train_session = stub_model.train_session
    attempted_domains = []

    def fail_for_night(domain, *args, **kwargs):
        attempted_domains.append(domain)
        is_outage_over = attempted_domains.count("night") > MAX_ATTEMPTS and "day" in attempted_domains
        if domain == "night" and not is_outage_over:
            raise outage
        return train_session(domain, *args, **kwargs)

    monkeypatch.setattr(stub_model, "train_session", fail_for_night)
    with harness.create_daemon(stub_model, TRAINING_ROLES, lease_seconds=1):
        harness.send_batch("night", complete=True)
        harness.wait_until(
            lambda: any("No space left" in (batch.reason or "") for batch in harness.list_batches())
        )
        harness.send_batch("day", complete=True)
        assert [event["type"] for event in harness.wait_for_messages("events", 2)] == [
            "session.activated"
        ] * 2
