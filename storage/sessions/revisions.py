"""Changes to the set of active sessions. Each change is one transaction that appends one revision."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from sprompts.core.identity import ModelIdentity
from sprompts.core.names import get_name_key
from sprompts.core.session import Session
from sprompts.errors import SpromptsError
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry
from sprompts.storage.schema import history, sessions, tensors
from sprompts.storage.sessions import lineage
from sprompts.storage.sessions.history import append_entry
from sprompts.storage.sessions.identity import bind_identity
from sprompts.storage.sessions.lineage import ChangePlan
from sprompts.storage.sessions.queries import (
    AUTO_PRUNE_KEY,
    CHECKSUMS_KEY,
    compute_checksums,
    find_active_id,
    get_domain_spelling,
    get_session_row,
    read_session_graph,
)


class Revision(NamedTuple):
    """A numbered set of active sessions. Revision 0 is the empty set of a new registry."""

    number: int
    session_ids: tuple[int, ...]


@dataclass(frozen=True)
class RevisionChange:
    """An applied `plan`, with the revision that it created and that revision's active sessions."""

    revision: int
    plan: ChangePlan
    active_ids: tuple[int, ...]

    def to_json(self) -> dict[str, Any]:
        return {"revision": self.revision, **self.plan.to_json(), "in_service": list(self.active_ids)}


class ParentChangedError(SpromptsError):
    """The domain's active session is no longer the parent from which the new session was trained."""


def get_current_revision(registry: Registry) -> Revision:
    with registry.read() as db:
        return read_current_revision(db)


def read_current_revision(db: Connection) -> Revision:
    query = select(history.c.revision, history.c.active_ids).where(history.c.revision.is_not(None))
    row = db.execute(query.order_by(history.c.revision.desc()).limit(1)).first()
    return Revision(0, ()) if row is None else Revision(row.revision, tuple(row.active_ids))


def activate_session(
    db: Connection,
    session: Session,
    identity: ModelIdentity,
    *,
    parent_id: int | None,
    fresh: bool = False,
    reason: str | None = None,
) -> int:
    """Store `session` as `register_candidate` does, activate it, and return its id."""
    session_id = register_candidate(db, session, identity, parent_id=parent_id, fresh=fresh)
    plan = lineage.plan_activation(session_id, find_active_id(db, get_name_key(session.domain)))
    apply_plan(db, plan, "activate", session_id, reason)
    return session_id


def register_candidate(
    db: Connection, session: Session, identity: ModelIdentity, *, parent_id: int | None, fresh: bool
) -> int:
    """Validate and store a newly trained `session`, and return its id. Needs an exclusive transaction.

    Args:
        identity: The identity of the model that trained it, which must match the registry's.
        parent_id: The session that it was trained from, or None if its domain had no active session.
        fresh: It was deliberately trained without a parent, so it may replace any session.

    Raises:
        ParentChangedError: `fresh` is false, and `parent_id` is no longer the domain's active session.
    """
    bind_identity(db, identity)
    if not fresh and find_active_id(db, get_name_key(session.domain)) != parent_id:
        raise ParentChangedError(f"The active session of {session.domain} changed during training.")
    return insert_session(db, session, parent_id)


def insert_session(db: Connection, session: Session, parent_id: int | None) -> int:
    """Insert `session` and return its id. The caller sets its final status in the same transaction."""
    checksums = compute_checksums(session.tensors, session.statistics)
    statement = insert(sessions).values(
        domain=get_domain_spelling(db, session.domain),
        domain_key=get_name_key(session.domain),
        status="candidate",
        parent_id=parent_id,
        created_at=time.time(),
        sample_count=session.sample_count,
        classes=list(session.classes),
        details={**session.details.to_json(), CHECKSUMS_KEY: checksums, AUTO_PRUNE_KEY: True},
    )
    session_id = db.execute(statement.returning(sessions.c.id)).scalar_one()
    store_tensors(db, session_id, session)
    return session_id


def store_tensors(db: Connection, session_id: int, session: Session) -> None:
    """Store the tensors and statistics of `session` under `session_id`, in place of any that it has."""
    db.execute(delete(tensors).where(tensors.c.session_id == session_id))
    db.execute(
        insert(tensors).values(session_id=session_id, serving=session.tensors, statistics=session.statistics)
    )


def plan_rollback(
    registry: Registry,
    session_id: int | None = None,
    *,
    to_session_id: int | None = None,
    skip_pruned: bool = False,
) -> ChangePlan:
    """Return the plan that `roll_back_sessions` would apply now."""
    with registry.read() as db:
        return lineage.plan_rollback(
            read_session_graph(db), session_id, to_session_id, skip_pruned=skip_pruned
        )


def roll_back_sessions(
    registry: Registry,
    session_id: int | None = None,
    *,
    to_session_id: int | None = None,
    skip_pruned: bool = False,
    reason: str | None = None,
    confirmed_plan: ChangePlan | None = None,
) -> RevisionChange:
    """Roll back sessions with their descendants, and reactivate the sessions that they replaced.

    Args:
        session_id: The session to roll back. The default is the most recently activated one.
        to_session_id: Instead, roll back every session that was activated after this one.
        skip_pruned: As in `lineage.plan_rollback`.
        confirmed_plan: The plan that the user confirmed. If the current plan differs, nothing is changed and
            `SpromptsError` is raised.
    """
    with registry.write() as db:
        plan = lineage.plan_rollback(
            read_session_graph(db), session_id, to_session_id, skip_pruned=skip_pruned
        )
        if confirmed_plan is not None and plan != confirmed_plan:
            raise SpromptsError("The sessions changed after the confirmation, so nothing was rolled back.")
        logged_id = plan.rolled_back_ids[0] if session_id is None else session_id
        return apply_plan(db, plan, "rollback", logged_id, reason)


def restore_session(registry: Registry, session_id: int, *, reason: str | None = None) -> RevisionChange:
    """Activate a replaced or rolled-back session in place of its domain's active session."""
    with registry.write() as db:
        plan = lineage.plan_restore(read_session_graph(db), session_id)
        return apply_plan(db, plan, "restore", session_id, reason)


def apply_plan(
    db: Connection, plan: ChangePlan, action: str, session_id: int, reason: str | None
) -> RevisionChange:
    """Update the session statuses, append a revision and add its events. Needs an exclusive transaction.

    `action`, `session_id` and `reason` are what the history entry records.
    """
    for activated_id in plan.activated_ids:
        if get_session_row(db, activated_id).is_pruned:
            raise SpromptsError(
                f"Session {activated_id} cannot be activated: its tensors were pruned (see rollback_depth)."
            )
    previous = read_current_revision(db)
    revision = previous.number + 1
    _update_sessions(db, plan.rolled_back_ids, status="rolled_back", reason=reason)
    _update_sessions(db, plan.replaced_ids, status="replaced")
    if action == "rollback":
        # Reactivated sessions keep their `activated_revision`, so successive rollbacks go back in time.
        _update_sessions(db, plan.activated_ids, status="active", reason=None)
    else:
        _update_sessions(db, plan.activated_ids, status="active", reason=None, activated_revision=revision)
    change = RevisionChange(revision, plan, plan.apply_to(previous.session_ids))
    record_revision(db, change, action, session_id, reason)
    return change


def record_revision(
    db: Connection, change: RevisionChange, action: str, session_id: int | None, reason: str | None
) -> None:
    """Append the history entry and add the events of `change`, whose statuses are already stored."""
    plan = change.plan
    append_entry(
        db,
        action,
        session_id,
        reason,
        revision=change.revision,
        added_ids=plan.activated_ids,
        removed_ids=sorted({*plan.rolled_back_ids, *plan.replaced_ids}),
        active_ids=change.active_ids,
    )
    add_session_events(db, "session.rolled_back", plan.rolled_back_ids, change.revision)
    if action != "rollback":
        add_session_events(db, "session.activated", plan.activated_ids, change.revision)


def record_action(db: Connection, action: str, session_id: int | None, reason: str | None) -> None:
    """Append a history entry for an `action` that leaves the active sessions unchanged."""
    append_entry(db, action, session_id, reason, active_ids=read_current_revision(db).session_ids)


def add_session_events(db: Connection, event_type: str, session_ids: Collection[int], revision: int) -> None:
    """Add one event of `event_type` to the outbox for each session, in order of id."""
    query = select(*sessions.c["id", "domain", "sample_count", "reason"]).order_by(sessions.c.id)
    for row in db.execute(query.where(sessions.c.id.in_(session_ids))).all():
        add_event(
            db,
            event_type,
            session=row.id,
            domain=row.domain,
            samples=row.sample_count,
            reason=row.reason,
            revision=revision,
        )


def _update_sessions(db: Connection, session_ids: Collection[int], **values: Any) -> None:
    if session_ids:
        db.execute(update(sessions).where(sessions.c.id.in_(session_ids)).values(**values))
