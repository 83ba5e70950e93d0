"""Clusters a session's training features into the centroids that routing and novelty detection use."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sprompts.core.tensor_keys import CentroidKeys
from sprompts.routing.kmeans import run_kmeans

CENTROID_COUNT = 5
MAX_CENTROIDS = 2 * CENTROID_COUNT
"""The limit for a domain with several batches, which keeps the centroids of the earlier ones."""
MIN_MEMBER_COUNT = 5
"""A centroid is the mean of at least this many images, so that none stores a single image's features."""
RADIUS_QUANTILE = 0.98
MAX_RADIUS_FACTOR = 2.5
"""The radius is at most this multiple of the median distance in the widest cluster."""
MIN_RADIUS_FACTOR = 0.02
"""The radius is at least this fraction of the centroids' mean L1 norm."""


class CentroidSet(NamedTuple):
    """The centroids of one session's features, on the CPU."""

    centroids: Tensor  # [centroids, width]
    member_counts: Tensor  # [centroids]
    radius: Tensor  # [1]: an image beyond this L1 distance from every centroid is novel

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], keys: CentroidKeys) -> "CentroidSet":
        """Read the set that is stored under `keys`. Raises `KeyError` if a tensor is missing."""
        return cls(tensors[keys.centroids], tensors[keys.member_counts], tensors[keys.radius])

    def to_tensors(self, keys: CentroidKeys) -> dict[str, Tensor]:
        """Return the tensors to store, under `keys`."""
        return {
            keys.centroids: self.centroids,
            keys.member_counts: self.member_counts,
            keys.radius: self.radius,
        }

    def has_valid_shapes(self, width: int) -> bool:
        """Return whether the shapes are consistent and describe at least one centroid of `width` features."""
        return (
            len(self.member_counts) > 0
            and self.centroids.shape == (*self.member_counts.shape, width)
            and self.radius.shape == (1,)
        )


def fit_centroids(
    features: Tensor,
    device: torch.device,
    *,
    previous: CentroidSet | None = None,
    radius_quantile: float = RADIUS_QUANTILE,
    centroid_count: int = CENTROID_COUNT,
) -> CentroidSet:
    """Cluster `features` with K-Means.

    Args:
        features: [images, width].
        device: Where K-Means runs.
        previous: The centroids of the domain's earlier batches, which are merged with the new ones.
        radius_quantile: The approximate fraction of similar images that lie within the radius.
        centroid_count: The maximum number of centroids for `features`.
    """
    if previous and len(features) < MIN_MEMBER_COUNT:
        return previous
    points = features.cpu().float()
    cluster_count = max(1, min(centroid_count, len(points) // MIN_MEMBER_COUNT))
    assignments = run_kmeans(points, cluster_count, device)
    # Renumbering drops the empty clusters.
    _, assignments, member_counts = assignments.unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(member_counts), points.shape[1]).index_add_(0, assignments, points)
    clusters = (points[assignments == index] for index in (member_counts > 2).nonzero()[:, 0])
    cluster_medians = [(cluster - cluster.mean(0)).abs().sum(1).median() for cluster in clusters]
    centroids, member_counts = _merge_centroids(sums / member_counts[:, None], member_counts, centroid_count)
    radius = _estimate_radius(points, centroids, member_counts, cluster_medians, radius_quantile)
    if previous:
        previous_count = previous.member_counts.sum()
        radius = radius.lerp(previous.radius, previous_count / (previous_count + len(points)))
        centroids, member_counts = _merge_centroids(
            torch.cat([previous.centroids.float(), centroids]),
            torch.cat([previous.member_counts, member_counts]),
            MAX_CENTROIDS,
        )
    return CentroidSet(centroids.half(), member_counts, radius)


def _estimate_radius(
    points: Tensor, centroids: Tensor, member_counts: Tensor, cluster_medians: list[Tensor], quantile: float
) -> Tensor:
    """Return the `quantile` of a new point's distance to its nearest centroid, [1].

    `cluster_medians` holds each K-Means cluster's median distance from its mean.
    """
    distances, nearest_indices = torch.cdist(points, centroids, p=1).min(1)
    # Leave-one-out correction: a training point moves its centroid toward itself, and a new point does not.
    nearest_counts = member_counts[nearest_indices]
    distances = distances * nearest_counts / (nearest_counts - 1).clamp_min(1)
    small_sample_margin = 1 + 2 / len(points)  # A small sample underestimates the quantile.
    # The upper bound limits the effect of an outlier. It uses the widest cluster, as class variances differ.
    upper_bound = MAX_RADIUS_FACTOR * max([distances.median(), *cluster_medians])
    # The lower bound covers the rounding differences between identical images.
    lower_bound = MIN_RADIUS_FACTOR * centroids.abs().sum(1).mean()
    radius = torch.minimum(small_sample_margin * distances.quantile(quantile), upper_bound)
    return radius.clamp_min(lower_bound)[None]


def _merge_centroids(centroids: Tensor, member_counts: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    """Merge pairs by Ward's criterion until at most `max_count` remain, each with `MIN_MEMBER_COUNT` members.

    Returns the merged centroids and their member counts.
    """
    while len(centroids) > 1 and (member_counts.min() < MIN_MEMBER_COUNT or len(centroids) > max_count):
        costs = torch.cdist(centroids, centroids) ** 2 / (1 / member_counts + 1 / member_counts[:, None])
        if member_counts.min() < MIN_MEMBER_COUNT:
            costs[member_counts >= MIN_MEMBER_COUNT] = torch.inf
        pair = list(divmod(int(costs.fill_diagonal_(torch.inf).argmin()), len(centroids)))
        other_indices = [index for index in range(len(centroids)) if index not in pair]
        merged_count = member_counts[pair].sum()
        merged_centroid = member_counts[pair].float() @ centroids[pair] / merged_count
        centroids = torch.cat([centroids[other_indices], merged_centroid[None]])
        member_counts = torch.cat([member_counts[other_indices], merged_count[None]])
    return centroids, member_counts
