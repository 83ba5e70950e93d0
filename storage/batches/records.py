"""The record type that ingest passes to the buffer, and the statuses of the batches that accept it."""

from typing import NamedTuple

from sprompts.protocol.training import TrainingMessage

OPEN_STATUSES = ("open", "incomplete")
"""An `incomplete` batch has ended but may lack samples. It is displayed as open and held."""


class IngestRecord(NamedTuple):
    """A parsed message of the training topic, with its position and timestamp (Unix seconds)."""

    partition: int
    offset: int
    sent_at: float
    message: TrainingMessage | None
    """None if the record belongs to no batch."""
    dead_letter_id: str | None = None
    """The id of the dead letter that was published for this record."""
    replay_of: str | None = None
    """The id of the dead letter that this record replays."""
    overflowed: bool = False
    """The dead letter was published because of a buffer limit, so the batch waits for its replay."""
    unreadable_label: str | None = None
    """The label of a sample that was refused because its URI could not be read."""
    held_batch_id: int | None = None
    """For a replay, the held unnamed batch that its original belongs to."""
