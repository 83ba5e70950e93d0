"""The router of the `neighbours=K` ablation."""

import torch

from sprompts.evaluation.runners.routing_ablations import KnnVoteRouter
from sprompts.routing.clustering import CentroidSet
from sprompts.routing.router import NOT_FORCED


def create_centroid_set(*positions):
    return CentroidSet(
        centroids=torch.tensor(positions)[:, None],
        member_counts=torch.ones(len(positions)),
        radius=torch.ones(1),
    )


def test_knn_majority_overrides_nearest_centroid():
    centroid_sets = [create_centroid_set(1.0, 9.0), create_centroid_set(2.0, 3.0)]
    session_ids = []
    for neighbor_count in (1, 2, 3, 4, 50):
        router = KnnVoteRouter(centroid_sets, torch.device("cpu"), neighbor_count)
        routes = router.find_routes(torch.zeros(1, 1), torch.tensor([NOT_FORCED]))
        session_ids.append(int(routes.session_indices[0, 0]))
    assert session_ids == [0, 0, 1, 0, 0]
