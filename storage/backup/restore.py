"""Restores a backup by merging it into the target registry, in one transaction.

The backup decides which sessions are active. The target keeps its own uuid, sessions, batches, history and
offsets, so a running daemon sees a restore as one more revision, and a mistaken restore can be undone.
"""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, select, update

from sprompts.core.identity import describe_mismatch
from sprompts.errors import SpromptsError
from sprompts.storage import schema
from sprompts.storage.backup import batch_merge, session_merge
from sprompts.storage.backup.batch_merge import BatchPlan
from sprompts.storage.backup.rows import insert_rows, read_last_id, read_rows, remove_id, reserve_ids
from sprompts.storage.backup.session_plan import SessionPlan, plan_sessions
from sprompts.storage.monitoring.transaction import lock_monitoring_tables
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry
from sprompts.storage.sessions import revisions
from sprompts.storage.sessions.deletion import erase_sessions
from sprompts.storage.sessions.identity import bind_identity, has_sessions, read_identity

ID_GAP = 10_000
"""How many ids and revision numbers are skipped when the target cannot know which ones were used after the
backup, because it is not the registry that used them."""

MONITORING_TABLES = (
    schema.monitor_state,
    schema.predictions,
    schema.pending_feedback,
    schema.labeled_predictions,
    schema.session_metrics,
    schema.traffic,
)


@dataclass(frozen=True)
class RestorePlan:
    sessions: SessionPlan
    batches: BatchPlan
    is_related: bool
    """The backup and the target have a common past."""

    @property
    def is_backup_known(self) -> bool:
        """Whether the backup is an earlier state of the target."""
        return self.is_related and not self.sessions.added_ids and not self.batches.added_id_map

    def to_json(self) -> dict[str, Any]:
        return {
            "activated": list(self.sessions.change.activated_ids),
            "rolled_back": list(self.sessions.change.rolled_back_ids),
            "deleted": list(self.sessions.deleted_ids),
            "excluded": list(self.sessions.excluded_ids),
            "added_batches": sorted(self.batches.copied_id_map.values()),
            "excluded_batches": list(self.batches.excluded_ids),
        }


def plan_restore(
    registry: Registry, backup: Registry, *, include_removed: bool = False, force: bool = False
) -> RestorePlan:
    """Return the plan that `restore_backup` would apply now."""
    with backup.read() as source, registry.read_snapshot() as db:
        return _build_plan(source, db, include_removed=include_removed, force=force)


def restore_backup(
    registry: Registry,
    backup: Registry,
    file_name: str,
    *,
    include_removed: bool = False,
    force: bool = False,
    reason: str | None = None,
    confirmed_plan: RestorePlan | None = None,
) -> tuple[RestorePlan, int]:
    """Merge `backup`, from `open_backup`, into `registry`. Return the applied plan and the new revision.

    Args:
        file_name: The name of the backup, for the history and the event.
        include_removed: Also bring back what `registry` has deleted, rolled back or discarded.
        force: Accept the backup of an unrelated registry although `registry` has sessions.
        confirmed_plan: The plan that the user confirmed. If the current plan differs, nothing is changed and
            `SpromptsError` is raised.
    """
    description = f"{reason} (restore of {file_name})" if reason else f"restore of {file_name}"
    with backup.read() as source, registry.write() as db:
        plan = _build_plan(source, db, include_removed=include_removed, force=force)
        if confirmed_plan is not None and plan != confirmed_plan:
            raise SpromptsError("The registry changed after the confirmation, so nothing was restored.")
        previous = revisions.read_current_revision(db)
        if identity := read_identity(source):
            bind_identity(db, identity)
        if not has_sessions(db):
            _copy_monitoring_data_and_events(source, db)
        session_merge.merge_sessions(source, db, plan.sessions, description)
        session_merge.merge_history(source, db, plan.sessions.id_map)
        batch_merge.merge_batches(source, db, plan.batches, plan.sessions.id_map)
        batch_merge.merge_dead_letters(source, db, plan.batches, is_related=plan.is_related)
        _merge_offsets(source, db)
        depth_column = schema.registry.c.rollback_depth
        backup_depth = source.scalar(select(depth_column))
        db.execute(update(schema.registry).where(depth_column.is_(None)).values(rollback_depth=backup_depth))

        gap = 0 if plan.is_backup_known else ID_GAP
        for table in (schema.sessions, schema.batches):
            reserve_ids(db, table, read_last_id(source, table) + gap)
        revision = max(previous.number, revisions.read_current_revision(source).number + gap) + 1
        change = revisions.RevisionChange(revision, plan.sessions.change, plan.sessions.active_ids)
        revisions.record_revision(db, change, session_merge.RESTORE_ACTION, None, description)
        erase_sessions(db, plan.sessions.deleted_ids, description)
        add_event(db, "registry.restored", file=file_name, revision=revision, **plan.to_json(), reason=reason)
    return plan, revision


def _build_plan(source: Connection, db: Connection, *, include_removed: bool, force: bool) -> RestorePlan:
    backup_identity = read_identity(source)
    identity = read_identity(db)
    if backup_identity and identity and (mismatch := describe_mismatch(backup_identity, identity)):
        raise SpromptsError(
            f"The backup is incompatible with this registry or its daemon: it was made with {mismatch}."
        )
    backup_sessions = session_merge.read_session_states(source)
    sessions = session_merge.read_session_states(db)
    backup_batches = batch_merge.read_batch_states(source)
    batches = batch_merge.read_batch_states(db)
    backup_keys = {state.key for states in (backup_sessions, backup_batches) for state in states.values()}
    has_common_rows = any(
        state.key in backup_keys for states in (sessions, batches) for state in states.values()
    )
    uuid_query = select(schema.registry.c.uuid)
    is_related = has_common_rows or source.scalar(uuid_query) == db.scalar(uuid_query)
    if sessions and not is_related and not force:
        raise SpromptsError(
            "The backup is of another registry, and this one has sessions of its own. Restore it into a new "
            "registry, or pass --force to roll those sessions back."
        )
    last_session_id, last_batch_id = (
        max(read_last_id(db, table), read_last_id(source, table) + ID_GAP)
        for table in (schema.sessions, schema.batches)
    )
    return RestorePlan(
        sessions=plan_sessions(backup_sessions, sessions, last_session_id, include_removed=include_removed),
        batches=batch_merge.plan_batches(
            backup_batches, batches, last_batch_id, is_related=is_related, include_removed=include_removed
        ),
        is_related=is_related,
    )


def _copy_monitoring_data_and_events(source: Connection, db: Connection) -> None:
    """Copy what refers to sessions by their ids in the backup, which a target without sessions keeps."""
    lock_monitoring_tables(db)
    for table in MONITORING_TABLES:
        db.execute(delete(table))
        insert_rows(db, table, read_rows(source, table))
    insert_rows(db, schema.events, map(remove_id, read_rows(source, schema.events)))


def _merge_offsets(source: Connection, db: Connection) -> None:
    """Take the backup's row of each partition that the target lacks or has read less of."""
    table = schema.topic_offsets
    target_rows = {(row["topic"], row["partition"]): row for row in read_rows(db, table)}
    topic_ids = {row["topic"]: row["topic_id"] for row in target_rows.values()}
    for row in read_rows(source, table):
        if topic_ids.get(row["topic"], row["topic_id"]) != row["topic_id"]:
            continue  # The topic was recreated.
        current = target_rows.get((row["topic"], row["partition"]))
        if current is None or (current["next_offset"] or 0) < (row["next_offset"] or 0):
            db.execute(
                delete(table).where(table.c.topic == row["topic"], table.c.partition == row["partition"])
            )
            insert_rows(db, table, [row])
