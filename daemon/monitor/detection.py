"""Runs the novelty and drift detectors on their stored state, between a read and a write of the registry."""

from dataclasses import replace

from sprompts.monitors.correctness import is_correct_label
from sprompts.monitors.drift import advance_drift_state
from sprompts.monitors.novelty import NoveltyDetector
from sprompts.monitors.rolling import WINDOW_SIZE, compute_rolling_metrics
from sprompts.protocol.predictions import ZERO_SHOT_SESSION_ID
from sprompts.storage.monitoring.accuracy import (
    AccuracyInput,
    AccuracyUpdate,
    DriftEvent,
    load_accuracy_input,
    store_accuracy,
)
from sprompts.storage.monitoring.recording import (
    ConsumedRecords,
    NoveltyEvent,
    NoveltyUpdate,
    PredictionPlan,
    PredictionRecord,
    commit_predictions,
    plan_predictions,
)
from sprompts.storage.monitoring.transaction import open_monitoring_transaction
from sprompts.storage.registry import Registry

MAX_OPTIMISTIC_ATTEMPTS = 2


def process_predictions(
    registry: Registry, consumed: ConsumedRecords[PredictionRecord], *, max_rows: int
) -> list[NoveltyEvent]:
    """Run the novelty detector on the new predictions, and store both atomically with the offsets.

    The detector runs without a lock, and runs again if another monitor commits first. After
    MAX_OPTIMISTIC_ATTEMPTS conflicts it runs under the lock, so that faster monitors cannot starve this one.

    Args:
        max_rows: How many of the latest predictions stay available for feedback.

    Returns:
        The `novelty.detected` events that were added to the outbox.
    """
    for _ in range(MAX_OPTIMISTIC_ATTEMPTS):
        with registry.read() as db:
            plan = plan_predictions(db, consumed)
        novelty = detect_novelty(plan)
        with open_monitoring_transaction(registry) as db:
            events = commit_predictions(db, plan, novelty, max_rows=max_rows)
        if events is not None:
            return events
    # Under the lock, a plan is only outdated by a write that does not take it, such as skipping lost offsets.
    while True:
        with open_monitoring_transaction(registry) as db:
            plan = plan_predictions(db, consumed)
            events = commit_predictions(db, plan, detect_novelty(plan), max_rows=max_rows)
        if events is not None:
            return events


def detect_novelty(plan: PredictionPlan) -> NoveltyUpdate:
    """Advance a copy of the plan's detector state over its new predictions, except the zero-shot ones."""
    session_states = {
        session_id: replace(state)
        for session_id, state in plan.session_states.items()
        if session_id != ZERO_SHOT_SESSION_ID
    }
    detector = NoveltyDetector(
        session_states, replace(plan.joint_state), plan.revision, plan.inactive_session_ids
    )
    alarms = [
        alarm
        for _, prediction in plan.new.predictions
        if prediction.session != ZERO_SHOT_SESSION_ID
        and (alarm := detector.update(prediction.session, prediction.novel))
    ]
    return NoveltyUpdate({**plan.session_states, **session_states}, detector.joint_state, alarms)


def update_accuracy(registry: Registry, session_id: int) -> list[DriftEvent]:
    """Bring the session's rolling metrics and drift state up to date with its feedback.

    Returns the `drift.detected` events that were added to the outbox.
    """
    source = load_accuracy_input(registry, session_id)
    if source is None:
        return []
    return store_accuracy(registry, source, evaluate_accuracy(source))


def evaluate_accuracy(source: AccuracyInput) -> AccuracyUpdate:
    """Compute the rolling metrics and run the drift detector. The first call imports river, in about 1 s."""
    labeled = source.labeled_predictions
    label_pairs = [(true_label, label) for _, _, true_label, label in labeled[-WINDOW_SIZE:]]
    outcomes = [
        ((sent_ms, prediction_id), is_correct_label(true_label, label, source.normal_class))
        for sent_ms, prediction_id, true_label, label in labeled
    ]
    drift_state, new_declines = advance_drift_state(source.drift_state, outcomes)
    rolling_metrics = None
    if label_pairs:
        rolling_metrics = compute_rolling_metrics(label_pairs, source.classes, source.normal_class)
    return AccuracyUpdate(rolling_metrics, drift_state, new_declines)
