"""Finds the samples that show the same thing, such as a burst or one part, which no split may separate."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_CLUSTERED_ROWS = 2000
"""Clustering is quadratic, so it takes this many images at a time. Others join a group that they match."""
MAX_RELATIVE_DISTANCE = 0.7
"""Clusters merge while their mean distance is below this multiple of their distance to unrelated images."""
OTHER_LABEL_NEIGHBOR_COUNT = 3
UNRELATED_DISTANCE_QUANTILE = 0.3
"""An image's distance to unrelated images is that to its nearest ones with another label, but at most this
quantile of all its distances, since other labels may be rare or easy to tell apart."""
MIN_SPLIT_CLASS_COUNT = 5
"""A found group has at most half of a class with this many images, which leaves some of it to train on."""


def find_groups(
    features: Tensor,
    labels: Tensor,
    group_names: Sequence[str | None] = (),
    required_indices: Sequence[int] | None = None,
) -> Tensor:
    """Return a group index for each sample. Groups are found without regard to which label they have.

    Args:
        features: Routing features [images, width] on the CPU.
        labels: The class index of each image.
        group_names: The given group of each image, or empty. An image without one joins that of a related
            image, or else a found group.
        required_indices: The images whose groups must be complete, or None for all. Other images may each
            get a group of their own, which keeps the time linear.
    """
    sample_count = len(labels)
    if group_names and None not in group_names:
        clusters = list(range(sample_count))
    else:
        clusters = _find_clusters(features, labels, required_indices).tolist()
    groups_by_name: dict[str, int] = {}
    groups_by_cluster: dict[int, int] = {}
    given_groups = {}
    for index, name in enumerate(group_names):
        if name is not None:
            given_groups[index] = groups_by_name.setdefault(name, sample_count + index)
            groups_by_cluster.setdefault(clusters[index], given_groups[index])
    groups = [
        given_groups.get(index, groups_by_cluster.get(cluster, cluster))
        for index, cluster in enumerate(clusters)
    ]
    return torch.tensor(groups).unique(return_inverse=True)[1]


def _find_clusters(features: Tensor, labels: Tensor, required_indices: Sequence[int] | None) -> Tensor:
    """Return for each image the index of one image of its cluster."""
    indices = torch.arange(len(labels))
    is_required = torch.isin(indices, indices if required_indices is None else torch.tensor(required_indices))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = torch.cat([order[is_required[order]], order[~is_required[order]]])
    center = features.float().mean(0)
    groups = torch.full((len(labels),), -1)
    while (groups[is_required] < 0).any():
        remaining = order[groups[order] < 0]
        clustered, others = remaining[:MAX_CLUSTERED_ROWS], remaining[MAX_CLUSTERED_ROWS:]
        points = F.normalize(features[clustered] - center)
        distances = (1 - points @ points.T).clamp_min(0)
        scales = _estimate_unrelated_distances(distances, labels[clustered])
        clusters = _cluster_points(distances / (scales[:, None] * scales).sqrt(), labels[clustered])
        groups[clustered] = clustered[clusters]
        for chunk in others.split(MAX_CLUSTERED_ROWS) if len(others) else ():
            chunk_distances = (1 - F.normalize(features[chunk] - center) @ points.T) / scales
            nearest_distances, nearest_indices = chunk_distances.min(1)
            is_related = nearest_distances < MAX_RELATIVE_DISTANCE
            groups[chunk[is_related]] = groups[clustered[nearest_indices[is_related]]]
    return groups.where(groups >= 0, indices)


def _estimate_unrelated_distances(distances: Tensor, labels: Tensor) -> Tensor:
    other_label_distances = distances.where(labels[:, None] != labels, torch.inf)
    neighbor_count = min(OTHER_LABEL_NEIGHBOR_COUNT, len(labels))
    neighbor_distances = other_label_distances.topk(neighbor_count, largest=False).values.mean(1)
    upper_bounds = distances.kthvalue(1 + int(UNRELATED_DISTANCE_QUANTILE * len(labels))).values
    return torch.minimum(neighbor_distances, upper_bounds).clamp_min(1e-3)


def _cluster_points(relative_distances: Tensor, labels: Tensor) -> Tensor:
    """Cluster by average linkage, and return for each point the index of one point of its cluster."""
    from scipy.cluster.hierarchy import linkage  # Predicting does not need it.

    point_count = len(labels)
    clusters = torch.arange(point_count)
    if point_count < 2:
        return clusters
    label_list = labels.tolist()
    max_counts = {
        label: count if count < MIN_SPLIT_CLASS_COUNT else (count + 1) // 2
        for label, count in Counter(label_list).items()
    }
    rows, columns = torch.triu_indices(point_count, point_count, offset=1)
    merges = linkage(relative_distances[rows, columns].double().numpy(), method="average")
    members = {index: [index] for index in range(point_count)}
    for cluster_id, (first, second, distance, _) in enumerate(merges.tolist(), start=point_count):
        if distance >= MAX_RELATIVE_DISTANCE:
            break
        if first in members and second in members:
            merged = members[int(first)] + members[int(second)]
            label_counts = Counter(label_list[index] for index in merged)
            if all(count <= max_counts[label] for label, count in label_counts.items()):
                del members[int(first)], members[int(second)]
                members[cluster_id] = merged
    for indices in members.values():
        clusters[indices] = indices[0]
    return clusters
