"""`Annotated` metadata that describes how a dataclass field appears in a JSON message.

`sprompts.daemon.schemas` generates the JSON Schemas from the message dataclasses with pydantic, which finds
the hooks below by name. This package therefore needs no import of pydantic, and the metadata costs nothing
when a message is parsed or serialized.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any


class JsonType:
    """Replaces the schema of a field whose JSON form differs from its Python type, such as base64 bytes."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.schema = dict(schema)

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Callable[[Any], Any]) -> dict[str, Any]:
        return deepcopy(self.schema)


class Description:
    """Documents a field, both for readers of the dataclass and in the schema."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Callable[[Any], Any]) -> dict[str, Any]:
        return {**handler(core_schema), "description": self.text}


class Bounds:
    """The inclusive range of a number. pydantic also enforces it when it validates the field."""

    def __init__(self, minimum: int, maximum: int) -> None:
        self.minimum = minimum
        self.maximum = maximum

    def __get_pydantic_core_schema__(self, source_type: Any, handler: Callable[[Any], Any]) -> dict[str, Any]:
        return {**handler(source_type), "ge": self.minimum, "le": self.maximum}


NOT_IN_JSON = JsonType({"$comment": "not part of the message"})
"""Marks a field that the parser computes. The schema generator omits it."""
