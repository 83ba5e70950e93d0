"""Detects a persistent rise in the fraction of `novel` predictions. It needs no labels.

A CUSUM test accumulates the log-likelihood ratio of a raised fraction against the baseline fraction. Each
session has one. A joint test over all sessions detects a new domain whose images are spread among them.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import log, sqrt
from typing import Any, NamedTuple, Self

BLOCK_SIZE = 16
MAX_SCORE_PER_BLOCK = 3.5
"""Predictions are scored in blocks, and each block's score is capped so that a burst raises no alarm."""
ALARM_THRESHOLD = 13.0
MAX_SCORE = 2 * ALARM_THRESHOLD

INITIAL_FRACTION = 0.12
SMALL_SESSION_INITIAL_FRACTION = 0.18
"""The initial estimate of the novel fraction is higher below SMALL_SESSION_SAMPLES training images."""
SMALL_SESSION_SAMPLES = 100
INITIAL_WEIGHT = 30
MAX_WEIGHT = 5_000
"""The estimate counts as at most this many predictions, so that it keeps adapting."""
MIN_BASELINE_FRACTION = 0.05
MAX_BASELINE_FRACTION = 0.22

ALARM_SUPPRESSION_PREDICTIONS = 2_000
"""Further alarms within this many predictions of the same revision are attributed to the same new domain,
and not reported."""
UNKNOWN_REVISION = -1
RECENT_BLOCKS = 4
"""The time constant of the moving average `recent_novel_fraction`, in blocks."""


class NoveltyAlarm(NamedTuple):
    session_id: int
    novel_fraction: float
    baseline_fraction: float
    prediction_count: int
    """The number of predictions that `novel_fraction` is computed from."""

    def to_event_fields(self) -> dict[str, float]:
        """Return its fields of a `novelty.detected` event."""
        return {
            "session": self.session_id,
            "share": self.novel_fraction,
            "usual": self.baseline_fraction,
            "answers": self.prediction_count,
        }


@dataclass
class CusumState:
    """The score of one CUSUM test, and the counts of its incomplete block."""

    score: float = 0.0
    block_count: int = 0
    block_novel_count: int = 0
    block_expected_novel_count: float = 0.0

    def add_prediction(self, novel: bool, baseline_fraction: float) -> bool:
        """Add a prediction to the block. Return True if the block is then full, and must be scored."""
        self.block_count += 1
        self.block_novel_count += novel
        self.block_expected_novel_count += baseline_fraction
        return self.block_count == BLOCK_SIZE

    def score_block(self) -> None:
        """Add the block's log-likelihood ratio to `score`, and start an empty block."""
        baseline_fraction = self.block_expected_novel_count / self.block_count
        raised_fraction = 1.6 * baseline_fraction + 0.07
        familiar_count = self.block_count - self.block_novel_count
        novel_term = self.block_novel_count * log(raised_fraction / baseline_fraction)
        familiar_term = familiar_count * log((1 - raised_fraction) / (1 - baseline_fraction))
        block_score = min(novel_term + familiar_term, MAX_SCORE_PER_BLOCK)
        self.score = min(max(0.0, self.score + block_score), MAX_SCORE)
        self.block_count = 0
        self.block_novel_count = 0
        self.block_expected_novel_count = 0.0

    def to_json(self) -> dict[str, Any]:
        return {
            "score": self.score,
            "count": self.block_count,
            "novel": self.block_novel_count,
            "expected": self.block_expected_novel_count,
        }


@dataclass
class SessionNoveltyState(CusumState):
    """The test of one session, and the estimate of its normal novel fraction."""

    alarmed: bool = False
    recent_novel_fraction: float | None = None
    """A moving average over recent blocks, or None before the first block is complete."""
    estimated_fraction: float = 0.0
    baseline_fraction: float = 0.0
    """An upper confidence bound of `estimated_fraction`, which the test compares with."""
    estimate_weight: int = INITIAL_WEIGHT
    pending_count: int = 0
    """Predictions since `score` was last 0. They update the estimate if it returns to 0 with no alarm."""
    pending_novel_count: int = 0
    suppressed_revision: int | None = None
    """The revision in which the current alarm was raised, if it was not reported."""

    @classmethod
    def create(cls, sample_count: int) -> Self:
        """Return the initial state of a session that was trained on `sample_count` images."""
        fraction = (
            INITIAL_FRACTION if sample_count >= SMALL_SESSION_SAMPLES else SMALL_SESSION_INITIAL_FRACTION
        )
        return cls(
            estimated_fraction=fraction, baseline_fraction=_compute_upper_bound(fraction, INITIAL_WEIGHT)
        )

    def score_block(self) -> None:
        block_fraction = self.block_novel_count / self.block_count
        if self.recent_novel_fraction is None:
            self.recent_novel_fraction = block_fraction
        else:
            self.recent_novel_fraction += (block_fraction - self.recent_novel_fraction) / RECENT_BLOCKS
        self.pending_count += self.block_count
        self.pending_novel_count += self.block_novel_count
        super().score_block()
        if self.score == 0:
            if not self.alarmed:
                self._update_estimate()
            self.restart_test()

    def restart_test(self) -> None:
        """Clear the score and the alarm, and keep the estimate."""
        self.score = 0.0
        self.alarmed = False
        self.suppressed_revision = None
        self.pending_count = 0
        self.pending_novel_count = 0

    def _update_estimate(self) -> None:
        total_count = self.estimate_weight + self.pending_count
        novel_count = self.estimated_fraction * self.estimate_weight + self.pending_novel_count
        self.estimated_fraction = novel_count / total_count
        self.baseline_fraction = _compute_upper_bound(self.estimated_fraction, total_count)
        self.estimate_weight = min(total_count, MAX_WEIGHT)

    def to_json(self) -> dict[str, Any]:
        return {
            **super().to_json(),
            "alarmed": self.alarmed,
            "share": self.recent_novel_fraction,
            "learned": self.estimated_fraction,
            "usual": self.baseline_fraction,
            "weight": self.estimate_weight,
            "doubted": self.pending_count,
            "doubted_novel": self.pending_novel_count,
            "suppressed_revision": self.suppressed_revision,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            **_parse_cusum_fields(data),
            alarmed=data["alarmed"],
            recent_novel_fraction=data["share"],
            estimated_fraction=data["learned"],
            baseline_fraction=data["usual"],
            estimate_weight=data["weight"],
            pending_count=data["doubted"],
            pending_novel_count=data["doubted_novel"],
            # In a state without this key, an alarm may not have been reported.
            suppressed_revision=data.get(
                "suppressed_revision", UNKNOWN_REVISION if data["alarmed"] else None
            ),
        )


@dataclass
class JointNoveltyState(CusumState):
    """The test over the predictions of all sessions that are not alarmed."""

    suppression_countdown: int = 0
    """The number of further predictions during which an alarm is not reported."""
    suppression_revision: int = UNKNOWN_REVISION
    """The revision to which `suppression_countdown` applies."""

    def to_json(self) -> dict[str, Any]:
        return {
            **super().to_json(),
            "quiet": self.suppression_countdown,
            "revision": self.suppression_revision,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | None) -> Self:
        """Parse a stored state. None or an empty object gives the initial state."""
        if not data:
            return cls()
        return cls(
            **_parse_cusum_fields(data),
            suppression_countdown=data["quiet"],
            suppression_revision=data.get("revision", UNKNOWN_REVISION),
        )


@dataclass
class NoveltyDetector:
    """Runs the tests. The caller stores `session_states` and `joint_state` between uses.

    >>> detector = NoveltyDetector({7: SessionNoveltyState.create(sample_count=500)})
    >>> [count for count in range(1, 500) if detector.update(7, novel=True)]
    [64]
    """

    session_states: dict[int, SessionNoveltyState]
    """By session id. Only the sessions that are passed to `update` are required."""
    joint_state: JointNoveltyState = field(default_factory=JointNoveltyState)
    revision: int = 0
    """The current revision. A new revision may have learned the new domain, so it ends the suppression."""
    inactive_session_ids: Collection[int] = ()
    """The sessions that are not in `revision`. An alarm from their late predictions suppresses no other."""

    def __post_init__(self) -> None:
        if self.joint_state.suppression_revision != self.revision:
            self.joint_state.suppression_countdown = 0
        for state in self.session_states.values():
            if state.suppressed_revision not in (None, self.revision):
                state.restart_test()  # If the novel images continue, the next alarm is reported.

    def update(self, session_id: int, novel: bool) -> NoveltyAlarm | None:
        """Process one prediction, and return the alarm that it raises, if any."""
        state = self.session_states[session_id]
        joint_state = self.joint_state
        was_alarmed = state.alarmed
        alarmed_session_id = None
        if joint_state.suppression_countdown > 0:
            joint_state.suppression_countdown -= 1
        if state.add_prediction(novel, state.baseline_fraction):
            state.score_block()
            if was_alarmed and not state.alarmed:
                joint_state.suppression_countdown = 0
            if not was_alarmed and state.score >= ALARM_THRESHOLD:
                alarmed_session_id = session_id
        if not was_alarmed and joint_state.add_prediction(novel, state.baseline_fraction):
            joint_state.score_block()
            if joint_state.score >= ALARM_THRESHOLD:
                alarmed_session_id = self._find_highest_scoring_session()
        return None if alarmed_session_id is None else self._set_alarm(alarmed_session_id)

    def _find_highest_scoring_session(self) -> int:
        """Return the id of the session, among those not alarmed, that a joint alarm is attributed to."""
        ranks = {
            session_id: (state.score, state.block_novel_count)
            for session_id, state in self.session_states.items()
            if not state.alarmed
        }
        return max(ranks, key=ranks.__getitem__)

    def _set_alarm(self, session_id: int) -> NoveltyAlarm | None:
        """Mark the session as alarmed. Return the alarm unless it is suppressed."""
        is_suppressed = self.joint_state.suppression_countdown > 0
        state = self.session_states[session_id]
        state.alarmed = True
        state.score = MAX_SCORE
        is_active = session_id not in self.inactive_session_ids
        countdown = ALARM_SUPPRESSION_PREDICTIONS if is_active else self.joint_state.suppression_countdown
        self.joint_state = JointNoveltyState(
            suppression_countdown=countdown, suppression_revision=self.revision
        )
        if is_suppressed:
            state.suppressed_revision = self.revision
            return None
        prediction_count = state.pending_count + state.block_count
        novel_count = state.pending_novel_count + state.block_novel_count
        return NoveltyAlarm(
            session_id=session_id,
            novel_fraction=novel_count / max(1, prediction_count),
            baseline_fraction=state.estimated_fraction,
            prediction_count=prediction_count,
        )


def _compute_upper_bound(fraction: float, prediction_count: int) -> float:
    """Return `fraction` plus one standard error, clamped to the allowed range of baselines."""
    standard_error = sqrt(fraction * (1 - fraction) / prediction_count)
    return min(max(fraction + standard_error, MIN_BASELINE_FRACTION), MAX_BASELINE_FRACTION)


def _parse_cusum_fields(data: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "score": data["score"],
        "block_count": data["count"],
        "block_novel_count": data["novel"],
        "block_expected_novel_count": data["expected"],
    }
