"""Consecutive uploads to one domain each become a whole batch, in whatever order ingest reads them."""

import time
from dataclasses import replace

import pytest
from sqlalchemy import update

from sprompts.protocol.training import Marker, TrainingSample
from sprompts.storage import schema
from sprompts.storage.batches.operations import complete_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.batches.samples import StoredSamples
from sprompts.storage.offsets import record_caught_up

named_and_unnamed = pytest.mark.parametrize("name", [None, "x"])


def get_final_states(ingest, idle_for=0, **rules):
    """Return each batch's status and sample count, `idle_for` seconds after the last message.

    Completion runs several times, because each run takes one action per batch.
    """
    for seconds in range(0, idle_for + 1, 10):
        with ingest.registry.write() as db:
            record_caught_up(db, ingest.topic, (0, 1), time.time() + seconds, resumed=not seconds)
    for _ in range(4):
        batches = ingest.run_completion(**rules)
    return [(batch.status, batch.sample_count) for batch in batches]


def get_images_by_batch(registry):
    return [
        {sample.image for sample in StoredSamples(registry, batch.id)} for batch in list_batches(registry)
    ]


def replace_images(samples, image):
    return [replace(sample, image=image) for sample in samples]


def send_with_tied_timestamps(ingest, messages):
    """Send `messages` so that each run of eight has the same timestamp."""
    records = ingest.produce_records(messages)
    ingest.store_records([record._replace(sent_at=record.offset // 8) for record in records])


@named_and_unnamed
def test_duplicate_marker_does_not_split_the_next_upload(ingest, name):
    marker = Marker("night", 20, name, fresh=True)
    ingest.send_messages(*ingest.create_samples(20, batch=name), marker)
    ingest.run_completion()
    ingest.send_messages(marker)
    for first_id in (0, 20):
        ingest.send_messages(*ingest.create_samples(20, batch=name, first_id=first_id))
        assert get_final_states(ingest) == [("complete", 20), ("open", first_id + 20)]
    ingest.send_messages(Marker("night", 40, name))
    assert get_final_states(ingest) == [("complete", 20), ("complete", 40)]
    assert [batch.fresh for batch in ingest.run_completion()] == [True, False]


@pytest.mark.parametrize(("first_count", "second_count"), [(20, 30), (None, None)])
def test_duplicate_marker_in_a_backlog_does_not_affect_the_next_upload(ingest, first_count, second_count):
    marker = Marker("night", first_count, fresh=True)
    second_upload = [*ingest.create_samples(30, first_id=20), Marker("night", second_count)]
    ingest.send_messages(*ingest.create_samples(20), marker, marker, *second_upload)
    assert get_final_states(ingest) == [("complete", 20), ("complete", 30)]
    assert [batch.fresh for batch in ingest.run_completion()] == [True, False]


@named_and_unnamed
def test_duplicate_marker_leaves_no_batch(ingest, name):
    ingest.send_messages(*ingest.create_samples(20, batch=name), Marker("night", 20, name))
    ingest.run_completion()
    ingest.send_messages(Marker("night", 20, name))
    assert get_final_states(ingest, idle_for=70) == [("complete", 20)]


def test_markers_sent_before_uploads_of_equal_size_are_not_duplicates(ingest):
    for upload_count in (1, 2):
        ingest.send_messages(Marker("night", 20))
        get_final_states(ingest, idle_for=10)
        ingest.send_messages(*ingest.create_samples(20))
        assert get_final_states(ingest, idle_for=40) == [("complete", 20)] * upload_count


def test_marker_read_before_all_its_samples_is_not_a_duplicate(ingest):
    ingest.add_complete_batch("night", count=20)
    unread_records = ingest.produce_records(ingest.create_samples(20), partition=1)
    ingest.send_messages(Marker("night", 20))
    get_final_states(ingest, idle_for=70)
    ingest.store_records(unread_records)
    assert get_final_states(ingest) == [("complete", 20)] * 2


@pytest.mark.parametrize(("first_count", "second_count"), [(20, 30), (None, None)])
def test_uploads_in_a_backlog_may_use_the_same_ids(registry, ingest, first_count, second_count):
    first_upload = ingest.produce_records(replace_images(ingest.create_samples(20), b"first"))
    first_marker = ingest.produce_records([Marker("night", first_count)], partition=1)
    second_upload = ingest.produce_records(replace_images(ingest.create_samples(30), b"second"))
    ingest.store_records(first_upload + second_upload)
    second_marker = ingest.produce_records([Marker("night", second_count)], partition=1)
    ingest.store_records(first_marker + second_marker)
    assert get_final_states(ingest) == [("complete", 20), ("complete", 30)]
    assert get_images_by_batch(registry) == [{b"first"}, {b"second"}]


@named_and_unnamed
def test_upload_that_follows_immediately_keeps_its_first_samples(ingest, name):
    upload = [*ingest.create_samples(20, batch=name), Marker("night", 20, name)]
    ingest.send_messages(*upload, *upload[:5])
    ingest.run_completion()
    ingest.send_messages(*upload[5:])
    assert get_final_states(ingest) == [("complete", 20)] * 2


def test_samples_with_the_timestamp_of_a_marker_are_assigned_by_its_count(ingest):
    first_upload = [*ingest.create_samples(20), Marker("night", 20)]
    second_upload = [*ingest.create_samples(30, first_id=20), Marker("night", 30)]
    send_with_tied_timestamps(ingest, first_upload + second_upload)
    assert get_final_states(ingest) == [("complete", 20), ("complete", 30)]


def test_correction_with_the_timestamp_of_its_marker_is_included(registry, ingest):
    messages = [
        *replace_images(ingest.create_samples(19), b"kept"),
        TrainingSample("night", "a", b"wrong", "x"),
        TrainingSample("night", "b", b"right", "x"),
        Marker("night", 20),
    ]
    ingest.store_records([record._replace(sent_at=1) for record in ingest.produce_records(messages)])
    assert get_final_states(ingest) == [("complete", 20)]
    assert get_images_by_batch(registry) == [{b"kept", b"right"}]


def test_offset_order_overrides_timestamps_within_a_partition(registry, ingest):
    for sent_at, image in ((9, b"wrong"), (1, b"right")):
        [record] = ingest.produce_records([TrainingSample("night", "a", image, "x")])
        ingest.store_records([record._replace(sent_at=sent_at)])
    assert get_images_by_batch(registry) == [{b"right"}]


def test_too_small_upload_in_a_backlog_does_not_block_later_samples(ingest):
    ingest.send_messages(
        *ingest.create_samples(2), Marker("night", 2, fresh=True), *ingest.create_samples(20, first_id=2)
    )
    assert get_final_states(ingest, idle_for=20, idle_seconds=5) == [("complete", 22)]
    assert ingest.run_completion()[0].fresh


@pytest.mark.parametrize("skip_completion_after", [(), (0,), (1,), (0, 1)])
def test_too_small_fresh_upload_makes_its_batch_fresh_whenever_completion_runs(ingest, skip_completion_after):
    parts = [
        [*ingest.create_samples(2), Marker("night", 2, fresh=True)],
        ingest.create_samples(20, first_id=2),
        [Marker("night")],
    ]
    for index, messages in enumerate(parts):
        ingest.send_messages(*messages)
        if index not in skip_completion_after:
            ingest.run_completion()
    assert get_final_states(ingest) == [("complete", 22)]
    assert ingest.run_completion()[0].fresh


def test_last_marker_decides_whether_a_named_batch_is_fresh(registry, ingest):
    ingest.send_messages(*ingest.create_samples(2, batch="x"), Marker("night", 2, "x", fresh=True))
    assert ingest.run_completion()[0].fresh
    ingest.send_messages(*ingest.create_samples(20, batch="x", first_id=2), Marker("night", 30, "x"))
    assert not ingest.run_completion()[0].fresh
    assert not complete_batch(registry, "x").fresh


def test_age_of_a_too_small_batch_does_not_split_the_next_upload(registry, ingest):
    ingest.send_messages(*ingest.create_samples(2))
    with registry.write() as db:
        db.execute(update(schema.batches).values(created_at=time.time() - 90_000))
    assert get_final_states(ingest, age_seconds=86_400) == [("open", 2)]
    ingest.send_messages(*ingest.create_samples(20, first_id=2))
    assert get_final_states(ingest, age_seconds=86_400) == [("open", 22)]


def test_named_batch_uses_the_marker_that_was_sent_last(ingest):
    ingest.send_messages(*ingest.create_samples(20, batch="x"))
    earlier_marker = ingest.produce_records([Marker("night", 25, "x")], partition=1)
    ingest.send_messages(Marker("night", 20, "x"))
    ingest.store_records(earlier_marker)
    assert get_final_states(ingest) == [("complete", 20)]


def test_backlog_of_markers_sent_before_their_uploads_is_split_by_count(ingest):
    for first_id in (0, 20, 40):
        ingest.send_messages(Marker("night", 20), *ingest.create_samples(20, first_id=first_id))
    assert get_final_states(ingest, idle_for=40) == [("complete", 20)] * 3


def test_ignoring_a_marker_without_samples_keeps_the_next_marker(ingest):
    ingest.send_messages(Marker("night"), Marker("night", 20))
    ingest.run_completion()
    ingest.send_messages(*ingest.create_samples(20))
    assert get_final_states(ingest) == [("complete", 20)]


def test_duplicate_marker_may_have_the_timestamp_of_the_next_upload(ingest):
    marker = Marker("night", 20)
    second_upload = [*ingest.create_samples(30, first_id=20), Marker("night", 30)]
    send_with_tied_timestamps(ingest, [*ingest.create_samples(20), marker, marker, *second_upload])
    assert get_final_states(ingest) == [("complete", 20), ("complete", 30)]


@pytest.mark.parametrize("part_count", [1, 2])
@pytest.mark.parametrize("next_upload_size", [0, 30])
def test_marker_count_includes_the_parts_that_a_rule_completed(ingest, part_count, next_upload_size):
    for part_index in range(part_count):
        ingest.send_messages(*ingest.create_samples(20, first_id=20 * part_index))
        get_final_states(ingest, idle_for=10, idle_seconds=5)
    marker = Marker("night", 20 * part_count + 12)
    ingest.send_messages(*ingest.create_samples(12, first_id=40), marker)
    expected_sizes = [20] * part_count + [12]
    if next_upload_size:
        ingest.send_messages(*ingest.create_samples(next_upload_size), Marker("night", next_upload_size))
        expected_sizes.append(next_upload_size)
    assert get_final_states(ingest, idle_for=10) == [("complete", size) for size in expected_sizes]


def test_marker_count_excludes_a_batch_that_a_marker_completed(ingest):
    ingest.add_complete_batch("night", count=20)
    ingest.send_messages(*ingest.create_samples(12), Marker("night", 32))
    assert get_final_states(ingest, idle_for=10) == [("complete", 20), ("open", 12)]


def test_marker_with_the_timestamp_of_all_its_samples_is_not_a_duplicate(ingest):
    ingest.add_complete_batch("night", count=20)
    records = ingest.produce_records([*ingest.create_samples(20), Marker("night", 20, fresh=True)])
    ingest.store_records([record._replace(sent_at=records[-1].sent_at) for record in records])
    ingest.send_messages(*ingest.create_samples(5), Marker("night", 20))
    assert get_final_states(ingest) == [("complete", 20), ("complete", 20), ("open", 5)]
    assert ingest.run_completion()[1].fresh


@named_and_unnamed
def test_marker_without_a_count_may_have_the_timestamp_of_all_its_samples(ingest, name):
    ingest.send_messages(*ingest.create_samples(20, batch=name), Marker("night", None, name))
    ingest.run_completion()
    records = ingest.produce_records([*ingest.create_samples(12, batch=name), Marker("night", None, name)])
    ingest.store_records([record._replace(sent_at=records[-1].sent_at) for record in records])
    assert get_final_states(ingest) == [("complete", 20), ("open", 12)]
    assert get_final_states(ingest, idle_for=10) == [("complete", 20), ("complete", 12)]
