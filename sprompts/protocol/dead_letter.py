"""The message of the dead letter topic: why a record could not be processed, and a copy to replay."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import orjson

from sprompts.core.json_schema import Description, JsonType
from sprompts.errors import InvalidMessageError
from sprompts.protocol.fields import Headers

DeadLetterKind = Literal[
    "bad_message", "bad_sample", "buffer_full", "too_many_batches", "bad_request", "bad_feedback"
]

REPLAY_HEADER = "sprompts.replay"
"""The header of a replayed message. Its value is the `id` of the dead letter that was replayed."""
MAX_REASON_LENGTH = 1000

Base64Bytes = Annotated[bytes, JsonType({"type": "string", "contentEncoding": "base64"})]


@dataclass(frozen=True)
class OriginalMessage:
    """A copy of the Kafka record that could not be processed."""

    key: Base64Bytes | None
    value: Base64Bytes | None
    headers: list[tuple[str, Base64Bytes | None]]


@dataclass(frozen=True)
class DeadLetter:
    """The position of a record that could not be processed, and the reason."""

    # Parsed as any text, so that dead letters of a kind that a later version adds can be listed.
    kind: Annotated[str, JsonType({"type": "string", "enum": list(get_args(DeadLetterKind))})]
    reason: str
    topic: str
    partition: int
    offset: int
    timestamp: Annotated[int, Description("The timestamp of the original record, in milliseconds.")]
    replays: Annotated[str | None, Description("The id of the dead letter that the record replayed, if any.")]
    original: Annotated[
        OriginalMessage | None, Description("Null if a copy would exceed the message size limit.")
    ]

    @property
    def id(self) -> str:
        return get_record_id(self)


def get_record_id(record: Any) -> str:
    """Return `PARTITION-OFFSET-TIMESTAMP`, which identifies a Kafka record within its topic.

    The timestamp keeps ids unique after a topic is deleted and recreated, which restarts its offsets.
    """
    return f"{record.partition}-{record.offset}-{record.timestamp}"


def get_replayed_id(headers: Headers) -> str | None:
    """Return the id of the dead letter that a message replays, or None if it is not a replay.

    A malformed header value is truncated and escaped, and then matches no dead letter.
    """
    value = dict(headers).get(REPLAY_HEADER)
    return ascii(value[:64])[2:-1] if value else None


def serialize_dead_letter(record: Any, kind: DeadLetterKind, reason: str, max_bytes: int) -> bytes:
    """Return the JSON dead letter of a Kafka record, with a copy of it if the result fits in `max_bytes`."""
    body = {
        "kind": kind,
        "reason": reason[:MAX_REASON_LENGTH],
        "topic": record.topic,
        "partition": record.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "replays": get_replayed_id(record.headers),
    }
    encoded_value_bytes = len(record.value or b"") * 4 // 3
    if encoded_value_bytes < max_bytes:
        original = {
            "key": _encode_base64(record.key),
            "headers": [(name, _encode_base64(value)) for name, value in record.headers],
            "value": _encode_base64(record.value),
        }
        serialized = orjson.dumps({**body, "original": original})
        if len(serialized) <= max_bytes:
            return serialized
    return orjson.dumps({**body, "original": None})


def parse_dead_letter(value: bytes | None) -> DeadLetter:
    """Parse a record of the dead letter topic. Raises `InvalidMessageError` if it is another message."""
    try:
        body = orjson.loads(value or b"")
        return DeadLetter(
            kind=str(body["kind"]),
            reason=str(body["reason"]),
            topic=str(body["topic"]),
            partition=int(body["partition"]),
            offset=int(body["offset"]),
            timestamp=int(body["timestamp"]),
            replays=str(body["replays"]) if body["replays"] else None,
            original=_parse_original(body["original"]) if body["original"] else None,
        )
    except (ValueError, KeyError, TypeError):
        raise InvalidMessageError("The message is not a dead letter.") from None


def _parse_original(data: Mapping[str, Any]) -> OriginalMessage:
    return OriginalMessage(
        key=_decode_base64(data["key"]),
        value=_decode_base64(data["value"]),
        headers=[(str(name), _decode_base64(text)) for name, text in data["headers"]],
    )


def _encode_base64(data: bytes | None) -> str | None:
    return None if data is None else base64.b64encode(data).decode()


def _decode_base64(text: str | None) -> bytes | None:
    return None if text is None else base64.b64decode(text)
