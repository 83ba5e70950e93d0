"""Counts of predictions and feedback: in total for each session, and as a time series for each domain."""

import operator
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import BigInteger, Connection, cast, func, select

from sprompts.core.prediction import ANOMALY_LABEL
from sprompts.monitors.correctness import is_same_label
from sprompts.monitors.novelty import SessionNoveltyState
from sprompts.storage.bulk import fetch_rows, upsert_rows
from sprompts.storage.monitoring.clock import MonitorClock
from sprompts.storage.monitoring.join import LabelUpdate, TimedPrediction
from sprompts.storage.monitoring.normal_classes import load_normal_classes
from sprompts.storage.schema import COUNT_COLUMNS, session_metrics, sessions, traffic

RETAINED_BUCKET_COUNTS = {60: 60, 3600: 168}
"""The number of `traffic` buckets that are kept, by bucket length in seconds: an hour and a week."""

_ADD_COUNTS = dict.fromkeys(COUNT_COLUMNS, operator.add)


@dataclass(slots=True)
class PredictionCounts:
    """Numbers of predictions, in the order of COUNT_COLUMNS."""

    prediction_count: int = 0
    novel_count: int = 0
    labeled_count: int = 0
    """The predictions that have feedback."""
    correct_count: int = 0

    def add(self, other: PredictionCounts) -> None:
        self.prediction_count += other.prediction_count
        self.novel_count += other.novel_count
        self.labeled_count += other.labeled_count
        self.correct_count += other.correct_count

    def to_row(self) -> tuple[int, int, int, int]:
        return self.prediction_count, self.novel_count, self.labeled_count, self.correct_count

    def to_json(self) -> dict[str, int]:
        return {
            "answers": self.prediction_count,
            "novel": self.novel_count,
            "judged": self.labeled_count,
            "right": self.correct_count,
        }


@dataclass(frozen=True)
class TrafficSeries:
    """The counts of each domain in consecutive time buckets."""

    bucket_seconds: int
    bucket_starts: Sequence[int]
    """Unix seconds, ascending."""
    counts_by_domain: Mapping[str, Sequence[PredictionCounts]]
    """One item for each bucket. Zero-shot predictions have the empty domain."""

    def to_json(self) -> dict[str, Any]:
        domains = {
            domain: {
                "answers": [counts.prediction_count for counts in buckets],
                "novel": [counts.novel_count for counts in buckets],
                "judged": [counts.labeled_count for counts in buckets],
                "right": [counts.correct_count for counts in buckets],
            }
            for domain, buckets in self.counts_by_domain.items()
        }
        return {"step": self.bucket_seconds, "times": list(self.bucket_starts), "domains": domains}


def get_first_bucket_start(bucket_seconds: int, now: float) -> int:
    """Return the start of the oldest bucket of this length that is retained at the time `now`."""
    return (int(now) // bucket_seconds - RETAINED_BUCKET_COUNTS[bucket_seconds] + 1) * bucket_seconds


def add_counts(
    db: Connection,
    new_predictions: Sequence[TimedPrediction],
    label_updates: Sequence[LabelUpdate],
    novelty_states: Mapping[int, SessionNoveltyState],
    clock: MonitorClock,
) -> None:
    """Add predictions and label updates to `traffic` and `session_metrics`. Needs the monitoring lock.

    `novelty_states` holds the state to store for each session that they refer to. A session with a label
    update becomes stale until its accuracy is evaluated again.
    """
    now = clock.now
    session_totals: defaultdict[int, PredictionCounts] = defaultdict(PredictionCounts)
    bucket_totals: defaultdict[tuple[int, int, int], PredictionCounts] = defaultdict(PredictionCounts)
    normal_classes = load_normal_classes(
        db, {row.session_id for _, row in label_updates if is_same_label(row.label, ANOMALY_LABEL)}
    )
    counts_by_minute = _count_by_minute(new_predictions, label_updates, normal_classes)
    for (session_id, minute), counts in counts_by_minute.items():
        session_totals[session_id].add(counts)
        for bucket_seconds in RETAINED_BUCKET_COUNTS:
            bucket_start = min(60 * minute, int(now)) // bucket_seconds * bucket_seconds
            if bucket_start >= get_first_bucket_start(bucket_seconds, now):
                bucket_totals[bucket_seconds, bucket_start, session_id].add(counts)

    bucket_columns = ("bucket_seconds", "bucket_start", "session_id")
    upsert_rows(
        db,
        traffic,
        (*bucket_columns, *COUNT_COLUMNS),
        [(*bucket, *counts.to_row()) for bucket, counts in bucket_totals.items()],
        conflict_columns=bucket_columns,
        merge=_ADD_COUNTS,
    )

    stale_since = {label_update.after.session_id: now for label_update in label_updates}
    session_rows = [
        (
            session_id,
            *counts.to_row(),
            clock.update_time,
            novelty_states[session_id].to_json(),
            stale_since.get(session_id),
        )
        for session_id, counts in session_totals.items()
    ]
    upsert_rows(
        db,
        session_metrics,
        ("session_id", *COUNT_COLUMNS, "updated_at", "novelty_state", "stale_since"),
        session_rows,
        conflict_columns=["session_id"],
        merge={**_ADD_COUNTS, "stale_since": func.coalesce},
    )


def load_traffic_series(db: Connection, bucket_seconds: int) -> TrafficSeries:
    """Return the retained buckets of this length. Feedback counts in the bucket of its prediction."""
    first_start = get_first_bucket_start(bucket_seconds, time.time())
    bucket_count = RETAINED_BUCKET_COUNTS[bucket_seconds]
    bucket_starts = [first_start + bucket_seconds * index for index in range(bucket_count)]
    sums = [cast(func.sum(traffic.c[column]), BigInteger).label(column) for column in COUNT_COLUMNS]
    query = (
        select(sessions.c.domain, traffic.c.bucket_start, *sums)
        .outerjoin_from(traffic, sessions, sessions.c.id == traffic.c.session_id)
        .where(traffic.c.bucket_seconds == bucket_seconds)
        .where(traffic.c.bucket_start.between(first_start, bucket_starts[-1]))
        .group_by(sessions.c.domain, traffic.c.bucket_start)
    )
    # The empty buckets share one object, which is replaced and never modified.
    counts_by_domain: defaultdict[str, list[PredictionCounts]]
    counts_by_domain = defaultdict(lambda: [PredictionCounts()] * bucket_count)
    for domain, bucket_start, *counts in fetch_rows(db, query):
        bucket_index = (bucket_start - first_start) // bucket_seconds
        counts_by_domain[domain or ""][bucket_index] = PredictionCounts(*counts)
    return TrafficSeries(bucket_seconds, bucket_starts, dict(sorted(counts_by_domain.items())))


def _count_by_minute(
    new_predictions: Sequence[TimedPrediction],
    label_updates: Sequence[LabelUpdate],
    normal_classes: Mapping[int, str],
) -> dict[tuple[int, int], PredictionCounts]:
    """Return the change of the counts, keyed by the session id and the Unix minute of the prediction."""
    counts_by_minute: defaultdict[tuple[int, int], PredictionCounts] = defaultdict(PredictionCounts)
    group_sizes = Counter(
        (prediction.session, sent_ms // 60_000, prediction.novel) for sent_ms, prediction in new_predictions
    )
    for (session_id, minute, is_novel), group_size in group_sizes.items():
        counts = counts_by_minute[session_id, minute]
        counts.prediction_count += group_size
        counts.novel_count += group_size * is_novel
    for before, after in label_updates:
        counts = counts_by_minute[after.session_id, after.sent_ms // 60_000]
        counts.labeled_count += (after.true_label is not None) - (before.true_label is not None)
        normal_class = normal_classes.get(after.session_id)
        counts.correct_count += after.is_correct(normal_class) - before.is_correct(normal_class)
    return counts_by_minute
