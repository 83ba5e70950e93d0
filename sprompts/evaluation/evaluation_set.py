"""The test images of all domains as one indexed sequence, with their ground truth."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sprompts.core.names import deduplicate_names, get_name_key
from sprompts.core.prediction import ANOMALY_LABEL
from sprompts.data.labeled_files import LabeledFile, read_image_file
from sprompts.evaluation.datasets.dataset import Dataset
from sprompts.monitors.correctness import is_correct_label

MAX_EMBEDDED_IMAGES = 600
"""The maximum number of test images whose features are kept for t-SNE."""
MAX_EMBEDDED_CLASSES_PER_DOMAIN = 15
"""With hundreds of classes, one or two images per class would show no clusters."""
NO_INDEX = -1
"""The sentinel for a missing class index or session id."""


class DomainSlice(NamedTuple):
    """The test images of one domain."""

    name: str
    session_id: int
    """The zero-based step at which the domain is learned, or `NO_INDEX` for an unseen domain."""
    rows: range
    """Indices into `EvaluationSet.files`."""


class EvaluationSet:
    """Concatenates the test images of `dataset`, domain by domain. A row is an index into `files`.

    Attributes:
        learned_domains: The domains to train on, in order. A domain's index is its step and its session id.
        files: Every test image.
        domain_slices: One slice for each domain that has test images, learned domains first.
        classes_by_step: The classes trained on up to and including each step. Each extends the previous one.
        normal_class: The dataset's normal class, or None.
        classes: All classes, including those that only test images have, and `anomaly` with a normal class.
        labels: For each row, an index into `classes`.
        slice_indices: For each row, an index into `domain_slices`.
        session_ids: For each row, the session of its domain, or `NO_INDEX`.
        embedding_mask: For each row, whether the t-SNE embedding includes it.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.learned_domains = dataset.learned
        self.files: list[LabeledFile] = []
        self.domain_slices: list[DomainSlice] = []
        unseen_domains = [(NO_INDEX, domain) for domain in dataset.unseen]
        for session_id, domain in (*enumerate(dataset.learned), *unseen_domains):
            if domain.test:
                rows = range(len(self.files), len(self.files) + len(domain.test))
                self.files += domain.test
                self.domain_slices.append(DomainSlice(domain.name, session_id, rows))

        self.classes_by_step: list[tuple[str, ...]] = []
        trained_classes: tuple[str, ...] = ()
        for domain in dataset.learned:
            trained_classes = deduplicate_names([*trained_classes, *(file.label for file in domain.train)])
            self.classes_by_step.append(trained_classes)
        self.normal_class = dataset.normal_class
        outlier_labels = [] if self.normal_class is None else [ANOMALY_LABEL]
        self.classes = deduplicate_names(
            [*trained_classes, *(file.label for file in self.files), *outlier_labels]
        )
        self._class_indices = {get_name_key(name): index for index, name in enumerate(self.classes)}

        self.labels = self.get_class_indices(file.label for file in self.files)
        row_counts = [len(domain.rows) for domain in self.domain_slices]
        self.slice_indices = np.repeat(np.arange(len(self.domain_slices)), row_counts)
        self.session_ids = np.repeat([domain.session_id for domain in self.domain_slices], row_counts)
        self.embedding_mask = self._sample_embedding_mask()

    def get_class_indices(self, labels: Iterable[str]) -> np.ndarray:
        """Return the index in `classes` of each of `labels`."""
        return np.array([self._class_indices[get_name_key(label)] for label in labels], np.int64)

    def mark_correct(self, predictions: np.ndarray) -> np.ndarray:
        """Return whether each of the class indices `predictions` [..., images] is correct."""
        is_correct: np.ndarray = predictions == self.labels
        if self.normal_class is not None:
            accepts_anomaly = np.array(
                [is_correct_label(name, ANOMALY_LABEL, self.normal_class) for name in self.classes]
            )
            is_correct |= (predictions == self.get_class_indices([ANOMALY_LABEL])) & accepts_anomaly[
                self.labels
            ]
        return is_correct

    def get_domain_name(self, row: int) -> str:
        return self.domain_slices[self.slice_indices[row]].name

    def get_label(self, row: int) -> str:
        return self.classes[self.labels[row]]

    def read_images(self, rows: Iterable[int]) -> Iterator[bytes]:
        """Read the image files of `rows` lazily."""
        return (read_image_file(self.files[row].path) for row in rows)

    def read_evenly_spaced_images(self, max_count: int) -> list[bytes]:
        """Read up to `max_count` image files at a constant stride, so that they span all domains."""
        stride = max(1, len(self.files) // max_count)
        return list(self.read_images(range(0, len(self.files), stride)[:max_count]))

    def _sample_embedding_mask(self) -> np.ndarray:
        """Select random rows, with the same quota for every domain regardless of its size."""
        generator = np.random.default_rng(0)
        quota = max(1, MAX_EMBEDDED_IMAGES // len(self.domain_slices))
        mask = np.zeros(len(self.files), bool)
        for domain in self.domain_slices:
            rows = generator.permutation(domain.rows)
            embedded_classes = np.unique(self.labels[rows])[:MAX_EMBEDDED_CLASSES_PER_DOMAIN]
            eligible_rows = rows[np.isin(self.labels[rows], embedded_classes)]
            mask[eligible_rows[:quota]] = True
        return mask
