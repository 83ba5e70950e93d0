"""Generates each topic's JSON Schema from the classes that represent its messages at run time.

`python -m sprompts.daemon.schemas docs/schemas` rewrites the published files.

A message dataclass describes its fields with the metadata in `sprompts.core.json_schema`. Its optional class
variable `EXTRA_SCHEMA` holds the rules that belong to no single field, and the JSON properties that have no
field, such as a marker's constant `complete`.
"""

import json
import sys
from copy import deepcopy
from pathlib import Path
from typing import Any, override

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from sprompts.core.json_schema import NOT_IN_JSON
from sprompts.daemon.messages import Answer, Failure, KnownEvent
from sprompts.protocol.dead_letter import DeadLetter
from sprompts.protocol.feedback import Feedback
from sprompts.protocol.requests import Request
from sprompts.protocol.training import Marker, TrainingSample

MESSAGE_TYPES: dict[str, Any] = {
    "train": TrainingSample | Marker,
    "requests": Request,
    "predictions": Answer | Failure,
    "feedback": Feedback,
    "events": KnownEvent,
    "dead-letters": DeadLetter,
}
"""The message type of each topic, by the topic's name without its prefix."""

# The published names under `$defs` that differ from the class names. Code generators depend on them.
_DEFINITION_NAMES = {"TrainingSample": "Sample", "OriginalMessage": "Original"}


class _MessageSchemaGenerator(GenerateJsonSchema):
    @override
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    @override
    def normalize_name(self, name: str) -> str:
        return super().normalize_name(_DEFINITION_NAMES.get(name, name))

    @override
    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """Omit defaults. They are values of the parsed Python type, such as `b""`, and not JSON values."""
        return self.generate_inner(schema["schema"])

    @override
    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        """Remove the `NOT_IN_JSON` fields, and merge the dataclass's `EXTRA_SCHEMA`."""
        json_schema = super().dataclass_schema(schema)
        extra_schema = deepcopy(getattr(schema["cls"], "EXTRA_SCHEMA", {}))
        properties = {
            name: field_schema
            for name, field_schema in json_schema["properties"].items()
            if field_schema != NOT_IN_JSON.schema
        }
        json_schema["properties"] = properties | extra_schema.pop("properties", {})
        if required := extra_schema.pop("required", None):
            json_schema["required"] = [*json_schema.get("required", []), *required]
        json_schema["title"] = self.normalize_name(schema["cls"].__name__)
        json_schema["description"] = schema["cls"].__doc__
        json_schema["additionalProperties"] = True
        return json_schema | extra_schema


def build_schema(topic: str) -> dict[str, Any]:
    """Return the JSON Schema of `topic`, which is a key of `MESSAGE_TYPES`."""
    schema = TypeAdapter(MESSAGE_TYPES[topic]).json_schema(schema_generator=_MessageSchemaGenerator)
    return {"$schema": _MessageSchemaGenerator.schema_dialect, **schema, "title": f"PREFIX.{topic}"}


def write_schemas(output_directory: Path) -> None:
    """Write `TOPIC.json` for each topic."""
    output_directory.mkdir(exist_ok=True)
    for topic in MESSAGE_TYPES:
        (output_directory / f"{topic}.json").write_text(json.dumps(build_schema(topic), indent=2) + "\n")


if __name__ == "__main__":
    write_schemas(Path(sys.argv[1]))
