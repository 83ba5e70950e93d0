"""Builds heads from the class statistics of several domains, when a revision is loaded.

A class's mean in one domain is modeled as a common class mean plus an offset of that domain. A linear
discriminant on the common means then has more images of each class than any one session, and has classes that
a session lacks. No stored tensor depends on another domain, so the effect of a session ends with its removal.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.head import Head
from sprompts.inference.session_weights import SessionWeights

HALF_WEIGHT_COUNT = 10
"""A class mean of this many images has half the weight of an exact one, since domains differ anyway."""
OFFSET_ITERATIONS = 5
SHRINKAGE = 3.0
"""This multiple of each feature's within-class variance is added to the pooled covariance."""
MAX_COVARIANCE_RANK = 1024

AGREEMENT_RANGE = (0.25, 0.5)
"""A session gets no help below this cosine between its class means and the others', and all of it above."""
OTHER_WEIGHT_RANGE = (0.35, 0.6)
"""The same for the weight of the others' rarest common class: the mean of a few images does harm."""
MAX_SHARED_WEIGHT = 0.8
MIN_SHARED_WEIGHT = 0.25
"""The weight of the shared logits falls from the maximum to this as a session's own margin grows."""
CONFIDENT_MARGIN = 6.0

MAX_FOREIGN_CLASSES = 32
FOREIGN_BONUS = 0.06
"""In margins. It offsets the handicap of a class mean that was measured in other domains only."""
FOREIGN_PENALTY = 0.3
"""In logits. A domain that was never taught a class probably sees it less often than its own."""
MIN_FOREIGN_DEVIATIONS = 2.5
"""A foreign class must be this many standard deviations from each of the session's own classes."""


class SharingMember(NamedTuple):
    """A session with `SessionWeights.shared`, and the name key of each of its classes."""

    weights: SessionWeights
    class_keys: Sequence[str]


class SharedHeads(NamedTuple):
    """The heads that replace a session's own for routed images."""

    head: Head
    """Over the session's own classes."""
    foreign_keys: Sequence[str]
    """The name keys of the classes that only other domains have."""
    foreign_head: Head
    """Over the session's classes and then `foreign_keys`. It decides only between those two sets."""


def build_shared_heads(members: Mapping[int, SharingMember]) -> dict[int, SharedHeads]:
    """Return the heads of the `members`, by session id, that have a class in common with another.

    The statistics of all `members` must describe the same features.
    """
    shared_heads = {}
    for session_ids in _group_by_common_classes(members):
        if len(session_ids) > 1:
            pool = _Pool([members[session_id] for session_id in session_ids])
            for index, session_id in enumerate(session_ids):
                shared_heads[session_id] = pool.build_heads(index)
    return shared_heads


def _group_by_common_classes(members: Mapping[int, SharingMember]) -> list[list[int]]:
    """Return the connected components of the session ids, where a common class connects two sessions."""
    components: list[tuple[set[str], list[int]]] = []
    for session_id, member in members.items():
        keys = set(member.class_keys)
        connected = [component for component in components if component[0] & keys]
        components = [component for component in components if not component[0] & keys]
        session_ids = [other_id for _, other_ids in connected for other_id in other_ids]
        components.append(
            (keys.union(*(other_keys for other_keys, _ in connected)), [*session_ids, session_id])
        )
    return [sorted(session_ids) for _, session_ids in components]


class _Pool:
    """The common class means and the pooled covariance of connected sessions."""

    def __init__(self, members: Sequence[SharingMember]) -> None:
        self._members = members
        self._statistics = [member.weights.shared.statistics for member in members if member.weights.shared]
        self._keys = list(dict.fromkeys(key for member in members for key in member.class_keys))
        indices_by_key = {key: index for index, key in enumerate(self._keys)}
        self._class_indices = [
            torch.tensor([indices_by_key[key] for key in member.class_keys]) for member in members
        ]
        self._class_weights = [counts / (counts + HALF_WEIGHT_COUNT) for counts, *_ in self._statistics]
        # A session at chance has shown no class to be distinct, and its means would take others' images.
        self._is_distinct = torch.zeros(len(self._keys), dtype=torch.bool)
        for member, class_indices in zip(members, self._class_indices, strict=True):
            if (shared := member.weights.shared) and shared.margin > 0:
                self._is_distinct[class_indices[shared.statistics.counts > 1]] = True
        self._fit_means_and_offsets()
        self._fit_covariance()

    def build_heads(self, index: int) -> SharedHeads:
        """Return the heads of the member at `index`."""
        weights = self._members[index].weights
        assert weights.shared is not None
        own_indices = self._class_indices[index]
        class_count = len(own_indices)
        foreign_indices = self._select_foreign_classes(own_indices)
        own_means = self._statistics[index].means - self._offsets[index]
        pooled_means = self._means[torch.cat([own_indices, foreign_indices])]

        # The means as the other sessions alone estimate them. A class that they lack keeps its own mean.
        own_weights = self._class_weights[index]
        other_weights = self._total_weights[own_indices] - own_weights
        is_common = other_weights > 1e-3
        excess = (own_weights / other_weights).where(is_common, 0)
        other_means = pooled_means.clone()
        other_means[:class_count] += excess[:, None] * (pooled_means[:class_count] - own_means)

        pooled_head = self._build_discriminant(pooled_means, self._offsets[index])
        other_head = self._build_discriminant(other_means, self._offsets[index])
        foreign_head = Head(
            (pooled_head.weight + other_head.weight) / 2, (pooled_head.bias + other_head.bias) / 2
        )

        # Gaussian logits are far too confident, so they are scaled to the session's held-out margin.
        margin = weights.shared.margin.clamp_min(1)
        scale = margin / _compute_margin(foreign_head, self._statistics[index].means).clamp_min(1e-6)
        foreign_head = Head(scale * foreign_head.weight, scale * foreign_head.bias)
        foreign_head.bias[class_count:] += FOREIGN_BONUS * margin - FOREIGN_PENALTY
        foreign_head.bias[class_count:] -= _compute_safety_shifts(foreign_head, self._statistics[index])

        shared_weight = _compute_shared_weight(
            own_means[is_common], other_means[:class_count][is_common], margin
        )
        if shared_weight:
            shared_weight *= _interpolate_ramp(other_weights[is_common].min(), OTHER_WEIGHT_RANGE)
        if len(weights.head.weight) > 2 * len(pooled_head.weight):
            shared_weight *= 0.0 if weights.patch_centroids else 0.5  # The session needs other features.
        width = max(len(weights.head.weight), len(pooled_head.weight))
        shared_head = Head(
            scale * pooled_head.weight[:, :class_count], scale * pooled_head.bias[:class_count]
        )
        head = Head(
            weights.head.pad_weight(width).lerp(shared_head.pad_weight(width), shared_weight),
            weights.head.bias.lerp(shared_head.bias, shared_weight),
        )
        return SharedHeads(head, [self._keys[index] for index in foreign_indices.tolist()], foreign_head)

    def _fit_means_and_offsets(self) -> None:
        """Alternate between the class means and the domain offsets, by weighted least squares."""
        indices = torch.cat(self._class_indices)
        weights = torch.cat(self._class_weights)
        domain_means = torch.cat([statistics.means for statistics in self._statistics])
        member_indices = torch.repeat_interleave(torch.tensor([len(rows) for rows in self._class_indices]))
        self._total_weights = torch.zeros(len(self._keys)).index_add_(0, indices, weights)
        member_weights = torch.zeros(len(self._members)).index_add_(0, member_indices, weights)
        self._offsets = torch.zeros(len(self._members), domain_means.shape[1])
        for _ in range(OFFSET_ITERATIONS):
            rows = weights[:, None] * (domain_means - self._offsets[member_indices])
            self._means = _sum_rows(rows, indices, len(self._keys)) / self._total_weights[:, None]
            rows = weights[:, None] * (domain_means - self._means[indices])
            self._offsets = _sum_rows(rows, member_indices, len(self._members)) / member_weights[:, None]
        self._interactions = domain_means - self._offsets[member_indices] - self._means[indices]

    def _fit_covariance(self) -> None:
        """Factor the total covariance, as ridge regression uses it, for `_apply_precision`."""
        counts = torch.cat([statistics.counts for statistics in self._statistics])
        scatter_rows = torch.cat([statistics.scatter_factor for statistics in self._statistics])
        variances = scatter_rows.square().sum(0) + sum(
            statistics.residual_scatter for statistics in self._statistics
        )
        variances = variances / counts.sum()
        rows = torch.cat(
            [
                (self._means - self._means.mean(0)) / len(self._means) ** 0.5,
                self._interactions * (counts / counts.sum()).sqrt()[:, None],
                scatter_rows / counts.sum().sqrt(),
            ]
        )
        total_variance = rows.square().sum(0).mean()
        self._feature_scales = (SHRINKAGE * variances + 0.01 * total_variance + 1e-8).sqrt()
        rows = rows / self._feature_scales
        rows = rows[rows.norm(dim=1).topk(min(MAX_COVARIANCE_RANK, len(rows))).indices]
        gram_matrix = (rows @ rows.T).double() + torch.eye(len(rows))
        self._woodbury_rows = torch.linalg.solve_triangular(
            torch.linalg.cholesky(gram_matrix), rows.double(), upper=False
        ).float()

    def _apply_precision(self, rows: Tensor) -> Tensor:
        """Multiply `rows` [count, width] by the inverse of the covariance."""
        scaled = rows / self._feature_scales
        return (scaled - scaled @ self._woodbury_rows.T @ self._woodbury_rows) / self._feature_scales

    def _build_discriminant(self, means: Tensor, offset: Tensor) -> Head:
        center = means.mean(0)
        weight = self._apply_precision(means - center)
        return Head(weight.T, -weight @ (offset + center) - (weight * (means - center)).sum(1) / 2)

    def _select_foreign_classes(self, own_indices: Tensor) -> Tensor:
        """Return the indices of the other classes whose means are nearest to those of `own_indices`."""
        distances = torch.cdist(self._means, self._means[own_indices]).amin(1)
        distances[own_indices] = torch.inf
        distances[~self._is_distinct] = torch.inf
        count = min(MAX_FOREIGN_CLASSES, int(distances.isfinite().sum()))
        return distances.topk(count, largest=False).indices


def _sum_rows(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, indices, rows)


def _compute_margin(head: Head, class_means: Tensor) -> Tensor:
    """Return the mean logit of each of `class_means` in its own column, above that in the other columns."""
    logits = head(class_means)
    if len(class_means) > 1:
        logits = logits[:, : len(class_means)]
    other_logits = (logits.sum(1) - logits.diagonal()) / max(1, logits.shape[1] - 1)
    return (logits.diagonal() - other_logits).mean()


def _compute_safety_shifts(head: Head, statistics: ClassStatistics) -> Tensor:
    """Return how far each foreign logit must be lowered for `MIN_FOREIGN_DEVIATIONS`, [foreign classes]."""
    class_count = len(statistics.counts)
    logits = head(statistics.means)
    margins = logits.diagonal()[:, None] - logits[:, class_count:]  # [own classes, foreign classes]
    coordinates = statistics.compute_deviation_coordinates(head.weight).T
    deviations = torch.cdist(coordinates[:class_count], coordinates[class_count:])
    return (MIN_FOREIGN_DEVIATIONS * deviations - margins).amax(0).clamp_min(0)


def _compute_shared_weight(own_means: Tensor, other_means: Tensor, margin: Tensor) -> float:
    """Return the weight of the shared logits, from two estimates of the common classes' means."""
    if len(own_means) < 2:
        return 0.0
    own_differences = (own_means - own_means.mean(0)).flatten()
    other_differences = (other_means - other_means.mean(0)).flatten()
    agreement = F.cosine_similarity(own_differences, other_differences, dim=0)
    confidence = (margin / CONFIDENT_MARGIN).clamp_max(1)
    weight = MAX_SHARED_WEIGHT - confidence * (MAX_SHARED_WEIGHT - MIN_SHARED_WEIGHT)
    return float(weight) * _interpolate_ramp(agreement, AGREEMENT_RANGE)


def _interpolate_ramp(value: Tensor, bounds: tuple[float, float]) -> float:
    """Return 0 below `bounds`, 1 above them, and a linear interpolation between them."""
    low, high = bounds
    return float(((value - low) / (high - low)).clamp(0, 1))
