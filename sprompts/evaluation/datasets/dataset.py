"""The image files of one evaluation, independent of their layout on disk."""

from dataclasses import dataclass

from sprompts.data.labeled_files import DomainFiles


@dataclass(frozen=True)
class Dataset:
    """The domains of one evaluation. Each class has one spelling, and at least one domain has test images."""

    name: str
    layout: str
    """The name of the detected layout, such as "cddb"."""
    learned: list[DomainFiles]
    """The domains to train on, in training order. Each has training images, and may have no test images."""
    unseen: list[DomainFiles]
    """The domains that are only tested. Each has test images and no training images."""
    notes: tuple[str, ...] = ()
    """Sentences that tell the user about automatic decisions, such as a generated test split."""
    normal_class: str | None = None
    """A class of every learned domain. The prediction `anomaly` is correct for each other class."""
