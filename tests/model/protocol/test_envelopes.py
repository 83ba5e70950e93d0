"""Messages as Spring, Kafka Connect, Schema Registry serializers and other frameworks write them."""

import base64
import gzip
import json
import pickle
import zlib

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sprompts.errors import InvalidMessageError
from sprompts.protocol.feedback import Feedback, parse_feedback
from sprompts.protocol.fields import encode_headers
from sprompts.protocol.requests import Request, parse_request
from sprompts.protocol.training import InvalidSample, Marker, TrainingSample, parse_training_message

IMAGE = b"\x89PNG\r\n\x1a\n and so on"
BASE64_IMAGE = base64.b64encode(IMAGE).decode()
FIELDS = {"id": "a1", "domain": "night", "label": "dog"}
BODY = FIELDS | {"image": BASE64_IMAGE}
REGISTRY_PREFIX = b"\x00\x00\x00\x00\x7b"  # The schema id's last byte is `{`.


def encode_json(value):
    return json.dumps(value).encode()


def encode_connect_envelope(payload, **schema):
    return encode_json({"schema": {"type": "struct", "fields": []} | schema, "payload": payload})


def assert_parsed_on_every_topic(value, headers):
    assert parse_training_message(value, headers) == TrainingSample("night", "dog", IMAGE, "a1")
    assert parse_request(value, headers, "fallback") == Request("a1", IMAGE, "night")
    assert parse_feedback(value, headers) == Feedback("a1", "dog")


@pytest.mark.parametrize(
    "encode",
    [
        encode_connect_envelope,
        lambda body: encode_json({"schema": None, "payload": body}),
        lambda body: REGISTRY_PREFIX + encode_json(body),
        lambda body: b"\x01" + bytes(range(16)) + encode_json(body),
        lambda body: b"\x03\x00" + bytes(range(16)) + encode_json(body),
        lambda body: bytes(8) + b"\x07" + encode_json(body),
        lambda body: REGISTRY_PREFIX + encode_connect_envelope(body),
        lambda body: encode_json({key.title(): value for key, value in body.items()}),
    ],
    ids=["connect", "null-schema", "schema-id", "guid", "glue", "apicurio", "both", "pascal-case"],
)
def test_wrapped_json_is_read_on_every_topic(encode):
    assert_parsed_on_every_topic(encode(BODY), [])
    marker = encode({"domain": "night", "complete": True, "count": 3, "fresh": True})
    assert parse_training_message(marker) == Marker("night", 3, fresh=True)


@pytest.mark.parametrize(
    "headers",
    [
        [("Id", b"a1"), ("Domain", b"night"), ("LABEL", b"dog")],
        [(name, encode_json(text)) for name, text in FIELDS.items()],
        [(name, encode_connect_envelope(text, type="string")) for name, text in FIELDS.items()],
        [
            *encode_headers(**FIELDS),
            ("ID", b"trace-9"),
            ("label", b'"dog"'),
            ("domain", b""),
            ("batch", b'""'),
        ],
    ],
    ids=["letter-case", "spring", "connect", "repeated"],
)
@pytest.mark.parametrize(
    "value",
    [
        IMAGE,
        encode_json({"id": "", "domain": "", "label": None, "image": BASE64_IMAGE}),
        encode_connect_envelope(BASE64_IMAGE, type="bytes"),
    ],
    ids=["file", "empty-json-fields", "connect-bytes"],
)
def test_headers_are_read_on_every_topic(value, headers):
    assert_parsed_on_every_topic(value, headers)


def test_marker_takes_count_and_fresh_from_headers():
    marker = encode_json({"domain": "night", "complete": True})
    assert parse_training_message(marker, [("count", b"12"), ("Fresh", b"True")]) == Marker(
        "night", 12, fresh=True
    )
    with pytest.raises(InvalidMessageError, match="`fresh` must be true or false"):
        parse_training_message(marker, [("fresh", b"maybe")])


def test_conflicting_spellings_of_a_field_are_rejected():
    assert "repeated" in parse_request(IMAGE, [("Id", b"1"), ("ID", b"2")], "x").error
    assert "repeated" in parse_request(encode_json({"Id": 1, "ID": 2, "image": "AAAA"}), [], "x").error


def test_equal_numbers_are_one_sample_id():
    sample_ids = {parse_training_message(encode_json(BODY | {"id": value})).id for value in (7, 7.0, "7")}
    assert sample_ids == {"7"}


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text('"\\a{} é', min_size=1))
@example('"dog"')
@example('{"schema": null, "payload": 1}')
def test_encoded_header_round_trips(text):
    assert parse_request(IMAGE, encode_headers(id=text), "fallback").id == text


@pytest.mark.parametrize("brand", [b"avif", b"heic"])
def test_image_with_leading_zero_bytes_is_not_a_schema_registry_message(brand):
    image = b"\x00\x00\x00\x1cftyp" + brand + bytes(16)
    assert parse_request(image, [], "x") == Request("x", image)


DECIMAL_LABEL = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "field": "label"}
UNSUPPORTED_VALUES = {
    "Avro or Protobuf behind a Schema Registry prefix": REGISTRY_PREFIX + b"\x04a1\x0anight" + IMAGE,
    "behind the Schema Registry prefix is not valid JSON": REGISTRY_PREFIX + b'{"id"',
    "gzip": gzip.compress(encode_json(BODY)),
    "zlib": zlib.compress(IMAGE),
    "pickle": pickle.dumps(BODY),
    "MessagePack": b"\x84\xa2id\xa2a1",
    "such as Protobuf": b"\x0a\x02a1\x12\x12" + IMAGE,
    "encoded twice": encode_json(json.dumps(BODY)),
    "a JSON string": encode_json(BASE64_IMAGE),
    "a JSON array": encode_json([BODY]),
    "is UTF-16": json.dumps(BODY).encode("utf-16"),
    "it is UTF-16": json.dumps(BODY).encode("utf-16-le"),
    "bare base64": BASE64_IMAGE.encode(),
    "bare data URI": f"data:image/png;base64,{BASE64_IMAGE}".encode(),
    "JSON after other text": b"// exported\n" + encode_json(BODY),
    "bare URI": b"s3://plant/a.png",
    "CloudEvents": encode_json({"specversion": "1.0", "id": "e1", "type": "frame", "data": BODY}),
    "Debezium": encode_connect_envelope({"before": None, "after": BODY, "op": "c"}),
    "fields inside 'record'": encode_json({"record": BODY}),
    "JSON text inside 'Message'": encode_json({"Type": "Notification", "Message": json.dumps(BODY)}),
    "use StringConverter": encode_connect_envelope(json.dumps(BODY), type="string"),
    "decimal.format=NUMERIC": encode_connect_envelope(BODY | {"label": "Bw=="}, fields=[DECIMAL_LABEL]),
}


@pytest.mark.parametrize("expected_cause", UNSUPPORTED_VALUES)
def test_unsupported_wrapper_is_named_on_every_topic(expected_cause):
    value = UNSUPPORTED_VALUES[expected_cause]
    assert expected_cause in parse_request(value, [], "x").error
    for parse in (parse_training_message, parse_feedback):
        with pytest.raises(InvalidMessageError, match=expected_cause):
            parse(value)
    sample = parse_training_message(value, encode_headers(**FIELDS))
    assert isinstance(sample, InvalidSample)
    assert expected_cause in sample.reason
