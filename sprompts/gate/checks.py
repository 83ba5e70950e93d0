"""The gate's checks. Each `check_` function returns a reason to reject the candidate session, or None."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from sprompts.core.gate_decision import ClassCounts, ClassHistory, GateDecision, GateMetrics, ValidationRow
from sprompts.core.prediction import ANOMALY_LABEL
from sprompts.gate.evidence import (
    GateEvidence,
    OverlappingSession,
    compute_active_recalls,
    compute_balanced_accuracy,
    compute_candidate_recalls,
    extend_class_history,
    group_by_label,
    select_active_rows,
    select_held_out_rows,
)
from sprompts.gate.statistics import (
    compute_chance_bayes_factor,
    compute_effective_sample_size,
    compute_fisher_p_value,
    compute_mcnemar_p_value,
)

MIN_HELD_OUT_IMAGES = 16
MIN_EFFECTIVE_SIZE = 7
"""Below either minimum, the held-out images are too few to show that a session performs at chance."""

MAX_CHANCE_BAYES_FACTOR = 2
"""A small batch is rejected only if its results are this many times more likely under random guessing."""
STRICT_EFFECTIVE_SIZE = 30
"""Above this effective size the threshold is below 1, so the results must favor a useful classifier.

The threshold depends on the number of images, and the evidence on the number of groups. Many copies of a few
images therefore make the check stricter, and do not help to pass it.
"""
MIN_CHANCE_BAYES_FACTOR = 0.02
SIGNIFICANT_BAYES_FACTOR = 0.02
MIN_IMBALANCED_IMAGES = 100
RARE_CLASS_ALPHA = 0.05
"""A batch of MIN_IMBALANCED_IMAGES whose rare classes give it a small effective size must detect those
classes at this significance level."""

MIN_ACCURACY_DROP = 0.1
MIN_CLASS_RECALL_DROP = 0.5
REGRESSION_ALPHA = 0.001
GROUP_REGRESSION_ALPHA = 0.05
"""A regression must also reach this level with one observation for each group. It is lenient because the
groups that are found in an easy domain can be large, and a class that is lost there must be detected."""
RELIABLE_CLASS_SCORE = 0.6
"""A session predicts a class reliably if its recall (or, in `check_regression`, precision) reaches this."""

MIN_CONFLICT_COUNT = 3
"""Counts groups of related images, not images."""
CONFLICT_ALPHA = 0.01
MIN_CONFUSED_FRACTION = 0.35
"""A fraction of one label's images. It is below 0.5, because one label may have been put on two classes."""

MAX_UNSUPPORTED_FRACTION = 0.25
"""Limits the fraction of another domain's requests that the candidate would receive and has no class for."""


class _Confusion(NamedTuple):
    """The class that a session predicts for many images that have another label."""

    predicted_label: str
    image_count: int
    observation_count: int
    p_value: float
    """The probability of so few correct predictions, given the session's earlier recall of the label."""


def evaluate_gate(evidence: GateEvidence, *, manual: bool = False) -> GateDecision:
    """Run the checks in order. With `manual`, a session that passes them is held for approval."""
    rows = evidence.rows
    overlap_reasons = (check_overlap(session, rows) for session in evidence.overlapping_sessions)
    compared_rows = rows
    if evidence.has_normal_class and not evidence.inherits_normal_class:
        # A normal class has false alarms by design, which are no regression from a session without one.
        compared_rows = [row for row in rows if row.candidate_label != ANOMALY_LABEL]
    rejection_reason = (
        check_label_conflict(rows, evidence.parent_history, rows, "the domain's session")
        or check_above_chance(rows, evidence.class_count, has_normal_class=evidence.has_normal_class)
        or check_regression(compared_rows)
        or next(filter(None, overlap_reasons), None)
    )
    metrics = _compute_metrics(evidence)
    if rejection_reason:
        return GateDecision("rejected", rejection_reason, metrics)
    if manual:
        return GateDecision("held", "it passed the gate, and activation is manual", metrics)
    return GateDecision("passed", None, metrics)


def check_above_chance(
    rows: Sequence[ValidationRow], class_count: int, *, has_normal_class: bool = False
) -> str | None:
    """Reject a candidate whose balanced accuracy on the held-out rows is explained by random guessing.

    `class_count` is the candidate's, and sets the chance level if the held-out rows have only one class.
    A session with a normal class detects outliers without other labels, so it needs many to be rejected.
    """
    rows = select_held_out_rows(rows)
    effective_size = _compute_effective_size(rows)
    if len(rows) < MIN_HELD_OUT_IMAGES or effective_size < MIN_EFFECTIVE_SIZE:
        return None
    recalls = compute_candidate_recalls(rows)
    if has_normal_class and (len(recalls) < 2 or effective_size < STRICT_EFFECTIVE_SIZE):
        return None
    accuracy = fmean(recalls.values())
    chance_accuracy = 1 / (len(recalls) if len(recalls) > 1 else class_count)
    max_bayes_factor = min(MAX_CHANCE_BAYES_FACTOR, (STRICT_EFFECTIVE_SIZE / effective_size) ** 2)
    bayes_factor = compute_chance_bayes_factor(accuracy, _compute_independent_size(rows), chance_accuracy)
    is_above_chance = bayes_factor < max(MIN_CHANCE_BAYES_FACTOR, max_bayes_factor)
    is_imbalanced = len(rows) >= MIN_IMBALANCED_IMAGES and effective_size < STRICT_EFFECTIVE_SIZE
    if is_above_chance and (not is_imbalanced or _detects_rare_classes(rows)):
        return None
    worst_label = min(recalls, key=recalls.__getitem__)
    group_count = len(_list_group_sizes(rows))
    grouping = f" in {group_count:,} groups of related ones" if group_count < len(rows) else ""
    return (
        f"it is no better than chance: balanced accuracy {accuracy:.0%} on {len(rows):,} held-out images"
        f"{grouping}, where guessing gets {chance_accuracy:.0%}, "
        f"and recall {recalls[worst_label]:.0%} for {worst_label!r}"
    )


def is_significantly_above_chance(rows: Sequence[ValidationRow]) -> bool:
    """Return whether the held-out rows have several classes and are strong evidence against guessing."""
    rows = select_held_out_rows(rows)
    recalls = compute_candidate_recalls(rows)
    if len(recalls) < 2:
        return False
    bayes_factor = compute_chance_bayes_factor(
        accuracy=fmean(recalls.values()),
        sample_size=_compute_independent_size(rows),
        chance_accuracy=1 / len(recalls),
    )
    return bayes_factor < SIGNIFICANT_BAYES_FACTOR


def check_regression(rows: Sequence[ValidationRow]) -> str | None:
    """Reject a candidate that is significantly worse than the active sessions, overall or on one class."""
    rows = select_active_rows(select_held_out_rows(rows))
    if len(rows) < MIN_HELD_OUT_IMAGES:
        return None
    candidate_recalls = compute_candidate_recalls(rows)
    active_recalls = compute_active_recalls(rows)
    candidate_accuracy = fmean(candidate_recalls.values())
    active_accuracy = fmean(active_recalls.values())
    if active_accuracy - candidate_accuracy >= MIN_ACCURACY_DROP and _is_significantly_worse(rows):
        return (
            f"it is clearly worse than the active sessions: balanced accuracy {candidate_accuracy:.0%} "
            f"against {active_accuracy:.0%} on {len(rows):,} held-out images"
        )
    for label, class_rows in group_by_label(rows).items():
        candidate_recall = candidate_recalls[label]
        if active_recalls[label] - candidate_recall < MIN_CLASS_RECALL_DROP:
            continue
        is_significant = _is_significantly_worse(class_rows, test_count=len(candidate_recalls))
        # Predicting one class for every image also gives perfect recall, so precision is required too.
        active_precision = fmean(row.label == label for row in rows if row.active_label == label)
        if is_significant and active_precision >= RELIABLE_CLASS_SCORE:
            return (
                f"it is clearly worse than the active sessions: recall {candidate_recall:.0%} "
                f"against {active_recalls[label]:.0%} for {label!r}"
            )
    return None


def check_label_conflict(
    session_rows: Sequence[ValidationRow],
    session_history: ClassHistory,
    candidate_rows: Sequence[ValidationRow],
    session_description: str,
) -> str | None:
    """Reject a batch whose labels contradict an active session on a class that it predicted reliably.

    A new kind of image of class A is also misclassified, say as B. That is no conflict if the session agrees
    with the batch's labels on B, and the candidate recognizes A. Nor is `anomaly`, with which the session
    says that it does not know the image.

    Args:
        session_rows: Rows with the active session's predictions as `active_label`.
        session_history: The active session's held-out results.
        candidate_rows: All rows of the candidate.
        session_description: How the reason refers to the active session.
    """
    groups = group_by_label(
        row
        for row in select_active_rows(session_rows)
        if row.active_label != ANOMALY_LABEL or ANOMALY_LABEL in session_history
    )
    candidate_recalls = compute_candidate_recalls(select_held_out_rows(candidate_rows))
    confusions = {
        label: confusion
        for label, class_rows in groups.items()
        if (confusion := _find_confusion(class_rows, session_history))
    }
    for label, confusion in confusions.items():
        predicted_label = confusion.predicted_label
        conflict_count = confusion.observation_count
        p_value = confusion.p_value
        if other_confusion := confusions.get(predicted_label):
            confused_fraction = confusion.image_count / len(groups[label])
            other_confused_fraction = other_confusion.image_count / len(groups[predicted_label])
            if max(confused_fraction, other_confused_fraction) <= 0.5:
                continue  # The two classes have become harder to distinguish.
            conflict_count += other_confusion.observation_count
            p_value *= other_confusion.p_value
        elif predicted_label in groups and candidate_recalls.get(label, 0) > 0.5:
            continue  # A new kind of image, which the candidate has learned.
        if conflict_count >= MIN_CONFLICT_COUNT and p_value * len(groups) < CONFLICT_ALPHA:
            return (
                f"its labels contradict {session_description}, which predicted {label!r} reliably and "
                f"classifies {confusion.image_count:,} of {len(groups[label]):,} images with that label "
                f"as {predicted_label!r}"
            )
    return None


def check_overlap(session: OverlappingSession, candidate_rows: Sequence[ValidationRow]) -> str | None:
    """Reject a candidate that would receive another domain's requests and predict different labels for them.

    Overlap alone is harmless if the predictions stay the same.
    """
    overlap = f"it would take about {session.overlap_fraction:.0%} of the requests of {session.domain!r}"
    missing_count = len(session.missing_classes)
    if session.overlap_fraction * missing_count / session.class_count >= MAX_UNSUPPORTED_FRACTION:
        remainder = f" and {missing_count - 1:,} more" if missing_count > 1 else ""
        return f"{overlap}, and lacks that domain's class {session.missing_classes[0]!r}{remainder}"
    conflict = check_label_conflict(
        session.rows, session.class_history, candidate_rows, "that domain's session"
    )
    return f"{overlap}, and {conflict}" if conflict else None


def _compute_effective_size(rows: Sequence[ValidationRow]) -> float:
    return compute_effective_sample_size(Counter(row.label for row in rows).values())


def _compute_independent_size(rows: Sequence[ValidationRow]) -> float:
    """Return the effective size if the rows of one group and label count as one observation (Kish)."""
    class_sizes = [
        len(class_rows) ** 2 / sum(size**2 for size in _list_group_sizes(class_rows))
        for class_rows in group_by_label(rows).values()
    ]
    return compute_effective_sample_size(class_sizes)


def _list_group_keys(rows: Sequence[ValidationRow]) -> list[Hashable]:
    """Return a key for each of `rows`, which is equal only for the rows of one group."""
    return [(index,) if row.group is None else row.group for index, row in enumerate(rows)]


def _list_group_sizes(rows: Sequence[ValidationRow]) -> list[int]:
    return list(Counter(_list_group_keys(rows)).values())


def _count_observations(
    rows: Sequence[ValidationRow], predicate: Callable[[ValidationRow], bool] = lambda row: True
) -> int:
    """Return the number of groups in `rows`, each weighted by its fraction that satisfies `predicate`."""
    keys = _list_group_keys(rows)
    sizes = Counter(keys)
    return round(sum(1 / sizes[key] for key, row in zip(keys, rows, strict=True) if predicate(row)))


def _is_significantly_worse(rows: Sequence[ValidationRow], test_count: int = 1) -> bool:
    """Return whether the candidate's loss of balanced accuracy is significant among `test_count` tests."""
    class_counts = Counter(row.label for row in rows)
    differences = [
        ((row.candidate_label == row.label) - (row.active_label == row.label)) / class_counts[row.label]
        for row in rows
    ]
    group_differences: dict[Hashable, float] = defaultdict(float)
    for key, difference in zip(_list_group_keys(rows), differences, strict=True):
        group_differences[key] += difference
    return (
        compute_mcnemar_p_value(differences) * test_count < REGRESSION_ALPHA
        and compute_mcnemar_p_value(group_differences.values()) * test_count < GROUP_REGRESSION_ALPHA
    )


def _detects_rare_classes(rows: Sequence[ValidationRow]) -> bool:
    """Return whether false positives alone are unlikely to flag this many groups of the rare classes."""
    [(majority_label, _)] = Counter(row.label for row in rows).most_common(1)
    majority_rows = [row for row in rows if row.label == majority_label]
    rare_rows = [row for row in rows if row.label != majority_label]

    def is_unflagged(row: ValidationRow) -> bool:
        return row.candidate_label == majority_label

    # With few groups, not even a result without errors is significant.
    if all(map(is_unflagged, majority_rows)) and not any(map(is_unflagged, rare_rows)):
        return True
    p_value = compute_fisher_p_value(
        successes=_count_observations(rare_rows, is_unflagged),
        trials=_count_observations(rare_rows),
        baseline_successes=_count_observations(majority_rows, is_unflagged),
        baseline_trials=_count_observations(majority_rows),
    )
    return p_value < RARE_CLASS_ALPHA


def _find_confusion(class_rows: Sequence[ValidationRow], history: ClassHistory) -> _Confusion | None:
    """Return the most common wrong prediction for one label's rows, if it is frequent and unexpected."""
    label = class_rows[0].label
    prediction_counts = Counter(str(row.active_label) for row in class_rows)
    del prediction_counts[label]
    baseline = history.get(label, ClassCounts(correct=0, total=1))
    if not prediction_counts or baseline.correct < RELIABLE_CLASS_SCORE * baseline.total:
        return None
    [(predicted_label, image_count)] = prediction_counts.most_common(1)
    if image_count < MIN_CONFUSED_FRACTION * len(class_rows):
        return None
    p_value = compute_fisher_p_value(
        successes=_count_observations(class_rows, lambda row: row.active_label == label),
        trials=_count_observations(class_rows),
        baseline_successes=baseline.correct,
        baseline_trials=baseline.total,
    )
    observation_count = _count_observations(class_rows, lambda row: row.active_label == predicted_label)
    return _Confusion(predicted_label, image_count, observation_count, p_value)


def _compute_metrics(evidence: GateEvidence) -> GateMetrics:
    rows = select_held_out_rows(evidence.rows)
    candidate_recalls = compute_candidate_recalls(rows)
    active_recalls = compute_active_recalls(select_active_rows(rows))
    overlap_fractions = {
        session.domain: session.overlap_fraction for session in evidence.overlapping_sessions
    }
    return GateMetrics(
        held_out_count=len(rows),
        balanced_accuracy=compute_balanced_accuracy(candidate_recalls),
        active_balanced_accuracy=compute_balanced_accuracy(active_recalls),
        recall=candidate_recalls,
        active_recall=active_recalls or None,
        overlap_fractions=overlap_fractions or None,
        class_history=extend_class_history(evidence.parent_history, rows),
    )
