"""The message of the feedback topic."""

from dataclasses import dataclass

from sprompts.errors import InvalidMessageError
from sprompts.protocol.field_types import Name, RequiredId
from sprompts.protocol.fields import Headers, MessageFields


# Not frozen, because one is created per message and a frozen dataclass is several times slower to create.
@dataclass(slots=True)
class Feedback:
    """The true label of the image in the request with this id."""

    id: RequiredId
    label: Name


def parse_feedback(value: bytes | None, headers: Headers = ()) -> Feedback:
    """Parse a record of the feedback topic. Raises `InvalidMessageError` if it has no valid id or label."""
    fields = MessageFields(value, headers)
    if fields.json_error:
        raise InvalidMessageError(fields.json_error)
    request_id = fields.get_id()
    label = fields.get_name("label")
    if request_id is None or label is None:
        missing_field = "id" if request_id is None else "label"
        raise fields.build_missing_field_error(
            f'The feedback has no {missing_field}; send JSON such as {{"id": "a1", "label": "ok"}}.'
        )
    return Feedback(request_id, label)
