"""Groups of related images, and the validation that holds them out as a whole."""

import pytest
import torch
from sklearn.linear_model import Ridge
from torch.nn import functional as F

from sprompts.core.session_details import HeadConfig
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.patch_features import PatchCentroids
from sprompts.training import grouping, patch_clustering
from sprompts.training.context import TrainingContext
from sprompts.training.grouping import find_groups
from sprompts.training.patch_clustering import PatchClustering
from sprompts.training.ridge import RidgeSolver

CPU = torch.device("cpu")


def generate_burst_features(burst_sizes, width=64, jitter=0.1):
    """Return the features, labels and burst index of each frame. The labels alternate between bursts."""
    generator = torch.Generator().manual_seed(0)
    bursts = torch.repeat_interleave(torch.tensor(burst_sizes))
    scenes = torch.randn(len(burst_sizes), width, generator=generator)
    return scenes[bursts] + jitter * torch.randn(len(bursts), width, generator=generator), bursts % 2, bursts


def assert_same_partition(actual, expected):
    assert torch.equal(actual[:, None] == actual, expected[:, None] == expected)


@pytest.mark.parametrize(
    "burst_sizes",
    [[1] * 60, [2] * 30, [5] * 40, [50] * 8, [1, 1, 2, 3, 8, 8, 20, 50] * 3],
    ids=["unrelated", "2", "5", "50", "uneven"],
)
@pytest.mark.parametrize("jitter", [0, 0.3], ids=["identical", "jittered"])
def test_each_burst_is_one_group(burst_sizes, jitter):
    features, labels, bursts = generate_burst_features(burst_sizes, width=256, jitter=jitter)
    assert_same_partition(find_groups(features, labels), bursts)


def test_bursts_are_found_in_a_single_class_and_across_labels():
    features, labels, bursts = generate_burst_features([4] * 20, width=256)
    assert_same_partition(find_groups(features, torch.zeros_like(labels)), bursts)
    labels[0] = 1
    assert_same_partition(find_groups(features, labels), bursts)


def test_given_groups_replace_the_found_ones():
    features, labels, _ = generate_burst_features([4] * 10)
    expected = torch.arange(40) % 3
    assert_same_partition(
        find_groups(features, labels, [str(group) for group in expected.tolist()]), expected
    )


def test_image_without_a_group_joins_its_burst():
    features, labels, bursts = generate_burst_features([4] * 20, width=256)
    names = [f"burst {burst}" for burst in bursts.tolist()]
    names[2:8] = [None] * 6  # Half of the first burst, and all of the second.
    assert_same_partition(find_groups(features, labels, names), bursts)


@pytest.mark.parametrize("image_count", [1, 2, 3, 40])
def test_batch_of_one_repeated_image_leaves_images_to_train_on(image_count):
    groups = find_groups(torch.ones(image_count, 8), torch.zeros(image_count, dtype=torch.long))
    assert len(groups) == image_count
    assert groups.bincount().max() <= max(4, image_count // 2)


def test_bursts_are_found_among_more_than_max_clustered_rows(monkeypatch):
    monkeypatch.setattr(grouping, "MAX_CLUSTERED_ROWS", 50)
    features, labels, bursts = generate_burst_features([3] * 100, width=512)
    assert_same_partition(find_groups(features, labels), bursts)


def test_required_images_get_their_whole_bursts_in_one_clustering(monkeypatch):
    monkeypatch.setattr(grouping, "MAX_CLUSTERED_ROWS", 50)
    features, labels, bursts = generate_burst_features([3] * 100, width=512)
    required_indices = list(range(0, 300, 15))
    groups = find_groups(features, labels, required_indices=required_indices)
    assert torch.equal(groups[required_indices, None] == groups, bursts[required_indices, None] == bursts)
    assert int((groups.bincount() > 1).sum()) <= 50


@pytest.mark.parametrize("width", [6, 80], ids=["primal", "dual"])
def test_held_out_scores_equal_a_refit_without_the_group(width):
    features, _, groups = generate_burst_features([1, 1, 2, 3, 3, 5, 7, 4, 4], width, jitter=0.5)
    labels = groups % 3
    labels[-1] = 0  # A group may have several labels.
    solver = RidgeSolver(features, labels, ClassStatistics.create_empty(3, width, CPU), None, width, groups)
    fit = solver.solve_head(HeadConfig(width, penalty=0.3, scale=1))
    inputs = features / solver.feature_scales
    targets = F.one_hot(labels) - 1 / 3
    weights = len(labels) / 3 / labels.bincount()[labels]
    for group in groups.unique():
        mask = groups != group
        expected = Ridge(0.3).fit(inputs[mask], targets[mask], weights[mask]).predict(inputs[~mask])
        torch.testing.assert_close(fit.logits[~mask], torch.tensor(expected).float(), atol=2e-3, rtol=0)


def test_class_in_a_single_group_has_no_held_out_prediction():
    features, _, groups = generate_burst_features([3, 3, 3])
    labels = (groups == 2).long()
    solver = RidgeSolver(features, labels, ClassStatistics.create_empty(2, 64, CPU), None, 64, groups)
    assert solver.valid_mask.tolist() == [True] * 6 + [False] * 3


def test_images_beyond_the_fit_rows_train_the_head_and_do_not_leak():
    features, labels, groups = generate_burst_features([6] * 60, width=128)
    context = TrainingContext(
        read_image=bytes,
        labels=labels,
        classes="ab",
        device=CPU,
        generator=torch.Generator().manual_seed(0),
        report_progress=print,
    )
    leading_features = features[context.stratified_indices[:90]]
    samples = context.collect_samples(leading_features, groups, None, lambda rows: iter([features[rows]]))
    unrelated_count = int((~torch.isin(groups, samples.groups)).sum())
    assert 0 < unrelated_count == samples.unrelated_statistics.counts.sum()
    assert samples.other_statistics.counts.sum() == 270
    fit = samples.fit_head([HeadConfig(128)])
    assert (fit.get_held_out_predictions() == samples.labels).float().mean() < 0.7
    assert (fit.head(features).argmax(1) == labels).float().mean() > 0.99


def test_held_out_patch_features_do_not_use_the_patches_of_their_group():
    patches = torch.randn(6, 2, 100, 8, generator=torch.Generator().manual_seed(0))
    patches[4:] += 10
    groups = torch.tensor([0, 1, 2, 3, 4, 4])
    clustering = PatchClustering.fit(list(patches), groups, None)
    held_out_distances = clustering.compute_held_out_features(patches, groups)[:, -1]
    fitted_distances = clustering.compute_held_out_features(patches, groups + 10)[:, -1]
    assert held_out_distances[4:].min() > fitted_distances.max() + 2
    assert held_out_distances[:4].max() < fitted_distances.max() + 0.5


def test_merged_patch_centroids_keep_the_clusters_of_an_earlier_batch(monkeypatch):
    monkeypatch.setattr(patch_clustering, "PATCH_CENTROID_COUNT", 8)
    monkeypatch.setattr(patch_clustering, "MAX_PATCH_CENTROIDS", 8)
    generator = torch.Generator().manual_seed(0)
    centers = 10 * torch.eye(6).expand(2, -1, -1)
    previous = PatchCentroids(centers, torch.full((2, 6), 50.0))
    patches = 0.1 * torch.randn(10, 2, 200, 6, generator=generator) - 10
    centroids, member_counts = PatchClustering.fit(list(patches), torch.arange(10), previous).centroids
    assert centroids.shape == (2, 8, 6)
    assert member_counts.sum(1).tolist() == [2300, 2300]
    assert torch.cdist(centers, centroids).amin(2).max() < 0.01
