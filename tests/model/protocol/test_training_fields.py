"""The optional fields `group` of a sample and `normal` of a marker."""

import orjson
import pytest

from sprompts.core.names import MAX_NAME_LENGTH
from sprompts.errors import InvalidMessageError
from sprompts.protocol.training import (
    InvalidSample,
    Marker,
    TrainingSample,
    parse_training_message,
    serialize_marker,
)

SAMPLE_BODY = {"domain": "d", "label": "a", "uri": "/a.png"}
MARKER_BODY = {"domain": "d", "complete": True}


def parse_body(body, **fields):
    return parse_training_message(orjson.dumps(body | fields))


def parse_image_with_group(header):
    return parse_training_message(b"\x89PNG", [("domain", b"d"), ("label", b"a"), ("Group", header)])


@pytest.mark.parametrize(("value", "expected"), [(" burst 1", "burst 1"), (0, "0"), (7.0, "7"), ("", None)])
def test_text_and_numbers_are_names(value, expected):
    assert parse_body(SAMPLE_BODY, group=value).group == expected
    assert parse_body(MARKER_BODY, normal=value).normal == expected
    assert parse_image_with_group(orjson.dumps(value).removesuffix(b".0")).group == expected


@pytest.mark.parametrize("value", [True, False, [1, 2], {"name": "x" * 1000}, " ", "a\0b"])
def test_value_that_is_no_name_is_ignored(value):
    assert parse_body(SAMPLE_BODY, group=value) == TrainingSample("d", "a", uri="/a.png")
    assert parse_body(MARKER_BODY, normal=value) == Marker("d")


@pytest.mark.parametrize("header", [(7).to_bytes(4), b"\xff\xfe", None])
def test_binary_header_is_ignored(header):
    assert parse_image_with_group(header) == TrainingSample("d", "a", b"\x89PNG")


def test_name_over_the_length_limit_is_rejected():
    name = "x" * MAX_NAME_LENGTH
    assert parse_body(SAMPLE_BODY, group=name).group == name
    for message in (parse_body(SAMPLE_BODY, group=f"{name}x"), parse_image_with_group(f"{name}x".encode())):
        assert isinstance(message, InvalidSample)
        assert message.reason.startswith("The group is invalid")
    with pytest.raises(InvalidMessageError, match=r"The normal is invalid: .* the limit is 500"):
        parse_body(MARKER_BODY, normal=f"{name}x")


def test_serialized_marker_keeps_its_normal_class():
    marker = Marker("d", count=3, normal="0")
    assert parse_training_message(serialize_marker(marker)) == marker
