"""A session's accuracy, precision, recall and confusion matrix over its latest feedback, with river.

river takes about a second to import, so it is imported on first use.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from sprompts.core.names import get_name_key
from sprompts.monitors.correctness import is_correct_label

WINDOW_SIZE = 1_000


class ClassMetrics(NamedTuple):
    label: str
    precision: float | None
    """None if the class was never predicted."""
    recall: float | None
    """None if the class was never the true label."""
    labeled_count: int
    """How often the class was the true label."""


class ConfusionCell(NamedTuple):
    true_label: str
    predicted_label: str
    prediction_count: int


@dataclass(frozen=True)
class RollingMetrics:
    """The metrics of one window. `precision` and `recall` are means over the classes that have one."""

    window_size: int
    accuracy: float
    precision: float
    recall: float
    classes: tuple[ClassMetrics, ...]
    confusion: tuple[ConfusionCell, ...]
    """The nonzero cells of the confusion matrix."""

    def summary_to_json(self) -> dict[str, Any]:
        return {
            "window": self.window_size,
            "accuracy": self.accuracy,
            "precision": self.precision,
            "recall": self.recall,
        }

    def detail_to_json(self) -> dict[str, Any]:
        classes = [
            {
                "label": metrics.label,
                "precision": metrics.precision,
                "recall": metrics.recall,
                "judged": metrics.labeled_count,
            }
            for metrics in self.classes
        ]
        confusion = [
            {"truth": cell.true_label, "label": cell.predicted_label, "count": cell.prediction_count}
            for cell in self.confusion
        ]
        return {"classes": classes, "confusion": confusion}


def compute_rolling_metrics(
    label_pairs: Sequence[tuple[str, str]], classes: Sequence[str] = (), normal_class: str | None = None
) -> RollingMetrics:
    """Compute the metrics of the last `WINDOW_SIZE` pairs.

    >>> compute_rolling_metrics([("OK", "ok"), ("dent", "ok")]).summary_to_json()
    {'window': 2, 'accuracy': 0.5, 'precision': 0.5, 'recall': 0.5}

    Args:
        label_pairs: At least one (true label, predicted label) pair, oldest first.
        classes: The session's class names, whose spellings are used in the result.
        normal_class: The session's normal class. The label `anomaly` is correct for every other class.
    """
    from river import metrics

    pair_counts = Counter(label_pairs[-WINDOW_SIZE:])
    predicted_labels = [predicted_label for _, predicted_label in pair_counts]
    spellings = {get_name_key(name): name for name in (*predicted_labels, *classes)}
    cell_counts: Counter[tuple[str, str]] = Counter()
    # A correct `anomaly` counts toward the recall of the true class, and toward the precision of `anomaly`.
    recall_matrix = metrics.ConfusionMatrix()
    precision_matrix = metrics.ConfusionMatrix()
    for (true_label, predicted_label), count in pair_counts.items():
        true_name = spellings.setdefault(get_name_key(true_label), true_label)
        predicted_name = spellings[get_name_key(predicted_label)]
        is_correct = is_correct_label(true_name, predicted_name, normal_class)
        cell_counts[true_name, predicted_name] += count
        recall_matrix.update(true_name, true_name if is_correct else predicted_name, count)
        precision_matrix.update(predicted_name if is_correct else true_name, predicted_name, count)
    class_metrics = tuple(
        ClassMetrics(
            label=label,
            precision=metrics.Precision(precision_matrix, label).get()
            if precision_matrix.sum_col[label]
            else None,
            recall=metrics.Recall(recall_matrix, label).get() if recall_matrix.sum_row[label] else None,
            labeled_count=int(recall_matrix.sum_row[label]),
        )
        for label in sorted({name for cell in cell_counts for name in cell})
    )
    confusion = tuple(ConfusionCell(*cell, count) for cell, count in sorted(cell_counts.items()))
    return RollingMetrics(
        window_size=pair_counts.total(),
        accuracy=metrics.Accuracy(recall_matrix).get(),
        precision=fmean(entry.precision for entry in class_metrics if entry.precision is not None),
        recall=fmean(entry.recall for entry in class_metrics if entry.recall is not None),
        classes=class_metrics,
        confusion=confusion,
    )
