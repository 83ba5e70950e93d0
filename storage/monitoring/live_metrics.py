"""Reads the live metrics of sessions. Zero-shot predictions have the session id 0."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, select

from sprompts.monitors.drift import DriftState
from sprompts.monitors.novelty import SessionNoveltyState
from sprompts.storage.bulk import build_in_clause, fetch_rows
from sprompts.storage.monitoring.counts import PredictionCounts
from sprompts.storage.schema import COUNT_COLUMNS, session_metrics, sessions
from sprompts.storage.timestamps import format_timestamp

_EMPTY_ROLLING_METRICS = {"window": 0, "accuracy": None, "precision": None, "recall": None}


@dataclass(frozen=True, kw_only=True)
class LiveMetrics:
    """What the predictions and feedback of one session show."""

    counts: PredictionCounts
    window_size: int
    """The number of labeled predictions behind `accuracy`, `precision` and `recall`, which are None at 0."""
    accuracy: float | None
    precision: float | None
    recall: float | None
    novel_fraction: float | None
    """Of the recent predictions. None until there are enough."""
    has_drift_alarm: bool
    has_novelty_alarm: bool
    updated_at: float
    class_metrics: Mapping[str, Any] | None = None
    """If requested: the stored JSON with the metrics of each class and the confusion matrix, for display."""

    def to_json(self) -> dict[str, Any]:
        return {
            **self.counts.to_json(),
            "window": self.window_size,
            "accuracy": self.accuracy,
            "precision": self.precision,
            "recall": self.recall,
            "novel_share": self.novel_fraction,
            "drifting": self.has_drift_alarm,
            "novelty": self.has_novelty_alarm,
            "updated": format_timestamp(self.updated_at),
            **(self.class_metrics or {}),
        }


def load_live_metrics(
    db: Connection, session_ids: Collection[int] | None = None, *, include_class_metrics: bool = False
) -> dict[int, LiveMetrics]:
    """Return the metrics of `session_ids`, or of all sessions, by id. One without predictions is omitted."""
    columns = ["session_id", *COUNT_COLUMNS, "updated_at", "novelty_state", "rolling_metrics", "drift_state"]
    if include_class_metrics:
        columns.append("class_metrics")
    query = select(*(session_metrics.c[column] for column in columns))
    if session_ids is not None:
        query = query.where(build_in_clause(db, session_metrics.c.session_id, session_ids))
    rows = [dict(zip(columns, values, strict=True)) for values in fetch_rows(db, query)]
    rows.sort(key=lambda row: row["session_id"])
    return {row["session_id"]: _parse_live_metrics(row) for row in rows}


def get_session_domain(db: Connection, session_id: int) -> str | None:
    """Return the domain of the session, or None for zero-shot predictions."""
    return db.scalar(select(sessions.c.domain).where(sessions.c.id == session_id))


def _parse_live_metrics(row: Mapping[str, Any]) -> LiveMetrics:
    rolling_metrics: Mapping[str, Any] = row["rolling_metrics"] or _EMPTY_ROLLING_METRICS
    novelty_state = SessionNoveltyState.from_json(row["novelty_state"])
    class_metrics = None
    if "class_metrics" in row:
        class_metrics = row["class_metrics"] or {"classes": [], "confusion": []}
    return LiveMetrics(
        counts=PredictionCounts(*(row[column] for column in COUNT_COLUMNS)),
        window_size=rolling_metrics["window"],
        accuracy=rolling_metrics["accuracy"],
        precision=rolling_metrics["precision"],
        recall=rolling_metrics["recall"],
        novel_fraction=novelty_state.recent_novel_fraction,
        has_drift_alarm=DriftState.from_json(row["drift_state"]).active_decline is not None,
        has_novelty_alarm=novelty_state.alarmed,
        updated_at=row["updated_at"],
        class_metrics=class_metrics,
    )
