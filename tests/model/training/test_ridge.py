"""Compares the closed-form head and the class statistics with direct computations."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from torch.nn import functional as F

from sprompts.core.session_details import HeadConfig
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.training.ridge import RidgeSolver, fit_head, list_head_configs

CPU = torch.device("cpu")


def generate_class_centers(class_count, width):
    return torch.randn(class_count, width, generator=torch.Generator().manual_seed(99))


def generate_blobs(class_counts, width=6, seed=0, noise=1.0):
    """Return shuffled features and labels, with one Gaussian cluster for each class."""
    centers = generate_class_centers(len(class_counts), width)
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(class_counts)).repeat_interleave(torch.tensor(class_counts))
    labels = labels[torch.randperm(len(labels), generator=generator)]
    return 3 + centers[labels] + noise * torch.randn(len(labels), width, generator=generator), labels


def create_empty_statistics(class_count, width=6):
    return ClassStatistics.create_empty(class_count, width, CPU)


def build_optimal_head(class_count, width=40, noise=2):
    """Return the optimal weights for `generate_blobs`, which perfect class names would give."""
    return generate_class_centers(class_count, width).T / noise**2


def compute_recalls(head, class_count):
    features, labels = generate_blobs([200] * class_count, 40, seed=5, noise=2)
    is_correct = head(features).argmax(1) == labels
    return is_correct.float()[labels.argsort()].view(class_count, -1).mean(1)


def test_leave_one_out_logits_equal_refitting_without_each_image():
    features, labels = generate_blobs([14, 7, 4])
    solver = RidgeSolver(features, labels, create_empty_statistics(3), None, 6)
    fit = solver.solve_head(HeadConfig(6, penalty=0.3, scale=1))
    inputs = features / solver.feature_scales
    targets = F.one_hot(labels) - 1 / 3
    weights = 25 / 3 / labels.bincount()[labels]
    expected = Ridge(0.3).fit(inputs, targets, weights).predict(inputs)
    torch.testing.assert_close(fit.head(features), torch.tensor(expected).float(), atol=5e-3, rtol=0)
    for index in range(25):
        mask = torch.arange(25) != index
        reference = Ridge(0.3).fit(inputs[mask], targets[mask], weights[mask])
        expected = reference.predict(inputs[index : index + 1])[0]
        torch.testing.assert_close(fit.logits[index], torch.tensor(expected).float(), atol=1e-3, rtol=0)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(30, 89), st.integers(0, 99))
def test_statistics_give_the_same_head_as_their_images(split_index, seed):
    features, labels = generate_blobs([30, 30, 30], seed=seed)
    later_features = features[split_index:]
    later_labels = labels[split_index:]
    configs = [HeadConfig(6)]
    statistics = create_empty_statistics(3).add_samples(features[:split_index], labels[:split_index])
    stored_statistics = ClassStatistics.deserialize(statistics.serialize(), CPU)
    expected_head = fit_head(features, labels, create_empty_statistics(3), configs, select_config=False).head
    actual_head = fit_head(later_features, later_labels, stored_statistics, configs, select_config=False).head
    torch.testing.assert_close(actual_head(features), expected_head(features), atol=0.03, rtol=0)

    incremental = statistics.add_samples(later_features, later_labels)
    direct = create_empty_statistics(3).add_samples(features, labels)
    torch.testing.assert_close(incremental.means, direct.means)
    torch.testing.assert_close(
        incremental.scatter_factor.T @ incremental.scatter_factor,
        direct.scatter_factor.T @ direct.scatter_factor,
        atol=0.01,
        rtol=0,
    )


def test_statistics_follow_an_affine_change_of_features():
    features, labels = generate_blobs([40, 40])
    later_features, _ = generate_blobs([100, 100], seed=1)
    transform = torch.eye(6) + 0.3 * torch.randn(6, 6, generator=torch.Generator().manual_seed(0))
    statistics = create_empty_statistics(2).add_samples(features, labels)
    actual = statistics.map_features(later_features, later_features @ transform + 5)
    expected = create_empty_statistics(2).add_samples(features @ transform + 5, labels)
    torch.testing.assert_close(actual.means, expected.means, atol=0.02, rtol=0)


def test_confidence_matches_accuracy_on_new_images():
    configs = list_head_configs([6], include_zero_shot=False)
    head = fit_head(*generate_blobs([150] * 4, noise=2), create_empty_statistics(4), configs).head
    features, labels = generate_blobs([1000] * 4, seed=1, noise=2)
    confidences, predictions = head(features).softmax(1).max(1)
    accuracy = (predictions == labels).float().mean()
    assert 0.4 < accuracy < 0.8
    assert abs(confidences.mean() - accuracy) < 0.04


def test_zero_shot_logits_are_used_only_if_they_lower_the_loss():
    features, labels = generate_blobs([3, 3, 3], width=40, noise=3)
    correct_head = build_optimal_head(3)
    configs = list_head_configs([40], include_zero_shot=True)
    for zero_shot_head, is_used in ((correct_head, True), (correct_head.roll(1, 1), False)):
        fit = fit_head(
            features, labels, create_empty_statistics(3, 40), configs, zero_shot_head=zero_shot_head
        )
        assert (fit.config.zero_shot_weight > 0) == is_used


def test_identical_images_in_singleton_classes_give_a_finite_head():
    configs = list_head_configs([6], include_zero_shot=False)
    head = fit_head(torch.ones(3, 6), torch.arange(3), create_empty_statistics(3), configs).head
    torch.testing.assert_close(head(torch.ones(1, 6)).softmax(1), torch.full((1, 3), 1 / 3))


def test_zero_shot_logits_are_used_when_every_class_has_one_image():
    features, labels = generate_blobs([1] * 8, 40, noise=2)
    configs = list_head_configs([40], include_zero_shot=True)
    statistics = create_empty_statistics(8, 40)
    fit = fit_head(features, labels, statistics, configs, zero_shot_head=build_optimal_head(8))
    assert fit.config.zero_shot_weight == 1
    assert not fit.valid_mask.any()


def test_added_class_with_a_meaningless_name_is_learned_and_keeps_other_recalls():
    features, labels = generate_blobs([2] * 8 + [6], 40, noise=2)
    is_parent_sample = labels < 8
    zero_shot_head = build_optimal_head(9)
    zero_shot_head[:, 8] = zero_shot_head[:, 0]
    configs = [HeadConfig(40, scale=1.5, zero_shot_weight=1, zero_shot_class_count=8)]
    empty_statistics = create_empty_statistics(8, 40)
    parent_head = fit_head(
        features[is_parent_sample],
        labels[is_parent_sample],
        empty_statistics,
        configs,
        zero_shot_head=zero_shot_head[:, :8],
        select_config=False,
    ).head
    parent_statistics = empty_statistics.add_samples(features[is_parent_sample], labels[is_parent_sample])
    child_head = fit_head(
        features[~is_parent_sample],
        labels[~is_parent_sample],
        parent_statistics.resize(9, 40),
        configs,
        zero_shot_head=zero_shot_head,
        select_config=False,
    ).head
    child_recalls = compute_recalls(child_head, 9)
    assert child_recalls[8] > 0.5
    assert child_recalls[:8].mean() > compute_recalls(parent_head, 9)[:8].mean() - 0.05
