"""A small batch is trained inside the training of a large one, which loses no work and is not starved."""

import pytest

from sprompts.daemon.learn import worker as worker_module
from sprompts.daemon.learn.preemption import PreemptionBudget
from sprompts.daemon.learn.worker import LearnWorker
from sprompts.daemon.settings import Settings
from sprompts.model import Model
from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.training import TrainingSample
from sprompts.storage import schema
from sprompts.storage.batches.buffer import store_records
from sprompts.storage.batches.operations import complete_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.batches.records import IngestRecord
from sprompts.storage.offsets import get_next_offsets, register_topic
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.queries import list_sessions

TOPIC = TopicInfo("train", "id", 1)


@pytest.fixture
def registry(tmp_path):
    with Registry(f"sqlite:///{tmp_path}/registry.db") as registry:
        register_topic(registry, TOPIC)
        yield registry


def queue_batch(registry, domain, samples):
    with registry.read() as db:
        start = get_next_offsets(db, TOPIC)[0] or 0
    records = [
        IngestRecord(0, offset, offset, TrainingSample(domain, sample.label, sample.image))
        for offset, sample in enumerate(samples, start)
    ]
    store_records(registry, TOPIC, records, {0: start + len(records)})
    complete_batch(registry, domain)


def test_small_batch_interrupts_a_large_one_without_changing_either_session(
    registry, tiny_clip, make_samples, tmp_path, monkeypatch
):
    monkeypatch.setattr(worker_module, "CLAIM_INTERVAL_SECONDS", 0)
    model = Model(backbone=tiny_clip, device="cpu", epochs=1)
    samples_by_domain = {"large": make_samples(0) * 2, "small": make_samples(1)}
    expected_tensors = {
        domain: model.train_session(domain, samples).tensors for domain, samples in samples_by_domain.items()
    }
    train_session = model.train_session
    trained_tensors = []
    states_during_interruption = []

    def record_training(domain, samples, *, progress, **options):
        def queue_small_batch_halfway(fraction):
            if fraction > 0.3 and len(list_batches(registry, include_finished=True)) == 1:
                queue_batch(registry, "small", samples_by_domain["small"])
            progress(fraction)

        if domain == "small":
            with registry.read() as db:
                rows = db.execute(schema.batches.select().order_by("id"))
                states_during_interruption.extend((row.status, row.attempt_count) for row in rows)
        session = train_session(domain, samples, progress=queue_small_batch_halfway, **options)
        trained_tensors.append((domain, session.tensors))
        return session

    def stop_after_both_sessions():
        if len(list_sessions(registry)) == 2:
            worker.stop()

    monkeypatch.setattr(model, "train_session", record_training)
    queue_batch(registry, "large", samples_by_domain["large"])
    worker = LearnWorker(Settings(home=tmp_path), registry, model, stop_after_both_sessions)
    worker.start()
    worker.join(120)
    worker.stop()
    assert trained_tensors == [(domain, expected_tensors[domain]) for domain in ("small", "large")]
    assert states_during_interruption == [("learning", 0), ("learning", 1)], "a crash counts only for small"


def test_endless_small_batches_leave_the_large_one_half_of_the_time():
    budget = PreemptionBudget(sample_count=20_000)
    now = own_seconds = 0
    while now < 10_000:
        if budget.get_max_sample_count(now) >= 100:
            budget.record_interruption(100, start_time=now, end_time=now + 7)
            now += 7
        else:
            now += 1
            own_seconds += 1
    assert own_seconds == pytest.approx(5_000, abs=10)


def test_much_smaller_batch_does_not_wait_for_the_cooldown():
    budget = PreemptionBudget(sample_count=20_000)
    budget.record_interruption(5_000, start_time=0, end_time=100)
    assert [budget.get_max_sample_count(now) for now in (100, 199, 200)] == [2_500, 2_500, 10_000]
