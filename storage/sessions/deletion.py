"""Permanent deletion of sessions.

A deleted session keeps its row, with its domain, classes and sample count, because the history refers to it.
It also keeps its checksums, by which an import recognizes it.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, select, update

from sprompts.errors import SpromptsError
from sprompts.storage.monitoring.retention import delete_session_data
from sprompts.storage.registry import Registry
from sprompts.storage.schema import sessions, tensors
from sprompts.storage.sessions import lineage, revisions
from sprompts.storage.sessions.columns import DETAILS_COLUMN
from sprompts.storage.sessions.lineage import ChangePlan, SessionGraph
from sprompts.storage.sessions.queries import CHECKSUMS_KEY, get_stored_checksums, read_session_graph

WAL_TRUNCATION_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class DeletionPlan:
    """What deleting a session involves."""

    deleted_ids: tuple[int, ...]
    """The session and its descendants, whose statistics include the session's, less those already deleted."""
    rollback: ChangePlan | None
    """The rollback that must come first; None if none of `deleted_ids` is active or replaced."""

    @property
    def activated_ids(self) -> tuple[int, ...]:
        return self.rollback.activated_ids if self.rollback else ()

    def to_json(self) -> dict[str, Any]:
        return {"deleted": list(self.deleted_ids), "brought_back": list(self.activated_ids)}


@dataclass(frozen=True)
class DeletionResult:
    """A completed deletion, with the revision that is current afterwards and its active sessions."""

    revision: int
    deleted_ids: tuple[int, ...]
    activated_ids: tuple[int, ...]
    active_ids: tuple[int, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "revision": self.revision,
            "deleted": list(self.deleted_ids),
            "brought_back": list(self.activated_ids),
            "in_service": list(self.active_ids),
        }


def build_deletion_plan(graph: SessionGraph, session_id: int) -> DeletionPlan:
    subtree_ids = lineage.find_subtree_ids(graph, {lineage.get_node(graph, session_id).id})
    deleted_ids = tuple(sorted(node_id for node_id in subtree_ids if graph[node_id].status != "deleted"))
    needs_rollback = any(graph[node_id].is_on_stack for node_id in deleted_ids)
    # Erasure must remain possible when the session below has been pruned.
    rollback = lineage.plan_rollback(graph, session_id, skip_pruned=True) if needs_rollback else None
    return DeletionPlan(deleted_ids, rollback)


def plan_deletion(registry: Registry, session_id: int) -> DeletionPlan:
    """Return the plan that `delete_session` would apply now."""
    with registry.read() as db:
        return build_deletion_plan(read_session_graph(db), session_id)


def delete_session(
    registry: Registry,
    session_id: int,
    *,
    reason: str | None = None,
    confirmed_plan: DeletionPlan | None = None,
) -> DeletionResult:
    """Erase the tensors, details and monitoring data of a session and its descendants.

    Calling it again on a deleted session finishes an interrupted erasure.

    Args:
        confirmed_plan: The plan that the user confirmed. If the current plan differs, nothing is changed and
            `SpromptsError` is raised.
    """
    with registry.write() as db:
        plan = build_deletion_plan(read_session_graph(db), session_id)
        if confirmed_plan is not None and plan != confirmed_plan:
            raise SpromptsError("The sessions changed after the confirmation, so nothing was deleted.")
        if plan.rollback:
            revisions.apply_plan(db, plan.rollback, "rollback", session_id, reason)
        erase_sessions(db, plan.deleted_ids, reason)
        revision = revisions.read_current_revision(db)
    _truncate_wal_with_retry(registry, session_id)
    return DeletionResult(
        revision=revision.number,
        deleted_ids=plan.deleted_ids,
        activated_ids=plan.activated_ids,
        active_ids=revision.session_ids,
    )


def erase_sessions(db: Connection, session_ids: Collection[int], reason: str | None) -> None:
    """Mark inactive sessions as deleted, and delete their data. Needs an exclusive transaction."""
    query = select(sessions.c.id, DETAILS_COLUMN).where(sessions.c.id.in_(session_ids))
    for session_id, details in db.execute(query.order_by(sessions.c.id)).all():
        statement = update(sessions).where(sessions.c.id == session_id)
        checksums = {CHECKSUMS_KEY: get_stored_checksums(details)}
        db.execute(statement.values(status="deleted", reason=reason, details=checksums))
        revisions.record_action(db, "delete", session_id, reason)
    db.execute(delete(tensors).where(tensors.c.session_id.in_(session_ids)))
    delete_session_data(db, session_ids)
    revisions.add_session_events(
        db, "session.deleted", session_ids, revisions.read_current_revision(db).number
    )


def _truncate_wal_with_retry(registry: Registry, session_id: int) -> None:
    deadline = time.monotonic() + WAL_TRUNCATION_TIMEOUT_SECONDS
    while not registry.truncate_wal():
        if time.monotonic() > deadline:
            raise SpromptsError(
                f"Session {session_id} is deleted, but a program that is reading the registry keeps its "
                "bytes in SQLite's files; end that program, and run this command again."
            )
        time.sleep(0.1)
