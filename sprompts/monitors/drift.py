"""Detects a decline in a session's accuracy, with river's ADWIN.

Each call rebuilds the detector from the outcomes in prediction order, so that corrected or late feedback is
evaluated at the position of its prediction. river takes about a second to import, so it is imported on
first use.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Self

ADWIN_DELTA = 0.0005
ADWIN_CLOCK = 8
MIN_DECLINE_OUTCOMES = 20
"""A decline is reported once this many outcomes after the change point measure its size."""
RECOVERY_TOLERANCE = 0.02
"""A decline is detected at its lowest point, which overstates it, so it ends only this close to the previous
accuracy."""
MIN_FURTHER_DECLINE = 0.2
"""During a decline, another one is reported if it ends at least this much lower."""
MIN_RECOVERY_WINDOW = 100
MAX_RECOVERY_WINDOW = 1_000

type Position = tuple[int, int]
"""The sort key of an outcome: the timestamp of its prediction, and the prediction's row id."""


class AccuracyDecline(NamedTuple):
    previous_accuracy: float
    accuracy: float
    labeled_count: int
    """The number of outcomes that `accuracy` is computed from."""

    def to_event_fields(self) -> dict[str, float]:
        """Return its fields of a `drift.detected` event."""
        return {"before": self.previous_accuracy, "accuracy": self.accuracy, "judged": self.labeled_count}


class DriftResult(NamedTuple):
    start_index: int
    """The outcomes before this index are fully processed, and must be omitted from the next call."""
    active_decline: AccuracyDecline | None
    """The decline that has not yet ended."""
    new_declines: list[AccuracyDecline]


@dataclass(frozen=True)
class DriftState:
    """What is stored for one session between calls of `advance_drift_state`."""

    start_position: Position = (0, 0)
    """The outcomes before this position are fully processed."""
    active_decline: AccuracyDecline | None = None

    def to_json(self) -> dict[str, Any]:
        decline = self.active_decline
        return {
            "since": list(self.start_position),
            "decline": [decline.previous_accuracy, decline.accuracy, decline.labeled_count]
            if decline
            else None,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | None) -> Self:
        """Parse a stored state. None gives the initial state."""
        if not data:
            return cls()
        timestamp, prediction_id = data["since"]
        if not data["decline"]:
            return cls((timestamp, prediction_id))
        previous_accuracy, accuracy, labeled_count = data["decline"]
        return cls((timestamp, prediction_id), AccuracyDecline(previous_accuracy, accuracy, labeled_count))


def advance_drift_state(
    state: DriftState, outcomes: Sequence[tuple[Position, bool]]
) -> tuple[DriftState, list[AccuracyDecline]]:
    """Return the next state and the newly detected declines.

    `outcomes` has the position of each prediction with feedback and whether it was correct, sorted by
    position. It may include outcomes that `state` has already processed.
    """
    pending = [
        (position, is_correct) for position, is_correct in outcomes if position >= state.start_position
    ]
    result = detect_declines([is_correct for _, is_correct in pending], state.active_decline)
    start_position = pending[result.start_index][0] if result.start_index else state.start_position
    return DriftState(start_position, result.active_decline), result.new_declines


def detect_declines(correct: Sequence[bool], active_decline: AccuracyDecline | None = None) -> DriftResult:
    """Find the declines in `correct`, which says for each prediction, in order, whether it was correct.

    Until `active_decline` has ended, only a decline of another MIN_FURTHER_DECLINE is detected.

    >>> detect_declines([True] * 300 + [False] * 300).new_declines
    [AccuracyDecline(previous_accuracy=1.0, accuracy=0.0, labeled_count=20)]
    >>> detect_declines([False] * 300 + [True] * 300).new_declines
    []
    """
    start_index = 0
    new_declines: list[AccuracyDecline] = []
    while True:
        if active_decline:
            recovery_index = _find_recovery(correct[start_index:], active_decline)
            max_accuracy = active_decline.accuracy - MIN_FURTHER_DECLINE
            if detection := _find_first_decline(correct[start_index:][:recovery_index], max_accuracy):
                change_index, further_decline = detection
                start_index += change_index
                new_declines.append(further_decline)
                active_decline = further_decline._replace(previous_accuracy=active_decline.previous_accuracy)
                continue
            if recovery_index is None:
                return DriftResult(start_index, active_decline, new_declines)
            start_index += recovery_index
        detection = _find_first_decline(correct[start_index:])
        if detection is None:
            return DriftResult(start_index, None, new_declines)
        change_index, active_decline = detection
        start_index += change_index
        new_declines.append(active_decline)


def _find_first_decline(
    correct: Sequence[bool], max_accuracy: float = 1
) -> tuple[int, AccuracyDecline] | None:
    """Return the start index of the first decline to at most `max_accuracy` and that decline, or None."""
    from river.drift import ADWIN

    detector = ADWIN(ADWIN_DELTA, ADWIN_CLOCK)
    window_start = 0
    for window_end, is_correct in enumerate(correct, 1):
        detector.update(is_correct)
        if not detector.drift_detected:
            continue
        # ADWIN reports neither the position nor the direction of the change, and resets itself.
        change_index = window_start + _find_change_point(correct[window_start:window_end])
        before = correct[window_start:change_index]
        after = correct[change_index : max(window_end, change_index + MIN_DECLINE_OUTCOMES)]
        decline = AccuracyDecline(sum(before) / len(before), sum(after) / len(after), len(after))
        is_decline = decline.accuracy < decline.previous_accuracy and decline.accuracy <= max_accuracy
        if is_decline and len(after) >= MIN_DECLINE_OUTCOMES:
            return change_index, decline
        window_start = window_end
    return None


def _find_change_point(correct: Sequence[bool]) -> int:
    """Return the split index that maximizes the standardized difference between the two parts' means."""
    import numpy as np

    cumulative_sums = np.cumsum(correct)
    total_count = len(correct)
    left_counts = np.arange(1, total_count)
    deviations = cumulative_sums[:-1] - left_counts * cumulative_sums[-1] / total_count
    return 1 + int(np.argmax(deviations**2 / (left_counts * (total_count - left_counts))))


def _find_recovery(correct: Sequence[bool], decline: AccuracyDecline) -> int | None:
    """Return the middle index of the first window that has regained most of the lost accuracy, or None.

    A smaller decline needs a longer window, so that a window does not qualify by chance.
    """
    accuracy_drop = decline.previous_accuracy - decline.accuracy
    window_size = int(min(max(MIN_RECOVERY_WINDOW, 10 / accuracy_drop**2), MAX_RECOVERY_WINDOW))
    required_correct = window_size * (decline.previous_accuracy - min(accuracy_drop / 4, RECOVERY_TOLERANCE))
    cumulative_sums = [0, *accumulate(correct)]
    for window_end in range(window_size, len(cumulative_sums)):
        if cumulative_sums[window_end] - cumulative_sums[window_end - window_size] >= required_correct:
            return window_end - window_size // 2
    return None
