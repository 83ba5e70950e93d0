"""Sessions that the gate holds or rejects, their batches, and manual approval."""

import pytest

from sprompts.core.gate_decision import GateDecision, GateMetrics
from sprompts.errors import SpromptsError
from sprompts.protocol.training import Marker
from sprompts.storage.batches.approval import approve_session
from sprompts.storage.batches.leases import LeaseLostError, claim_batch, finish_batch, renew_lease
from sprompts.storage.batches.operations import discard_batch, retry_batch
from sprompts.storage.batches.queries import get_batch
from sprompts.storage.batches.samples import StoredSamples, erase_finished_batches
from sprompts.storage.outbox import get_unpublished_events
from sprompts.storage.sessions.admission import PASSED
from sprompts.storage.sessions.history import list_history
from sprompts.storage.sessions.queries import get_session, load_parent
from sprompts.storage.sessions.revisions import get_current_revision, restore_session, roll_back_sessions

GATE_METRICS = GateMetrics(
    held_out_count=4,
    balanced_accuracy=0.5,
    active_balanced_accuracy=None,
    recall={"a": 0.5},
    active_recall={},
    overlap_fractions={},
    class_history={},
)
REJECTED = GateDecision("rejected", "it is no better than chance", GATE_METRICS)
HELD = GateDecision("held", "activation is manual")


@pytest.fixture
def finish_next_batch(registry, make_session, identity):
    """Claims the next batch, finishes it with the given gate decision, and returns the session id."""

    def finish_with_decision(decision):
        lease = claim_batch(registry, 60)
        parent = None if lease.fresh else load_parent(registry, lease.domain)
        session = make_session(lease.domain)
        session_id = finish_batch(registry, lease, session, identity, parent and parent.id, decision)
        erase_finished_batches(registry)
        return session_id

    return finish_with_decision


def get_status_and_image_count(registry, batch_id):
    return get_batch(registry, batch_id).status, len(StoredSamples(registry, batch_id))


@pytest.mark.parametrize(("decision", "action"), [(REJECTED, "reject"), (HELD, "hold")])
def test_session_stays_inactive_and_keeps_its_images_until_approved(
    registry, ingest, add_active_session, finish_next_batch, decision, action
):
    parent_id = add_active_session("night")
    batch_id = ingest.add_complete_batch("night")
    session_id = finish_next_batch(decision)
    info = get_session(registry, session_id)
    assert (info.status, info.reason, info.batch_id) == (decision.outcome, decision.reason, batch_id)
    *_, event = get_unpublished_events(registry).values()
    assert event["type"] == f"session.{decision.outcome}"
    assert (event["session"], event["reason"]) == (session_id, decision.reason)
    assert get_current_revision(registry) == (1, (parent_id,))
    assert get_status_and_image_count(registry, batch_id) == (decision.outcome, 20)
    with pytest.raises(SpromptsError, match="sessions approve"):
        restore_session(registry, session_id)

    approve_session(registry, session_id, reason="reviewed")
    assert get_current_revision(registry) == (2, (session_id,))
    assert get_status_and_image_count(registry, batch_id) == ("learned", 0)
    history = list_history(registry)
    actions = [(entry.action, entry.revision) for entry in history]
    assert actions == [("activate", 1), (action, None), ("approve", 2)]
    assert history[-1].reason == "reviewed"
    with pytest.raises(SpromptsError, match="is active"):
        approve_session(registry, session_id)
    assert roll_back_sessions(registry).active_ids == (parent_id,)


def test_rejected_batch_must_be_retried_once_a_later_batch_is_activated(
    registry, ingest, add_active_session, finish_next_batch
):
    add_active_session("night")
    batch_id = ingest.add_complete_batch("night")
    rejected_id = finish_next_batch(REJECTED)
    ingest.add_complete_batch("night")
    later_id = finish_next_batch(PASSED)
    expected_text = f"session 1, is no longer active; `sprompts batches retry {batch_id}`"
    with pytest.raises(SpromptsError, match=expected_text):
        approve_session(registry, rejected_id)
    retry_batch(registry, "night")
    assert get_session(registry, finish_next_batch(PASSED)).parent_id == later_id


@pytest.mark.parametrize("fresh", [False, True])
def test_only_a_fresh_session_can_replace_one_activated_after_its_training(
    registry, ingest, add_active_session, finish_next_batch, fresh
):
    ingest.add_complete_batch("night", fresh=fresh)
    held_id = finish_next_batch(HELD)
    active_id = add_active_session("night")
    if fresh:
        assert approve_session(registry, held_id).plan.replaced_ids == (active_id,)
    else:
        with pytest.raises(SpromptsError, match=f"session {active_id} has been activated"):
            approve_session(registry, held_id)


def test_approval_ends_the_lease_of_a_retry(registry, ingest, finish_next_batch):
    batch_id = ingest.add_complete_batch("night")
    rejected_id = finish_next_batch(REJECTED)
    retry_batch(registry, batch_id)
    lease = claim_batch(registry, 60)
    approve_session(registry, rejected_id)
    with pytest.raises(LeaseLostError):
        renew_lease(registry, lease, 60, progress=0)
    assert get_status_and_image_count(registry, batch_id) == ("learned", 0)


def test_discarding_a_batch_rejects_its_held_session(registry, ingest, finish_next_batch):
    batch_id = ingest.add_complete_batch("night")
    held_id = finish_next_batch(HELD)
    discard_batch(registry, batch_id)
    info = get_session(registry, held_id)
    assert (info.status, info.reason) == ("rejected", "its batch was discarded")
    assert get_status_and_image_count(registry, batch_id) == ("discarded", 0)


def test_corrected_batch_survives_a_late_approval_of_its_rejected_session(
    registry, ingest, finish_next_batch
):
    marker = Marker("night", batch="monday")
    ingest.send_messages(*ingest.create_samples(20, batch="monday"), marker)
    ingest.run_completion()
    rejected_id = finish_next_batch(REJECTED)
    ingest.send_messages(*ingest.create_samples(4, batch="monday", first_id=18), marker)
    [batch] = ingest.run_completion()
    approve_session(registry, rejected_id)
    assert get_status_and_image_count(registry, batch.id) == ("complete", 22)
