"""Fits the anomaly model of a session with a normal class, and finds its outliers among held-out images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.session_weights import AnomalyModel
from sprompts.training.anomaly import fit_anomaly_model
from sprompts.training.context import EncodedSamples

FOLD_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class AnomalyFitter:
    """Fits anomaly models to `samples`, or to a part of them."""

    samples: EncodedSamples
    normal_index: int
    pooled_width: int
    """The number of features before the patch features."""
    previous: AnomalyModel | None
    """The parent's model, if it has the same normal class and patch centroids."""

    def fit_model(self, statistics: ClassStatistics, mask: Tensor | None = None) -> AnomalyModel:
        """Fit to the rows of `mask`, or to all. `statistics` covers them and the domain's other images."""
        is_normal = self.samples.labels == self.normal_index
        normal_features = self.samples.features[is_normal if mask is None else is_normal & mask]
        return fit_anomaly_model(
            normal_features[:, self.pooled_width :], statistics, self.normal_index, self.previous
        )

    def find_held_out_outliers(self) -> Tensor:
        """Return whether each row is an outlier under a model that was fitted without its group.

        A model scores the abnormal images of its own fit high, even if they do not differ from normal ones.
        """
        features, labels, groups, _, unrelated_statistics = self.samples
        is_normal = labels == self.normal_index
        # The normal groups come last, so that each fold has its share of them and of the others.
        ordered_groups = dict.fromkeys(groups[is_normal.int().argsort(stable=True)].tolist())
        is_outlier = torch.zeros_like(is_normal)
        for fold_index in range(min(FOLD_COUNT, len(ordered_groups))):
            is_held_out = torch.isin(groups, groups.new_tensor([*ordered_groups][fold_index::FOLD_COUNT]))
            is_fitted = ~is_held_out
            if self.previous or (is_normal & is_fitted).any():
                statistics = unrelated_statistics.add_samples(features[is_fitted], labels[is_fitted])
                model = self.fit_model(statistics, is_fitted)
                is_outlier[is_held_out] = detect_outliers(model, features[is_held_out])
        return is_outlier


def detect_outliers(model: AnomalyModel, features: Tensor) -> Tensor:
    """Return whether the `anomaly_score` of each row of `features` is above 1."""
    return model.head(features)[:, 0] > 0


def label_outliers(
    predictions: Tensor, is_outlier: Tensor, labels: Tensor, normal_index: int, class_count: int
) -> Tensor:
    """Return `predictions` with the outliers that are predicted as normal changed to `anomaly`.

    Its index is `class_count`. It is correct for any abnormal image, which therefore gets its own label.
    """
    outlier_labels = labels.where(labels != normal_index, class_count)
    return outlier_labels.where(is_outlier & (predictions == normal_index), predictions)
