"""How a marker's `normal` completes a batch and reaches its lease."""

from dataclasses import replace

import pytest

from sprompts.core.session_details import SessionDetails
from sprompts.protocol.training import Marker
from sprompts.storage.batches.leases import claim_batch, fail_batch, finish_batch
from sprompts.storage.batches.operations import complete_batch, retry_batch


def create_normal_samples(ingest, count, **options):
    return [replace(sample, label="ok") for sample in ingest.create_samples(count, **options)]


def get_states(batches):
    return [(batch.status, batch.normal_class) for batch in batches]


@pytest.mark.parametrize("name", [None, "x"])
def test_batch_of_one_class_waits_for_a_marker_with_normal(registry, ingest, name):
    ingest.send_messages(*create_normal_samples(ingest, 12, batch=name), Marker("night", 12, name))
    [batch] = ingest.run_completion()
    assert batch.status == "open"
    assert batch.reason.startswith("it has 1 class")
    ingest.send_messages(Marker("night", 12, name, normal="OK"))
    assert get_states(ingest.run_completion()) == [("complete", "OK")]
    assert claim_batch(registry, 60).normal_class == "OK"


def test_later_batch_of_one_class_inherits_normal_unless_fresh(registry, ingest, make_session, identity):
    ingest.send_messages(*create_normal_samples(ingest, 12), Marker("night", 12, normal="ok"))
    ingest.run_completion()
    lease = claim_batch(registry, 60)
    ingest.send_messages(*create_normal_samples(ingest, 3, batch="more"), Marker("night", 3, "more"))
    ingest.send_messages(*create_normal_samples(ingest, 12, batch="x"), Marker("night", 12, "x", fresh=True))
    assert [batch.status for batch in ingest.run_completion()] == ["learning", "open", "open"]
    session = replace(make_session("night"), classes=("ok",), details=SessionDetails(12, normal_class="ok"))
    finish_batch(registry, lease, session, identity, parent_id=None)
    assert get_states(ingest.run_completion()) == [("complete", None), ("open", None)]


@pytest.mark.parametrize("is_backlog", [False, True])
def test_upload_that_is_too_small_passes_normal_to_the_next(ingest, is_backlog):
    ingest.send_messages(*create_normal_samples(ingest, 6), Marker("night", 6, normal="ok"))
    if not is_backlog:
        assert "6 images" in ingest.run_completion()[0].reason
    ingest.send_messages(*create_normal_samples(ingest, 7, first_id=6), Marker("night"))
    ingest.run_completion()
    [batch] = ingest.run_completion()
    assert (batch.status, batch.normal_class, batch.sample_count) == ("complete", "ok", 13)


def test_normal_applies_only_to_its_own_upload_in_a_backlog(ingest):
    ingest.send_messages(*ingest.create_samples(12), Marker("night", 12))
    ingest.send_messages(*ingest.create_samples(14, first_id=12), Marker("night", 14, normal="a"))
    ingest.run_completion()
    assert get_states(ingest.run_completion()) == [("complete", None), ("complete", "a")]


def test_operator_sets_replaces_and_removes_normal(registry, ingest):
    ingest.send_messages(*create_normal_samples(ingest, 12))
    assert complete_batch(registry, "night", normal=" ok").normal_class == "ok"
    for normal, expected in [(None, "ok"), ("good", "good"), ("", None)]:
        fail_batch(registry, claim_batch(registry, 60), "injected failure")
        assert retry_batch(registry, "night", normal=normal).normal_class == expected
