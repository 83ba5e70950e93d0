"""Routes each image to the session whose centroid is nearest by L1 distance."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sprompts.routing.clustering import CentroidSet

MAX_NEIGHBORS = 2
NEIGHBOR_DISTANCE_MARGIN = 0.15
"""Up to MAX_NEIGHBORS other sessions contribute logits if their distance is below
(1 + NEIGHBOR_DISTANCE_MARGIN) times the nearest."""
NOT_FORCED = -1
"""The forced session index of an image that is routed."""


class Routes(NamedTuple):
    """The session of each image, followed by its nearest neighbors."""

    session_indices: Tensor  # [images, at most 1 + MAX_NEIGHBORS]
    weights: (
        Tensor  # like session_indices: the logit weight, which is 1 for the first and 0 for a distant one
    )
    distances: Tensor  # [images]: the L1 distance to the first session's nearest centroid

    @classmethod
    def from_session_indices(cls, session_indices: Tensor) -> Self:
        """Return routes to `session_indices` [images], with no neighbors and a distance of 0."""
        weights = torch.ones_like(session_indices, dtype=torch.float32)
        return cls(session_indices[:, None], weights[:, None], torch.zeros_like(weights))


class StackedCentroids(NamedTuple):
    """The centroids of several sessions, padded to the same count."""

    centroids: Tensor  # [sessions, centroids, width]
    padding: Tensor  # [sessions, centroids]: infinite for a padded centroid, and otherwise 0

    @classmethod
    def from_centroids(cls, centroids: Sequence[Tensor], device: torch.device) -> Self:
        """Stack `centroids`, each [centroids, width]."""
        padding = [torch.zeros(len(rows)) for rows in centroids]
        return cls(
            pad_sequence([rows.float() for rows in centroids], batch_first=True).to(device),
            pad_sequence(padding, batch_first=True, padding_value=torch.inf).to(device),
        )


class Router:
    """An immutable search over the centroids of several sessions, which never leaves `device`.

    A session is identified by its index in `centroid_sets`.
    """

    def __init__(self, centroid_sets: Sequence[CentroidSet], device: torch.device) -> None:
        centroids = [centroid_set.centroids for centroid_set in centroid_sets]
        self.stacked_centroids = StackedCentroids.from_centroids(centroids, device)

    def compute_distances(self, features: Tensor) -> Tensor:
        """Map `features` [images, width] to their L1 distances, [images, sessions, centroids]."""
        centroids, padding = self.stacked_centroids
        return torch.cdist(features, centroids.flatten(0, 1), p=1).view(-1, *padding.shape) + padding

    def find_routes(self, features: Tensor, forced_indices: Tensor) -> Routes:
        """Route each row of `features` [images, width]. A tie goes to the lower index.

        An image whose entry in `forced_indices` is not `NOT_FORCED` goes to that session, with no neighbors.
        """
        distances = self.compute_distances(features).amin(2)  # [images, sessions]
        all_indices = torch.arange(distances.shape[1], device=features.device)
        is_allowed = (forced_indices[:, None] == NOT_FORCED) | (forced_indices[:, None] == all_indices)
        distances, session_indices = _select_smallest(
            distances.where(is_allowed, torch.inf), 1 + MAX_NEIGHBORS
        )
        nearest = distances[:, :1]
        relative_excess = (distances - nearest) / nearest.clamp_min(1e-9)
        weights = (1 - relative_excess / NEIGHBOR_DISTANCE_MARGIN).clamp_min(0).square()
        return Routes(session_indices, weights, nearest[:, 0])


def _select_smallest(rows: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    """Return the smallest values of each row in order, and their indices, which repeat among infinite values.

    Unlike `topk`, this resolves ties by index. Unlike `sort`, it ranks NaN before the excluded sessions.
    """
    minima = [rows.min(1, keepdim=True)]
    for _ in range(1, min(max_count, rows.shape[1])):
        rows = rows.scatter(1, minima[-1][1], torch.inf)
        minima.append(rows.min(1, keepdim=True))
    values, indices = zip(*minima, strict=True)
    return torch.cat(values, dim=1), torch.cat(indices, dim=1)
