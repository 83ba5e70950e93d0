"""Serialization and parsing of dead letters."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.errors import InvalidMessageError
from sprompts.protocol.dead_letter import (
    REPLAY_HEADER,
    OriginalMessage,
    parse_dead_letter,
    serialize_dead_letter,
)

OPTIONAL_BYTES = st.none() | st.binary(max_size=2500)
HEADERS = st.lists(st.tuples(st.sampled_from(["id", REPLAY_HEADER]), OPTIONAL_BYTES), max_size=3)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(OPTIONAL_BYTES, OPTIONAL_BYTES, HEADERS)
def test_dead_letter_respects_max_bytes_and_round_trips_the_original(key, value, headers):
    record = SimpleNamespace(
        topic="t", partition=1, offset=2, timestamp=3, key=key, value=value, headers=headers
    )
    limited = serialize_dead_letter(record, "bad_sample", "why", max_bytes=1000)
    parsed = parse_dead_letter(limited)
    assert len(limited) <= 1000
    assert (parsed.kind, parsed.reason, parsed.topic, parsed.id) == ("bad_sample", "why", "t", "1-2-3")
    assert parsed.replays is None or parsed.replays.isprintable()
    unlimited = serialize_dead_letter(record, "bad_sample", "why", max_bytes=1 << 20)
    expected_original = OriginalMessage(key, value, headers)
    assert parse_dead_letter(unlimited).original == expected_original
    assert parsed.original == (expected_original if len(unlimited) <= 1000 else None)


@pytest.mark.parametrize("value", [None, b"", b"[]", b"7", b"{}", b'{"original": {"headers": [1]}}'])
def test_other_messages_are_rejected(value):
    with pytest.raises(InvalidMessageError):
        parse_dead_letter(value)
