"""Storing records: duplicate ids, redelivery, recreated topics and long names."""

import random

import pytest

from sprompts.errors import InvalidMessageError, SpromptsError
from sprompts.protocol.fields import encode_headers
from sprompts.protocol.training import InvalidSample, Marker, TrainingSample, parse_training_message
from sprompts.storage.batches.operations import discard_batch
from sprompts.storage.batches.samples import StoredSamples
from sprompts.storage.offsets import register_topic
from sprompts.storage.outbox import get_unpublished_events


def get_states(batches):
    return [(batch.status, batch.sample_count) for batch in batches]


def parse_sample_with_long_names(domain_length, batch_length):
    # Random CJK characters take four bytes each in UTF-8, and PostgreSQL cannot compress them.
    code_points = random.Random(0).choices(range(0x20000, 0x2A6D0), k=1000)
    text = "".join(map(chr, code_points))
    headers = encode_headers(domain=text[:domain_length], batch=text[-batch_length:], label=text[:500])
    return parse_training_message(b"pixels", headers)


def test_later_of_two_samples_with_one_id_is_used_in_any_read_order(registry, ingest):
    earlier_records = ingest.produce_records([TrainingSample("night", "wrong", b"1", "x")])
    ingest.send_messages(
        TrainingSample("night", "right", b"2", "x"), InvalidSample("night", "broken", "x"), partition=1
    )
    ingest.store_records(earlier_records)
    ingest.send_messages(TrainingSample("night", "no id", b"3"), TrainingSample("night", "no id", b"3"))
    [batch] = ingest.run_completion()
    assert list(StoredSamples(registry, batch.id)) == [(b"2", "right", None), *[(b"3", "no id", None)] * 2]


def test_redelivery_is_ignored_after_erasure_but_resent_ids_are_stored(registry, ingest):
    records = ingest.produce_records([*ingest.create_samples(20), Marker("night")])
    ingest.store_records(records)
    discard_batch(registry, "night")
    ingest.store_records(records)
    assert ingest.run_completion() == []
    ingest.send_messages(*ingest.create_samples(20))
    assert get_states(ingest.run_completion()) == [("open", 20)]


def test_recreated_topic_is_read_from_its_beginning(registry, ingest):
    ingest.send_messages(*ingest.create_samples(20))
    original_topic = ingest.topic
    ingest.topic = original_topic._replace(id="recreated id")
    ingest.end_offsets.clear()
    assert register_topic(registry, ingest.topic)
    ingest.send_messages(*ingest.create_samples(5, first_id=20))
    assert get_states(ingest.run_completion()) == [("open", 25)]
    assert [event["type"] for event in get_unpublished_events(registry).values()] == ["data.lost"]
    ingest.topic = original_topic
    with pytest.raises(SpromptsError, match="recreated"):
        ingest.send_messages(*ingest.create_samples(1))


def test_longest_names_that_the_protocol_accepts_can_be_stored(ingest):
    ingest.send_messages(parse_sample_with_long_names(domain_length=500, batch_length=150))
    assert [batch.sample_count for batch in ingest.run_completion()] == [1]
    with pytest.raises(InvalidMessageError, match="together"):
        ingest.send_messages(parse_sample_with_long_names(domain_length=500, batch_length=500))
