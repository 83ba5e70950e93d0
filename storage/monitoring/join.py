"""Joins predictions and feedback by request id, whichever is consumed first.

A `key` is the hash of a request id. The functions that write need the monitoring lock.
"""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Connection, delete, select, update

from sprompts.monitors.correctness import is_correct_label
from sprompts.protocol.predictions import PredictionSummary
from sprompts.storage.bulk import build_in_clause, fetch_rows, upsert_rows
from sprompts.storage.monitoring.clock import MonitorClock
from sprompts.storage.schema import monitor_state, pending_feedback, predictions

DUPLICATE_DISTANCE_TOLERANCE = 0.01
"""Relative. A redelivered request gets the same routing distance, apart from rounding."""
MAX_FEEDBACK_HISTORY = 16
"""How many feedback messages are kept for one request id."""

_PREDICTION_COLUMNS = (
    "id",
    "key",
    "stored_at",
    "sent_ms",
    "session_id",
    "label",
    "distance",
    "true_label",
    "feedback_sent_ms",
    "superseded_feedback",
)
_FEEDBACK_COLUMNS = ("key", "sent_ms", "label", "superseded_feedback")

type TimedPrediction = tuple[int, PredictionSummary]
"""A prediction after its Kafka timestamp in milliseconds."""
type FeedbackHistory = Sequence[tuple[int, str]]
"""The timestamps in milliseconds and the labels of the feedback for one key, oldest first.

The last one applies. The others are kept because a prediction that is not consumed yet may separate them.
"""


class PredictionRow(NamedTuple):
    """A row of `predictions`, in the order of _PREDICTION_COLUMNS."""

    id: int
    key: int
    stored_at: int
    sent_ms: int
    session_id: int
    label: str
    distance: float
    true_label: str | None = None
    feedback_sent_ms: int | None = None
    superseded_feedback: FeedbackHistory | None = None

    @property
    def feedback_history(self) -> FeedbackHistory:
        if self.true_label is None:
            return []
        return [*(self.superseded_feedback or ()), (self.feedback_sent_ms or 0, self.true_label)]

    def is_correct(self, normal_class: str | None) -> bool:
        return self.true_label is not None and is_correct_label(self.true_label, self.label, normal_class)


class FeedbackRow(NamedTuple):
    """One feedback message."""

    key: int
    sent_ms: int
    label: str


class LabelUpdate(NamedTuple):
    """The row of a prediction before and after its true label was set or removed."""

    before: PredictionRow
    after: PredictionRow


class NewPredictions(NamedTuple):
    """The result of `remove_duplicates`."""

    predictions: list[TimedPrediction]
    reused_keys: set[int]
    """The keys of `predictions` that an earlier, different prediction has too."""


def get_last_prediction_id(db: Connection) -> int:
    """Return the highest id ever assigned in `predictions`. It grows with every stored prediction."""
    return db.execute(select(monitor_state.c.last_prediction_id)).scalar_one()


def remove_duplicates(db: Connection, candidates: Sequence[TimedPrediction]) -> NewPredictions:
    """Drop each candidate that repeats the latest stored or preceding prediction of its key. Read-only."""
    stored_rows = _load_predictions(db, [prediction.key for _, prediction in candidates])
    latest_by_key = {
        key: PredictionSummary(key, row.session_id, row.label, row.distance, novel=False)
        for key, row in stored_rows.items()
    }
    new_predictions = []
    reused_keys = set()
    for candidate in candidates:
        prediction = candidate[1]
        if previous := latest_by_key.get(prediction.key):
            if _is_duplicate(prediction, previous):
                continue
            reused_keys.add(prediction.key)
        latest_by_key[prediction.key] = prediction
        new_predictions.append(candidate)
    return NewPredictions(new_predictions, reused_keys)


def insert_predictions(db: Connection, new: NewPredictions, clock: MonitorClock) -> list[LabelUpdate]:
    """Store the predictions, and return the label updates from feedback that was consumed before them.

    If a request id is reused, the feedback that was sent after the new prediction moves to it.
    """
    # Read under the lock: feedback may have labeled these rows since `remove_duplicates` read them.
    rows_by_key = _load_predictions(db, new.reused_keys) if new.reused_keys else {}
    pending_by_key = _load_pending_feedback(db, [prediction.key for _, prediction in new.predictions])
    prediction_id = get_last_prediction_id(db)
    now = int(clock.now)
    min_timestamp_ms = clock.min_timestamp_ms
    label_updates = []
    for timestamp_ms, (key, session_id, label, distance, _) in new.predictions:
        sent_ms = max(timestamp_ms, min_timestamp_ms)
        if replaced_row := rows_by_key.get(key):
            earlier_history, history = _split_history(replaced_row.feedback_history, sent_ms)
            if history:
                label_updates.append(_apply_feedback(replaced_row, earlier_history))
        else:
            history = pending_by_key.get(key, ())
        prediction_id += 1
        row = PredictionRow(prediction_id, key, now, sent_ms, session_id, label, distance)
        if history:
            label_updates.append(_apply_feedback(row, history))
            row = label_updates[-1].after
        rows_by_key[key] = row
    upsert_rows(db, predictions, _PREDICTION_COLUMNS, list(rows_by_key.values()), conflict_columns=["key"])
    db.execute(update(monitor_state).values(last_prediction_id=prediction_id))
    if pending_by_key:
        is_joined = build_in_clause(db, pending_feedback.c.key, pending_by_key)
        db.execute(delete(pending_feedback).where(is_joined))
    return label_updates


def insert_feedback(
    db: Connection, feedback_rows: Sequence[FeedbackRow], clock: MonitorClock
) -> list[LabelUpdate]:
    """Label the stored predictions, and keep the other feedback pending. Returns the label updates.

    Of several messages for one key, the one with the latest timestamp wins, whatever their partitions.
    """
    messages_by_key: dict[int, list[tuple[int, str]]] = {}
    for key, sent_ms, label in feedback_rows:
        messages_by_key.setdefault(key, []).append((max(sent_ms, clock.min_timestamp_ms), label))
    predictions_by_key = _load_predictions(db, messages_by_key)
    pending_by_key = _load_pending_feedback(db, messages_by_key)
    feedback_id = db.execute(select(monitor_state.c.last_feedback_id)).scalar_one()
    now = int(clock.now)
    pending_rows = []
    label_updates = []
    for key, messages in messages_by_key.items():
        if prediction := predictions_by_key.get(key):
            history = _merge_history(prediction.feedback_history, messages)
            label_updates.append(_apply_feedback(prediction, history))
        else:
            history = _merge_history(pending_by_key.get(key, ()), messages)
            feedback_id += 1
            pending_rows.append((feedback_id, now, key, *history[-1], history[:-1] or None))
    labeled_rows = [label_update.after for label_update in label_updates]
    upsert_rows(db, predictions, _PREDICTION_COLUMNS, labeled_rows, conflict_columns=["key"])
    pending_columns = ("id", "stored_at", *_FEEDBACK_COLUMNS)
    upsert_rows(db, pending_feedback, pending_columns, pending_rows, conflict_columns=["key"])
    db.execute(update(monitor_state).values(last_feedback_id=feedback_id))
    return label_updates


def _is_duplicate(prediction: PredictionSummary, previous: PredictionSummary) -> bool:
    tolerance = DUPLICATE_DISTANCE_TOLERANCE * abs(previous.distance)
    return (
        abs(prediction.distance - previous.distance) <= tolerance
        and prediction.session == previous.session
        and prediction.label == previous.label
    )


def _merge_history(history: FeedbackHistory, messages: FeedbackHistory) -> FeedbackHistory:
    return sorted([*history, *messages], key=itemgetter(0))[-MAX_FEEDBACK_HISTORY:]


def _split_history(history: FeedbackHistory, sent_ms: int) -> tuple[FeedbackHistory, FeedbackHistory]:
    """Return the feedback that was sent until `sent_ms`, and the feedback that was sent after it."""
    index = bisect_right(history, sent_ms, key=itemgetter(0))
    return history[:index], history[index:]


def _apply_feedback(row: PredictionRow, history: FeedbackHistory) -> LabelUpdate:
    """Replace the feedback of `row` with `history`, which may be empty."""
    sent_ms, label = history[-1] if history else (None, None)
    after = row._replace(true_label=label, feedback_sent_ms=sent_ms, superseded_feedback=history[:-1] or None)
    return LabelUpdate(row, after)


def _load_predictions(db: Connection, keys: Collection[int]) -> dict[int, PredictionRow]:
    query = select(*predictions.c[_PREDICTION_COLUMNS]).where(build_in_clause(db, predictions.c.key, keys))
    return {row.key: row for row in map(PredictionRow._make, fetch_rows(db, query))}


def _load_pending_feedback(db: Connection, keys: Collection[int]) -> dict[int, FeedbackHistory]:
    has_key = build_in_clause(db, pending_feedback.c.key, keys)
    query = select(*pending_feedback.c[_FEEDBACK_COLUMNS]).where(has_key)
    return {
        key: [*(superseded or ()), (sent_ms, label)]
        for key, sent_ms, label, superseded in fetch_rows(db, query)
    }
