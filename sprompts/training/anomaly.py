"""Fits the linear score of how abnormal an image is, and its threshold."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.head import Head
from sprompts.inference.patch_features import PATCH_LAYER_COUNT
from sprompts.inference.session_weights import AnomalyModel

FALSE_ALARM_RATE = 0.05
"""The fraction of held-out normal images whose `anomaly_score` is above 1."""
GAUSSIAN_THRESHOLD = 2.0
PRIOR_IMAGE_COUNT = 5
"""Without a parent, the threshold starts from `GAUSSIAN_THRESHOLD` with the weight of this many images."""
HALF_WEIGHT_DEFECT_COUNT = 15
"""With this many abnormal images, their direction has half the weight of the patch distances."""
LOG_SCORE_PER_DEVIATION = 0.25
MAX_SCATTER_RANK = 32
PREVIOUS_SCORE_COUNT = 990
"""The Gaussian quantiles that stand for the parent's normal images. One of them is exactly its threshold."""


def fit_anomaly_model(
    normal_features: Tensor, statistics: ClassStatistics, normal_index: int, previous: AnomalyModel | None
) -> AnomalyModel:
    """Score an image by its patch distances and, if there are other classes, by its likeness to them.

    Args:
        normal_features: Held-out patch features [images, width] of this batch's normal images.
        statistics: Of all the domain's images. Its last features are the patch features.
        normal_index: The index of the normal class in `statistics`.
        previous: The parent's model, if it has the same normal class and resolution.
    """
    device = normal_features.device
    width = normal_features.shape[1]
    normal_statistics = (
        previous.normal_statistics if previous else ClassStatistics.create_empty(1, width, device)
    )
    if len(normal_features):
        labels = torch.zeros(len(normal_features), dtype=torch.long, device=device)
        normal_statistics = normal_statistics.add_samples(normal_features, labels).truncate_rank(
            MAX_SCATTER_RANK
        )
    [normal_mean] = normal_statistics.means

    def standardize(direction: Tensor) -> Tensor:
        return direction / normal_statistics.compute_deviations(direction).clamp_min(
            0.01 * direction.norm() + 1e-9
        )

    direction = standardize(
        F.pad(normal_mean.new_ones(PATCH_LAYER_COUNT, 1), (0, 0, width - PATCH_LAYER_COUNT, 0))
    )
    abnormal_counts = statistics.counts.index_fill(0, torch.tensor(normal_index, device=device), 0)
    if abnormal_count := float(abnormal_counts.sum()):
        # A discriminant would fit the normal images, and so understate the scores of new ones.
        difference = abnormal_counts @ statistics.means[:, -width:] / abnormal_count - normal_mean
        variances = normal_statistics.scatter_factor.square().sum(0) + normal_statistics.residual_scatter
        defect_direction = difference / (variances + 0.01 * variances.mean() + 1e-8)
        defect_direction[-PATCH_LAYER_COUNT:] = 0
        defect_weight = abnormal_count / (abnormal_count + HALF_WEIGHT_DEFECT_COUNT)
        direction = standardize(direction + defect_weight * standardize(defect_direction[:, None]))

    scores = ((normal_features - normal_mean) @ direction)[:, 0]
    if previous:
        threshold = _update_threshold(previous, scores, direction, normal_mean)
    else:
        threshold = _estimate_threshold(scores)
    weight = LOG_SCORE_PER_DEVIATION * direction
    bias = -normal_mean @ weight - LOG_SCORE_PER_DEVIATION * threshold
    head = Head(F.pad(weight, (0, 0, statistics.means.shape[1] - width, 0)), bias)
    return AnomalyModel(head, normal_statistics, threshold)


def _estimate_threshold(scores: Tensor) -> Tensor:
    """Return the conformal quantile of the normal images' `scores`, shrunk to `GAUSSIAN_THRESHOLD`, [1]."""
    threshold = scores.new_tensor([GAUSSIAN_THRESHOLD])
    count = len(scores)
    quantile = scores.kthvalue(min(count, math.ceil((count + 1) * (1 - FALSE_ALARM_RATE)))).values
    # The highest of a few scores is below the quantile, so it can only raise the threshold.
    if count < 1 / FALSE_ALARM_RATE and quantile <= threshold:
        return threshold
    return threshold.lerp(quantile, count / (count + PRIOR_IMAGE_COUNT))


def _update_threshold(
    previous: AnomalyModel, scores: Tensor, direction: Tensor, normal_mean: Tensor
) -> Tensor:
    """Return the quantile of this batch's `scores` together with those of the parent's normal images, [1].

    A mean of the two quantiles would flag most images of the kind that scores higher.
    """
    statistics = previous.normal_statistics
    mean = ((statistics.means - normal_mean) @ direction)[0]
    deviation = statistics.compute_deviations(direction).clamp_min(0.01 * direction.norm())
    levels = (torch.arange(PREVIOUS_SCORE_COUNT, device=scores.device) + 0.5) / PREVIOUS_SCORE_COUNT
    quantiles = torch.special.ndtri(levels) / torch.special.ndtri(levels.new_tensor(1 - FALSE_ALARM_RATE))
    all_scores, order = torch.cat([mean + quantiles * deviation * previous.threshold, scores]).sort()
    previous_weights = (statistics.counts / PREVIOUS_SCORE_COUNT).expand(PREVIOUS_SCORE_COUNT)
    cumulative_weights = torch.cat([previous_weights, torch.ones_like(scores)])[order].cumsum(0)
    return all_scores[
        torch.searchsorted(cumulative_weights, (1 - FALSE_ALARM_RATE) * cumulative_weights[-1:])
    ]
