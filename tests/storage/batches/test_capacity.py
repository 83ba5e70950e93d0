"""The buffer's limits, and the overflow and replay of messages that exceed them."""

import random
import time
from collections import Counter
from dataclasses import replace

import pytest
from sqlalchemy import event, func, select, update

from sprompts.core.batch_limits import MAX_CLASSES, check_batch_size
from sprompts.daemon.runtime.status_report import get_status_report
from sprompts.errors import TooManyClassesError
from sprompts.protocol.training import InvalidSample, Marker, TrainingSample
from sprompts.storage import schema
from sprompts.storage.batches.capacity import SLOT_TIMEOUT_SECONDS, BufferLimits, Overflow, get_buffer_usage
from sprompts.storage.batches.dead_letters import expire_dead_letters, get_replay_state
from sprompts.storage.batches.markers import expedite_markers
from sprompts.storage.batches.operations import complete_batch, discard_batch
from sprompts.storage.batches.samples import StoredSamples
from sprompts.storage.status.snapshot import get_status

LARGE_LIMITS = BufferLimits(max_open_batches=1000, max_bytes=1 << 30)


def create_byte_limit(max_bytes):
    return BufferLimits(max_open_batches=9, max_bytes=max_bytes)


def truncate_to_100_bytes(samples):
    return [replace(sample, image=sample.image[:100]) for sample in samples]


def store_or_dead_letter(ingest, records, limits):
    """Store the `records` that fit, as ingest does, and return the others with their dead letter ids."""
    overflow = ingest.store_records(records, limits)
    dead_letters = {
        index: records[index]._replace(dead_letter_id=f"at {records[index].offset}", overflowed=True)
        for index in (overflow.causes if overflow else ())
    }
    retried_records = [dead_letters.get(index, record) for index, record in enumerate(records)]
    assert ingest.store_records(retried_records, limits) is None
    return list(dead_letters.values())


def replay_dead_letters(ingest, dead_letters, limits=LARGE_LIMITS):
    """Send the messages of `dead_letters` again, and return those that overflow again."""
    records = ingest.produce_records([dead_letter.message for dead_letter in dead_letters])
    replays = [
        record._replace(replay_of=dead_letter.dead_letter_id)
        for record, dead_letter in zip(records, dead_letters, strict=True)
    ]
    return store_or_dead_letter(ingest, replays, limits)


def get_states(batches):
    return [(batch.status, batch.sample_count, batch.overflowed_count) for batch in batches]


def test_storing_stops_at_the_first_overflow_until_a_batch_frees_space(registry, ingest):
    limits = create_byte_limit(2500)
    samples = truncate_to_100_bytes(ingest.create_samples(20, "day") + ingest.create_samples(20))
    records = ingest.produce_records(samples)
    expected = Overflow(causes=dict.fromkeys(range(25, 40), "buffer_full"), draining=False)
    assert ingest.store_records(records, limits) == expected
    complete_batch(registry, "day")
    assert ingest.store_records(records, limits).draining
    discard_batch(registry, "day")
    assert ingest.store_records(records, limits) is None
    assert get_states(ingest.run_completion()) == [("open", 20, 0)]
    assert get_status(registry).buffer.to_json() == {
        "bytes": 2000,
        "open_batches": 1,
        "paused": False,
        "overflowed": 0,
    }


@pytest.mark.parametrize("name", [None, "x"])
@pytest.mark.parametrize("count", [None, 30])
def test_batch_waits_for_its_overflow_and_accepts_each_replay_once(registry, ingest, name, count):
    samples = [replace(sample, id=None) for sample in ingest.create_samples(30, batch=name)]
    records = ingest.produce_records([*truncate_to_100_bytes(samples), Marker("night", count, name)])
    dead_letters = store_or_dead_letter(ingest, records, create_byte_limit(2000))
    assert get_states(ingest.run_completion(sample_count=1)) == [("open", 20, 10)]
    assert "dead-letters replay" in ingest.run_completion()[0].reason
    assert "10 training message(s)" in get_status_report(registry).buffer_problem

    second_dead_letters = replay_dead_letters(ingest, dead_letters + dead_letters, create_byte_limit(2400))
    assert get_states(ingest.run_completion()) == [("open", 24, 6)]
    replay_dead_letters(ingest, dead_letters)
    assert get_states(ingest.run_completion()) == [("open", 24, 6)], "those are no longer pending"
    replay_dead_letters(ingest, second_dead_letters)
    assert get_states(ingest.run_completion()) == [("complete", 30, 0)]

    discard_batch(registry, "night")
    replay_dead_letters(ingest, dead_letters + second_dead_letters)
    assert ingest.run_completion() == []
    assert get_status_report(registry).buffer_problem is None


def test_batch_waits_for_messages_that_overflowed_before_it_could_open(registry, ingest):
    limits = BufferLimits(max_open_batches=1, max_bytes=1 << 20)
    ingest.send_messages(*ingest.create_samples(1, batch="other"))
    first_half = ingest.produce_records(ingest.create_samples(15, batch="x"))
    dead_letters = store_or_dead_letter(ingest, first_half, limits)
    discard_batch(registry, "other")
    second_half = ingest.produce_records(
        [*ingest.create_samples(15, batch="x", first_id=15), Marker("night", batch="x")]
    )
    assert not store_or_dead_letter(ingest, second_half, limits)
    assert get_states(ingest.run_completion()) == [("open", 15, 15)]
    replay_dead_letters(ingest, dead_letters)
    assert get_states(ingest.run_completion()) == [("complete", 30, 0)]


def test_overflow_of_the_next_upload_does_not_block_a_finished_one(ingest):
    upload = [*truncate_to_100_bytes(ingest.create_samples(20)), Marker("night", 20)]
    dead_letters = store_or_dead_letter(ingest, ingest.produce_records(upload * 2), create_byte_limit(2000))
    ingest.run_completion()
    assert get_states(ingest.run_completion()) == [("complete", 20, 0), ("open", 0, 20)]
    replay_dead_letters(ingest, dead_letters)
    assert get_states(ingest.run_completion()) == [("complete", 20, 0), ("complete", 20, 0)]


@pytest.mark.parametrize(("operation", "expected_counts"), [(complete_batch, [20, 10]), (discard_batch, [])])
def test_overflow_can_be_replayed_after_completion_but_not_after_discarding(
    registry, ingest, operation, expected_counts
):
    records = ingest.produce_records(truncate_to_100_bytes(ingest.create_samples(30)))
    dead_letters = store_or_dead_letter(ingest, records, create_byte_limit(2000))
    operation(registry, "night")
    assert get_status(registry).buffer.overflowed_count == 0
    replay_dead_letters(ingest, dead_letters)
    assert [batch.sample_count for batch in ingest.run_completion()] == expected_counts


def test_replay_does_not_undo_a_later_correction(registry, ingest):
    records = ingest.produce_records([TrainingSample("night", "wrong", b"11", "x")])
    dead_letters = store_or_dead_letter(ingest, records, create_byte_limit(1))
    ingest.send_messages(TrainingSample("night", "right", b"2", "x"))
    replay_dead_letters(ingest, dead_letters)
    assert list(StoredSamples(registry, ingest.run_completion()[0].id)) == [(b"2", "right", None)]


def test_replayed_messages_keep_their_group_and_normal_class(registry, ingest):
    records = ingest.produce_records(
        [TrainingSample("night", "a", b"11", group="7"), Marker("night", normal="a")]
    )
    replay_dead_letters(ingest, store_or_dead_letter(ingest, records, create_byte_limit(1)))
    [batch] = ingest.run_completion()
    assert (batch.normal_class, StoredSamples(registry, batch.id).groups) == ("a", ["7"])


def test_refused_sample_is_counted_once_across_replays(registry, ingest):
    def send_message(message, **record_fields):
        [record] = ingest.produce_records([message])
        ingest.store_records([record._replace(**record_fields)])
        return [(batch.sample_count, batch.refused_count) for batch in ingest.run_completion()]

    invalid_sample = InvalidSample("night", "broken")
    assert send_message(invalid_sample, dead_letter_id="first") == [(0, 1)]
    assert send_message(invalid_sample, dead_letter_id="second", replay_of="first") == [(0, 1)]
    assert send_message(TrainingSample("night", "a", b"1"), replay_of="second") == [(1, 0)]
    assert get_replay_state(registry, "train") == ({0: 3, 1: 0}, set())


def test_refused_samples_and_markers_take_no_slot(ingest):
    limits = BufferLimits(max_open_batches=1, max_bytes=1 << 20)
    messages = [
        *(InvalidSample("night", "broken", batch=str(number)) for number in range(5)),
        *(Marker("night", 20, f"marker {number}") for number in range(5)),
        *ingest.create_samples(20, batch="x"),
    ]
    assert ingest.store_records(ingest.produce_records(messages), limits) is None
    first_valid_sample = ingest.produce_records(ingest.create_samples(1, batch="0"))
    assert ingest.store_records(first_valid_sample, limits).causes == {0: "too_many_batches"}


def test_batch_of_refused_samples_is_discarded_when_its_dead_letters_expire(registry, ingest):
    ingest.send_messages(*ingest.create_samples(1, batch="valid"))
    for name in ("expired", "valid", "pending"):
        [record] = ingest.produce_records([InvalidSample("night", "broken", batch=name)])
        ingest.store_records([record._replace(dead_letter_id=name)])
    expire_dead_letters(registry, ["expired", "valid"])
    assert [batch.name for batch in ingest.run_completion()] == ["valid", "pending"]


def test_abandoned_batches_use_only_their_own_domains_slots_and_only_for_a_while(registry, ingest):
    limits = BufferLimits(max_open_batches=2, max_bytes=1 << 20)
    messages = [
        *(TrainingSample("night", "a", b"1", batch=name) for name in "xyz"),
        TrainingSample("night", "a", b"1"),
        *(TrainingSample(f"domain {number}", "a", b"1", batch="x") for number in range(5)),
    ]
    [dead_letter] = store_or_dead_letter(ingest, ingest.produce_records(messages), limits)
    assert dead_letter.message.batch == "z"
    with registry.write() as db:
        db.execute(update(schema.batches).values(last_message_at=time.time() - SLOT_TIMEOUT_SECONDS))
    assert replay_dead_letters(ingest, [dead_letter], limits) == []


def test_oversized_batches_leave_a_reserve_for_smaller_ones(registry, ingest):
    limits = create_byte_limit(4000)._replace(use_reserve=True)
    for name, sample_count in (("huge", 100), ("also huge", 100), ("small", 10)):
        samples = truncate_to_100_bytes(ingest.create_samples(sample_count, batch=name))
        store_or_dead_letter(ingest, ingest.produce_records(samples), limits)
    assert get_states(ingest.run_completion()) == [("open", 40, 60), ("open", 20, 80), ("open", 10, 0)]


@pytest.mark.parametrize("name", [None, "x"])
def test_oversized_batch_is_trained_in_parts(registry, ingest, name):
    limits = create_byte_limit(2000)
    samples = truncate_to_100_bytes(ingest.create_samples(55, batch=name))
    records = ingest.produce_records([*samples, Marker("night", 55, name, fresh=True)])
    dead_letters = store_or_dead_letter(ingest, records, limits)
    parts = []
    while batches := ingest.run_completion():
        [batch] = batches
        if batch.is_held:
            batch = complete_batch(registry, batch.id)
        parts.append((batch.status, batch.sample_count, batch.fresh))
        discard_batch(registry, batch.id)  # Frees its space, as training does.
        dead_letters = replay_dead_letters(ingest, dead_letters, limits) if dead_letters else []
    assert parts == [("complete", 20, True), ("complete", 20, False), ("complete", 15, False)]


def test_overflow_of_an_unnamed_upload_neither_blocks_nor_joins_the_next_one(ingest):
    upload = [*truncate_to_100_bytes(ingest.create_samples(30)), Marker("night", 30)]
    dead_letters = store_or_dead_letter(ingest, ingest.produce_records(upload), create_byte_limit(2000))
    ingest.run_completion()
    ingest.send_messages(*ingest.create_samples(12), Marker("night", 12), *ingest.create_samples(3))
    assert get_states(ingest.run_completion()) == [("open", 20, 10), ("complete", 12, 0), ("open", 3, 0)]
    replay_dead_letters(ingest, dead_letters)
    assert get_states(ingest.run_completion()) == [("complete", 30, 0), ("complete", 12, 0), ("open", 3, 0)]


def test_only_a_marker_whose_samples_have_arrived_is_expedited(registry, ingest):
    whole_upload = ingest.produce_records([*ingest.create_samples(20, "day"), Marker("day", 20)])
    ingest.produce_records(ingest.create_samples(5, first_id=15), partition=1)
    partial_upload = ingest.produce_records(
        [*ingest.create_samples(15), Marker("night", 20), *ingest.create_samples(9, first_id=20)]
    )
    ingest.store_records(whole_upload + partial_upload)
    assert [batch.status for batch in ingest.run_completion()] == ["open", "open"]
    with registry.write() as db:
        expedite_markers(db)
    assert [batch.status for batch in ingest.run_completion()] == ["complete", "open"]


@pytest.mark.parametrize("seed", range(3))
def test_each_sample_is_in_one_batch_or_dead_letter_and_counts_are_exact(registry, ingest, seed):
    rng = random.Random(seed)
    limits = BufferLimits(max_open_batches=2, max_bytes=1500)
    sent_images = set()
    dead_letters = []
    for step in range(25):
        samples = [
            TrainingSample(
                domain=rng.choice("ab"),
                label=rng.choice("xy"),
                image=f"{step}/{index}".encode().ljust(rng.randint(9, 60)),
                batch=rng.choice([None, None, *"pqrs"]),
            )
            for index in range(rng.randint(1, 9))
        ]
        sent_images |= {sample.image for sample in samples}
        dead_letters += store_or_dead_letter(ingest, ingest.produce_records(samples), limits)
        if rng.random() < 0.3:
            limits = BufferLimits(limits.max_open_batches + rng.randint(0, 1), limits.max_bytes + 300)
            dead_letters += replay_dead_letters(
                ingest, rng.choices(dead_letters, k=len(dead_letters)), limits
            )

        batches = ingest.run_completion(sample_count=12)
        stored_images = [sample.image for batch in batches for sample in StoredSamples(registry, batch.id)]
        pending_ids = get_replay_state(registry, "train").pending_ids
        pending_images = [
            record.message.image for record in dead_letters if record.dead_letter_id in pending_ids
        ]
        assert sorted(stored_images + pending_images) == sorted(sent_images)
        with registry.read() as db:
            usage = get_buffer_usage(db)
        assert usage.byte_count == sum(map(len, stored_images)) == sum(batch.byte_count for batch in batches)
        assert usage.byte_count <= limits.max_bytes
        slots_by_domain = Counter(batch.domain for batch in batches if batch.name)
        assert max(slots_by_domain.values(), default=0) <= limits.max_open_batches
        assert sum(batch.sample_count for batch in batches) == len(stored_images)
    assert dead_letters


def test_cost_of_storing_does_not_grow_with_the_buffer(registry, ingest):
    if not registry.is_sqlite:
        pytest.skip("counts SQLite's instructions")
    instruction_count = 0

    def count_instruction():
        nonlocal instruction_count
        instruction_count += 1

    def measure_cost(first_id):
        start_count = instruction_count
        records = ingest.produce_records(ingest.create_samples(5, first_id=first_id))
        assert ingest.store_records(records, LARGE_LIMITS) is None
        return instruction_count - start_count

    event.listen(registry.engine, "checkout", lambda db, *_: db.set_progress_handler(count_instruction, 1))
    ingest.send_messages(*ingest.create_samples(10))
    small_buffer_cost = measure_cost(first_id=10)
    named_batch_samples = [TrainingSample("night", "a", b"1", batch=str(number)) for number in range(300)]
    ingest.send_messages(*ingest.create_samples(2000, first_id=100), *named_batch_samples)
    assert 0 < measure_cost(first_id=20) < 1.2 * small_buffer_cost
    with registry.read() as db:
        assert db.scalar(select(func.count()).select_from(schema.samples)) == 2320


def test_class_limit_includes_inherited_classes():
    class_counts = {str(number): 1 for number in range(MAX_CLASSES)}
    assert check_batch_size(class_counts, ["0", "1"]) is None
    with pytest.raises(TooManyClassesError, match="5,001 classes, 2 of them from its domain's session"):
        check_batch_size(class_counts, ["0", "other"])
