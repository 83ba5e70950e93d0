"""Each completion rule, from stored messages to a complete batch."""

import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import event

from sprompts.errors import SpromptsError
from sprompts.protocol.training import InvalidSample, Marker
from sprompts.storage.batches.completion import CompletionCache, complete_due_batches
from sprompts.storage.batches.completion_rules import (
    BatchTimer,
    CompletionRules,
    OpenBatch,
    SampleRow,
    decide_completion,
)
from sprompts.storage.batches.markers import StoredMarker
from sprompts.storage.batches.operations import complete_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.offsets import ReadProgress, TimeInterval, record_caught_up


def get_states(batches):
    return [(batch.status, batch.sample_count) for batch in batches]


def report_caught_up(ingest, *seconds_from_now, partitions=(0, 1), resumed=False):
    for seconds in seconds_from_now:
        with ingest.registry.write() as db:
            record_caught_up(db, ingest.topic, partitions, time.time() + seconds, resumed=resumed)


def test_marker_waits_for_its_count_of_distinct_samples_including_refused_ones(ingest):
    ingest.send_messages(Marker("night", count=22))
    ingest.send_messages(*ingest.create_samples(20), *ingest.create_samples(5), partition=1)
    [batch] = ingest.run_completion()
    assert (batch.status, batch.missing_count, batch.reason) == ("open", 2, "2 of 22 samples are missing")
    ingest.send_messages(InvalidSample("night", "broken", "x"), InvalidSample("night", "broken"))
    [batch] = ingest.run_completion()
    assert (batch.status, batch.sample_count, batch.refused_count) == ("complete", 20, 2)


@pytest.mark.parametrize("count", [None, 25])
def test_marker_waits_for_earlier_messages_on_other_partitions(ingest, count):
    ingest.send_messages(*ingest.create_samples(count or 20))
    unread_records = ingest.produce_records(ingest.create_samples(10, first_id=15), partition=1)
    ingest.send_messages(Marker("NIGHT", count))
    assert get_states(ingest.run_completion()) == [("open", count or 20)]
    ingest.store_records(unread_records)
    assert get_states(ingest.run_completion()) == [("complete", 25)]


def test_named_batches_of_one_domain_are_separate_and_require_a_marker(ingest):
    ingest.send_messages(
        *ingest.create_samples(20, batch="x"),
        *ingest.create_samples(24, batch="y"),
        Marker("night", 24, "y", fresh=True),
    )
    report_caught_up(ingest, 0, 20)
    batches = ingest.run_completion(idle_seconds=1, age_seconds=1, sample_count=1)
    assert [(batch.name, batch.status, batch.fresh) for batch in batches] == [
        ("x", "open", False),
        ("y", "complete", True),
    ]


def test_backlog_of_unnamed_uploads_is_split_at_each_marker(ingest):
    first_upload = ingest.produce_records(ingest.create_samples(20))
    first_marker = ingest.produce_records([Marker("night", 20)], partition=1)
    second_upload = ingest.produce_records(ingest.create_samples(30, first_id=20))
    second_marker = ingest.produce_records([Marker("night", 30, fresh=True)], partition=1)
    third_upload = ingest.produce_records(ingest.create_samples(3, first_id=50))
    ingest.store_records(first_upload + second_upload + third_upload)
    ingest.store_records(first_marker + second_marker)
    ingest.run_completion()
    batches = ingest.run_completion()
    assert get_states(batches) == [("complete", 20), ("complete", 30), ("open", 3)]
    assert [batch.fresh for batch in batches] == [False, True, False]


def test_idle_time_counts_only_while_ingest_is_caught_up_on_every_partition(ingest):
    ingest.send_messages(*ingest.create_samples(20))
    report_caught_up(ingest, 0)
    report_caught_up(ingest, 25, 50, 75, partitions=[0])
    assert get_states(ingest.run_completion(idle_seconds=60)) == [("open", 20)], "one partition lags"
    report_caught_up(ingest, 1000, 1025)
    assert get_states(ingest.run_completion(idle_seconds=60)) == [("open", 20)], "ingest was down"
    report_caught_up(ingest, 1050, resumed=True)
    report_caught_up(ingest, 1075, 1100)
    assert get_states(ingest.run_completion(idle_seconds=60)) == [("open", 20)], "ingest was restarted"
    report_caught_up(ingest, 1125)
    assert get_states(ingest.run_completion(idle_seconds=60)) == [("complete", 20)]


def test_no_rule_overrides_an_unreached_count(ingest):
    ingest.send_messages(*ingest.create_samples(20), Marker("night", 30))
    report_caught_up(ingest, 0, 20)
    for _ in range(2):
        batches = ingest.run_completion(idle_seconds=5, age_seconds=10, sample_count=10)
        assert get_states(batches) == [("open", 20)]


def test_age_rule_completes_a_batch_without_a_marker(ingest):
    ingest.send_messages(*ingest.create_samples(20))
    report_caught_up(ingest, 0, 20)
    assert get_states(ingest.run_completion(age_seconds=60)) == [("open", 20)]
    assert get_states(ingest.run_completion(age_seconds=10)) == [("complete", 20)]


def test_idle_check_runs_a_constant_number_of_statements_until_a_timeout_is_due(registry, ingest):
    statements = []
    event.listen(registry.engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    rules = CompletionRules(idle_seconds=20)
    cache = CompletionCache()

    def count_idle_statements():
        for _ in range(3):
            statements.clear()
            complete_due_batches(registry, ingest.topic.name, rules, cache)
        assert not any("batches" in statement for statement in statements)
        return len(statements)

    ingest.send_messages(*ingest.create_samples(20))
    report_caught_up(ingest, 0)
    initial_count = count_idle_statements()
    for number in range(10):
        ingest.send_messages(InvalidSample(str(number), "broken"), Marker("night", 5, str(number)))
    assert count_idle_statements() == initial_count
    report_caught_up(ingest, 25)
    complete_due_batches(registry, ingest.topic.name, rules, cache)
    assert get_states(list_batches(registry))[0] == ("complete", 20)


def test_sample_count_rule_completes_a_batch_at_its_threshold(ingest):
    ingest.send_messages(*ingest.create_samples(20))
    assert get_states(ingest.run_completion()) == [("open", 20)]
    assert get_states(ingest.run_completion(sample_count=21)) == [("open", 20)]
    assert get_states(ingest.run_completion(sample_count=20)) == [("complete", 20)]


def test_too_small_batch_stays_open_and_its_marker_does_not_split_the_next_upload(registry, ingest):
    ingest.send_messages(*ingest.create_samples(2), Marker("night"))
    [batch] = ingest.run_completion()
    assert batch.status == "open"
    with pytest.raises(SpromptsError, match="stays open") as error:
        complete_batch(registry, "night")
    assert batch.reason.rstrip(".") in str(error.value)
    ingest.send_messages(*ingest.create_samples(20, first_id=2))
    assert get_states(ingest.run_completion()) == [("open", 22)]
    assert complete_batch(registry, "Night").status == "complete"


def test_parent_session_counts_toward_the_minimum_size(ingest, add_active_session):
    one_class_samples = [replace(sample, label="a") for sample in ingest.create_samples(20)]
    named_samples = [replace(sample, batch="f") for sample in one_class_samples]
    ingest.send_messages(*one_class_samples, Marker("night"))
    ingest.send_messages(*named_samples, Marker("night", batch="f", fresh=True))
    assert get_states(ingest.run_completion()) == [("open", 20), ("open", 20)]
    add_active_session("night")
    assert get_states(ingest.run_completion()) == [("complete", 20), ("open", 20)]


def test_marker_without_samples_leaves_no_batch(ingest):
    ingest.send_messages(Marker("night"))
    assert ingest.run_completion() == []


SMALL_INTEGERS = st.integers(0, 5)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    received_count=SMALL_INTEGERS,
    expected_count=st.none() | SMALL_INTEGERS,
    next_offset=SMALL_INTEGERS,
    end_offset=SMALL_INTEGERS,
    rules=st.builds(CompletionRules, SMALL_INTEGERS, SMALL_INTEGERS, SMALL_INTEGERS),
)
def test_active_named_batch_ends_exactly_when_count_and_end_offsets_are_reached(
    received_count, expected_count, next_offset, end_offset, rules
):
    marker = StoredMarker(
        id=1, sent_at=0, expected_count=expected_count, fresh=False, topic_id="id", end_offsets=[end_offset]
    )
    samples = [SampleRow(index, str(index), -1, "a", "a") for index in range(received_count)]
    batch = OpenBatch(
        is_named=True,
        received_count=received_count,
        created_at=0,
        markers=[marker],
        load_samples=lambda: samples,
    )
    progress = ReadProgress(topic_id="id", next_offsets={0: next_offset}, caught_up=TimeInterval(0, 100))
    expected = received_count >= (expected_count or 0) and next_offset >= end_offset
    decision = decide_completion(batch, BatchTimer(progress, last_message_at=100), rules)
    assert (decision.action == "end") == expected
