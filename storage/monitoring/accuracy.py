"""Each session's labeled predictions, and the rolling metrics and drift state that are computed from them.

The caller computes these between `load_accuracy_input` and `store_accuracy`, without holding a lock.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, delete, select, update

from sprompts.monitors.drift import AccuracyDecline, DriftState
from sprompts.monitors.rolling import RollingMetrics
from sprompts.storage.bulk import build_in_clause, fetch_rows, upsert_rows
from sprompts.storage.monitoring.join import LabelUpdate
from sprompts.storage.monitoring.live_metrics import get_session_domain
from sprompts.storage.monitoring.normal_classes import load_normal_classes
from sprompts.storage.monitoring.transaction import open_monitoring_transaction
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry
from sprompts.storage.schema import labeled_predictions, session_metrics, sessions

MAX_LABELED_PREDICTIONS = 4_000
"""For each session. Older ones are deleted after they have been evaluated."""


class LabeledPrediction(NamedTuple):
    """A prediction with feedback. These tuples sort in the order in which the predictions were made."""

    sent_ms: int
    prediction_id: int
    true_label: str
    label: str


@dataclass(frozen=True)
class AccuracyInput:
    """What the evaluation of one stale session reads."""

    session_id: int
    classes: Sequence[str]
    normal_class: str | None
    labeled_predictions: Sequence[LabeledPrediction]
    """Oldest first."""
    drift_state: DriftState
    stale_since: float
    """The version of `drift_state`: `store_accuracy` always changes it, and further feedback does not."""
    updated_at: float
    """When a prediction or feedback was last stored for the session."""


@dataclass(frozen=True)
class AccuracyUpdate:
    """The result of evaluating an AccuracyInput."""

    rolling_metrics: RollingMetrics | None
    """None if no prediction has feedback."""
    drift_state: DriftState
    new_declines: Sequence[AccuracyDecline]


class DriftEvent(NamedTuple):
    domain: str | None
    """None for zero-shot predictions."""
    decline: AccuracyDecline


def store_labeled_predictions(db: Connection, label_updates: Sequence[LabelUpdate]) -> None:
    """Insert the labeled predictions, or correct or remove their true labels. Needs the monitoring lock."""
    latest_rows = {row.id: row for _, row in label_updates}.values()
    upsert_rows(
        db,
        labeled_predictions,
        ("prediction_id", "session_id", "sent_ms", "label", "true_label"),
        [
            (row.id, row.session_id, row.sent_ms, row.label, row.true_label)
            for row in latest_rows
            if row.true_label is not None
        ],
        conflict_columns=["prediction_id"],
    )
    if unlabeled_ids := [row.id for row in latest_rows if row.true_label is None]:
        _delete_labeled_predictions(db, unlabeled_ids)


def find_stale_session(registry: Registry) -> int | None:
    """Return the id of the session whose feedback has waited longest for evaluation, if there is one."""
    query = (
        select(session_metrics.c.session_id)
        .where(session_metrics.c.stale_since.is_not(None))
        .order_by(session_metrics.c.stale_since)
        .limit(1)
    )
    with registry.read() as db:
        return db.scalar(query)


def load_accuracy_input(registry: Registry, session_id: int) -> AccuracyInput | None:
    """Return the input for evaluating the session, or None if it is no longer stale."""
    query = select(*session_metrics.c["stale_since", "updated_at", "drift_state"]).where(
        session_metrics.c.session_id == session_id, session_metrics.c.stale_since.is_not(None)
    )
    with registry.read() as db:
        row = db.execute(query).first()
        if row is None:
            return None
        return AccuracyInput(
            session_id=session_id,
            classes=db.scalar(select(sessions.c.classes).where(sessions.c.id == session_id)) or (),
            normal_class=load_normal_classes(db, [session_id]).get(session_id),
            labeled_predictions=_load_labeled_predictions(db, session_id),
            drift_state=DriftState.from_json(row.drift_state),
            stale_since=row.stale_since,
            updated_at=row.updated_at,
        )


def store_accuracy(registry: Registry, source: AccuracyInput, result: AccuracyUpdate) -> list[DriftEvent]:
    """Store the `result` of evaluating `source`. Returns the `drift.detected` events added to the outbox.

    Nothing is written if another daemon has evaluated the session since `source` was loaded, or if it has
    been deleted. If feedback has arrived since then, the result is stored and the session stays stale.
    """
    session_id = source.session_id
    is_session = session_metrics.c.session_id == session_id
    with open_monitoring_transaction(registry) as db:
        row = db.execute(select(*session_metrics.c["stale_since", "updated_at"]).where(is_session)).first()
        if row is None or row.stale_since != source.stale_since:
            return []
        # Predictions also change `updated_at`, and a corrected label may change no count: compare the rows.
        has_new_feedback = (
            row.updated_at != source.updated_at
            and _load_labeled_predictions(db, session_id) != source.labeled_predictions
        )
        statement = update(session_metrics).values(
            stale_since=time.time() if has_new_feedback else None,
            rolling_metrics=result.rolling_metrics.summary_to_json() if result.rolling_metrics else None,
            class_metrics=result.rolling_metrics.detail_to_json() if result.rolling_metrics else None,
            drift_state=result.drift_state.to_json(),
        )
        db.execute(statement.where(is_session))
        if expired := source.labeled_predictions[:-MAX_LABELED_PREDICTIONS]:
            _delete_labeled_predictions(db, [prediction.prediction_id for prediction in expired])
        events = [DriftEvent(get_session_domain(db, session_id), decline) for decline in result.new_declines]
        for domain, decline in events:
            # In an event, zero-shot predictions have the session null instead of 0.
            fields = {"session": session_id or None, "domain": domain, **decline.to_event_fields()}
            add_event(db, "drift.detected", **fields)
        return events


def _delete_labeled_predictions(db: Connection, prediction_ids: Sequence[int]) -> None:
    has_id = build_in_clause(db, labeled_predictions.c.prediction_id, prediction_ids)
    db.execute(delete(labeled_predictions).where(has_id))


def _load_labeled_predictions(db: Connection, session_id: int) -> list[LabeledPrediction]:
    columns = labeled_predictions.c["sent_ms", "prediction_id", "true_label", "label"]
    query = select(*columns).where(labeled_predictions.c.session_id == session_id)
    return list(map(LabeledPrediction._make, sorted(fetch_rows(db, query))))
