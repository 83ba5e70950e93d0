"""Clusters the patches of a domain's reference class, from which unusual patches are measured."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from sprompts.inference.patch_features import PatchCentroids, compute_patch_features
from sprompts.routing.clustering import MIN_MEMBER_COUNT
from sprompts.routing.kmeans import run_kmeans

PATCH_CENTROID_COUNT = 64
MAX_PATCH_CENTROIDS = 2 * PATCH_CENTROID_COUNT
"""The limit for a domain with several batches, which keeps the centroids of the earlier ones."""
MAX_CLUSTERED_PATCHES = 12_000
MIN_PATCHES_PER_CENTROID = 20
KMEANS_ITERATIONS = 6


class PatchClustering:
    """Patch centroids that can also be computed without the patches of one group of images.

    Args:
        points: [layers, count, width]: patches, and the centroids of earlier batches.
        weights: [layers, count]: the number of patches that each point stands for.
        groups: [count]: the group of the point's image, or -1.
        assignments: [layers, count]: the point's cluster.
    """

    def __init__(self, points: Tensor, weights: Tensor, groups: Tensor, assignments: Tensor) -> None:
        self._weighted_points = points * weights[..., None]
        self._weights = weights
        self._groups = groups
        self._assignments = assignments
        self._cluster_count = int(assignments.max()) + 1
        self._sums, self._counts = self._sum_points(torch.ones_like(groups, dtype=torch.bool))
        self.centroids = self._compute_centroids(self._sums, self._counts)

    @classmethod
    def fit(cls, patch_samples: Sequence[Tensor], groups: Tensor, previous: PatchCentroids | None) -> Self:
        """Cluster some patches [layers, count, width] of each image, and merge in the `previous` centroids.

        `groups` has the group of each image. There must be at least one image, or `previous`.
        """
        if not patch_samples:
            assert previous is not None
            return cls(*previous, *_list_singleton_clusters(previous))
        points = torch.cat(list(patch_samples), dim=1).float()
        device = points.device
        weights = points.new_ones(points.shape[:2])
        sample_sizes = torch.tensor([patches.shape[1] for patches in patch_samples])
        point_groups = groups.repeat_interleave(sample_sizes).to(device)
        cluster_count = max(1, min(PATCH_CENTROID_COUNT, points.shape[1] // MIN_PATCHES_PER_CENTROID))
        assignments = torch.stack(
            [
                run_kmeans(layer_points, cluster_count, device, iterations=KMEANS_ITERATIONS, restarts=1)
                for layer_points in points.cpu()
            ]
        ).to(device)
        if previous is None:
            return cls(points, weights, point_groups, assignments)

        # K-Means over both would start from the many new patches, and lose the clusters of earlier batches.
        previous_groups, previous_assignments = _list_singleton_clusters(previous)
        points = torch.cat([points, previous.centroids], dim=1)
        weights = torch.cat([weights, previous.member_counts], dim=1)
        point_groups = torch.cat([point_groups, previous_groups])
        assignments = torch.cat([assignments, cluster_count + previous_assignments], dim=1)
        unmerged = cls(points, weights, point_groups, assignments)
        layers = zip(unmerged._sums.cpu(), unmerged._counts.cpu(), strict=True)
        merged_indices = torch.stack([_merge_clusters(sums, counts) for sums, counts in layers]).to(device)
        return cls(points, weights, point_groups, merged_indices.gather(1, assignments))

    def compute_held_out_features(self, patches: Tensor, groups: Tensor) -> Tensor:
        """Return the patch features of images [images, layers, patches, width], each without its group."""
        centroids, member_counts = zip(*map(self._exclude_group, groups.tolist()), strict=True)
        return compute_patch_features(patches, torch.stack(centroids), torch.stack(member_counts))

    def _exclude_group(self, group: int) -> PatchCentroids:
        """Return the centroids without `group`, unless that would leave a layer with none."""
        sums, counts = self._sum_points(self._groups == group)
        if not ((self._counts - counts).amax(1) >= MIN_MEMBER_COUNT).all():
            return self.centroids
        return self._compute_centroids(self._sums - sums, self._counts - counts)

    def _sum_points(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        points = self._weighted_points[:, mask]
        assignments = self._assignments[:, mask]
        sums = points.new_zeros(len(points), self._cluster_count, points.shape[2])
        for layer_sums, layer_assignments, layer_points in zip(sums, assignments, points, strict=True):
            layer_sums.index_add_(0, layer_assignments, layer_points)
        return sums, points.new_zeros(sums.shape[:2]).scatter_add_(1, assignments, self._weights[:, mask])

    @staticmethod
    def _compute_centroids(sums: Tensor, counts: Tensor) -> PatchCentroids:
        """Drop the clusters of too few patches, which would store a part of a single image."""
        is_used = counts >= counts.amax(1, keepdim=True).clamp_max(MIN_MEMBER_COUNT)
        centroids = sums / counts.clamp_min(1)[..., None] * is_used[..., None]
        return PatchCentroids(centroids.half().float(), counts * is_used)


def _list_singleton_clusters(centroids: PatchCentroids) -> tuple[Tensor, Tensor]:
    """Return the groups and the assignments under which each of `centroids` is a cluster of its own."""
    layer_count, centroid_count = centroids.member_counts.shape
    indices = torch.arange(centroid_count, device=centroids.member_counts.device)
    return torch.full_like(indices, -1), indices.expand(layer_count, -1)


def _merge_clusters(sums: Tensor, counts: Tensor) -> Tensor:
    """Merge by Ward's criterion down to `MAX_PATCH_CENTROIDS` clusters, and return each one's new index."""
    sums = sums.clone()
    counts = counts.clamp_min(1e-6)  # An empty cluster costs nothing to merge.
    centroids = sums / counts[:, None]
    merged_indices = torch.arange(len(counts))
    is_active = torch.ones(len(counts), dtype=torch.bool)
    costs = torch.cdist(centroids, centroids).square() / (1 / counts + 1 / counts[:, None])
    costs.fill_diagonal_(torch.inf)
    for _ in range(len(counts) - MAX_PATCH_CENTROIDS):
        kept, removed = divmod(int(costs.argmin()), len(counts))
        merged_indices[merged_indices == removed] = kept
        is_active[removed] = False
        sums[kept] += sums[removed]
        counts[kept] += counts[removed]
        centroids[kept] = sums[kept] / counts[kept]
        kept_costs = (centroids - centroids[kept]).square().sum(1) / (1 / counts + 1 / counts[kept])
        costs[kept] = costs[:, kept] = kept_costs.where(is_active, torch.inf)
        costs[removed] = costs[:, removed] = costs[kept, kept] = torch.inf
    return merged_indices.unique(return_inverse=True)[1]


def sample_patches(patches: Tensor, image_count: int, generator: torch.Generator) -> Tensor:
    """Return one of `image_count` images' share of `MAX_CLUSTERED_PATCHES`, from [layers, patches, width]."""
    count = max(1, MAX_CLUSTERED_PATCHES // image_count)
    return patches[:, torch.randperm(patches.shape[1], generator=generator)[:count].to(patches.device)]
