"""The base class of sample sequences that keep labels and groups in memory and read each image on access."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol, Self, overload

from sprompts.core.session import Sample


class LabeledItem(Protocol):
    @property
    def label(self) -> str: ...
    @property
    def group(self) -> str | None: ...


class LazySamples[Item: LabeledItem](Sequence[Sample]):
    """A sequence of samples, each backed by an item that locates its image. Slicing reads no image."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.items = items
        self.labels = [item.label for item in items]
        self.groups = [item.group for item in items]

    @abstractmethod
    def _read_image(self, index: int) -> bytes:
        """Return the content of the image file of `self.items[index]`."""

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Sample | Self:
        if not isinstance(index, slice):
            return Sample(self._read_image(index), self.labels[index], self.groups[index])
        subset = copy.copy(self)
        subset.items = self.items[index]
        subset.labels = self.labels[index]
        subset.groups = self.groups[index]
        return subset


def list_labels_and_groups(samples: Sequence[Sample]) -> tuple[list[str], list[str | None]]:
    """Return the label and the group of each sample. No image of `LazySamples` is read."""
    if isinstance(samples, LazySamples):
        return samples.labels, samples.groups
    return [sample.label for sample in samples], [sample.group for sample in samples]
