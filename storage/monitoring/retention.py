"""Deletes monitoring data that has expired or belongs to a deleted session."""

import time
from collections.abc import Collection

from sqlalchemy import Column, Connection, Table, delete, func, select

from sprompts.storage.monitoring.counts import RETAINED_BUCKET_COUNTS, get_first_bucket_start
from sprompts.storage.monitoring.transaction import lock_monitoring_tables, open_monitoring_transaction
from sprompts.storage.registry import Registry
from sprompts.storage.schema import (
    labeled_predictions,
    monitor_state,
    pending_feedback,
    predictions,
    session_metrics,
    traffic,
)

MAX_PRUNED_ROWS = 20_000
"""For each table and transaction, which bounds how long the lock is held."""

_LAST_ID_COLUMNS = {
    predictions: monitor_state.c.last_prediction_id,
    pending_feedback: monitor_state.c.last_feedback_id,
}


def prune_expired_data(registry: Registry, *, max_age_hours: float, max_rows: int) -> bool:
    """Delete the expired traffic buckets and a chunk of the expired predictions and pending feedback.

    Returns True if more may have expired, so that the caller should call it again.
    """
    now = time.time()
    with open_monitoring_transaction(registry) as db:
        for bucket_seconds in RETAINED_BUCKET_COUNTS:
            is_expired = traffic.c.bucket_start < get_first_bucket_start(bucket_seconds, now)
            db.execute(delete(traffic).where(traffic.c.bucket_seconds == bucket_seconds, is_expired))
        stored_before = int(max(1, now - 3600 * max_age_hours))
        return prune_join_tables(db, max_rows, stored_before) > 0


def prune_join_tables(db: Connection, max_rows: int, stored_before: int = 0) -> int:
    """Delete a chunk of the expired predictions and pending feedback. Needs the monitoring lock.

    A row has expired if `max_rows` others have followed it in its table, or if it was stored before the Unix
    time `stored_before` (0 for no age limit). Returns the number of deleted rows.
    """
    return sum(
        _prune_table(db, table, last_id_column, max_rows, stored_before)
        for table, last_id_column in _LAST_ID_COLUMNS.items()
    )


def delete_session_data(db: Connection, session_ids: Collection[int]) -> None:
    """Delete all monitoring data of these sessions, in the caller's write transaction."""
    lock_monitoring_tables(db)
    for table in (predictions, labeled_predictions, traffic, session_metrics):
        db.execute(delete(table).where(table.c.session_id.in_(session_ids)))


def _prune_table(
    db: Connection, table: Table, last_id_column: Column[int], max_rows: int, stored_before: int
) -> int:
    first_id_query = select(func.min(table.c.id)).scalar_subquery()
    first_id, last_id = db.execute(select(first_id_query, last_id_column)).one()
    first_retained_id = last_id - max_rows + 1
    if first_id is None or (not stored_before and first_id >= first_retained_id):
        return 0
    end_id = first_id + MAX_PRUNED_ROWS
    if not stored_before:
        end_id = min(end_id, first_retained_id)
    is_expired = (table.c.id < first_retained_id) | (table.c.stored_at < stored_before)
    return db.execute(delete(table).where(table.c.id < end_id, is_expired)).rowcount
