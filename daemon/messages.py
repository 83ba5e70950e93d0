"""The client's types for the predictions and events that the daemon publishes, and their parsers."""

from datetime import datetime
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, TypeAdapter

from sprompts.core.json_schema import Description
from sprompts.core.prediction import Fraction, PredictionFields


class Message(BaseModel):
    """Base class of the published messages. Fields that a later version adds become attributes."""

    model_config = ConfigDict(extra="allow", frozen=True, use_attribute_docstrings=True, defer_build=True)


class Score(Message):
    """A class and its probability."""

    label: str
    score: Fraction


class _RequestReference:
    id: Annotated[
        str | int | float, Description("The request's id, or its topic-partition-offset if it had none.")
    ]


# pydantic orders inherited fields from the last base class to the first. mypy does not see that
# `model_config` makes this class frozen, like its dataclass base.
class Answer(Message, PredictionFields, _RequestReference):  # type: ignore[misc]
    """The prediction for a request."""

    top: list[Score]
    """The highest-scoring classes, best first."""


class Failure(Message, _RequestReference):
    """The response to a request that could not be classified."""

    error: str


class Event(Message):
    """Base class of the events. Each is published at least once, so deduplicate them by `id`."""

    id: str
    type: str
    time: datetime


class SessionChanged(Event):
    """A session was activated, rolled back or deleted."""

    type: Literal["session.activated", "session.rolled_back", "session.deleted"]
    session: int
    domain: str
    samples: int
    revision: int
    reason: str | None


class SessionKeptOut(Event):
    """A session was trained but not activated."""

    type: Literal["session.rejected", "session.held"]
    session: int
    domain: str
    batch: int | None
    """Null if the session was trained from local files, with no broker."""
    samples: int
    reason: str


class SessionFailed(Event):
    """Training on a batch failed."""

    type: Literal["session.failed"]
    batch: int
    domain: str
    reason: str


class BatchHeld(Event):
    """A batch may be incomplete, so it is not trained until it is repaired or completed."""

    type: Literal["batch.held"]
    batch: int
    domain: str
    name: str | None
    samples: int
    reason: str
    """The cause and the remedy."""


class DriftDetected(Event):
    """Feedback shows that a session's accuracy has declined."""

    type: Literal["drift.detected"]
    session: int | None
    """Null for zero-shot predictions, like `domain`."""
    domain: str | None
    accuracy: Fraction
    """The accuracy since the decline."""
    before: Fraction
    """The accuracy before the decline."""
    judged: int
    """The number of predictions with feedback that `accuracy` is computed from."""


class NoveltyDetected(Event):
    """The fraction of novel images among a session's predictions has risen persistently."""

    type: Literal["novelty.detected"]
    session: int
    domain: str
    share: Fraction
    """The fraction of the session's recent predictions that are novel."""
    usual: Fraction
    """The baseline of that fraction."""
    answers: int
    """The number of predictions that `share` is computed from."""


class DataLost(Event):
    """Messages were deleted from a topic before they were consumed."""

    type: Literal["data.lost"]
    topic: str
    reason: str
    partition: int | None = None
    offset: int | None = None
    count: int | None = None


class DataSkipped(Event):
    """Messages were not consumed, because a registry had already handled them."""

    type: Literal["data.skipped"]
    topic: str
    count: int
    reason: str


class PrefixTakenOver(Event):
    """This registry replaced another one as the owner of the topic prefix."""

    type: Literal["prefix.taken_over"]
    prefix: str
    previous_registry: str
    reason: str


class RegistryRestored(Event):
    """The registry was restored from a backup."""

    type: Literal["registry.restored"]
    file: str
    """The file name of the backup."""
    revision: int
    activated: list[int]
    """The sessions that the restore activated."""
    rolled_back: list[int]
    """The sessions that the restore deactivated."""
    deleted: list[int]
    """The sessions that the restore deleted, because the backup records their deletion."""
    excluded: list[int]
    """The sessions of the backup that stay deleted or rolled back."""
    added_batches: list[int]
    """The batches that the restore added to the buffer."""
    excluded_batches: list[int]
    """The batches of the backup that stay discarded."""
    reason: str | None


KnownEvent = (
    SessionChanged
    | SessionKeptOut
    | SessionFailed
    | BatchHeld
    | DriftDetected
    | NoveltyDetected
    | DataLost
    | DataSkipped
    | PrefixTakenOver
    | RegistryRestored
)

_RESPONSE_ADAPTER: TypeAdapter[Answer | Failure] = TypeAdapter(Answer | Failure, config={"defer_build": True})
_EVENT_CLASSES: dict[str, type[Event]] = {
    event_type: event_class
    for event_class in get_args(KnownEvent)
    for event_type in get_args(event_class.model_fields["type"].annotation)
}


def read_prediction(value: bytes) -> Answer | Failure:
    """Parse the value of a record of the predictions topic."""
    return _RESPONSE_ADAPTER.validate_json(value)


def validate_prediction(body: Any) -> Answer | Failure:
    """Convert the already parsed JSON object of a record of the predictions topic."""
    return _RESPONSE_ADAPTER.validate_python(body)


def read_event(value: bytes) -> Event:
    """Parse the value of a record of the events topic.

    An event of a type that this version does not know is returned as an `Event`, with its fields as
    attributes.
    """
    event = Event.model_validate_json(value)
    event_class = _EVENT_CLASSES.get(event.type)
    return event_class.model_validate_json(value) if event_class else event
