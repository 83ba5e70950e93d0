"""What the daemon publishes in place of a message that the broker has refused as too large.

The limit cannot be relied on in advance: reading it needs a permission, and it can change at any time.
"""

import logging
from typing import NamedTuple

import orjson
from kafka.errors import MessageSizeTooLargeError

from sprompts.protocol.predictions import build_response
from sprompts.protocol.topics import Topics

logger = logging.getLogger(__name__)

SHORT_REASON_LENGTH = 100
MAX_ORDINARY_ID_LENGTH = 256


class Message(NamedTuple):
    key: bytes | None
    value: bytes


def shrink_message(topics: Topics, topic: str, message: Message) -> Message | None:
    """Return a smaller replacement for the refused `message` of `topic`, or None if it must be skipped.

    Raises:
        MessageSizeTooLargeError: The predictions topic's limit is too small for any response.
    """
    replacement = None
    if topic == topics.dead_letters:
        replacement = _shrink_dead_letter(message)
    elif topic == topics.predictions:
        replacement = _shrink_response(message, topic)
    logger.log(
        logging.WARNING if replacement else logging.ERROR,
        "A message of %d bytes exceeds max.message.bytes of the topic %s, and is %s: %r",
        _count_bytes(message),
        topic,
        "published in a shorter form" if replacement else "skipped",
        message.value[:200],
    )
    return replacement


def _shrink_dead_letter(message: Message) -> Message | None:
    """Omit the copy of the original record, or else truncate the reason."""
    body = orjson.loads(message.value)
    if body["original"]:
        body["original"] = None
    elif len(body["reason"]) > SHORT_REASON_LENGTH:
        body["reason"] = body["reason"][:SHORT_REASON_LENGTH]
    else:
        return None
    return Message(message.key, orjson.dumps(body))


def _shrink_response(message: Message, topic: str) -> Message | None:
    """Use the request's id as the key, or else respond with an error."""
    request_id = orjson.loads(message.value)["id"]
    id_key = str(request_id).encode()
    error = build_response(request_id, f"The response exceeds max.message.bytes of the topic {topic}.")
    candidates = [
        Message(id_key, message.value),
        Message(None, message.value),
        Message(None, orjson.dumps(error)),
    ]
    replacement = next((other for other in candidates if _count_bytes(other) < _count_bytes(message)), None)
    if replacement is None and len(id_key) <= MAX_ORDINARY_ID_LENGTH:
        # The topic is at fault, not the request: skipping would commit every request without a response.
        raise MessageSizeTooLargeError(f"max.message.bytes of {topic} is too small for any response")
    return replacement


def _count_bytes(message: Message) -> int:
    return len(message.key or b"") + len(message.value)
