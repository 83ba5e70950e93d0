"""The input of the gate's checks, and the per-class metrics that are computed from it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from sprompts.core.gate_decision import ClassCounts, ClassHistory, ValidationRow


class OverlappingSession(NamedTuple):
    """Another domain's active session, some of whose requests would be routed to the candidate."""

    domain: str
    overlap_fraction: float
    """The estimated fraction of its requests that would be routed to the candidate."""
    missing_classes: Sequence[str]
    """Its classes that the candidate lacks. `anomaly` is a class of a session with a normal class."""
    class_count: int
    class_history: ClassHistory
    rows: Sequence[ValidationRow]
    """A subset of the candidate's batch, with this session's predictions as `active_label`."""


class GateEvidence(NamedTuple):
    """Everything that the gate knows about a candidate session."""

    class_count: int
    rows: Sequence[ValidationRow]
    parent_history: ClassHistory
    overlapping_sessions: Sequence[OverlappingSession] = ()
    has_normal_class: bool = False
    inherits_normal_class: bool = False
    """Whether the parent has the same normal class, so that both sessions have false alarms."""


def group_by_label(rows: Iterable[ValidationRow]) -> dict[str, list[ValidationRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.label].append(row)
    return dict(groups)


def select_held_out_rows(rows: Iterable[ValidationRow]) -> list[ValidationRow]:
    """Return the rows that have a prediction from the candidate."""
    return [row for row in rows if row.candidate_label is not None]


def select_active_rows(rows: Iterable[ValidationRow]) -> list[ValidationRow]:
    """Return the rows that have a prediction from the active sessions."""
    return [row for row in rows if row.active_label is not None]


def compute_candidate_recalls(rows: Iterable[ValidationRow]) -> dict[str, float]:
    return {
        label: fmean(row.candidate_label == label for row in class_rows)
        for label, class_rows in group_by_label(rows).items()
    }


def compute_active_recalls(rows: Iterable[ValidationRow]) -> dict[str, float]:
    return {
        label: fmean(row.active_label == label for row in class_rows)
        for label, class_rows in group_by_label(rows).items()
    }


def compute_balanced_accuracy(recalls: Mapping[str, float]) -> float | None:
    """Return the mean of the per-class `recalls`, or None if there are none."""
    return fmean(recalls.values()) if recalls else None


def extend_class_history(history: ClassHistory, rows: Sequence[ValidationRow]) -> ClassHistory:
    """Return `history` plus the candidate's results on the held-out `rows`.

    >>> rows = [ValidationRow(0, "ok", "ok"), ValidationRow(1, "bad", "ok"), ValidationRow(2, "rare", None)]
    >>> extend_class_history({"ok": ClassCounts(9, 10)}, rows)
    {'ok': ClassCounts(correct=10, total=11), 'bad': ClassCounts(correct=0, total=1)}
    """
    correct_counts = Counter({label: counts.correct for label, counts in history.items()})
    total_counts = Counter({label: counts.total for label, counts in history.items()})
    correct_counts.update(row.label for row in rows if row.candidate_label == row.label)
    total_counts.update(row.label for row in select_held_out_rows(rows))
    return {label: ClassCounts(correct_counts[label], total) for label, total in total_counts.items()}
