"""Property tests of the message and URI parsers on arbitrary input. `FUZZ_EXAMPLES` sets the run's length."""

import base64
import json
import os
from contextlib import suppress

import orjson
from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.core.names import normalize_name
from sprompts.errors import InvalidMessageError, InvalidUriError
from sprompts.protocol.fields import encode_headers
from sprompts.protocol.predictions import build_response
from sprompts.protocol.requests import parse_request
from sprompts.protocol.training import InvalidSample, Marker, parse_training_message, serialize_marker
from sprompts.protocol.uri import parse_uri

FUZZ_SETTINGS = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)), derandomize=True, deadline=None, database=None
)

FIELD_NAMES = st.sampled_from(
    ["id", "domain", "label", "batch", "image", "uri", "complete", "count", "fresh"]
)
TEXT = st.text(st.characters() | st.characters(categories=["Cs", "Cc", "Mn", "Zs"]), max_size=8)
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.sampled_from(["AAAA", "data:,AA"])
)
JSON_VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(TEXT, SCALARS, max_size=1)
# Mutations of a valid message cover more of the parser than random bytes do.
BASE_BODIES = st.sampled_from(
    [{}, {"domain": "d", "label": "a", "image": "AAAA"}, {"domain": "d", "complete": True}]
)
JSON_BODIES = st.builds(
    lambda base_body, changes: json.dumps(base_body | changes).encode(),
    BASE_BODIES,
    st.dictionaries(FIELD_NAMES, JSON_VALUES, max_size=3),
)
SPLICED_BODIES = st.builds(
    lambda body, start, deleted_count, inserted: body[:start] + inserted + body[start + deleted_count :],
    JSON_BODIES,
    st.integers(0, 60),
    st.integers(0, 3),
    st.binary(max_size=3),
)
HEADERS = st.lists(st.tuples(FIELD_NAMES, st.none() | st.binary() | st.text().map(str.encode)), max_size=4)
URI_PREFIXES = ["/in/", "file:///in/", "file:", "s3://b/in/", "s3://"]
URI_FRAGMENTS = [
    *("/", "/", "..", ".", "%2e", "%2F", "%25", "%00", "%ff"),
    *("in", "x", "?", "#", "::", "\\", "*", "\n", "é"),
]


@FUZZ_SETTINGS
@given(st.none() | st.binary() | JSON_BODIES | SPLICED_BODIES, HEADERS)
def test_any_message_is_rejected_or_parses_to_valid_fields(value, headers):
    request = parse_request(value, headers, "x")
    assert bool(request.image) + bool(request.uri) + bool(request.error) == 1
    assert json.loads(orjson.dumps(build_response(request.id, request.error or "")))["id"] == request.id
    try:
        message = parse_training_message(value, headers)
    except InvalidMessageError as error:
        message = InvalidSample("unknown", str(error))
    for name in filter(None, (message.domain, message.batch, getattr(message, "label", None))):
        assert normalize_name(name) == name
    if isinstance(message, Marker):
        assert parse_training_message(serialize_marker(message)) == message
    elif isinstance(message, InvalidSample):
        assert message.reason.isprintable()
    else:
        assert bool(message.image) != bool(message.uri)


@FUZZ_SETTINGS
@given(
    st.fixed_dictionaries(dict.fromkeys(["domain", "label", "id", "batch"], st.text(max_size=6))), st.binary()
)
def test_header_and_json_forms_parse_identically(fields, image_suffix):
    def parse_or_get_error(value, headers):
        try:
            return parse_training_message(value, headers)
        except InvalidMessageError as error:
            return str(error)

    image = b"\xff\xd8" + image_suffix
    body = json.dumps({**fields, "image": base64.b64encode(image).decode()}).encode()
    assert parse_or_get_error(body, []) == parse_or_get_error(image, encode_headers(**fields))


@FUZZ_SETTINGS
@given(st.sampled_from(URI_PREFIXES), st.lists(st.sampled_from(URI_FRAGMENTS)))
def test_uri_is_rejected_or_has_normalized_segments(prefix, fragments):
    with suppress(InvalidUriError):
        uri = parse_uri(prefix + "".join(fragments))
        assert not any(part in ("", ".", "..") or "/" in part or "\0" in part for part in uri.parts)
        if parse_uri("/in").contains(uri):
            assert os.path.commonpath(["/in", os.path.abspath(uri.path)]) == "/in"
