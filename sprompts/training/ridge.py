"""Fits a session's linear head in closed form, by ridge regression with every class weighted equally.

Ridge regression yields, at little cost, each image's scores from the fit without its group of related images.
Those select the penalty, the feature width, the weight of the zero-shot logits, and the scale that calibrates
confidence.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.core.session_details import HeadConfig
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.head import Head

PENALTIES = (0.3, 0.03, 0.1, 1.0, 3.0)
"""The first is the default when there is nothing to validate on."""
ZERO_SHOT_WEIGHTS = (0.0, 0.25, 0.5, 1.0)
RARITY_WEIGHTS = (0.0, 0.2, 0.4, 0.6)
MIN_RARITY_RANGE = 0.1
"""A class's rarity is the inverse square root of its count. A smaller range is left uncorrected."""
SKIPPED_FEATURE_WEIGHT = 1e-4
SCALES = tuple(2 ** (step / 4) for step in range(29))
MAX_FIT_ROWS = 1000
"""Images that enter a fit individually. The cost is cubic in them, so the rest enter as `ClassStatistics`."""
MAX_HEAD_WEIGHT = 6e4
"""Heads are stored in fp16, whose largest value is 65,504."""
NO_PREDICTION = -1
"""The class index of an image that has no held-out prediction."""


class RidgeFit(NamedTuple):
    """A fitted head and its held-out logits."""

    head: Head
    config: HeadConfig
    logits: Tensor  # [images, classes]: each row is from the head fitted without that image's group
    valid_mask: Tensor  # [images]: false if the group has all images of the class, so the row is meaningless

    def get_held_out_predictions(self) -> Tensor:
        """Return each image's held-out class index, or `NO_PREDICTION` where `valid_mask` is false."""
        return self.logits.argmax(1).where(self.valid_mask, NO_PREDICTION)


class RidgeSolver:
    """The eigendecomposition of one regression problem, from which any penalty is solved cheaply.

    Args:
        features: [images, at least `width`].
        labels: The class index of each image.
        statistics: The other images to fit. It defines the number of classes.
        zero_shot_head: [at most `width`, classes], the weights that give zero-shot logits, or None.
        width: The number of leading features to use.
        groups: The group of each image. None puts each in its own.
        feature_weights: [width]: each feature's share of the total variance. None gives equal shares.
    """

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        statistics: ClassStatistics,
        zero_shot_head: Tensor | None,
        width: int,
        groups: Tensor | None = None,
        feature_weights: Tensor | None = None,
    ) -> None:
        class_count = len(statistics.counts)
        statistics = statistics.resize(class_count, width)
        self._features = features[:, :width]
        self._targets = F.one_hot(labels, class_count) - 1 / class_count
        class_counts = statistics.counts + labels.bincount(minlength=class_count)
        class_weights = class_counts.sum() / (class_count * class_counts.clamp_min(1))
        class_sums = (statistics.counts[:, None] * statistics.means).index_add(0, labels, self._features)
        self._class_means = class_sums / class_counts.clamp_min(1)[:, None]
        rarities = class_counts.clamp_min(1).rsqrt()
        self.rarities = rarities - rarities.mean()
        groups = torch.arange(len(labels), device=labels.device) if groups is None else groups
        _, pair_indices, pair_counts = (groups * class_count + labels).unique(
            return_inverse=True, return_counts=True
        )
        self.valid_mask = class_counts[labels] > pair_counts[pair_indices]
        self._group_rows = _list_group_rows(groups)
        self._held_out_scores: dict[float, Tensor] = {}

        # Each class in `statistics` enters as one point at its mean, weighted by its count.
        has_statistics = statistics.counts > 0
        points = torch.cat([self._features, statistics.means[has_statistics]])
        point_weights = torch.cat(
            [class_weights[labels], (class_weights * statistics.counts)[has_statistics]]
        )
        scatter_weight = class_weights @ statistics.counts / statistics.counts.sum().clamp_min(1)
        total_weight = point_weights.sum()
        self._center = point_weights @ points / total_weight
        sqrt_weights = point_weights.sqrt()[:, None]
        self._sqrt_weights = sqrt_weights[: len(labels)]
        self._intercept_column = self._sqrt_weights / total_weight.sqrt()

        # The design matrix: the centered points, then the rows of the scatter factor, standardized.
        centered_points = (points - self._center) * sqrt_weights
        rows = torch.cat([centered_points, statistics.scatter_factor * scatter_weight.sqrt()])
        variance = (rows.square().sum(0) + scatter_weight * statistics.residual_scatter) / total_weight
        variance = variance + 0.01 * variance.mean() + 1e-8
        self.feature_scales = (
            variance * width if feature_weights is None else variance / feature_weights
        ).sqrt()
        design_matrix = rows / self.feature_scales
        # The scatter that the factor omits acts as an additional penalty.
        self._residual_penalty = (
            scatter_weight * (statistics.residual_scatter / self.feature_scales**2).mean()
        )

        # The rows of the scatter factor have a target of zero. One-hot targets are summed, not multiplied.
        self._eigenvalues, eigenvectors, self._components = _decompose_matrix(design_matrix)
        self._eigenvectors = eigenvectors[: len(labels)]
        point_labels = torch.cat([labels, has_statistics.nonzero()[:, 0]])
        weighted_rows = eigenvectors[: len(points)] * sqrt_weights
        class_rows = weighted_rows.new_zeros(class_count, weighted_rows.shape[1])
        class_rows.index_add_(0, point_labels, weighted_rows)
        self._projected_targets = (class_rows - class_rows.mean(0)).T  # [rank, classes]

        if zero_shot_head is None:
            zero_shot_head = features.new_zeros(0, class_count)
        self._zero_shot_width = len(zero_shot_head)
        self._zero_shot_head = F.pad(
            zero_shot_head, (0, 0, 0, width - len(zero_shot_head))
        )  # [width, classes]
        self.zero_shot_logits = (self._features - self._center) @ self._zero_shot_head

    def solve_head(self, config: HeadConfig) -> RidgeFit:
        """Return the head for `config`."""
        zero_shot_head = self._zero_shot_head
        if config.zero_shot_class_count and config.zero_shot_weight:
            zero_shot_head = self._replace_unvalidated_columns(config.zero_shot_class_count)
        regularized_eigenvalues = self._eigenvalues + config.penalty + self._residual_penalty
        standardized_weight = self._components.T @ (
            self._projected_targets / regularized_eigenvalues[:, None]
        )
        ridge_weight = config.scale * standardized_weight / self.feature_scales[:, None]
        weight = ridge_weight + config.zero_shot_weight * zero_shot_head
        # The bias must cancel the weight as it is stored, so the weight is rounded first.
        weight = weight.clamp(-MAX_HEAD_WEIGHT, MAX_HEAD_WEIGHT).half()
        rarity_bias = config.scale * config.rarity_weight * self.rarities
        head = Head(weight, rarity_bias - self._center @ weight.float())
        zero_shot_logits = config.zero_shot_weight * (self._features - self._center) @ zero_shot_head
        logits = config.scale * self._get_held_out_scores(config.penalty) + rarity_bias + zero_shot_logits
        return RidgeFit(head, config, logits, self.valid_mask)

    def calibrate_scale(
        self, config: HeadConfig, validation_indices: Tensor, labels: Tensor
    ) -> tuple[float, HeadConfig]:
        """Return the lowest loss over `SCALES` at `validation_indices`, and `config` with that scale."""
        scales = torch.tensor(SCALES, device=labels.device)[:, None, None]
        scores = (
            self._get_held_out_scores(config.penalty)[validation_indices]
            + config.rarity_weight * self.rarities
        )
        logits = scales * scores + config.zero_shot_weight * self.zero_shot_logits[validation_indices]
        min_loss, scale_index = compute_balanced_loss(logits, labels[validation_indices]).min(0)
        return float(min_loss), replace(config, scale=SCALES[scale_index])

    def _replace_unvalidated_columns(self, validated_count: int) -> Tensor:
        """Return the zero-shot head with its columns after `validated_count` replaced by class means.

        The zero-shot weight was validated on the first `validated_count` classes only, and a later class
        name may be meaningless. Its mean is scaled to the margin that the validated names give their classes.
        """
        centered_means = self._class_means - self._center
        centered_means[:, self._zero_shot_width :] = 0
        validated_columns = self._zero_shot_head[:, :validated_count]
        logits = centered_means[:validated_count] @ validated_columns
        margin = (logits.diagonal() - logits.mean(1)).mean().clamp_min(0)
        new_means = centered_means[validated_count:]
        new_columns = new_means.T * margin / new_means.square().sum(1).clamp_min(1e-8)
        return torch.cat([validated_columns, validated_columns.mean(1, keepdim=True) + new_columns], dim=1)

    def _get_held_out_scores(self, penalty: float) -> Tensor:
        """Return each image's unscaled scores from the fit without its group, [images, classes]."""
        if penalty in self._held_out_scores:
            return self._held_out_scores[penalty]
        shrinkage = self._eigenvalues / (self._eigenvalues + penalty + self._residual_penalty)
        residuals = (
            self._targets * self._sqrt_weights - (self._eigenvectors * shrinkage) @ self._projected_targets
        )
        # With the hat matrix H = `hat_factor @ hat_factor.T`, holding out a group multiplies its residuals
        # by the inverse of its block of I - H.
        hat_factor = torch.cat([self._eigenvectors * shrinkage.sqrt(), self._intercept_column], dim=1)
        for rows in self._group_rows:
            identity = torch.eye(rows.shape[1], device=rows.device)
            complement = (1 + 1e-5) * identity - hat_factor[rows] @ hat_factor[rows].mT
            residuals[rows] = torch.linalg.solve_ex(complement, residuals[rows]).result
        scores = (self._targets - residuals / self._sqrt_weights).nan_to_num(0, 0, 0)
        return self._held_out_scores.setdefault(penalty, scores)


def _list_group_rows(groups: Tensor) -> list[Tensor]:
    """Return, for each size of group, the row indices of all groups of that size, [groups, size]."""
    _, group_indices, sizes = groups.unique(return_inverse=True, return_counts=True)
    order = group_indices.argsort(stable=True)
    row_sizes = sizes[group_indices[order]]
    return [order[row_sizes == size].view(-1, size) for size in sizes.unique().tolist()]


def _decompose_matrix(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the eigenvalues and eigenvectors U of `matrix @ matrix.T`, and `U.T @ matrix`.

    The smaller of the two Gram matrices is decomposed, so the time is linear in the number of rows.
    """
    if len(matrix) <= matrix.shape[1]:
        eigenvalues, eigenvectors = torch.linalg.eigh((matrix @ matrix.T).double())
        return eigenvalues.float().clamp_min(0), eigenvectors.float(), eigenvectors.float().T @ matrix
    eigenvalues, right_vectors = torch.linalg.eigh(matrix.double().T @ matrix.double())
    singular_values = eigenvalues.float().clamp_min(1e-8).sqrt()
    left_vectors = matrix @ right_vectors.float() / singular_values
    return singular_values.square(), left_vectors, (right_vectors.float() * singular_values).T


def list_head_configs(widths: Iterable[int], *, include_zero_shot: bool) -> list[HeadConfig]:
    """Return the grid of `widths`, `PENALTIES` and, if `include_zero_shot`, `ZERO_SHOT_WEIGHTS`."""
    zero_shot_weights = ZERO_SHOT_WEIGHTS if include_zero_shot else (0.0,)
    return [
        HeadConfig(width=width, penalty=penalty, zero_shot_weight=zero_shot_weight)
        for width, penalty, zero_shot_weight in product(sorted(set(widths)), PENALTIES, zero_shot_weights)
    ]


def fit_head(
    features: Tensor,
    labels: Tensor,
    statistics: ClassStatistics,
    configs: Sequence[HeadConfig],
    *,
    groups: Tensor | None = None,
    zero_shot_head: Tensor | None = None,
    validation_mask: Tensor | None = None,
    select_config: bool = True,
    feature_weights: Tensor | None = None,
) -> RidgeFit:
    """Fit a head with the best of `configs` to `features` and to the images that `statistics` covers.

    Args:
        features: [images, width].
        labels: The class index of each image.
        statistics: The other images to fit.
        configs: The configurations to select from.
        groups: The group of each image, which is held out as a whole. None puts each in its own.
        zero_shot_head: [width, classes], the weights that give zero-shot logits.
        validation_mask: The images that select the configuration and its scale. None means all of them.
        select_config: If false, `configs[0]` is used unchanged.
        feature_weights: As in `RidgeSolver`. All `configs` must have its width.
    """
    solvers: dict[tuple[int, int], RidgeSolver] = {}

    def get_solver(config: HeadConfig) -> RidgeSolver:
        width = config.width
        skipped_width = config.skipped_width
        if (width, skipped_width) not in solvers:
            weights = feature_weights
            if skipped_width:
                weights = features.new_full((width,), 1 / (width - skipped_width))
                weights[:skipped_width] *= SKIPPED_FEATURE_WEIGHT
            solver = RidgeSolver(features, labels, statistics, zero_shot_head, width, groups, weights)
            solvers[width, skipped_width] = solver
        return solvers[width, skipped_width]

    best_config = configs[0]
    first_solver = get_solver(best_config)
    if not select_config:
        return first_solver.solve_head(best_config)
    valid_mask = (
        first_solver.valid_mask if validation_mask is None else first_solver.valid_mask & validation_mask
    )
    validation_indices = valid_mask.nonzero()[:, 0]
    if len(validation_indices):

        def select_best(candidates: Iterable[HeadConfig]) -> HeadConfig:
            calibrations = (
                get_solver(config).calibrate_scale(config, validation_indices, labels)
                for config in candidates
            )
            return min(calibrations, key=itemgetter(0))[1]

        best_config = select_best(configs)
        rarity_range = first_solver.rarities.max() - first_solver.rarities.min()
        if len(configs) > 1 and rarity_range >= MIN_RARITY_RANGE:
            # A class of few images is fitted as well as the others, but scores lower on new images.
            best_config = select_best(
                replace(
                    best_config, width=width, skipped_width=skipped, penalty=penalty, rarity_weight=weight
                )
                for (width, skipped), penalty, weight in product(sorted(solvers), PENALTIES, RARITY_WEIGHTS)
            )
    elif validation_mask is None:
        # With one group in each class, only the zero-shot logits can be validated.
        chance_loss = math.log(len(statistics.counts))
        if compute_balanced_loss(first_solver.zero_shot_logits, labels) < 0.99 * chance_loss:
            best_config = replace(best_config, zero_shot_weight=1.0)
    return get_solver(best_config).solve_head(best_config)


def compute_balanced_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` [..., images, classes], with every class weighted equally.

    Labels are smoothed as in Platt scaling: n correct predictions justify a confidence of (n + 1) / (n + 2).
    """
    log_probabilities = logits.log_softmax(-1)
    smoothing = 1 / (len(labels) + 2)
    label_log_probabilities = log_probabilities[..., torch.arange(len(labels)), labels]
    losses = -((1 - smoothing) * label_log_probabilities + smoothing * log_probabilities.mean(-1))
    weights = 1 / labels.bincount()[labels]
    return losses @ (weights / weights.sum())
