"""The names of the Kafka topics, and their message size limit."""

from typing import NamedTuple, Self

MAX_MESSAGE_BYTES = 16 << 20


class Topics(NamedTuple):
    """The full names of one deployment's topics."""

    train: str
    requests: str
    predictions: str
    feedback: str
    events: str
    dead_letters: str

    @classmethod
    def from_prefix(cls, prefix: str) -> Self:
        return cls(
            train=f"{prefix}.train",
            requests=f"{prefix}.requests",
            predictions=f"{prefix}.predictions",
            feedback=f"{prefix}.feedback",
            events=f"{prefix}.events",
            dead_letters=f"{prefix}.dead-letters",
        )
