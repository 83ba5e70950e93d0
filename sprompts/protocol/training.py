"""The messages of the training topic: labeled samples, and the markers that complete a batch."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import orjson

from sprompts.core.json_schema import Bounds, Description, JsonType
from sprompts.core.names import MAX_NAME_LENGTH, format_scalar, get_name_key
from sprompts.errors import InvalidMessageError
from sprompts.protocol.field_types import (
    IMAGE_OR_URI_REQUIRED,
    NULL_SCHEMA,
    OPTIONAL_ID_JSON,
    ImageBytes,
    ImageUri,
    Name,
    OptionalName,
)
from sprompts.protocol.fields import Headers, MessageFields

MAX_MARKER_COUNT = 10**9
MAX_NAMES_BYTES = 2600
"""Limits the domain plus the batch name. They share an index entry, which PostgreSQL caps at 2,704 bytes."""

# `maxLength` constrains only text, so a value of any other type is valid.
_LENIENT_NAME_JSON = JsonType({"maxLength": MAX_NAME_LENGTH})


@dataclass(frozen=True)
class TrainingSample:
    """A labeled image."""

    domain: Name
    label: Name
    image: ImageBytes = field(default=b"", repr=False)
    id: Annotated[
        str | None,
        OPTIONAL_ID_JSON,
        Description("A later sample with the same id replaces this one, until the batch is complete."),
    ] = None
    batch: OptionalName = None
    uri: ImageUri = None
    group: Annotated[
        str | None,
        _LENIENT_NAME_JSON,
        Description(
            "Text or a number; another type is ignored. "
            "Samples that share it stay on one side of every validation split."
        ),
    ] = None

    EXTRA_SCHEMA: ClassVar[dict[str, Any]] = {
        **IMAGE_OR_URI_REQUIRED,
        "properties": {"complete": {"enum": [False, None]}},
    }


@dataclass(frozen=True)
class Marker:
    """Completes a batch."""

    domain: Name
    count: Annotated[
        Annotated[int, Bounds(0, MAX_MARKER_COUNT)] | None,
        Description("The number of distinct samples in the batch."),
    ] = None
    batch: OptionalName = None
    fresh: Annotated[
        bool,
        JsonType({"anyOf": [{"type": "boolean"}, NULL_SCHEMA]}),
        Description("Train the domain from scratch instead of building on its active session."),
    ] = False
    normal: Annotated[
        str | None,
        _LENIENT_NAME_JSON,
        Description(
            "Text or a number; another type is ignored. "
            "The normal class, which may be the only one. The default is that of the parent session."
        ),
    ] = None

    EXTRA_SCHEMA: ClassVar[dict[str, Any]] = {
        "properties": {
            "complete": {"const": True},
            "image": {"enum": ["", None]},
            "uri": {"enum": ["", None]},
        },
        "required": ["complete"],
    }


@dataclass(frozen=True)
class InvalidSample:
    """An invalid sample whose batch is known. It still counts toward the `count` of the batch's marker."""

    domain: str
    reason: str
    id: str | None = None
    batch: str | None = None


TrainingMessage = TrainingSample | InvalidSample | Marker


def parse_training_message(value: bytes | None, headers: Headers = ()) -> TrainingMessage:
    """Parse a record of the training topic. The image is not decoded.

    Raises:
        InvalidMessageError: The message is an invalid marker, or cannot be assigned to a batch.
    """
    fields = MessageFields(value, headers)
    domain = fields.get_name("domain")
    batch = fields.get_name("batch")
    if domain is None:
        raise fields.build_missing_field_error("The message has no domain.")
    if len(f"{get_name_key(domain)}{batch or ''}".encode()) > MAX_NAMES_BYTES:
        raise InvalidMessageError(
            f"The domain and the batch name together have over {MAX_NAMES_BYTES:,} bytes."
        )
    if fields.is_marker:
        return _parse_marker(fields, domain, batch)
    sample_id = None
    try:
        message_id = fields.get_id()
        sample_id = None if message_id is None else format_scalar(message_id)
        image, uri = fields.get_image_or_uri()
        label = fields.get_name("label")
        if label is None:
            raise InvalidMessageError("The sample has no label.")
        group = _get_lenient_name(fields, "group")
    except InvalidMessageError as error:
        return InvalidSample(domain, reason=str(error), id=sample_id, batch=batch)
    return TrainingSample(domain, label, image, sample_id, batch, uri, group)


def serialize_marker(marker: Marker) -> bytes:
    """Return the JSON value of `marker`, without the fields that are None.

    Raises:
        InvalidMessageError: A field has a type that JSON lacks.
    """
    body = {
        "domain": marker.domain,
        "count": marker.count,
        "batch": marker.batch,
        "fresh": marker.fresh,
        "normal": marker.normal,
        "complete": True,
    }
    try:
        return orjson.dumps({key: value for key, value in body.items() if value is not None})
    except orjson.JSONEncodeError as error:
        raise InvalidMessageError(f"A marker's `count` or `fresh` is invalid: {error}.") from None


def _parse_marker(fields: MessageFields, domain: str, batch: str | None) -> Marker:
    if fields.get_literal("complete") is not True:
        raise InvalidMessageError("A marker's `complete` must be true.")
    if fields.has_image:
        raise InvalidMessageError("A marker cannot carry an image; send the sample first, then the marker.")
    count = fields.get_literal("count")
    if isinstance(count, float) and count.is_integer():
        count = int(count)
    if count is not None and (type(count) is not int or not 0 <= count <= MAX_MARKER_COUNT):
        raise InvalidMessageError(
            f"A marker's `count` must be an integer from 0 to {MAX_MARKER_COUNT:,}, not {ascii(count)[:60]}."
        )
    fresh = fields.get_literal("fresh")
    if fresh is not None and not isinstance(fresh, bool):
        raise InvalidMessageError("A marker's `fresh` must be true or false.")
    normal = _get_lenient_name(fields, "normal")
    return Marker(domain, count=count, batch=batch, fresh=bool(fresh), normal=normal)


def _get_lenient_name(fields: MessageFields, field_name: str) -> str | None:
    """Return the field as a name, or None if it is missing or is no name, such as a list or a binary header.

    Producers may use the same key for data of their own, which must not invalidate their messages.

    Raises:
        InvalidMessageError: The field is text of more than `MAX_NAME_LENGTH` characters.
    """
    try:
        return fields.get_name(field_name)
    except InvalidMessageError:
        value = None
        with suppress(InvalidMessageError):
            value = fields.get_literal(field_name)
        if isinstance(value, str) and len(value) > MAX_NAME_LENGTH:
            raise
        return None
