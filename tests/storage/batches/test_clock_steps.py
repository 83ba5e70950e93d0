"""Setting the system clock neither freezes a timeout nor makes it expire early."""

import time

import pytest

from sprompts.daemon.ingest.batch_completer import BatchCompleter
from sprompts.daemon.learn.lease_expiry import LeaseExpiryTracker
from sprompts.daemon.settings import Settings
from sprompts.protocol.topics import Topics
from sprompts.storage.batches.leases import claim_batch, release_lease, renew_lease
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.offsets import record_caught_up, register_topic

clock_steps = pytest.mark.parametrize("step_seconds", [-1e6, 1e6])


class FakeClock:
    def __init__(self):
        self.elapsed_seconds = 0.0
        self.step_seconds = 0.0


@pytest.fixture
def clock(registry, monkeypatch):
    clock = FakeClock()
    system_time, monotonic_time = time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: system_time() + clock.elapsed_seconds + clock.step_seconds)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic_time() + clock.elapsed_seconds)
    return clock


@clock_steps
@pytest.mark.parametrize("rule", ["quiet_seconds", "batch_age_seconds"])
def test_completion_timeout_expires_within_twice_its_length(
    registry, ingest, clock, tmp_path, rule, step_seconds
):
    settings = Settings(home=tmp_path, **{"quiet_seconds": 0, "batch_age_seconds": 0, rule: 200})
    ingest.topic = ingest.topic._replace(name=Topics.from_prefix(settings.topic_prefix).train)
    register_topic(registry, ingest.topic)
    completer = BatchCompleter(settings, registry, on_batch_completed=lambda: None)

    def get_status_after(seconds):
        for _ in range(0, seconds, 20):
            completer.complete_due_batches()
            clock.elapsed_seconds += 20
            with registry.write() as db:
                record_caught_up(db, ingest.topic, (0, 1), time.time(), resumed=False)
        completer.complete_due_batches()
        return list_batches(registry)[0].status

    ingest.send_messages(*ingest.create_samples(20))
    assert get_status_after(40) == "open"
    clock.step_seconds = step_seconds
    assert get_status_after(60) == "open"
    assert get_status_after(180) == "complete"


@clock_steps
@pytest.mark.parametrize("is_retry_delay", [False, True])
def test_lease_and_retry_delay_expire_on_the_monotonic_clock(
    registry, ingest, clock, step_seconds, is_retry_delay
):
    tracker = LeaseExpiryTracker(lease_seconds=600)
    ingest.add_complete_batch("a")
    lease = claim_batch(registry, 600)
    if is_retry_delay:
        release_lease(registry, lease, "outage", delay_seconds=300)

    def claim_after(seconds):
        clock.elapsed_seconds += seconds
        return claim_batch(registry, 600, is_expired=tracker.is_expired)

    assert claim_after(0) is None
    clock.step_seconds = step_seconds
    assert claim_after(0) is None
    if not is_retry_delay:
        renew_lease(registry, lease, 600, progress=0)
    assert claim_after(0) is None
    assert claim_after(200) is None
    assert claim_after(601).batch_id == lease.batch_id
