"""One ridge regression head on the frozen features of all domains.

The state holds sufficient statistics, so the head equals that of training on all domains jointly.
They are kept by fold, and cross-validation that keeps related images in one fold selects the penalty.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.evaluation.baselines.base import (
    MEMORY_PREFIX,
    Baseline,
    Classifier,
    ClassifierOutput,
    apply_linear_head,
)
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.training.context import TrainingContext

PENALTIES = torch.logspace(-3, 4, 29, dtype=torch.float64)
"""The candidates, as multiples of the mean variance of the features."""
FOLD_COUNT = 5

_GRAM_KEY = f"{MEMORY_PREFIX}gram"
_CLASS_SUMS_KEY = f"{MEMORY_PREFIX}class_sums"


class Ridge(Baseline):
    needs_groups = True

    def train_domain(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        # With a constant 1 appended to the features, these also hold the feature sums and the counts.
        width = self.vit.width + 1
        zeros = torch.zeros(FOLD_COUNT, width, width, dtype=torch.float64, device=self.device)
        gram = state.get(_GRAM_KEY, zeros).clone()  # [folds, width, width]
        class_sums = state.get(_CLASS_SUMS_KEY, zeros[..., :0])  # [folds, width, classes]
        class_sums = F.pad(class_sums, (0, len(context.classes) - class_sums.shape[-1])).clone()
        folds = torch.tensor(assign_folds(context.labels.tolist(), context.group_names), device=self.device)
        batches = zip(
            self.compute_frozen_features(context, context.report_progress),
            context.labels.to(self.device).split(self.batch_size),
            folds.split(self.batch_size),
            strict=True,
        )
        for features, labels, batch_folds in batches:
            rows = F.pad(features.double(), (0, 1), value=1)
            for fold in range(FOLD_COUNT):
                is_in_fold = batch_folds == fold
                fold_rows = rows[is_in_fold]
                gram[fold].addmm_(fold_rows.T, fold_rows)
                class_sums[fold].index_add_(1, labels[is_in_fold], fold_rows.T)
        [head] = _fit_heads(gram.sum(0), class_sums.sum(0), _select_penalty(gram, class_sums)[None])
        return {
            "head.weight": head[:-1].float(),
            "head.bias": head[-1].float(),
            _GRAM_KEY: gram,
            _CLASS_SUMS_KEY: class_sums,
        }

    def create_classifier(self, state: TensorDict, classes: Sequence[str]) -> Classifier:
        def classify_pixels(pixels: Tensor) -> ClassifierOutput:
            features = self.feature_cache.encode_images(pixels)
            # Least-squares scores for one-hot targets sum to 1, so the clamped sum is positive.
            scores = apply_linear_head(features, state).clamp_min(0)
            return ClassifierOutput(scores / scores.sum(1, keepdim=True), features)

        return classify_pixels


def assign_folds(labels: Sequence[int], group_names: Sequence[str | None]) -> list[int]:
    """Return the fold of each image. The groups of each class are assigned round-robin.

    A class that is a single group is assigned image by image, since no fold could validate it otherwise.

    >>> assign_folds([0, 0, 0, 1, 1], ["a", None, "a", "b", "b"])
    [0, 1, 0, 2, 3]
    """
    groups = [name or index for index, name in enumerate(group_names)] or list(range(len(labels)))
    group_counts = Counter(label for label, _ in set(zip(labels, groups, strict=True)))
    groups = [group if group_counts[labels[index]] > 1 else index for index, group in enumerate(groups)]
    folds_by_group: dict[str | int, int] = {}
    for index in sorted(range(len(labels)), key=labels.__getitem__):
        folds_by_group.setdefault(groups[index], len(folds_by_group) % FOLD_COUNT)
    return [folds_by_group[group] for group in groups]


def _select_penalty(gram: Tensor, class_sums: Tensor) -> Tensor:
    """Return the penalty whose heads have the lowest squared error on the folds that they leave out."""
    total_gram = gram.sum(0)
    total_sums = class_sums.sum(0)
    image_count = total_gram[-1, -1]
    variances = total_gram.diagonal()[:-1] / image_count - (total_gram[-1, :-1] / image_count) ** 2
    penalties = PENALTIES.to(gram.device) * variances.mean().clamp_min(1e-12)
    errors = torch.zeros_like(penalties)
    for fold_gram, fold_sums in zip(gram, class_sums, strict=True):
        if 0 < fold_gram[-1, -1] < image_count:
            heads = _fit_heads(total_gram - fold_gram, total_sums - fold_sums, penalties)
            # The squared norm of the targets is omitted, since it is the same for every penalty.
            errors += (heads * (fold_gram @ heads - 2 * fold_sums)).sum((1, 2))
    return penalties[errors.argmin()]


def _fit_heads(gram: Tensor, class_sums: Tensor, penalties: Tensor) -> Tensor:
    """Return a head for each penalty: [penalties, width, classes], with the bias as the last row."""
    image_count = gram[-1, -1]
    mean = gram[-1, :-1] / image_count
    class_prior = class_sums[-1] / image_count
    eigenvalues, eigenvectors = torch.linalg.eigh(gram[:-1, :-1] - image_count * mean.outer(mean))
    centered_sums = class_sums[:-1] - image_count * mean.outer(class_prior)
    regularized = eigenvalues.clamp_min(0) + penalties[:, None]  # [penalties, eigenvectors]
    weights = eigenvectors @ (eigenvectors.T @ centered_sums / regularized[..., None])
    return torch.cat([weights, (class_prior - mean @ weights)[:, None]], 1)
