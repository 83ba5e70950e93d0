"""A batch that may be incomplete is held with an event, and is completed once that doubt is resolved."""

import random
import time
from dataclasses import replace

import pytest

from sprompts.protocol.training import InvalidSample, Marker, TrainingSample
from sprompts.storage.batches.completion import CompletionCache, complete_due_batches
from sprompts.storage.batches.completion_rules import CompletionRules
from sprompts.storage.batches.gaps import flag_open_batches
from sprompts.storage.batches.operations import complete_batch, discard_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.batches.samples import StoredSamples
from sprompts.storage.offsets import record_caught_up
from sprompts.storage.outbox import get_unpublished_events

named_and_unnamed = pytest.mark.parametrize("name", [None, "x"])


@pytest.fixture
def settle(registry, ingest):
    """Applies the default rules `idle_seconds` after the last message, and returns the batches' states."""
    cache = CompletionCache()

    def apply_rules(idle_seconds=10):
        with registry.write() as db:
            for seconds in (*range(0, idle_seconds, 25), idle_seconds):
                record_caught_up(db, ingest.topic, (0, 1), time.time() + seconds, resumed=not seconds)
        for _ in range(50):
            complete_due_batches(registry, ingest.topic.name, CompletionRules(idle_seconds=300), cache)
            if cache.progress:
                batches = list_batches(registry)
                return [("held" if batch.is_held else batch.status, batch.sample_count) for batch in batches]
        pytest.fail("completion did not reach a stable state")

    return apply_rules


def list_hold_reasons(registry):
    events = get_unpublished_events(registry).values()
    return [event["reason"] for event in events if event["type"] == "batch.held"]


def refuse_samples(ingest, samples, *, is_unreadable=True):
    """Store `samples` as refused, and return a function that replays a slice of them as valid."""
    records = ingest.produce_records(
        [InvalidSample("night", "denied", item.id, item.batch) for item in samples]
    )
    ingest.store_records(
        [
            record._replace(
                dead_letter_id=sample.id, unreadable_label=sample.label if is_unreadable else None
            )
            for record, sample in zip(records, samples, strict=True)
        ]
    )

    def replay_samples(selection):
        replays = ingest.produce_records(samples[selection])
        ingest.store_records([record._replace(replay_of=record.message.id) for record in replays])

    return replay_samples


@pytest.mark.parametrize("final_marker", [Marker("night", 30), Marker("night"), None])
def test_short_upload_is_held_and_the_next_one_is_trained_alone(registry, ingest, settle, final_marker):
    ingest.send_messages(*ingest.create_samples(20), Marker("night", 25, fresh=True))
    assert settle() == [("held", 20)]
    ingest.send_messages(*ingest.create_samples(5, first_id=20))
    assert settle(20) == [("held", 20), ("open", 5)], "a pause at the missing number is no proof"
    ingest.send_messages(*ingest.create_samples(25, first_id=25), *filter(None, [final_marker]))
    assert settle(0 if final_marker else 310) == [("held", 20), ("complete", 30)]
    assert [batch.fresh for batch in list_batches(registry)] == [True, False]
    [reason] = list_hold_reasons(registry)
    assert "5 of 25 samples are missing" in reason
    assert "batches complete" in reason
    assert list_batches(registry)[0].reason == f"held: {reason}"


@named_and_unnamed
@pytest.mark.parametrize("repeats_marker", [False, True])
def test_held_upload_completes_when_its_missing_samples_follow(
    registry, ingest, settle, name, repeats_marker
):
    marker = Marker("night", 25, name, fresh=True)
    ingest.send_messages(*ingest.create_samples(20, batch=name), marker)
    assert settle() == [("held", 20)]
    ingest.send_messages(*ingest.create_samples(5, batch=name, first_id=20), *[marker] * repeats_marker)
    assert settle(70) == [("complete", 25)]
    assert list_batches(registry)[0].fresh
    assert len(list_hold_reasons(registry)) == 1


@pytest.mark.parametrize(("fresh", "expected_status"), [(False, "complete"), (True, "held")])
def test_late_samples_join_their_upload_after_a_later_one(ingest, settle, fresh, expected_status):
    samples = ingest.produce_records(ingest.create_samples(25))
    late_samples = [record._replace(partition=1, offset=index) for index, record in enumerate(samples[20:])]
    ingest.end_offsets[0] = 20
    ingest.store_records(samples[:20])
    ingest.send_messages(Marker("night", 25, fresh=fresh), *ingest.create_samples(30), Marker("night", 30))
    assert settle() == [("held", 20), ("complete", 30)]
    ingest.store_records(late_samples)
    assert settle() == [(expected_status, 25), ("complete", 30)], "`fresh` would discard the later upload"


@named_and_unnamed
def test_resending_replaces_a_held_upload(ingest, settle, name):
    samples = ingest.create_samples(25, batch=name)
    ingest.send_messages(*samples[:20], Marker("night", 25, name))
    assert settle() == [("held", 20)]
    ingest.send_messages(*samples, Marker("night", 25, name))
    assert settle() == [("complete", 25)]


def test_resent_fresh_upload_supersedes_the_batches_since_it_was_held(ingest, settle):
    samples = ingest.create_samples(25, batch="x")
    marker = Marker("night", 25, "x", fresh=True)
    ingest.send_messages(*samples[:20], marker, *ingest.create_samples(12), Marker("night", 12))
    assert settle() == [("held", 20), ("complete", 12)]
    ingest.send_messages(*samples, marker)
    assert settle() == [("complete", 25), ("complete", 12)]


def test_upload_with_the_same_ids_and_other_images_does_not_replace_a_held_one(ingest, settle):
    samples = ingest.create_samples(25)
    ingest.send_messages(*samples[:20], Marker("night", 25))
    ingest.send_messages(*[replace(item, image=item.image + b"2") for item in samples], Marker("night", 25))
    assert settle() == [("held", 20), ("complete", 25)]


@pytest.mark.parametrize(
    ("operation", "expected_states"), [(complete_batch, [("complete", 32)]), (discard_batch, [])]
)
def test_uploads_merged_by_a_lost_marker_are_held_for_an_operator(
    registry, ingest, settle, operation, expected_states
):
    ingest.send_messages(*ingest.create_samples(32), Marker("night", 20))
    assert settle() == [("held", 32)]
    assert "it has 32 samples and its marker counts 20" in list_hold_reasons(registry)[0]
    operation(registry, "night")
    assert settle() == expected_states


def test_duplicate_samples_without_ids_and_a_repeated_marker_need_no_operator(registry, ingest, settle):
    samples = [replace(sample, id=None) for sample in ingest.create_samples(20)]
    ingest.send_messages(*samples, *samples[-3:], Marker("night", 20), Marker("night", 20))
    assert settle(70) == [("complete", 23)]
    assert list_hold_reasons(registry) == []


@pytest.mark.parametrize(("remainder_count", "count"), [(12, 32), (0, 20), (0, None)])
def test_fresh_marker_after_a_rule_completed_part_of_its_upload_is_held(
    registry, ingest, settle, remainder_count, count
):
    ingest.send_messages(*ingest.create_samples(20))
    assert settle(310) == [("complete", 20)]
    ingest.send_messages(
        *ingest.create_samples(remainder_count, first_id=20), Marker("night", count, fresh=True)
    )
    assert settle(70) == [("complete", 20), ("held", remainder_count)]
    assert "`fresh`" in list_hold_reasons(registry)[0]


@named_and_unnamed
@pytest.mark.parametrize("valid_count", [0, 12])
def test_mostly_refused_upload_is_held_until_all_of_it_is_replayed(
    registry, ingest, settle, name, valid_count
):
    samples = ingest.create_samples(40, batch=name)
    ingest.send_messages(*samples[:valid_count])
    replay_samples = refuse_samples(ingest, samples[valid_count:], is_unreadable=False)
    ingest.send_messages(Marker("night", 40, name), *ingest.create_samples(3))
    assert settle(0) == [("held", valid_count), ("open", 3)]
    replay_samples(slice(-2))
    assert settle(0) == [("held", 38), ("open", 3)], "the replay may be in progress"
    replay_samples(slice(-2, None))
    assert settle(0) == [("complete", 40), ("open", 3)]
    [reason] = list_hold_reasons(registry)
    assert f"{40 - valid_count} of its 40 samples were refused" in reason


@pytest.mark.parametrize(("is_unreadable", "expected_status"), [(True, "held"), (False, "complete")])
def test_class_whose_uris_are_unreadable_holds_its_batch(ingest, settle, is_unreadable, expected_status):
    ingest.send_messages(*ingest.create_samples(30))
    defects = [replace(sample, label="defect") for sample in ingest.create_samples(4, first_id=30)]
    refuse_samples(ingest, defects, is_unreadable=is_unreadable)
    assert settle(310) == [(expected_status, 30)]


@pytest.mark.parametrize(("count", "expected_status"), [(None, "held"), (20, "complete")])
def test_only_a_count_completes_a_batch_during_which_messages_were_lost(
    registry, ingest, settle, count, expected_status
):
    ingest.send_messages(*ingest.create_samples(20))
    with registry.write() as db:
        flag_open_batches(db)
    ingest.send_messages(Marker("night", count))
    assert settle() == [(expected_status, 20)]


@pytest.mark.parametrize("seed", range(4))
def test_each_whole_upload_and_no_other_is_completed_in_any_delivery_order(registry, ingest, settle, seed):
    rng = random.Random(seed)
    whole_uploads = []
    partitions = ([], [])
    for upload_index in range(5):
        count = rng.choice([12, 12, 17])
        samples = [
            TrainingSample("night", "ab"[index % 2], f"{upload_index}/{index}".encode(), str(index))
            for index in range(count)
        ]
        if rng.random() < 0.3:
            del samples[rng.randrange(count)]
        else:
            whole_uploads.append(sorted(sample.image for sample in samples))
        for message in (*samples, *rng.sample(samples, 2), *[Marker("night", count)] * rng.randint(1, 2)):
            partition = rng.randrange(2)
            partitions[partition].extend(ingest.produce_records([message], partition))
    while unread_partitions := [records for records in partitions if records]:
        records = rng.choice(unread_partitions)
        chunk_size = rng.randint(5, 30)
        ingest.store_records(records[:chunk_size])
        del records[:chunk_size]
        ingest.run_completion()
    settle(70)
    batches = list_batches(registry)
    completed_uploads = [
        sorted(sample.image for sample in StoredSamples(registry, batch.id))
        for batch in batches
        if batch.status == "complete"
    ]
    assert completed_uploads == whole_uploads
    assert (
        sum(batch.is_held for batch in batches) == len(list_hold_reasons(registry)) == 5 - len(whole_uploads)
    )
