"""Parsing and serialization of training messages, requests, predictions and feedback."""

import base64
import json

import orjson
import pytest

from sprompts.core.prediction import Prediction
from sprompts.errors import InvalidMessageError, NoSessionError
from sprompts.protocol.feedback import Feedback, parse_feedback
from sprompts.protocol.fields import encode_headers
from sprompts.protocol.predictions import build_response, hash_request_id, parse_prediction_summary
from sprompts.protocol.requests import Request, parse_request
from sprompts.protocol.training import (
    InvalidSample,
    Marker,
    TrainingSample,
    parse_training_message,
    serialize_marker,
)

IMAGE = b"\x89PNG\xfb\xff\xfe and so on"
BASE64_IMAGE = base64.b64encode(IMAGE).decode()


def encode_json(**fields):
    return json.dumps(fields).encode()


def test_header_and_json_forms_of_a_sample_are_equal():
    fields = {"domain": " Nuit ", "label": "café", "id": "7", "batch": "b"}
    expected = TrainingSample("Nuit", "café", IMAGE, "7", "b")
    assert parse_training_message(IMAGE, encode_headers(**fields)) == expected
    assert parse_training_message(encode_json(**fields, image=BASE64_IMAGE)) == expected
    assert parse_training_message(b"\xef\xbb\xbf\n" + encode_json(**fields, image=BASE64_IMAGE)) == expected


@pytest.mark.parametrize(("label", "expected"), [(0, "0"), (3.0, "3"), (2.5, "2.5"), ("007", "007")])
def test_numeric_label_is_converted_to_text(label, expected):
    assert parse_training_message(encode_json(domain="d", label=label, image=BASE64_IMAGE)).label == expected


@pytest.mark.parametrize(
    "text",
    [
        f"data:image/png;base64,{BASE64_IMAGE}",
        f"{BASE64_IMAGE[:8]}\r\n{BASE64_IMAGE[8:]}\n",
        base64.urlsafe_b64encode(IMAGE).decode().rstrip("="),
    ],
)
def test_base64_variants_are_accepted(text):
    assert parse_request(encode_json(image=text), [], "x").image == IMAGE


def test_marker_round_trips():
    for marker in (Marker("night"), Marker("night", 1200, "b", fresh=True)):
        assert parse_training_message(serialize_marker(marker)) == marker


def test_null_fields_are_treated_as_absent():
    null_fields = {"id": None, "batch": None, "count": None, "fresh": None}
    sample = encode_json(domain="d", label="a", image=BASE64_IMAGE, complete=False, **null_fields)
    marker = encode_json(domain="d", label=None, image=None, complete=True, **null_fields)
    assert parse_training_message(sample) == TrainingSample("d", "a", IMAGE)
    assert parse_training_message(marker) == Marker("d")


@pytest.mark.parametrize(
    ("value", "headers", "expected_reason"),
    [
        (None, [("label", b"a")], "empty"),
        (IMAGE, [], "no label"),
        (IMAGE, [("label", None)], "no label"),
        (IMAGE, [("label", b"a"), ("label", b"b")], "repeated"),
        (IMAGE, [("label", b"\xff")], "UTF-8"),
        (IMAGE, [("label", b"a\0")], "U+0000"),
        (b"{nope", [("label", b"a")], "JSON"),
        (encode_json(label="a", image="$$$"), [], "base64"),
        (encode_json(label=["a"], image=BASE64_IMAGE), [], "text or a number"),
        (b'{"a":' * 100_000, [], "JSON"),
    ],
    ids=range(10),
)
def test_invalid_sample_keeps_its_batch_and_id(value, headers, expected_reason):
    message = parse_training_message(value, [*encode_headers(domain="d", batch="b", id="7"), *headers])
    assert message == InvalidSample("d", message.reason, "7", "b")
    assert expected_reason in message.reason


@pytest.mark.parametrize(
    ("value", "expected_error"),
    [
        (IMAGE, "no domain"),
        (b"{", "JSON"),
        (encode_json(domain="d", complete="yes"), "must be true"),
        (encode_json(domain="d", complete=True, count=-1), "count"),
        (encode_json(domain="d", complete=True, count=True), "count"),
        (encode_json(domain="d", complete=True, count=10**30), "count"),
        (encode_json(domain="d", complete=True, fresh="false"), "fresh"),
        (encode_json(domain="d", complete=True, image=BASE64_IMAGE), "cannot carry"),
        (encode_json(domain="d", complete=True, uri="/a"), "cannot carry"),
    ],
)
def test_message_without_domain_or_invalid_marker_raises(value, expected_error):
    with pytest.raises(InvalidMessageError, match=expected_error):
        parse_training_message(value)


def test_request_keeps_its_id_when_other_fields_are_invalid():
    assert parse_request(IMAGE, [], "t-0-5") == Request("t-0-5", IMAGE)
    assert parse_request(encode_json(id=0, image=BASE64_IMAGE, domain="d"), [], "x") == Request(0, IMAGE, "d")
    assert parse_request(encode_json(id=7), [], "x").id == 7
    assert parse_request(b"{", [("id", b"7")], "x").id == "7"
    request_with_long_id = parse_request(IMAGE, [("id", b"7" * 5000)], "x")
    assert request_with_long_id.id == "x"
    assert "limit" in request_with_long_id.error


def test_response_contains_the_prediction_or_the_error():
    prediction = Prediction("a", 0.75, (("a", 0.75), ("b", 0.25)), "night", 3, 4, 1.5, False, None)
    assert build_response(7, prediction) == {
        "id": 7,
        "label": "a",
        "confidence": 0.75,
        "top": [{"label": "a", "score": 0.75}, {"label": "b", "score": 0.25}],
        "domain": "night",
        "session": 3,
        "revision": 4,
        "distance": 1.5,
        "novel": False,
        "novelty": None,
        "anomaly_score": None,
    }
    assert build_response("x", NoSessionError("why")) == {"id": "x", "error": "why"}


@pytest.mark.parametrize(
    ("value", "headers"),
    [
        (None, [("uri", b"/a")]),
        (b"", [("uri", b" /a\n")]),
        (encode_json(uri="/a", image=None, complete=False), []),
    ],
)
def test_uri_is_accepted_instead_of_image_bytes(value, headers):
    headers = [*headers, *encode_headers(domain="d", label="a")]
    assert parse_training_message(value, headers) == TrainingSample("d", "a", b"", uri="/a")
    assert parse_request(value, headers, "x") == Request("x", domain="d", uri="/a")


def test_image_bytes_take_precedence_over_uri():
    assert parse_request(IMAGE, [("uri", b"\xff")], "x") == Request("x", IMAGE)
    assert parse_request(encode_json(image=BASE64_IMAGE, uri="/a"), [], "x") == Request("x", IMAGE)


def test_json_is_parsed_up_to_its_depth_and_delimiter_limits():
    def get_error(extra_json):
        return parse_request(b'{"image": "AAAA", "extra": ' + extra_json + b"}", [], "x").error

    assert get_error(b"[" * 1023 + b"]" * 1023) is None
    assert "depth limit" in get_error(b"[" * 1024 + b"]" * 1024)
    assert get_error(b"[" + b"0," * 99_997 + b"0]") is None
    assert "100,000" in get_error(b"[" + b"0," * 99_998 + b"0]")


def test_feedback_is_parsed_from_json_and_from_headers():
    assert parse_feedback(b'\xef\xbb\xbf{"id": 7, "label": 3.0}') == Feedback(7, "3")
    assert parse_feedback(None, encode_headers(id="7", label=" ok ")) == Feedback("7", "ok")


@pytest.mark.parametrize(
    ("value", "expected_error"),
    [
        (None, "no id"),
        (b"ok", "no id"),
        (b'{"id": 0}', "no label"),
        (b'{"id": 1, "label"', "not valid JSON"),
        (b'{"id": [1], "label": "a"}', "text or a number"),
        (b'{"id": 1, "label": "a\\u0000"}', "unprintable"),
    ],
)
def test_invalid_feedback_raises_with_its_cause(value, expected_error):
    with pytest.raises(InvalidMessageError, match=expected_error):
        parse_feedback(value)


def test_only_valid_predictions_have_a_summary():
    response = build_response(7, Prediction("ok", 1.0, (("ok", 1.0),), "day", 3, 1, 0.5, True, None))
    assert parse_prediction_summary(orjson.dumps(response)) == (hash_request_id("7"), 3, "ok", 0.5, True)
    invalid_fields = [
        {"label": "a\0"},
        {"label": None},
        {"label": ["a"]},
        {"label": 3},
        {"session": 2**31},
        {"session": "3"},
    ]
    other_bodies = [build_response(7, "no"), *(response | fields for fields in invalid_fields)]
    for value in (None, b"\xff", b"[]", b"3", *map(orjson.dumps, other_bodies)):
        assert parse_prediction_summary(value) is None
