"""`OffsetTracker` on random interleavings of requests, skipped offsets, completions and restarts."""

import random
from types import SimpleNamespace

import pytest

from sprompts.daemon.predict.offset_tracker import OffsetTracker, encode_annotation
from sprompts.daemon.serving import pipeline


def fetch_offsets(tracker, offsets, position):
    """Return those of `offsets`, in partition 0, that still need a response."""
    records = [SimpleNamespace(partition=0, offset=offset) for offset in offsets]
    return [record.offset for record in tracker.mark_fetched(records, {0: position})]


def restart_tracker(tracker):
    commit = tracker.build_commit()
    return OffsetTracker(commit.offsets, None, commit.annotations)


@pytest.mark.parametrize("seed", range(20))
def test_the_commit_offset_never_passes_an_unprocessed_request_and_reaches_the_position(seed):
    rng = random.Random(seed)
    tracker = OffsetTracker({0: 0})
    unprocessed_offsets = []
    position = 0
    for _ in range(50):
        fetched_offsets = range(position, position + rng.randrange(4))
        position = fetched_offsets.stop
        request_offsets = [offset for offset in fetched_offsets if rng.random() < 0.5]
        unprocessed_offsets += fetch_offsets(tracker, request_offsets, position)
        if unprocessed_offsets and rng.random() < 0.8:
            tracker.mark_processed([(0, unprocessed_offsets.pop(0))])
        assert tracker.build_commit() == ({0: min(unprocessed_offsets, default=position)}, {})


@pytest.mark.parametrize("seed", range(20))
def test_each_request_is_processed_once_in_any_order_across_restarts(seed):
    rng = random.Random(seed)
    end_offset = 300
    request_offsets = [offset for offset in range(end_offset) if rng.random() < 0.7]
    tracker = OffsetTracker({0: 0})
    position = 0
    in_flight = []
    processed = []
    while position < end_offset or in_flight:
        start, position = position, min(end_offset, position + rng.randrange(8))
        in_flight += fetch_offsets(tracker, [n for n in request_offsets if start <= n < position], position)
        for _ in range(min(len(in_flight), rng.randrange(5))):
            processed.append(in_flight.pop(rng.randrange(len(in_flight))))
            tracker.mark_processed([(0, processed[-1])])
        if rng.random() < 0.1:
            position = tracker.build_commit().offsets[0]
            tracker = restart_tracker(tracker)
            in_flight = []
    assert sorted(processed) == request_offsets
    assert tracker.build_commit() == ({0: end_offset}, {})


def test_an_overtaken_request_that_expires_does_not_hold_the_commit_offset():
    tracker = OffsetTracker({0: 0})
    fetch_offsets(tracker, range(5), 5)
    tracker.mark_processed([(0, 1), (0, 3), (0, 4)])
    tracker = restart_tracker(tracker)
    assert fetch_offsets(tracker, [2, 3, 4], 5) == [2]
    assert tracker.build_commit().offsets == {0: 2}


def test_offsets_that_are_reused_after_a_truncation_are_processed():
    tracker = OffsetTracker({0: 0})
    fetch_offsets(tracker, range(6), 6)
    tracker.mark_processed([(0, 0), (0, 1), (0, 4)])
    tracker.mark_truncated(0, 2)
    tracker.mark_processed([(0, 5)])
    assert tracker.build_commit() == ({0: 2}, {})
    assert fetch_offsets(tracker, [2, 3, 4], 5) == [2, 3, 4]


def test_offsets_that_are_reused_within_an_inherited_annotation_are_processed():
    """The log diverges at 3, after the commit offset 1, so the broker reports no truncation."""
    tracker = OffsetTracker({0: 1}, None, {0: encode_annotation(6, [1])}, start_epochs={0: 7})
    records = [
        SimpleNamespace(partition=0, offset=offset, leader_epoch=epoch)
        for offset, epoch in {1: 6, 2: 7, 3: 8, 4: 8}.items()
    ]
    assert [record.offset for record in tracker.mark_fetched(records, {0: 5})] == [1, 3, 4]
    tracker.mark_processed([(0, 1), (0, 3), (0, 4)])
    assert tracker.build_commit() == ({0: 5}, {})


def test_the_annotation_of_full_executors_fits_in_the_metadata_of_a_commit():
    executor_request_count = pipeline.MAX_LARGE_IMAGE_REQUESTS + pipeline.MAX_URI_REQUESTS
    offsets = [2**60 + 1_000_000 * index for index in range(executor_request_count)]
    offsets += [offsets[-1] + 1 + index for index in range(pipeline.MAX_DECODE_BATCH_SIZE)]
    assert len(encode_annotation(offsets[-1] + 2, offsets)) < 3_800
