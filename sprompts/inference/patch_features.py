"""Features for small cues: how an image's most unusual patches differ from the domain's usual ones."""

from typing import NamedTuple

import torch
from torch import Tensor

PATCH_LAYER_COUNT = 2
"""The number of blocks whose patches `SplitVit.run_prompted_blocks_with_patches` returns."""
TOP_PATCH_COUNT = 5


class PatchCentroids(NamedTuple):
    """Centroids of the patches of a session's reference class. One with a member count of 0 is unused."""

    centroids: Tensor  # [layers, centroids, width]
    member_counts: Tensor  # [layers, centroids]


def get_patch_feature_width(width: int) -> int:
    """Return the number of features that `compute_patch_features` gives for patches of `width`."""
    return PATCH_LAYER_COUNT * (width + 1)


def compute_patch_features(patches: Tensor, centroids: Tensor, member_counts: Tensor) -> Tensor:
    """Describe the `TOP_PATCH_COUNT` patches that are furthest from their nearest centroids.

    Patches are ranked by the product of their distances in all layers, since a defect is unusual in each.

    Args:
        patches: [images, layers, patches, width].
        centroids: [images or 1, layers, centroids, width].
        member_counts: [images or 1, layers, centroids].

    Returns:
        For each image, every layer's mean difference of those patches from their centroids, and then every
        layer's logarithm of their mean squared distance.
    """
    patches = patches.float()
    centroid_norms = centroids.square().sum(-1).where(member_counts > 0, torch.inf)
    partial_distances, nearest_indices = (centroid_norms[:, :, None] - 2 * patches @ centroids.mT).min(-1)
    distances = partial_distances + patches.square().sum(-1)  # [images, layers, patches]
    scores = (distances.clamp_min(0) + 1e-3).prod(1, keepdim=True)
    top_indices = scores.topk(min(TOP_PATCH_COUNT, scores.shape[-1])).indices.expand(-1, patches.shape[1], -1)
    top_centroids = centroids.take_along_dim(nearest_indices.gather(2, top_indices)[..., None], 2)
    differences = patches.take_along_dim(top_indices[..., None], 2) - top_centroids
    log_distances = (differences.square().sum(-1).mean(-1) + 1e-3).log()
    return torch.cat([differences.mean(2).flatten(1), log_distances], dim=1)
