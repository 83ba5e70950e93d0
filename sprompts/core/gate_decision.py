"""The gate's input rows, its decision, and the decision's mapping to the stored `details["gate"]` object.

Training produces the rows and storage records the decision, so these types are not in the `gate` package.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

GateOutcome = Literal["passed", "held", "rejected"]


class ValidationRow(NamedTuple):
    """The predictions for one image of a batch. Class names use the candidate session's spelling."""

    sample_index: int
    label: str
    candidate_label: str | None
    """Predicted by a fit of the candidate that excluded this image, or None if there was no such fit."""
    active_label: str | None = None
    """Predicted by the active sessions, or None if they did not classify this image."""
    group: int | None = None
    """Rows with the same group show the same thing, and so are not independent. None is a group of one."""


class ClassCounts(NamedTuple):
    """How many held-out images of one class were predicted correctly, and how many were evaluated."""

    correct: int
    total: int


ClassHistory = Mapping[str, ClassCounts]
"""The counts of each class, summed over a session's batch and the batches of all its ancestors."""


@dataclass(frozen=True)
class GateMetrics:
    """What the gate measured on a candidate's held-out images. Recalls are keyed by class name."""

    held_out_count: int
    balanced_accuracy: float | None
    active_balanced_accuracy: float | None
    """None, like `active_recall`, if the active sessions classified no held-out image."""
    recall: Mapping[str, float]
    active_recall: Mapping[str, float] | None
    overlap_fractions: Mapping[str, float] | None
    """By domain, the estimated fraction of its requests that would be routed to the candidate."""
    class_history: ClassHistory

    def to_json(self) -> dict[str, Any]:
        return {
            "held_out_images": self.held_out_count,
            "balanced_accuracy": self.balanced_accuracy,
            "balanced_accuracy_in_service": self.active_balanced_accuracy,
            "recall": self.recall,
            "recall_in_service": self.active_recall,
            "takes": self.overlap_fractions,
            "record": {label: [correct, total] for label, (correct, total) in self.class_history.items()},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            held_out_count=data["held_out_images"],
            balanced_accuracy=data["balanced_accuracy"],
            active_balanced_accuracy=data["balanced_accuracy_in_service"],
            recall=data["recall"],
            active_recall=data["recall_in_service"],
            overlap_fractions=data["takes"],
            class_history={label: ClassCounts(*counts) for label, counts in data["record"].items()},
        )


@dataclass(frozen=True)
class GateDecision:
    """Whether a candidate session is activated ("passed"), waits for approval ("held") or is rejected."""

    outcome: GateOutcome
    reason: str | None = None
    """Why the session is held or rejected."""
    metrics: GateMetrics | None = None


@dataclass(frozen=True)
class GateState:
    """The decision that is stored with a session."""

    decision: GateDecision
    fresh: bool
    """Whether training ignored the domain's active session. If so, approval needs no active parent."""

    def to_json(self) -> dict[str, Any]:
        metrics = self.decision.metrics
        return {
            **(metrics.to_json() if metrics else {}),
            "verdict": self.decision.outcome,
            "reason": self.decision.reason,
            "fresh": self.fresh,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        metrics = GateMetrics.from_json(data) if "record" in data else None
        return cls(GateDecision(data["verdict"], data["reason"], metrics), fresh=data["fresh"])
