from concurrent.futures import ThreadPoolExecutor

import pytest

from sprompts.errors import SpromptsError
from sprompts.protocol.training import Marker, TrainingSample
from sprompts.storage.batches import samples
from sprompts.storage.batches.leases import (
    MAX_ATTEMPTS,
    LeaseLostError,
    claim_batch,
    fail_batch,
    finish_batch,
    release_lease,
    renew_lease,
)
from sprompts.storage.batches.operations import discard_batch, retry_batch
from sprompts.storage.batches.queries import get_batch, list_batches
from sprompts.storage.batches.samples import StoredSamples, erase_finished_batches
from sprompts.storage.outbox import get_unpublished_events
from sprompts.storage.sessions.queries import get_session, list_sessions

EXPIRED_LEASE_SECONDS = -1


def test_each_batch_is_claimed_once_and_in_order_within_its_domain(registry, ingest):
    a1, a2, b1, c1 = map(ingest.add_complete_batch, "aabc")
    with ThreadPoolExecutor(6) as pool:
        leases = [lease for lease in pool.map(lambda _: claim_batch(registry, 60), range(12)) if lease]
    assert sorted(lease.batch_id for lease in leases) == [a1, b1, c1]
    fail_batch(registry, next(lease for lease in leases if lease.batch_id == a1), "injected failure")
    assert claim_batch(registry, 60).batch_id == a2


def test_superseded_lease_cannot_activate_a_session(registry, ingest, make_session, identity):
    ingest.add_complete_batch("a")
    superseded_lease = claim_batch(registry, EXPIRED_LEASE_SECONDS)
    current_lease = claim_batch(registry, EXPIRED_LEASE_SECONDS)
    renew_lease(registry, current_lease, 60, progress=0.5)
    assert claim_batch(registry, 60) is None
    assert get_batch(registry, "a").progress == 0.5
    with pytest.raises(LeaseLostError):
        finish_batch(registry, superseded_lease, make_session("a"), identity, parent_id=None)
    assert list_sessions(registry) == []
    assert get_unpublished_events(registry) == {}
    session_id = finish_batch(registry, current_lease, make_session("a"), identity, parent_id=None)
    assert get_session(registry, session_id).batch_id == current_lease.batch_id


def test_batch_fails_after_max_expired_leases_and_can_be_retried(registry, ingest):
    batch_id = ingest.add_complete_batch("a")
    for _ in range(5):
        release_lease(registry, claim_batch(registry, 60))
    assert all(claim_batch(registry, EXPIRED_LEASE_SECONDS) for _ in range(MAX_ATTEMPTS))
    assert claim_batch(registry, 60) is None
    assert [event["type"] for event in get_unpublished_events(registry).values()] == ["session.failed"]
    erase_finished_batches(registry)
    assert len(StoredSamples(registry, batch_id)) == 20
    retry_batch(registry, batch_id)
    assert claim_batch(registry, 60).batch_id == batch_id
    with pytest.raises(SpromptsError, match="is learning, so it cannot be retried"):
        retry_batch(registry, batch_id)


def test_failed_named_batch_accepts_corrections(registry, ingest):
    ingest.send_messages(*ingest.create_samples(20, batch="x"), Marker("night", 20, "x"))
    ingest.run_completion()
    fail_batch(registry, claim_batch(registry, 60), "injected failure")
    ingest.send_messages(TrainingSample("night", "b", b"corrected", "0", "x"), Marker("night", 20, "x"))
    [batch] = ingest.run_completion()
    assert (batch.status, batch.sample_count) == ("complete", 20)
    assert StoredSamples(registry, batch.id)[-1] == (b"corrected", "b", None)


def test_discarding_a_batch_ends_its_lease(registry, ingest):
    ingest.add_complete_batch("a")
    lease = claim_batch(registry, 60)
    assert discard_batch(registry, "a").byte_count == 0
    with pytest.raises(LeaseLostError):
        renew_lease(registry, lease, 60, progress=0)


def test_samples_are_read_and_erased_in_chunks(
    registry, ingest, make_session, identity, tmp_path, monkeypatch
):
    def read_database_files():
        return b"".join(path.read_bytes() for path in tmp_path.glob("registry.db*"))

    monkeypatch.setattr(samples, "CHUNK_BYTES", 2000)
    batch_id = ingest.add_complete_batch("night")
    expected_samples = [(sample.image, sample.label, None) for sample in ingest.create_samples(20)]
    assert list(StoredSamples(registry, batch_id)) == expected_samples
    assert (b"pixels of" in read_database_files()) == registry.is_sqlite
    finish_batch(registry, claim_batch(registry, 60), make_session("night"), identity, parent_id=None)
    erase_finished_batches(registry)
    assert len(StoredSamples(registry, batch_id)) == 0
    assert b"pixels of" not in read_database_files()
    assert list_batches(registry) == []
    assert list_batches(registry, include_finished=True)[0].sample_count == 20
