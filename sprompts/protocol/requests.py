"""The message of the requests topic."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from sprompts.core.json_schema import NOT_IN_JSON, Description
from sprompts.errors import InvalidMessageError
from sprompts.protocol.field_types import (
    IMAGE_OR_URI_REQUIRED,
    OPTIONAL_ID_JSON,
    ImageBytes,
    ImageUri,
    OptionalName,
)
from sprompts.protocol.fields import Headers, MessageFields, MessageId


# Not frozen, because one is created per request and a frozen dataclass is several times slower to create.
@dataclass(slots=True)
class Request:
    """An image to classify."""

    id: Annotated[
        MessageId, OPTIONAL_ID_JSON, Description("Returned in the prediction. A JSON number stays a number.")
    ] = ""
    image: ImageBytes = b""
    domain: Annotated[OptionalName, Description("Skips routing and uses this domain's session.")] = None
    error: Annotated[str | None, NOT_IN_JSON] = None
    """Why the message is invalid. Exactly one of `image`, `uri` and `error` is set."""
    uri: ImageUri = None

    EXTRA_SCHEMA: ClassVar[dict[str, Any]] = IMAGE_OR_URI_REQUIRED


def parse_request(value: bytes | None, headers: Headers, fallback_id: str) -> Request:
    """Parse a record of the requests topic. The image is not decoded.

    Every request needs a response, so an invalid message gives a `Request` with an `error` instead of an
    exception. `fallback_id` is used if the message has no valid id.
    """
    request_id: MessageId = fallback_id
    try:
        fields = MessageFields(value, headers)
        if (message_id := fields.get_id()) is not None:
            request_id = message_id
        image, uri = fields.get_image_or_uri()
        return Request(request_id, image, domain=fields.get_name("domain"), uri=uri)
    except InvalidMessageError as error:
        return Request(request_id, error=str(error))
