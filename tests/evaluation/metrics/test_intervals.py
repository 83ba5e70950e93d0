"""The coverage of the confidence intervals, by simulation."""

import numpy as np
import pytest

from sprompts.evaluation.metrics.intervals import compute_accuracy_interval, compute_paired_difference

IMAGE_COUNTS = (200, 40)
DOMAIN_ACCURACIES = (0.9, 0.7)
MEAN_ACCURACY = 0.8
TRUE_GAP = 0.1


def simulate_correct(difficulties_by_domain, gap, seed_noise):
    """Return [seeds, images] for each domain. A prediction is correct below a difficulty threshold."""
    return [
        difficulties < accuracy - gap + seed_noise
        for difficulties, accuracy in zip(difficulties_by_domain, DOMAIN_ACCURACIES, strict=True)
    ]


@pytest.mark.parametrize("seed_count", [1, 3])
def test_interval_coverage_is_close_to_95_percent(seed_count):
    generator = np.random.default_rng(0)
    covered = []
    for _ in range(400):
        difficulties = [generator.random(image_count) for image_count in IMAGE_COUNTS]
        seed_noise = generator.normal(0, 0.03 * (seed_count > 1), (2, seed_count, 1))
        better = simulate_correct(difficulties, 0, seed_noise[0])
        worse = simulate_correct(difficulties, TRUE_GAP, seed_noise[1])
        accuracy_lower, accuracy_upper = compute_accuracy_interval(better)
        _, (gap_lower, gap_upper) = compute_paired_difference(better, worse)
        covered.append(
            (accuracy_lower <= MEAN_ACCURACY <= accuracy_upper, gap_lower <= TRUE_GAP <= gap_upper)
        )
    coverages = np.mean(covered, axis=0)
    assert 0.92 <= min(coverages) <= max(coverages) <= 0.995
