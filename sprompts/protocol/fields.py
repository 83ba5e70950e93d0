"""Reads and validates the fields of a Kafka message, from its JSON value or from its headers."""

import binascii
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from sprompts.core.names import format_scalar, normalize_name
from sprompts.errors import InvalidMessageError, InvalidNameError
from sprompts.protocol import envelopes

MAX_ID_LENGTH = 4096

Headers = Sequence[tuple[str, bytes | None]]
MessageId = str | int | float

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


class MessageFields:
    """The fields of a message whose value is either a JSON object or the content of an image file.

    A field that is missing, null or empty in the JSON object is read from the headers. Keys and header names
    match in any letter case, and the lowercase one takes precedence. Each getter validates only its own field
    and raises `InvalidMessageError`, so a message with one invalid field still yields the others.

    Attributes:
        json_error: Why a value that starts like a JSON object cannot be parsed, or None.
    """

    def __init__(self, value: bytes | None, headers: Headers) -> None:
        self._value = value
        self._headers = headers
        self._header_values = {name.lower(): header for name, header in headers} if headers else {}
        self._is_image = bool(value and envelopes.is_image_file(value))
        self.json_error: str | None = None
        try:
            body = envelopes.parse_json_object(value) if value and not self._is_image else None
        except InvalidMessageError as error:
            self.json_error = str(error)
            body = {}
        self._is_json = body is not None
        self._body: Mapping[str, Any] = body or {}
        self._has_uppercase_keys = bool(body) and not "".join(self._body).islower()

    @property
    def is_marker(self) -> bool:
        # Converters that use one schema for the whole topic give samples a null or false `complete`.
        complete = self._get_json_literal("complete") if self._is_json else None
        return complete is not None and (complete is not False or not self.has_image)

    @property
    def has_image(self) -> bool:
        """Whether the JSON object has a non-empty `image` or `uri`."""
        return self._get_json_value("image") is not None or self._get_json_value("uri") is not None

    def get_id(self) -> MessageId | None:
        """Return the `id` with its JSON type, or None if it is missing or empty."""
        message_id = self._get_scalar("id")
        if isinstance(message_id, str) and len(message_id) > MAX_ID_LENGTH:
            raise InvalidMessageError(
                f"The id has {len(message_id):,} characters; the limit is {MAX_ID_LENGTH:,}."
            )
        if isinstance(message_id, float) and abs(message_id) >= 2**53:
            raise InvalidMessageError("The id is a number too large to represent exactly; send it as text.")
        return message_id

    def get_name(self, field: str) -> str | None:
        """Return `field` as a normalized name, or None if it is missing or empty."""
        value = self._get_scalar(field)
        if value is None:
            return None
        try:
            return normalize_name(format_scalar(value))
        except InvalidNameError as error:
            raise InvalidMessageError(f"The {field} is invalid: {str(error).rstrip('.')}.") from None

    def get_literal(self, field: str) -> Any:
        """Return a `field` that should be a number or a boolean, unvalidated, or None if it is missing."""
        value = self._get_json_literal(field)
        if value is not None or (text := self._get_header(field)) is None:
            return value
        try:
            return orjson.loads(text.lower())
        except orjson.JSONDecodeError:
            return text

    def get_image_or_uri(self) -> tuple[bytes, str | None]:
        """Return `(image, None)` or `(b"", uri)`. If the message has both, the `uri` is ignored."""
        if self.json_error:
            raise InvalidMessageError(self.json_error)
        if self._is_image:
            image = self._value
        elif self._is_json:
            encoded_image = self._get_json_value("image")
            image = None if encoded_image is None else _decode_base64(encoded_image)
        elif (image := self._value) and (wrapper_error := envelopes.describe_binary_wrapper(image)):
            raise InvalidMessageError(wrapper_error)
        if image:
            return image, None
        if uri := str(self._get_scalar("uri") or "").strip():
            return b"", uri
        if self._is_json and self._body.get("image") is None:
            raise self.build_missing_field_error(
                "A JSON message needs an `image`, as base64 text, or a `uri`."
            )
        raise InvalidMessageError("The message has no image: it is empty.")

    def build_missing_field_error(self, message: str) -> InvalidMessageError:
        """Return an error that names what hides the fields, or else has `message`."""
        if self._is_json:
            cause = self.json_error or (not self.has_image and envelopes.describe_json_envelope(self._body))
        else:
            cause = envelopes.describe_binary_wrapper(self._value or b"")
        return InvalidMessageError(cause or message)

    def _get_scalar(self, field: str) -> str | int | float | None:
        value = self._get_json_value(field) if self._is_json else None
        if value is None:
            return self._get_header(field) if field in self._header_values else None
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise InvalidMessageError(f"The {field} must be text or a number.")
        return value

    def _get_json_literal(self, field: str) -> Any:
        # Empty text is invalid for a number or a boolean, so it does not count as missing.
        value = self._body.get(field)
        return self._get_json_value(field) if value is None else value

    def _get_json_value(self, field: str) -> Any:
        value = self._body.get(field)
        if value is not None and value != "":
            return value
        if not self._has_uppercase_keys:
            return None
        values = [
            value for key, value in self._body.items() if key.lower() == field and value not in (None, "")
        ]
        if any(value != values[0] for value in values):
            raise InvalidMessageError(f"The key {field} is repeated in another case with a different value.")
        return values[0] if values else None

    def _get_header(self, field: str) -> str | None:
        if len(self._header_values) == len(self._headers):  # No header is repeated.
            return _decode_header(field, self._header_values.get(field))
        headers = [(name, value) for name, value in self._headers if value and name.lower() == field]
        values = [value for name, value in headers if name == field] or [value for _, value in headers]
        texts = {envelopes.unwrap_header_text(value.decode(errors="surrogateescape")) for value in values}
        if len(texts) > 1:
            raise InvalidMessageError(f"The header {field} is repeated with different values.")
        return _decode_header(field, values[0]) if values else None


def encode_headers(**fields: str | None) -> list[tuple[str, bytes]]:
    """Encode the fields that are not None as Kafka headers, which `MessageFields` reads back unchanged."""
    return [(name, _encode_header(text)) for name, text in fields.items() if text is not None]


def _encode_header(text: str) -> bytes:
    # With backslashreplace, a file name that is not UTF-8 is still a valid id.
    value = text.encode(errors="backslashreplace")
    # Text that is itself JSON is quoted, since the reader removes one level of JSON encoding.
    return value if envelopes.unwrap_header_text(text) == text else orjson.dumps(text)


def _decode_header(name: str, value: bytes | None) -> str | None:
    try:
        text = value.decode() if value else None
    except UnicodeDecodeError:
        raise InvalidMessageError(f"The header {name} is not UTF-8.") from None
    if text and text[0] in envelopes.JSON_HEADER_STARTS:
        return envelopes.unwrap_header_text(text) or None
    return text


def _decode_base64(text: object) -> bytes:
    if not isinstance(text, str):
        raise InvalidMessageError("The `image` must be base64 text.")
    if text.startswith("data:"):
        text = text.partition(",")[2]
    # Encoders differ: they may wrap lines, use the URL-safe alphabet, or omit the padding.
    unpadded = text.encode().translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(unpadded + b"=" * (-len(unpadded) % 4), strict_mode=True)
    except binascii.Error:
        raise InvalidMessageError("The `image` is not valid base64.") from None
