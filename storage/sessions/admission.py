"""Stores a newly trained session according to the gate's decision: as active, held or rejected."""

from dataclasses import replace

from sqlalchemy import Connection, select, update

from sprompts.core.gate_decision import GateDecision
from sprompts.core.identity import ModelIdentity
from sprompts.core.session import Session
from sprompts.storage.outbox import add_event
from sprompts.storage.schema import sessions
from sprompts.storage.sessions.revisions import (
    activate_session,
    insert_session,
    record_action,
    register_candidate,
)

PASSED = GateDecision("passed")


def admit_session(
    db: Connection,
    session: Session,
    identity: ModelIdentity,
    *,
    parent_id: int | None,
    fresh: bool = False,
    decision: GateDecision = PASSED,
    reason: str | None = None,
    batch_id: int | None = None,
) -> int:
    """Store `session`, activate it if it passed the gate, and return its id. Needs an exclusive transaction.

    `identity`, `parent_id` and `fresh` are validated as in `register_candidate`.

    Args:
        decision: The gate's decision, which is also stored in the session's details.
        reason: Text for the history entry, such as where the samples came from.
        batch_id: The batch that the session was trained on, for the event if it is held or rejected.
    """
    session = replace(session, details=session.details.with_gate_decision(decision, fresh=fresh))
    if decision.outcome == "passed":
        return activate_session(db, session, identity, parent_id=parent_id, fresh=fresh, reason=reason)
    session_id = register_candidate(db, session, identity, parent_id=parent_id, fresh=fresh)
    _mark_unapproved(db, session_id, decision.outcome, decision.reason, batch_id=batch_id, note=reason)
    return session_id


def hold_imported_session(
    db: Connection, session: Session, parent_id: int | None, *, hold_reason: str, note: str | None
) -> int:
    """Store an imported `session` as held, and return its id. `note` is quoted in the history."""
    gate_state = session.details.gate
    decision = GateDecision("held", hold_reason, gate_state.decision.metrics if gate_state else None)
    # As a fresh session, it can be approved whichever session of its domain is active.
    details = session.details.with_gate_decision(decision, fresh=True)
    session_id = insert_session(db, replace(session, details=details), parent_id)
    _mark_unapproved(db, session_id, "held", hold_reason, batch_id=None, note=note)
    return session_id


def reject_if_held(db: Connection, session_id: int | None, *, batch_id: int, batch_action: str) -> None:
    """Reject a batch's session if it is held, because the batch was retried, sent again or discarded.

    `batch_action` completes the stored reason "its batch was ...".
    """
    if session_id is None:
        return
    if db.scalar(select(sessions.c.status).where(sessions.c.id == session_id)) == "held":
        _mark_unapproved(db, session_id, "rejected", f"its batch was {batch_action}", batch_id=batch_id)


def _mark_unapproved(
    db: Connection,
    session_id: int,
    status: str,
    reason: str | None,
    *,
    batch_id: int | None,
    note: str | None = None,
) -> None:
    """Set `status` to "rejected" or "held", with an event and a history entry that also quotes `note`."""
    statement = update(sessions).where(sessions.c.id == session_id).values(status=status, reason=reason)
    row = db.execute(statement.returning(*sessions.c["domain", "sample_count", "reason"])).one()
    action = "reject" if status == "rejected" else "hold"
    record_action(db, action, session_id, f"{reason} ({note})" if note else reason)
    add_event(
        db,
        f"session.{status}",
        session=session_id,
        batch=batch_id,
        domain=row.domain,
        samples=row.sample_count,
        reason=row.reason,
    )
