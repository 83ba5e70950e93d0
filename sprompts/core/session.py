"""The input and the output of training: labeled samples and sessions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sprompts.core.gate_decision import ValidationRow
from sprompts.core.session_details import SessionDetails


class Sample(NamedTuple):
    """A labeled image. `image` is the content of an image file."""

    image: bytes
    label: str
    group: str | None = None
    """Samples with the same group stay on one side of every validation split."""


@dataclass(frozen=True, eq=False)
class Session:
    """The immutable result of training one domain on one batch."""

    domain: str
    classes: tuple[str, ...]
    """Class names in their first spelling. Those inherited from the parent session come first."""
    sample_count: int
    """The number of images in the batch. `details.total_sample_count` includes the ancestors' images."""
    details: SessionDetails
    tensors: bytes = field(repr=False)
    """The prompts, head and centroids in safetensors format. Serving needs no other tensors."""
    statistics: bytes = field(default=b"", repr=False)
    """Per-class feature statistics in safetensors format. Only the training of a child session reads them."""
    validation_rows: Sequence[ValidationRow] | None = field(default=None, repr=False)
    """Predictions for the images of the batch, as input for the gate. They are never stored."""
    ancestors: tuple[str, ...] = field(default=(), repr=False, kw_only=True)
    """Fingerprints of the parent and its ancestors, nearest first. A registry stores a parent id instead."""
