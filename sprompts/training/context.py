"""The input and the output of one attempt to train a session."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.core.gate_decision import ValidationRow
from sprompts.core.prediction import ANOMALY_LABEL
from sprompts.core.progress import FractionCallback
from sprompts.core.session_details import HeadConfig, ValidationMetrics
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.session_weights import SessionWeights
from sprompts.routing.clustering import CentroidSet, fit_centroids
from sprompts.training.ridge import MAX_FIT_ROWS, NO_PREDICTION, RidgeFit, fit_head

MIN_REPRESENTATIVE_CLASS_COUNT = 5
"""A representative batch has this many images of each known class, or as many as the parent had."""
MIN_COVERED_FRACTION = 0.75
"""Of the parent's images, whose routing clusters must each have an image of the batch."""
MIN_LEADING_NORMAL_FRACTION = 0.1
"""A rarer normal class gets this fraction of the first samples, which its anomaly model is fitted to."""
MAX_CLUSTERED_SAMPLES = 2000
"""More images than this would hardly move the routing centroids."""

type RoutingFeaturesCallback = Callable[[int, Tensor], None]
"""Receives a resolution and the routing features, [images, width] on the CPU, that are clustered for it."""


class EncodedSamples(NamedTuple):
    """The features of a batch's first `MAX_FIT_ROWS` images, and the statistics of the domain's others."""

    features: Tensor
    labels: Tensor
    groups: Tensor
    other_statistics: ClassStatistics
    unrelated_statistics: ClassStatistics
    """`other_statistics` without the images that share a group with a row of `features`."""

    def compute_total_statistics(self) -> ClassStatistics:
        """Return the statistics of all the domain's images."""
        return self.other_statistics.add_samples(self.features, self.labels)

    def fit_head(self, configs: Sequence[HeadConfig], **options: Any) -> RidgeFit:
        """Fit a head to all images, as `ridge.fit_head` does. Validation uses `unrelated_statistics`."""
        fit = fit_head(
            self.features, self.labels, self.unrelated_statistics, configs, groups=self.groups, **options
        )
        if self.unrelated_statistics is self.other_statistics:
            return fit
        options |= {"select_config": False}
        return fit._replace(
            head=fit_head(self.features, self.labels, self.other_statistics, [fit.config], **options).head
        )


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """What a method produces from a `TrainingContext`."""

    weights: SessionWeights
    statistics: ClassStatistics
    validation_rows: Sequence[ValidationRow]
    validation_metrics: ValidationMetrics | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingContext:
    """A batch of labeled images and the state to train on it. Its `len` is the number of images."""

    read_image: Callable[[int], bytes]
    """Returns the image file of the sample at an index."""
    labels: Tensor  # [images]: indices into `classes`
    classes: Sequence[str]
    group_names: Sequence[str | None] = ()
    """The `group` of each sample. Empty if no sample has one."""
    normal_index: int | None = None
    """The index of the normal class in `classes`, or None."""
    parent_normal_index: int | None = None
    device: torch.device
    generator: torch.Generator
    report_progress: FractionCallback
    """Receives the completed fraction. It raises an exception to cancel training."""
    parent: SessionWeights | None = None
    """The domain's session that the new one builds on."""
    parent_statistics: ClassStatistics | None = None
    batch_size_divisor: int = 1
    """Greater than 1 in a retry after an out-of-memory error."""
    on_routing_features: RoutingFeaturesCallback | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_representative(self) -> bool:
        """Whether the batch has enough images, in total and of each known class, to reselect hyperparameters.

        Otherwise the new session inherits the parent's prompts and head configuration.
        """
        if self.parent_statistics is None:
            return True
        required_total = min(MAX_FIT_ROWS, float(self.parent_statistics.counts.sum())) / 2
        return len(self) >= required_total and not self.list_underrepresented_classes()

    @property
    def can_select_head_config(self) -> bool:
        """Whether the batch is representative, or is so for the abnormal classes.

        A parent's configuration was validated only as well as its abnormal images allowed, however many
        normal ones it had.
        """
        if self.is_representative:
            return True
        if self.parent_statistics is None or self.parent_normal_index is None:
            return False
        parent_counts = self.parent_statistics.counts
        parent_abnormal_count = float(parent_counts.sum() - parent_counts[self.parent_normal_index])
        required_count = max(MIN_REPRESENTATIVE_CLASS_COUNT, parent_abnormal_count / 2)
        abnormal_count = int((self.labels != self.parent_normal_index).sum())
        return abnormal_count >= required_count and not self.list_underrepresented_classes()

    def list_underrepresented_classes(self) -> list[str]:
        """Return the parent's classes of which the batch has too few images to be representative."""
        if self.parent_statistics is None:
            return []
        required_counts = self.parent_statistics.counts.cpu().clamp_max(MIN_REPRESENTATIVE_CLASS_COUNT)
        batch_counts = self.labels.bincount(minlength=len(self.classes))[: len(required_counts)]
        return [self.classes[index] for index in (batch_counts < required_counts).nonzero()[:, 0].tolist()]

    def covers_parent(self, features: Tensor, resolution: int) -> bool:
        """Return whether the routing `features` at `resolution` fall in most of the parent's clusters."""
        if self.parent is None:
            return True
        centroids, member_counts, radius = self.parent.routing_centroids[resolution]
        distances, nearest_indices = torch.cdist(features.float(), centroids.float(), p=1).min(1)
        covered_count = member_counts[nearest_indices[distances <= radius].unique()].sum()
        return bool(covered_count >= MIN_COVERED_FRACTION * member_counts.sum())

    @property
    def has_new_classes(self) -> bool:
        """Whether the batch has a class that the parent does not have."""
        return self.parent_statistics is None or len(self.classes) > len(self.parent_statistics.counts)

    @cached_property
    def stratified_indices(self) -> list[int]:
        """All sample indices, shuffled so that every slice has the batch's class proportions."""
        shuffled = torch.randperm(len(self), generator=self.generator)
        grouped_indices = shuffled[self.labels[shuffled].argsort(stable=True)]
        grouped_labels = self.labels[grouped_indices]
        class_counts = self.labels.bincount()
        class_offsets = class_counts.cumsum(0) - class_counts
        ranks_in_class = torch.arange(len(self)) - class_offsets[grouped_labels]
        if self.normal_index is not None and self.normal_index < len(class_counts):
            class_counts[self.normal_index].clamp_min_(int(MIN_LEADING_NORMAL_FRACTION * len(self)))
        quantiles = (ranks_in_class + 0.5) / class_counts[grouped_labels]
        return grouped_indices[quantiles.argsort(stable=True)].tolist()

    @property
    def fit_indices(self) -> list[int]:
        """The samples that enter a fit individually, and so have held-out predictions."""
        return self.stratified_indices[:MAX_FIT_ROWS]

    def reduce_batch_size(self, batch_size: int) -> int:
        """Return `batch_size` divided by `batch_size_divisor`, and at least 1."""
        return max(1, batch_size // self.batch_size_divisor)

    def create_parameter(self, initial: Tensor) -> Tensor:
        """Return a trainable fp32 copy of `initial` on the device."""
        return initial.detach().to(self.device, torch.float32, copy=True).requires_grad_()

    def create_stage_reporter(self, start: float, end: float) -> FractionCallback:
        """Return a callback that reports one stage's progress as the overall range from `start` to `end`."""
        return lambda fraction: self.report_progress(start + fraction * (end - start))

    def iterate_batches(
        self, indices: Sequence[int], batch_size: int, progress_range: tuple[float, float]
    ) -> Iterator[list[int]]:
        """Yield `indices` in batches, and report the progress before each."""
        report_progress = self.create_stage_reporter(*progress_range)
        for start in range(0, len(indices), batch_size):
            report_progress(start / len(indices))
            yield list(indices[start : start + batch_size])

    def fit_routing_centroids(self, features: Tensor, resolution: int) -> CentroidSet:
        """Cluster the leading routing `features` at `resolution`, and merge in the parent's centroids."""
        features = features[:MAX_CLUSTERED_SAMPLES].cpu().float()
        if self.on_routing_features:
            self.on_routing_features(resolution, features)
        previous = self.parent.routing_centroids[resolution] if self.parent else None
        return fit_centroids(features, self.device, previous=previous)

    def collect_samples(
        self,
        features: Tensor,
        groups: Tensor,
        previous_statistics: ClassStatistics | None,
        encode_batches: Callable[[list[int]], Iterator[Tensor]] | None = None,
    ) -> EncodedSamples:
        """Combine `features` of the first `stratified_indices` with the statistics of the other samples.

        Args:
            features: [images, width].
            groups: The group of every sample, by sample index.
            previous_statistics: The statistics of the domain's earlier batches, which are added to.
            encode_batches: Yields the features of the given samples in batches. If None, the batch's other
                samples are left out.
        """
        if previous_statistics is None:
            statistics = ClassStatistics.create_empty(len(self.classes), features.shape[1], self.device)
        else:
            statistics = previous_statistics.resize(len(self.classes), features.shape[1])
        indices = torch.tensor(self.stratified_indices)
        leading_indices, other_indices = indices[: len(features)], indices[len(features) :]
        unrelated_statistics = statistics
        if encode_batches:
            is_related = torch.isin(groups[other_indices], groups[leading_indices])
            unrelated_statistics = self._add_samples(statistics, other_indices[~is_related], encode_batches)
            statistics = self._add_samples(unrelated_statistics, other_indices[is_related], encode_batches)
        return EncodedSamples(
            features=features,
            labels=self.labels[leading_indices].to(self.device),
            groups=groups[leading_indices].to(self.device),
            other_statistics=statistics,
            unrelated_statistics=unrelated_statistics,
        )

    def _add_samples(
        self,
        statistics: ClassStatistics,
        indices: Tensor,
        encode_batches: Callable[[list[int]], Iterator[Tensor]],
    ) -> ClassStatistics:
        for start in range(0, len(indices), MAX_FIT_ROWS):
            chunk = indices[start : start + MAX_FIT_ROWS]
            features = torch.cat(list(encode_batches(chunk.tolist())))
            statistics = statistics.add_samples(features, self.labels[chunk].to(self.device))
        return statistics

    def build_validation_rows(
        self, held_out_predictions: Tensor, parent_predictions: Tensor | None, groups: Tensor
    ) -> list[ValidationRow]:
        """Return the gate's rows for the leading samples of `stratified_indices`.

        Args:
            held_out_predictions: The new session's class index for each sample, or `NO_PREDICTION`. The
                index after the last class means `ANOMALY_LABEL`.
            parent_predictions: The parent's class index for the first samples, or None without a parent.
            groups: The group of each of those samples.
        """
        class_names: dict[int, str | None] = {
            NO_PREDICTION: None,
            **dict(enumerate([*self.classes, ANOMALY_LABEL])),
        }
        labels = self.labels.tolist()
        if parent_predictions is None:
            parent_predictions = held_out_predictions[:0]
        missing_count = max(0, len(held_out_predictions) - len(parent_predictions))
        parent_predictions = F.pad(parent_predictions, (0, missing_count), value=NO_PREDICTION)
        rows = zip(
            self.stratified_indices,
            held_out_predictions.tolist(),
            parent_predictions.tolist(),
            groups.tolist(),
            strict=False,
        )
        return [
            ValidationRow(
                sample_index=sample_index,
                label=self.classes[labels[sample_index]],
                candidate_label=class_names[held_out_prediction],
                active_label=class_names[parent_prediction],
                group=group,
            )
            for sample_index, held_out_prediction, parent_prediction, group in rows
        ]
