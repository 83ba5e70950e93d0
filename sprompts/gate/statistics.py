"""The statistical tests that the gate applies to counts of correct and incorrect predictions."""

import math
from collections.abc import Collection

MIN_USEFUL_SKILL = 0.1
"""A useful session's accuracy is at least this fraction of the way from chance to 1."""
INTEGRATION_STEPS = 200


def compute_effective_sample_size(class_counts: Collection[float]) -> float:
    """Return the size of a balanced sample that measures balanced accuracy as precisely as `class_counts`.

    >>> round(compute_effective_sample_size([50, 50])), round(compute_effective_sample_size([297, 3]))
    (100, 12)
    """
    if not class_counts:
        return 0
    return len(class_counts) ** 2 / sum(1 / count for count in class_counts)


def compute_chance_bayes_factor(accuracy: float, sample_size: float, chance_accuracy: float) -> float:
    """Return how many times more likely `accuracy` is under random guessing than under a useful classifier.

    The alternative has a uniform prior over the useful accuracies. A significance test would be unsuitable,
    because a small, correctly labeled batch cannot prove that it is better than chance.

    >>> compute_chance_bayes_factor(0.5, 100, 0.5) > 10 > 1 > compute_chance_bayes_factor(0.7, 10, 0.5)
    True
    """

    def compute_log_likelihood(true_accuracy: float) -> float:
        return sample_size * (
            accuracy * math.log(true_accuracy) + (1 - accuracy) * math.log(1 - true_accuracy)
        )

    min_accuracy = chance_accuracy + MIN_USEFUL_SKILL * (1 - chance_accuracy)
    useful_accuracies = (
        min_accuracy + (1 - min_accuracy) * (step + 0.5) / INTEGRATION_STEPS
        for step in range(INTEGRATION_STEPS)
    )
    chance_log_likelihood = compute_log_likelihood(chance_accuracy)
    likelihood_ratios = (
        math.exp(min(50, compute_log_likelihood(useful_accuracy) - chance_log_likelihood))
        for useful_accuracy in useful_accuracies
    )
    return INTEGRATION_STEPS / max(sum(likelihood_ratios), 1e-50)


def compute_fisher_p_value(
    successes: int, trials: int, baseline_successes: int, baseline_trials: int
) -> float:
    """Return the p-value of Fisher's one-sided exact test for a success rate below the baseline's.

    >>> round(1 / compute_fisher_p_value(0, 5, 5, 5))
    252
    """
    total_successes = successes + baseline_successes
    total_trials = trials + baseline_trials
    table_count = sum(
        math.comb(total_successes, count) * math.comb(total_trials - total_successes, trials - count)
        for count in range(successes + 1)
    )
    return table_count / math.comb(total_trials, trials)


def compute_mcnemar_p_value(differences: Collection[float]) -> float:
    """Return the one-sided p-value of a weighted McNemar test on paired `differences`.

    It is the probability of a sum this low, if each difference were equally likely to have either sign.

    >>> compute_mcnemar_p_value([-1] * 12) < 0.001 < compute_mcnemar_p_value([-1] * 12 + [1] * 6)
    True
    """
    standard_deviation = math.hypot(*differences)
    if not standard_deviation:
        return 1
    return math.erfc(-sum(differences) / standard_deviation / math.sqrt(2)) / 2
