"""Stores consumed predictions and feedback atomically with their counts, alarms and Kafka offsets.

Predictions take two steps, so that the caller can run the novelty detector without holding a lock:
`plan_predictions` only reads, and `commit_predictions` writes unless the plan has become outdated.
"""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, func, select, update

from sprompts.monitors.novelty import JointNoveltyState, NoveltyAlarm, SessionNoveltyState
from sprompts.protocol.predictions import ZERO_SHOT_SESSION_ID, PredictionSummary
from sprompts.protocol.topic_info import TopicInfo
from sprompts.storage.bulk import build_in_clause, fetch_rows
from sprompts.storage.monitoring import join
from sprompts.storage.monitoring.accuracy import store_labeled_predictions
from sprompts.storage.monitoring.clock import MAX_CLOCK_SKEW_SECONDS, read_monitor_clock
from sprompts.storage.monitoring.counts import add_counts
from sprompts.storage.monitoring.join import FeedbackRow, NewPredictions
from sprompts.storage.monitoring.live_metrics import get_session_domain
from sprompts.storage.monitoring.retention import prune_join_tables
from sprompts.storage.monitoring.transaction import open_monitoring_transaction
from sprompts.storage.offsets import advance_offsets, get_next_offsets
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry
from sprompts.storage.schema import history, monitor_state, session_metrics, sessions


class PredictionRecord(NamedTuple):
    partition: int
    offset: int
    sent_ms: int
    prediction: PredictionSummary


class FeedbackRecord(NamedTuple):
    partition: int
    offset: int
    feedback: FeedbackRow


@dataclass(frozen=True)
class ConsumedRecords[Record]:
    """The valid records of one poll of `topic`."""

    topic: TopicInfo
    records: Sequence[Record]
    next_offsets: Mapping[int, int]
    """The offset after the poll for each partition, which also passes the invalid records."""


@dataclass(frozen=True)
class PredictionPlan:
    """The predictions to store, and the stored state from which the novelty detector continues."""

    consumed: ConsumedRecords[PredictionRecord]
    start_offsets: Mapping[int, int | None]
    """The stored offsets of the partitions that the records come from."""
    new: NewPredictions
    """The consumed predictions that are past `start_offsets`, belong to this registry and are unique."""
    session_states: Mapping[int, SessionNoveltyState]
    joint_state: JointNoveltyState
    revision: int
    inactive_session_ids: Collection[int]
    """The sessions of `session_states` that are not active."""
    last_prediction_id: int
    """The version of `new` and of the states: only a transaction that stores a prediction changes them."""


@dataclass(frozen=True)
class NoveltyUpdate:
    """The output of the novelty detector for the new predictions of a plan."""

    session_states: Mapping[int, SessionNoveltyState]
    joint_state: JointNoveltyState
    alarms: Sequence[NoveltyAlarm]


class NoveltyEvent(NamedTuple):
    domain: str | None
    alarm: NoveltyAlarm


def plan_predictions(db: Connection, consumed: ConsumedRecords[PredictionRecord]) -> PredictionPlan:
    """Select the consumed predictions that are new, and load the novelty state of their sessions."""
    # The version is read first, so that a commit between the following queries makes the plan outdated.
    last_prediction_id = join.get_last_prediction_id(db)
    stored_offsets = get_next_offsets(db, consumed.topic)
    earliest_ms = _load_earliest_timestamps(db, {record.prediction.session for record in consumed.records})
    candidates = [
        (sent_ms, prediction)
        for partition, offset, sent_ms, prediction in consumed.records
        if offset >= (stored_offsets[partition] or 0)
        and sent_ms >= earliest_ms.get(prediction.session, math.inf)
    ]
    new = join.remove_duplicates(db, candidates)
    session_ids = {prediction.session for _, prediction in new.predictions}
    inactive_query = select(sessions.c.id).where(
        build_in_clause(db, sessions.c.id, session_ids), sessions.c.status != "active"
    )
    return PredictionPlan(
        consumed=consumed,
        start_offsets={record.partition: stored_offsets[record.partition] for record in consumed.records},
        new=new,
        session_states=_load_novelty_states(db, session_ids),
        joint_state=JointNoveltyState.from_json(db.scalar(select(monitor_state.c.novelty_state))),
        revision=db.scalar(select(func.max(history.c.revision))) or 0,
        inactive_session_ids={session_id for (session_id,) in fetch_rows(db, inactive_query)},
        last_prediction_id=last_prediction_id,
    )


def commit_predictions(
    db: Connection, plan: PredictionPlan, novelty: NoveltyUpdate, *, max_rows: int
) -> list[NoveltyEvent] | None:
    """Store the planned predictions, the novelty update and the offsets. Needs the monitoring lock.

    Args:
        max_rows: How many of the latest predictions stay available for feedback.

    Returns:
        The `novelty.detected` events that it added to the outbox. None, with nothing written, if the plan is
        outdated: another monitor has stored predictions or offsets, or one of its sessions was deleted.
    """
    stored_offsets = get_next_offsets(db, plan.consumed.topic)
    if _is_outdated(db, plan, stored_offsets):
        return None
    if plan.new.predictions:
        clock = read_monitor_clock(db)
        label_updates = join.insert_predictions(db, plan.new, clock)
        store_labeled_predictions(db, label_updates)
        # Feedback for a reused request id may have moved from a session that has no new prediction.
        other_ids = {after.session_id for _, after in label_updates} - novelty.session_states.keys()
        other_states = _load_novelty_states(db, other_ids) if other_ids else {}
        add_counts(db, plan.new.predictions, label_updates, {**other_states, **novelty.session_states}, clock)
        db.execute(update(monitor_state).values(novelty_state=novelty.joint_state.to_json()))
    events = [NoveltyEvent(get_session_domain(db, alarm.session_id), alarm) for alarm in novelty.alarms]
    for domain, alarm in events:
        add_event(db, "novelty.detected", domain=domain, **alarm.to_event_fields())
    _store_offsets(db, plan.consumed, stored_offsets)
    prune_join_tables(db, max_rows)
    return events


def store_feedback(registry: Registry, consumed: ConsumedRecords[FeedbackRecord], *, max_rows: int) -> None:
    """Store the feedback that is past the stored offsets, and the new offsets, in one transaction.

    Args:
        max_rows: How many of the latest pending feedback messages stay available for their predictions.
    """
    with open_monitoring_transaction(registry) as db:
        stored_offsets = get_next_offsets(db, consumed.topic)
        feedback_rows = [
            feedback
            for partition, offset, feedback in consumed.records
            if offset >= (stored_offsets[partition] or 0)
        ]
        if feedback_rows:
            clock = read_monitor_clock(db)
            label_updates = join.insert_feedback(db, feedback_rows, clock)
            store_labeled_predictions(db, label_updates)
            session_ids = {label_update.after.session_id for label_update in label_updates}
            add_counts(db, [], label_updates, _load_novelty_states(db, session_ids), clock)
        _store_offsets(db, consumed, stored_offsets)
        prune_join_tables(db, max_rows)


def _load_earliest_timestamps(db: Connection, session_ids: Collection[int]) -> dict[int, float]:
    """Return the earliest possible Kafka timestamp of a prediction, for each session that exists.

    A new registry may consume the predictions of an earlier one, whose sessions had the same ids. A
    creation time in the future predates a backward step of the clock, and is no bound.
    """
    query = select(sessions.c.id, sessions.c.created_at).where(
        build_in_clause(db, sessions.c.id, session_ids), sessions.c.status != "deleted"
    )
    now = time.time()
    earliest_ms = {
        session_id: 1000 * (created_at - MAX_CLOCK_SKEW_SECONDS) if created_at <= now else 0
        for session_id, created_at in fetch_rows(db, query)
    }
    return {**earliest_ms, ZERO_SHOT_SESSION_ID: 0}


def _is_outdated(db: Connection, plan: PredictionPlan, stored_offsets: Mapping[int, int | None]) -> bool:
    if not plan.consumed.records:
        return False
    return (
        join.get_last_prediction_id(db) != plan.last_prediction_id
        or not plan.start_offsets.items() <= stored_offsets.items()
        or not plan.session_states.keys() <= _load_earliest_timestamps(db, plan.session_states).keys()
    )


def _load_novelty_states(db: Connection, session_ids: Collection[int]) -> dict[int, SessionNoveltyState]:
    """Return the stored state of each session, or the initial state for one that has no prediction yet."""
    query = select(session_metrics.c.session_id, session_metrics.c.novelty_state).where(
        build_in_clause(db, session_metrics.c.session_id, session_ids)
    )
    states = {session_id: SessionNoveltyState.from_json(state) for session_id, state in fetch_rows(db, query)}
    for session_id in set(session_ids) - states.keys():
        sample_count = db.scalar(select(sessions.c.sample_count).where(sessions.c.id == session_id))
        states[session_id] = SessionNoveltyState.create(sample_count or 0)
    return states


def _store_offsets[Record](
    db: Connection, consumed: ConsumedRecords[Record], stored_offsets: Mapping[int, int | None]
) -> None:
    changed_offsets = {
        partition: offset
        for partition, offset in consumed.next_offsets.items()
        if offset != stored_offsets[partition]
    }
    advance_offsets(db, consumed.topic, changed_offsets)
