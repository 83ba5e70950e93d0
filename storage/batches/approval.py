"""Manual approval, which overrides the gate: it activates a session and finishes the session's batch."""

from typing import Any

from sqlalchemy import Connection, Row, select, update

from sprompts.errors import SpromptsError
from sprompts.storage.batches.samples import erase_finished_batches
from sprompts.storage.registry import Registry
from sprompts.storage.schema import batches
from sprompts.storage.sessions.lineage import UNAPPROVED_STATUSES, plan_activation
from sprompts.storage.sessions.queries import find_active_id, get_session_row, parse_details
from sprompts.storage.sessions.revisions import RevisionChange, apply_plan


def approve_session(registry: Registry, session_id: int, *, reason: str | None = None) -> RevisionChange:
    """Activate a rejected or held session, and erase the images of its batch.

    Raises:
        SpromptsError: The session has another status, or it is not fresh and its domain's active session has
            changed since it was trained.
    """
    with registry.write() as db:
        session = get_session_row(db, session_id)
        if session.status == "deleted":
            raise SpromptsError(f"Session {session_id} was deleted, so it cannot be approved.")
        if session.status not in UNAPPROVED_STATUSES:
            raise SpromptsError(
                f"Session {session_id} is {session.status}; only a rejected or held session can be approved."
            )
        gate_state = parse_details(session).gate
        fresh = gate_state is not None and gate_state.fresh
        active_id = find_active_id(db, session.domain_key)
        if not fresh and active_id != session.parent_id:
            raise SpromptsError(_describe_changed_parent(db, session, active_id))
        change = apply_plan(db, plan_activation(session_id, active_id), "approve", session_id, reason)
        # Clearing the lease stops a retry in progress, which would train on the same images a second time.
        statement = update(batches).where(batches.c.session_id == session_id, batches.c.status != "discarded")
        db.execute(statement.values(status="learned", lease_id=None, reason=None))
    erase_finished_batches(registry)
    return change


def _describe_changed_parent(db: Connection, session: Row[Any], active_id: int | None) -> str:
    if session.parent_id is None:
        cause = f"session {active_id} has been activated for {session.domain} since it was trained"
    else:
        cause = f"its parent, session {session.parent_id}, is no longer active"
    query = select(batches.c.id).where(
        batches.c.session_id == session.id, batches.c.status.in_(UNAPPROVED_STATUSES)
    )
    batch_id = db.scalar(query)
    hint = f"`sprompts batches retry {batch_id}` trains on its batch again" if batch_id else "train it again"
    return f"Session {session.id} cannot be approved: {cause}; {hint}."
