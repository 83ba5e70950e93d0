"""Scores predictions against the ground truth: accuracy, precision, routing and calibration."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from sprompts.evaluation.evaluation_set import NO_INDEX, DomainSlice, EvaluationSet

CALIBRATION_BIN_COUNT = 10


class PredictionScorer:
    """Scores one prediction per seed and test image.

    Args:
        evaluation_set: The ground truth.
        predictions: For each seed, the predicted class indices [images].
        session_ids: For each seed, the sessions [images] that made them, or None without routing.

    Attributes:
        correct: Whether each prediction is correct, [seeds, images].
        scored_domains: The learned domains that have test images or, if there are none, the unseen ones.
    """

    def __init__(
        self,
        evaluation_set: EvaluationSet,
        predictions: Sequence[np.ndarray],
        session_ids: Sequence[np.ndarray | None] = (None,),
    ) -> None:
        self._evaluation_set = evaluation_set
        self._predictions = np.stack(predictions)
        self._session_ids = None if session_ids[0] is None else np.array(session_ids)
        self.correct = evaluation_set.mark_correct(self._predictions)
        domains = evaluation_set.domain_slices
        self.learned_domains = [domain for domain in domains if domain.session_id != NO_INDEX]
        self.unseen_domains = [domain for domain in domains if domain.session_id == NO_INDEX]
        self.scored_domains = self.learned_domains or self.unseen_domains

    def get_correct_by_domain(self, domains: Sequence[DomainSlice]) -> list[np.ndarray]:
        """Return the columns of `correct` for each of `domains`."""
        return [self.correct[:, domain.rows.start : domain.rows.stop] for domain in domains]

    def compute_accuracy(self, domains: Sequence[DomainSlice]) -> float:
        """Return the unweighted mean of the accuracies of `domains`."""
        return fmean(correct.mean() for correct in self.get_correct_by_domain(domains))

    def compute_optional_accuracy(self, domains: Sequence[DomainSlice]) -> float | None:
        """Like `compute_accuracy`, but return None if `domains` is empty or has no predictions."""
        if not domains or self._predictions[0, domains[0].rows.start] == NO_INDEX:
            return None
        return self.compute_accuracy(domains)

    def compute_precision(self, domain: DomainSlice) -> float:
        """Return the macro precision over the classes of `domain`. A class never predicted counts as 0.

        A class that is recognized only as `anomaly` has the precision of that label.
        """
        labels = self._evaluation_set.labels[domain.rows]
        class_count = len(self._evaluation_set.classes)
        precision_by_seed = []
        for predictions, correct in zip(
            self._predictions[:, domain.rows], self.correct[:, domain.rows], strict=True
        ):
            true_positive_counts = np.bincount(predictions[correct], minlength=class_count)
            predicted_counts = np.bincount(predictions, minlength=class_count)
            class_precisions = true_positive_counts / predicted_counts.clip(1)
            is_unnamed = correct & (predicted_counts[labels] == 0)
            class_precisions[labels[is_unnamed]] = class_precisions[predictions[is_unnamed]]
            precision_by_seed.append(class_precisions[np.unique(labels)].mean())
        return fmean(precision_by_seed)

    def compute_routing_accuracy(self, domains: Sequence[DomainSlice]) -> float | None:
        """Return the fraction of images routed to their domain's session, ignoring unseen `domains`."""
        rows = concatenate_rows([domain for domain in domains if domain.session_id != NO_INDEX])
        if self._session_ids is None or not rows:
            return None
        return float((self._session_ids[:, rows] == self._evaluation_set.session_ids[rows]).mean())

    def compute_routing_confusion(self) -> list[list[float]] | None:
        """Return, for each tested domain, the fraction of its images routed to each session."""
        if self._session_ids is None:
            return None
        session_count = len(self._evaluation_set.learned_domains)
        confusion = []
        for domain in self._evaluation_set.domain_slices:
            session_ids = self._session_ids[:, domain.rows].ravel()
            confusion.append((np.bincount(session_ids, minlength=session_count) / len(session_ids)).tolist())
        return confusion


def compute_calibration_error(confidences: np.ndarray, correct: np.ndarray) -> float:
    """Return the expected calibration error over `CALIBRATION_BIN_COUNT` bins of equal width.

    >>> compute_calibration_error(np.full(4, 0.75), np.array([True, True, False, False]))
    0.25
    """
    bins = (confidences * CALIBRATION_BIN_COUNT).astype(int).clip(0, CALIBRATION_BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, confidences - correct)).sum() / len(correct))


def concatenate_rows(domains: Sequence[DomainSlice]) -> list[int]:
    return [row for domain in domains for row in domain.rows]
