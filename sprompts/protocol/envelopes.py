"""Removes the wrappers that Kafka's serializers put around JSON, and names those that cannot be removed."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from sprompts.core.names import format_scalar
from sprompts.errors import InvalidMessageError

MAX_JSON_DELIMITERS = 100_000
"""Limits commas and opening brackets. Each may become an object that is 40 times as large as its text."""
JSON_HEADER_STARTS = ('"', "{")
"""The first characters of a header that may be encoded as JSON."""

# Confluent's prefix is a version byte and a 4-byte schema id or a 16-byte GUID. Apicurio's id may have 8
# bytes, and AWS Glue's GUID follows a byte that is 0 for uncompressed data.
_JSON_OBJECT_PREFIX = re.compile(
    rb"(?P<registry>\x00.{4}|\x00{5}.{4}|\x01.{16}|\x03\x00.{16})?(?:\xef\xbb\xbf)?(?=\s*\{)", re.DOTALL
)
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8|\x89PNG|RIFF|GIF8|BM|II|MM|P[1-7Ff]|.{4}(?:ftyp|jP  |JXL )", re.DOTALL
)
# No registry assigns the id 0, so a file of zeros does not match.
_REGISTRY_SIGNATURE = rb"(?!\x00{9})\x00[\x00-\x0f].{3}|\x03[\x00\x05].{16}"
# The first match of a value's leading bytes names its wrapper.
_WRAPPER_SIGNATURES = {
    "compressed with gzip": rb"\x1f\x8b",
    "compressed with zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "compressed with zstd": rb"\x28\xb5\x2f\xfd",
    "compressed with LZ4": rb"\x04\x22\x4d\x18",
    "compressed with Snappy": rb"\x82SNAPPY|\xff\x06\x00\x00sNaPpY",
    "compressed with bzip2": rb"BZh[1-9]",
    "compressed with xz": rb"\xfd7zXZ",
    "a ZIP archive": rb"PK\x03\x04",
    "Avro": rb"Obj\x01|\xc3\x01",
    "a serialized Java object": rb"\xac\xed\x00\x05",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "a NumPy array": rb"\x93NUMPY",
    "MessagePack": rb"[\x81-\x8f][\xa1-\xbf][A-Za-z]",
    "CBOR": rb"[\xa1-\xb7\xbf][\x61-\x77][A-Za-z]",
    "UTF-16 text": rb"\xff\xfe|\xfe\xff|\x00\{\x00",
    "Avro or Protobuf behind a Schema Registry prefix": _REGISTRY_SIGNATURE,
    "JSON that is encoded twice, as a JSON string": rb'\s*"\s*\{',
    "a JSON string": rb'\s*"',
    "a JSON array": rb"\s*\[",
    "the text of a Python bytes literal": rb"b['\"]",
    "a bare data URI": rb"data:",
    # The signatures of JPEG, PNG, GIF, WebP, BMP, TIFF, HEIF, JSON and gzip, in base64.
    "bare base64 text": rb"[/_]9j[/_]|iVBORw0K|R0lGOD|UklGR|Qk[0-3]|SUkq|TU0A|AAAA.GZ0eX|eyJ|ewo|H4sI",
    "a bare URI or path": rb"[a-z][a-z0-9]{1,7}://|/[\w.-]+/",
    "JSON after other text, such as a comment": rb'[\t\n\r -~]{1,512}?\{\s*"',
    "an image inside a wrapper, such as Protobuf": rb".{1,512}?(?:\x89PNG\r\n|\xff\xd8\xff[\xdb-\xef])",
}
_WRAPPER_PATTERNS = {name: re.compile(pattern, re.DOTALL) for name, pattern in _WRAPPER_SIGNATURES.items()}
_NAME_FIELDS = ("id", "domain", "label", "batch")
_CONTENT_FIELDS = ("image", "uri", "label", "complete")


def is_image_file(value: bytes) -> bool:
    """Return whether `value` starts with the signature of a common image format."""
    return _IMAGE_SIGNATURE.match(value) is not None


def parse_json_object(value: bytes) -> dict[str, Any] | None:
    """Return the JSON object in `value`, without a Schema Registry prefix or a Kafka Connect envelope.

    Returns None if `value` does not start like a JSON object.

    Raises:
        InvalidMessageError: The JSON is invalid or exceeds a limit.
    """
    prefix = _JSON_OBJECT_PREFIX.match(value)
    if prefix is None:
        return None
    if _has_too_many_delimiters(value):
        raise InvalidMessageError(
            f"The JSON value exceeds the limit of {MAX_JSON_DELIMITERS:,} commas and brackets."
        )
    try:
        body: dict[str, Any] = orjson.loads(value[prefix.end() :])
    except orjson.JSONDecodeError as error:
        subject = "The value behind the Schema Registry prefix" if prefix["registry"] else "The value"
        cause = "it is UTF-16 text" if value.startswith(b"{\x00") else error.msg
        raise InvalidMessageError(f"{subject} is not valid JSON: {cause}.") from None
    return _unwrap_connect_envelope(body) if "payload" in body and _is_connect_envelope(body) else body


def unwrap_header_text(text: str) -> str:
    """Return a header's `text` without the JSON encoding that Spring or Kafka Connect may have applied.

    >>> unwrap_header_text('"dog"'), unwrap_header_text('{"schema": null, "payload": 7}')
    ('dog', '7')
    >>> unwrap_header_text('"big" dog')
    '"big" dog'
    """
    if not text.startswith(JSON_HEADER_STARTS) or len(text) > MAX_JSON_DELIMITERS:
        return text
    with suppress(orjson.JSONDecodeError):
        value = orjson.loads(text)
        if _is_connect_envelope(value):
            value = "" if value["payload"] is None else value["payload"]
        if isinstance(value, str | int | float):
            return format_scalar(value)
    return text


def describe_binary_wrapper(value: bytes) -> str | None:
    """Return an error message if `value`, which is not a JSON object, is recognizably not an image file."""
    if is_image_file(value):
        return None
    for name, pattern in _WRAPPER_PATTERNS.items():
        if pattern.match(value):
            return f"The value is {name}; send an image file's bytes or one JSON object."
    return None


def describe_json_envelope(body: Mapping[str, Any]) -> str | None:
    """Return an error message if `body`, which lacks a required field, is an envelope around a message."""
    if "specversion" in body:
        return "The value is a CloudEvents envelope; use binary content mode, which sends its `data` alone."
    if "after" in body and ("op" in body or "before" in body):
        return "The value is a Debezium change event; apply the transformation ExtractNewRecordState."
    for key, value in body.items():
        if isinstance(value, dict) and any(field in value for field in _CONTENT_FIELDS):
            return f"The value is an envelope with the fields inside {key[:60]!r}; send that object alone."
        if isinstance(value, str) and value.startswith('{"'):
            return f"The value is an envelope with JSON text inside {key[:60]!r}; send that object alone."
    return None


def _is_connect_envelope(value: object) -> bool:
    # Like JsonConverter, this requires exactly these two keys.
    return isinstance(value, dict) and len(value) == 2 and "schema" in value and "payload" in value


def _unwrap_connect_envelope(envelope: Mapping[str, Any]) -> dict[str, Any]:
    match envelope:
        case {"schema": {"fields": list(field_schemas)}, "payload": dict(payload)}:
            _reject_base64_decimals(field_schemas, payload)
            return payload
        case {"payload": dict(payload)}:
            return payload
        case {"payload": None}:
            return {}
        case {"schema": {"type": "bytes"}, "payload": str(encoded_image)}:
            return {"image": encoded_image}
    raise InvalidMessageError(
        "The `payload` of the Kafka Connect envelope is neither a struct nor bytes; "
        "if it is JSON text, use StringConverter."
    )


def _reject_base64_decimals(field_schemas: list[Any], payload: Mapping[str, Any]) -> None:
    """Raise if a name or an id is a Decimal in JsonConverter's default format, in which 7 is `Bw==`."""
    for field_schema in field_schemas:
        match field_schema:
            case {"name": "org.apache.kafka.connect.data.Decimal", "field": str(field)}:
                if field.lower() in _NAME_FIELDS and isinstance(payload.get(field), str):
                    raise InvalidMessageError(
                        f"The {field} is a Kafka Connect Decimal in base64; set decimal.format=NUMERIC."
                    )


def _has_too_many_delimiters(value: bytes) -> bool:
    if len(value) <= MAX_JSON_DELIMITERS:
        return False
    delimiter_count = 0
    for delimiter in b",[{":
        position = -1
        # `find` scans base64 text many times faster than `count`.
        while (
            delimiter_count <= MAX_JSON_DELIMITERS and (position := value.find(delimiter, position + 1)) >= 0
        ):
            delimiter_count += 1
    return delimiter_count > MAX_JSON_DELIMITERS
