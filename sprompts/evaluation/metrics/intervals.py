"""95% confidence intervals that cover both the sampling of test images and the variance between seeds."""

import math
from collections.abc import Sequence

import numpy as np

from sprompts.evaluation.results import Interval

Z_SCORE = 1.959964
"""The 97.5th percentile of the standard normal distribution."""


def compute_mean_by_seed(values_by_domain: Sequence[np.ndarray]) -> np.ndarray:
    """Average each domain's values [seeds, images] over images and then over domains. Returns [seeds]."""
    return np.mean([values.mean(1) for values in values_by_domain], axis=0)


def compute_accuracy_interval(correct_by_domain: Sequence[np.ndarray]) -> Interval:
    """Return the Wilson interval of the mean accuracy over domains, widened by the variance between seeds.

    `correct_by_domain` has a boolean array [seeds, images] for each domain.

    >>> [round(bound, 4) for bound in compute_accuracy_interval([np.arange(100)[None] < 90])]
    [0.8256, 0.9448]
    """
    accuracy_by_seed = compute_mean_by_seed(correct_by_domain)
    accuracy = float(accuracy_by_seed.mean())
    sample_size = _compute_effective_sample_size(correct_by_domain)
    denominator = 1 + Z_SCORE**2 / sample_size
    center = (accuracy + Z_SCORE**2 / (2 * sample_size)) / denominator
    variance = accuracy * (1 - accuracy) / sample_size + Z_SCORE**2 / (4 * sample_size**2)
    half_width = Z_SCORE * math.sqrt(variance) / denominator
    seed_margin = _compute_seed_margin(accuracy_by_seed)
    lower_margin = math.hypot(accuracy - center + half_width, seed_margin)
    upper_margin = math.hypot(center + half_width - accuracy, seed_margin)
    return max(0.0, accuracy - lower_margin), min(1.0, accuracy + upper_margin)


def compute_paired_difference(
    first_correct: Sequence[np.ndarray], second_correct: Sequence[np.ndarray]
) -> tuple[float, Interval]:
    """Return the first method's mean accuracy minus the second's, and the interval of that difference.

    Each argument has a boolean array [seeds, images] for each domain. The comparison is paired: an image
    on which both methods are correct, or both incorrect, adds no variance.
    """
    differences = [
        first.astype(float) - second for first, second in zip(first_correct, second_correct, strict=True)
    ]
    domain_count = len(differences)
    domain_variances = []
    for domain_differences in differences:
        image_count = domain_differences.shape[1]
        # Half a discordant pair in each direction keeps the variance above 0 (Agresti and Min).
        correction = 1 / (domain_count * image_count)
        domain_variances.append((domain_differences.mean(0).var() + correction) / image_count)
    variance = sum(domain_variances) / domain_count**2
    difference_by_seed = compute_mean_by_seed(differences)
    difference = float(difference_by_seed.mean())
    margin = math.hypot(Z_SCORE * math.sqrt(variance), _compute_seed_margin(difference_by_seed))
    return difference, (max(-1.0, difference - margin), min(1.0, difference + margin))


def _compute_effective_sample_size(correct_by_domain: Sequence[np.ndarray]) -> float:
    """Return the size of a single domain whose accuracy would vary as much as the mean over these domains."""
    image_counts = np.array([correct.shape[1] for correct in correct_by_domain])
    accuracies = np.array([correct.mean() for correct in correct_by_domain])
    # Two added successes and two added failures keep each accuracy strictly between 0 and 1.
    smoothed = (accuracies * image_counts + 2) / (image_counts + 4)
    mean_variance = np.mean(smoothed * (1 - smoothed) / image_counts)
    return float(len(correct_by_domain) * smoothed.mean() * (1 - smoothed.mean()) / mean_variance)


def _compute_seed_margin(value_by_seed: np.ndarray) -> float:
    """Return the half-width of Student's t interval over the seeds, or 0 for a single seed."""
    seed_count = len(value_by_seed)
    if seed_count < 2:
        return 0.0
    from scipy.special import stdtrit

    return float(stdtrit(seed_count - 1, 0.975) * value_by_seed.std(ddof=1) / math.sqrt(seed_count))
