"""Estimates, from centroids alone, the fraction of a session's requests that a new session would receive."""

from collections.abc import Callable

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from sprompts.core import tensor_keys
from sprompts.core.session import Session
from sprompts.errors import CorruptSessionError
from sprompts.hardware.openmp import release_openmp_threads
from sprompts.routing.clustering import CentroidSet

# These constants were fitted to CLIP's features. Their unit is the existing session's radius.
HALF_OVERLAP_DISTANCE = 0.28
"""The distance between two centroids at which half of the existing centroid's images are rerouted."""
SMALL_CLUSTER_CORRECTION = 0.9
"""Divided by the existing centroid's member count, and added to `HALF_OVERLAP_DISTANCE`."""
OVERLAP_STANDARD_DEVIATION = 0.12
"""The scale of the normal CDF by which the rerouted fraction falls with distance."""


@release_openmp_threads()
def estimate_overlap(existing: CentroidSet, new: CentroidSet) -> float:
    """Return the estimated fraction of `existing`'s images that are nearer to a centroid of `new`."""
    distances = torch.cdist(existing.centroids.float(), new.centroids.float(), p=1).amin(1) / existing.radius
    midpoints = HALF_OVERLAP_DISTANCE + SMALL_CLUSTER_CORRECTION / existing.member_counts
    rerouted_fractions = torch.special.ndtr((midpoints - distances) / OVERLAP_STANDARD_DEVIATION)
    return float(rerouted_fractions @ existing.member_counts.float() / existing.member_counts.sum())


def create_overlap_estimator(new_session: Session) -> Callable[[int, Session], float]:
    """Return a function from an existing session's id and that session to its overlap with `new_session`.

    The function compares the centroids at the existing session's routing resolution. It raises
    `CorruptSessionError` if that session cannot be read.
    """
    new_tensors = load(new_session.tensors)

    def estimate_session_overlap(session_id: int, session: Session) -> float:
        try:
            tensors = load(session.tensors)
            max_resolution = max(tensor_keys.list_routing_resolutions(tensors))
            keys = tensor_keys.get_routing_keys(
                min(session.details.require_serving().resolution, max_resolution)
            )
            existing = CentroidSet.from_tensors(tensors, keys)
            return estimate_overlap(existing, CentroidSet.from_tensors(new_tensors, keys))
        except (SafetensorError, LookupError, RuntimeError, ValueError) as error:
            raise CorruptSessionError(session_id, repr(error)) from None

    return estimate_session_overlap
