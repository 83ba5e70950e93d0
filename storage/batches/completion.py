"""Applies the decisions of `completion_rules` and `holds.rules` to the open and held batches."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from sqlalchemy import Connection, Row, delete, exists, func, select

from sprompts.storage.batches import uploads
from sprompts.storage.batches.buffer import get_or_open_batch, update_batch
from sprompts.storage.batches.completion_rules import (
    BatchTimer,
    CompletionDecision,
    CompletionRules,
    OpenBatch,
    decide_completion,
)
from sprompts.storage.batches.dead_letters import OVERFLOW_SENT_AT_COLUMN, assign_overflow
from sprompts.storage.batches.holds.repair import (
    Repair,
    discard_resent_batch,
    find_repair,
    find_resent_batches,
    hold_batch,
)
from sprompts.storage.batches.holds.rules import OVERFLOW_REASON, find_hold_reason
from sprompts.storage.batches.markers import BatchOptions, delete_markers, read_markers, resolve_batch_options
from sprompts.storage.batches.records import OPEN_STATUSES
from sprompts.storage.offsets import ReadProgress, get_read_progress
from sprompts.storage.registry import Registry
from sprompts.storage.schema import batches, history, markers
from sprompts.storage.sessions.queries import find_active_id

BATCHES_PER_TRANSACTION = 50

type BatchAction = Callable[[], str | None]
"""A deferred write to one batch. It may return a log message."""

# A named batch without a marker can only wait, unless it has ended before.
_CANDIDATE_QUERY = (
    select(batches, OVERFLOW_SENT_AT_COLUMN)
    .where(
        batches.c.status.in_(OPEN_STATUSES),
        (batches.c.name == "")
        | (batches.c.status == "incomplete")
        | exists().where(markers.c.batch_id == batches.c.id),
    )
    .order_by(batches.c.id)
)


@dataclass
class CompletionCache:
    """What `complete_due_batches` has found waiting, so that it skips what has not changed."""

    progress: ReadProgress | None = None
    """The progress at the last call; None if that call changed a batch."""
    revision: int | None = None
    deadline: float = -math.inf
    waiting_batches: dict[int, tuple[Row[Any], float]] = field(default_factory=dict)
    """By id, the batch's row and the time at which it must be evaluated again."""


def complete_due_batches(
    registry: Registry, topic_name: str, rules: CompletionRules, cache: CompletionCache | None = None
) -> list[str]:
    """Complete or hold the batches that are due, store why the others wait, and return log messages.

    A call takes at most one action per batch, so a backlog of several uploads needs several calls. With a
    `cache`, a call takes constant time unless a message was stored, a session changed or a timeout is due.
    """
    # Most calls change nothing, so plan without the write lock first.
    with registry.read() as db:
        due_ids = _find_due_ids(db, get_read_progress(db, topic_name), rules, cache or CompletionCache())
    messages = []
    for start in range(0, len(due_ids), BATCHES_PER_TRANSACTION):
        with registry.write() as db:
            progress = get_read_progress(db, topic_name)
            for batch_id in due_ids[start : start + BATCHES_PER_TRANSACTION]:
                batch = db.execute(_CANDIDATE_QUERY.where(batches.c.id == batch_id)).first()
                action = batch and _plan_action(db, batch, BatchTimer(progress, batch.last_message_at), rules)
                if action and (message := action()):
                    messages.append(message)
    return messages


def _find_due_ids(
    db: Connection, progress: ReadProgress, rules: CompletionRules, cache: CompletionCache
) -> list[int]:
    """Return the ids of the batches that need an action, and store the others in `cache`."""
    now = progress.caught_up.end if progress.caught_up else 0
    revision = db.scalar(select(func.max(history.c.revision)))
    has_same_offsets = cache.progress is not None and cache.progress.next_offsets == progress.next_offsets
    if has_same_offsets and revision == cache.revision and now < cache.deadline:
        return []
    due_ids = []
    waiting_batches = {}
    for batch in db.execute(_CANDIDATE_QUERY).all():
        cached_batch, deadline = cache.waiting_batches.get(batch.id, (None, -math.inf))
        # A new session counts toward the minimum size of its domain's batches.
        may_have_parent = revision != cache.revision and (batch.too_small or batch.status == "incomplete")
        if batch != cached_batch or now >= deadline or may_have_parent:
            timer = BatchTimer(progress, batch.last_message_at)
            if _plan_action(db, batch, timer, rules):
                due_ids.append(batch.id)
                continue
            deadline = timer.deadline
        waiting_batches[batch.id] = (batch, deadline)
    cache.progress = None if due_ids else progress
    cache.revision = revision
    cache.deadline = min((deadline for _, deadline in waiting_batches.values()), default=math.inf)
    cache.waiting_batches = waiting_batches
    return due_ids


def _plan_action(
    db: Connection, batch: Row[Any], timer: BatchTimer, rules: CompletionRules
) -> BatchAction | None:
    """Return the next write to `batch`, if it needs one. Planning only reads."""
    if batch.too_small and (batch.fresh or find_active_id(db, batch.domain_key) is None):
        return None  # Only a new message or a parent session can change that.
    batch_markers = read_markers(db, markers.c.batch_id == batch.id)[batch.id]
    state = OpenBatch(
        is_named=bool(batch.name),
        received_count=batch.sample_count + batch.refused_count,
        created_at=batch.created_at,
        markers=batch_markers,
        load_samples=lru_cache(lambda: uploads.load_samples(db, batch.id)),
        is_held=batch.status == "incomplete",
        refused_count=batch.refused_count,
        repeats_previous_marker=bool(batch_markers)
        and uploads.repeats_previous_marker(db, batch, batch_markers[0]),
        overflow_sent_at=math.inf if batch.overflow_sent_at is None else batch.overflow_sent_at,
    )
    is_stream = not state.is_named and not state.is_held
    if is_stream and (repair := find_repair(db, batch.domain_key, state, timer, rules)):
        return partial(_apply_repair, db, batch, repair)
    decision = decide_completion(state, timer, rules)
    if decision.action == "end":
        return _plan_end(db, batch, state, decision)
    if decision.action == "ignore_marker":
        return partial(_ignore_marker, db, batch, state)
    reason = decision.reason if batch.overflow_sent_at is None else OVERFLOW_REASON
    if state.is_held or batch.too_small or reason in (None, batch.reason):
        return None
    return partial(update_batch, db, batch.id, reason=reason)


def _plan_end(
    db: Connection, batch: Row[Any], state: OpenBatch, decision: CompletionDecision
) -> BatchAction | None:
    """Plan the action for an upload that has ended: it is held, ignored, too small or complete."""
    marker = state.markers[0] if state.markers else None
    upload = uploads.summarize_upload(db, batch, decision.samples, marker, decision.end_at)
    hold_reason = find_hold_reason(upload)
    if not hold_reason and not decision.samples:
        return partial(_ignore_marker, db, batch, state)
    options = resolve_batch_options(batch, state.markers[:1])
    is_whole_batch = len(decision.samples) == len(state.load_samples()) and len(state.markers) <= 1
    too_small_reason = not hold_reason and uploads.check_minimum_size(
        db, batch, options, rows=decision.samples
    )
    if too_small_reason and not state.is_held:
        if not is_whole_batch:
            return partial(_merge_with_next_upload, db, batch, state, options)
        is_unchanged = batch.too_small and batch.reason == too_small_reason
        return None if is_unchanged else partial(_mark_too_small, db, batch, too_small_reason, options)
    hold_reason = hold_reason or too_small_reason or None
    if state.is_held and is_whole_batch and hold_reason == batch.reason:
        return None
    return partial(_end_upload, db, batch, state, decision, hold_reason, options)


def _end_upload(
    db: Connection,
    batch: Row[Any],
    state: OpenBatch,
    decision: CompletionDecision,
    hold_reason: str | None,
    options: BatchOptions,
) -> str | None:
    """Hold or complete `batch` with the samples of `decision`. Its other messages move to the open batch."""
    marker = state.markers[0] if state.markers else None
    upload_ids = {sample.id for sample in decision.samples}
    later_samples = [sample for sample in state.load_samples() if sample.id not in upload_ids]
    if hold_reason:
        assign_overflow(db, batch, batch.id, decision.end_at)
        update_batch(db, batch.id, status="incomplete", **options._asdict())
        if marker and not state.is_held:
            update_batch(db, batch.id, ended_at=marker.sent_at)
    else:
        uploads.mark_complete(db, batch.id, options, ended_at=marker.sent_at if marker else None)
        update_batch(db, batch.id, completed_by_rule=marker is None and not state.is_held)
        delete_markers(db, state.markers[:1])
    if later_samples or state.markers[1:]:
        next_batch_id = get_or_open_batch(db, batch.domain, batch.name)
        uploads.move_messages(
            db, later_samples, state.markers[1:], source_id=batch.id, target_id=next_batch_id
        )
        if batch.has_gap:
            update_batch(db, next_batch_id, has_gap=True)
    if hold_reason:
        return hold_batch(db, batch, hold_reason)
    if marker and marker.expected_count and not batch.name:
        for held in find_resent_batches(db, batch.domain_key, decision.samples, marker.expected_count):
            discard_resent_batch(db, held, resend_id=batch.id)
    return f"Batch {batch.id} ({batch.domain}) is complete: {decision.reason}."


def _apply_repair(db: Connection, batch: Row[Any], repair: Repair) -> str:
    uploads.move_messages(
        db, repair.samples, repair.markers, source_id=batch.id, target_id=repair.held_batch_id
    )
    _delete_if_empty(db, batch.id)
    return f"Batch {repair.held_batch_id} ({batch.domain}) received {len(repair.samples)} late sample(s)."


def _mark_too_small(db: Connection, batch: Row[Any], reason: str, options: BatchOptions) -> str:
    update_batch(db, batch.id, reason=reason, too_small=True, **options._asdict())
    return f"Batch {batch.id} ({batch.domain}) stays open: {reason}."


def _merge_with_next_upload(db: Connection, batch: Row[Any], state: OpenBatch, options: BatchOptions) -> None:
    """Delete the marker of an upload that is too small, so that it is trained with the samples after it."""
    delete_markers(db, state.markers[:1])
    update_batch(db, batch.id, ended_at=state.markers[0].sent_at, **options._asdict())


def _ignore_marker(db: Connection, batch: Row[Any], state: OpenBatch) -> str:
    delete_markers(db, state.markers[:1])
    update_batch(db, batch.id, reason=batch.reason if state.is_held else None)
    _delete_if_empty(db, batch.id)
    return f"A marker for {batch.domain} came with no samples before it, and was ignored."


def _delete_if_empty(db: Connection, batch_id: int) -> None:
    is_empty = batches.c.sample_count + batches.c.refused_count == 0
    has_marker = exists().where(markers.c.batch_id == batch_id)
    db.execute(delete(batches).where(batches.c.id == batch_id, is_empty, ~has_marker))
