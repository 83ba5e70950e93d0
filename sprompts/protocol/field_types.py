"""The field types that messages share. Each pairs the parsed Python type with the JSON that is accepted."""

from typing import Annotated, Any

from sprompts.core.json_schema import Description, JsonType
from sprompts.core.names import MAX_NAME_LENGTH
from sprompts.protocol.fields import MAX_ID_LENGTH, MessageId

NULL_SCHEMA = {"type": "null"}


def _build_scalar_type(max_length: int, *, required: bool) -> JsonType:
    """Describe text or a number. An optional field may also be empty or null."""
    text_schema = {"type": "string", "maxLength": max_length}
    if required:
        return JsonType({"anyOf": [{**text_schema, "minLength": 1}, {"type": "number"}]})
    return JsonType({"anyOf": [text_schema, {"type": "number"}, NULL_SCHEMA]})


OPTIONAL_ID_JSON = _build_scalar_type(MAX_ID_LENGTH, required=False)

RequiredId = Annotated[MessageId, _build_scalar_type(MAX_ID_LENGTH, required=True)]
Name = Annotated[str, _build_scalar_type(MAX_NAME_LENGTH, required=True)]
OptionalName = Annotated[str | None, _build_scalar_type(MAX_NAME_LENGTH, required=False)]
ImageBytes = Annotated[
    bytes,
    JsonType({"anyOf": [{"type": "string"}, NULL_SCHEMA]}),
    Description("The content of the image file. In JSON it is base64 text or a data URI."),
]
ImageUri = Annotated[str | None, Description("The location of the image file, if `image` is not sent.")]

IMAGE_OR_URI_REQUIRED: dict[str, Any] = {
    "anyOf": [
        {"required": [field], "properties": {field: {"type": "string", "minLength": 1}}}
        for field in ("image", "uri")
    ]
}
"""The schema keywords of a message that needs a non-empty `image` or `uri`."""
