"""The messages of the predictions topic: building a response, and reading one back for the monitor."""

from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import orjson

from sprompts.core.names import format_scalar, normalize_name
from sprompts.core.prediction import Prediction
from sprompts.errors import InvalidNameError, SpromptsError
from sprompts.protocol.fields import MessageId

ZERO_SHOT_SESSION_ID = 0
"""The session id under which the monitor counts zero-shot predictions, which have no session."""

_normalize_label = lru_cache(4096)(normalize_name)


class PredictionSummary(NamedTuple):
    """The part of a published prediction that the monitor stores and joins with feedback."""

    key: int
    """The `hash_request_id` of the request's id."""
    session: int
    label: str
    distance: float
    novel: bool


def build_response(request_id: MessageId, result: Prediction | SpromptsError | str) -> dict[str, Any]:
    """Return the JSON object that responds to a request. `result` is a prediction or an error."""
    if not isinstance(result, Prediction):
        return {"id": request_id, "error": str(result)}
    return {
        "id": request_id,
        "label": result.label,
        "confidence": result.confidence,
        "top": [{"label": label, "score": score} for label, score in result.top],
        "domain": result.domain,
        "session": result.session,
        "revision": result.revision,
        "distance": result.distance,
        "novel": result.novel,
        "novelty": result.novelty,
        "anomaly_score": result.anomaly_score,
    }


def parse_prediction_summary(value: bytes | None) -> PredictionSummary | None:
    """Parse a record of the predictions topic. Return None for an error response or an invalid message."""
    try:
        body = orjson.loads(value or b"")
        session_id = body["session"] or ZERO_SHOT_SESSION_ID
        if type(session_id) is not int or not 0 <= session_id < 2**31:
            return None
        distance = body.get("distance")
        distance = float(distance) if type(distance) in (int, float) else 0.0
        key = hash_request_id(body["id"])
        label = _normalize_label(body["label"])
        return PredictionSummary(key, session_id, label, distance, body.get("novel") is True)
    except (ValueError, KeyError, TypeError, AttributeError, InvalidNameError):
        return None


def hash_request_id(request_id: MessageId) -> int:
    """Hash an id of any length to a signed 64-bit integer.

    A header can contain only text, so a number and its text have the same hash.

    >>> hash_request_id(7) == hash_request_id(7.0) == hash_request_id("7") != hash_request_id("07")
    True
    """
    digest = blake2b(format_scalar(request_id).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
