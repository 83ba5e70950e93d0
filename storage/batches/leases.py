"""Leases, which assign each complete batch to one learn worker.

A lease lasts while it is renewed. Once it expires, another worker can claim the batch. Every function that
takes a `Lease` raises `LeaseLostError`, and changes nothing, if that is no longer the batch's lease.
"""

import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, exists, select, tuple_, update

from sprompts.core.gate_decision import GateDecision
from sprompts.core.identity import ModelIdentity
from sprompts.core.session import Session
from sprompts.errors import SpromptsError
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry
from sprompts.storage.schema import batches
from sprompts.storage.sessions.admission import PASSED, admit_session

MAX_ATTEMPTS = 3
"""A batch fails after this many of its leases have expired."""

type ExpiryCheck = Callable[[int, float], bool]
"""Takes a batch's id, and the Unix time at which its lease or retry delay ends by its writer's clock."""


class Lease(NamedTuple):
    """A claimed batch. `fresh` means that it is trained without a parent session."""

    batch_id: int
    domain: str
    fresh: bool
    id: str
    sample_count: int
    normal_class: str | None = None


class LeaseLostError(SpromptsError):
    """The batch was discarded or approved, or another worker has claimed it."""


def claim_batch(
    registry: Registry,
    lease_seconds: float,
    *,
    is_expired: ExpiryCheck = lambda batch_id, expires_at: expires_at < time.time(),
    max_sample_count: int | None = None,
) -> Lease | None:
    """Lease the claimable batch that ended first. The batches of one domain are claimed one at a time.

    Args:
        is_expired: Decides whether a lease or a retry delay is over. The default trusts the system clock.
        max_sample_count: Larger batches are not claimed.

    Returns:
        None if no batch is claimable, or if that batch had reached `MAX_ATTEMPTS` and has now been failed.
    """
    query = _select_candidates(max_sample_count)
    with registry.read() as db:
        candidates = db.execute(query).all()
    for candidate in candidates:
        expires_at = candidate.lease_expires_at
        if expires_at is not None and not is_expired(candidate.id, expires_at):
            continue
        is_unchanged = (batches.c.id == candidate.id) & (batches.c.lease_expires_at == expires_at)
        with registry.write(exclusive=False) as db:
            locking_query = query.where(is_unchanged).with_for_update(skip_locked=True, of=batches)
            if batch := db.execute(locking_query).first():
                return _start_lease(db, batch, lease_seconds)
    return None


def renew_lease(registry: Registry, lease: Lease, lease_seconds: float, progress: float) -> None:
    """Extend `lease` to `lease_seconds` from now, and store the training `progress` (0 to 1)."""
    with registry.write(exclusive=False) as db:
        _update_leased_batch(db, lease, lease_expires_at=time.time() + lease_seconds, progress=progress)


def record_suspension(registry: Registry, lease: Lease, interrupting_batch_id: int | None) -> None:
    """Record that training is suspended for `interrupting_batch_id`, or with None that it has resumed.

    The attempt does not count meanwhile, so a batch that crashes the process cannot fail the suspended one.
    """
    is_suspended = interrupting_batch_id is not None
    with registry.write(exclusive=False) as db:
        _update_leased_batch(
            db,
            lease,
            reason=f"suspended while batch {interrupting_batch_id} is trained" if is_suspended else None,
            attempt_count=batches.c.attempt_count + (-1 if is_suspended else 1),
        )


def release_lease(
    registry: Registry, lease: Lease, reason: str | None = None, delay_seconds: float = 0
) -> None:
    """Return the batch to the queue without counting the attempt.

    It cannot be claimed for `delay_seconds`, which lets the batches of other domains go first.
    """
    claimable_at = time.time() + delay_seconds if delay_seconds else None
    with registry.write(exclusive=False) as db:
        _update_leased_batch(
            db,
            lease,
            status="complete",
            reason=reason,
            lease_id=None,
            lease_expires_at=claimable_at,
            attempt_count=batches.c.attempt_count - 1,
        )


def fail_batch(registry: Registry, lease: Lease, reason: str) -> None:
    """Mark the batch as failed. It keeps its images until it is retried or discarded."""
    with registry.write(exclusive=False) as db:
        _mark_failed(db, lease, reason)


def finish_batch(
    registry: Registry,
    lease: Lease,
    session: Session,
    identity: ModelIdentity,
    parent_id: int | None,
    decision: GateDecision = PASSED,
) -> int:
    """Store the `session` trained on the batch, as `admit_session` does, and end the lease.

    Returns:
        The id of the session.

    Raises:
        ParentChangedError: The batch is not fresh, and `parent_id` is no longer the domain's active session.
    """
    with registry.write() as db:
        session_id = admit_session(
            db,
            session,
            identity,
            parent_id=parent_id,
            fresh=lease.fresh,
            decision=decision,
            reason=f"learned from batch {lease.batch_id}",
            batch_id=lease.batch_id,
        )
        _update_leased_batch(
            db,
            lease,
            status="learned" if decision.outcome == "passed" else decision.outcome,
            reason=decision.reason,
            session_id=session_id,
            lease_id=None,
            lease_expires_at=None,
        )
        return session_id


def _select_candidates(max_sample_count: int | None) -> Select[Any]:
    """Select the batches that can be claimed once their lease or retry delay is over, in training order."""
    other = batches.alias("other")
    other_ended_first = tuple_(other.c.ended_at, other.c.id) < tuple_(batches.c.ended_at, batches.c.id)
    other_has_priority = (other.c.status == "learning") | ((other.c.status == "complete") & other_ended_first)
    is_blocked = exists().where(other.c.domain_key == batches.c.domain_key, other_has_priority)
    query = select(batches).where(
        batches.c.status.in_(("complete", "learning")), (batches.c.status == "learning") | ~is_blocked
    )
    if max_sample_count is not None:
        query = query.where(batches.c.sample_count <= max_sample_count)
    return query.order_by(batches.c.ended_at, batches.c.id)


def _start_lease(db: Connection, batch: Row[Any], lease_seconds: float) -> Lease | None:
    """Lease `batch`, or fail it and return None if it has reached `MAX_ATTEMPTS`."""
    lease = Lease(
        batch.id,
        batch.domain,
        batch.fresh,
        id=uuid.uuid4().hex,
        sample_count=batch.sample_count,
        normal_class=batch.normal_class,
    )
    db.execute(
        update(batches)
        .where(batches.c.id == batch.id)
        .values(
            status="learning",
            lease_id=lease.id,
            lease_expires_at=time.time() + lease_seconds,
            progress=0,
            reason=None,
        )
    )
    if batch.attempt_count >= MAX_ATTEMPTS:
        _mark_failed(
            db, lease, f"Its lease expired {batch.attempt_count} times; see the log of the learn role."
        )
        return None
    _update_leased_batch(db, lease, attempt_count=batch.attempt_count + 1)
    return lease


def _mark_failed(db: Connection, lease: Lease, reason: str) -> None:
    _update_leased_batch(db, lease, status="failed", lease_id=None, lease_expires_at=None, reason=reason)
    escaped_reason = db.scalar(select(batches.c.reason).where(batches.c.id == lease.batch_id))
    add_event(db, "session.failed", batch=lease.batch_id, domain=lease.domain, reason=escaped_reason)


def _update_leased_batch(db: Connection, lease: Lease, **values: Any) -> None:
    statement = update(batches).where(batches.c.id == lease.batch_id, batches.c.lease_id == lease.id)
    if not db.execute(statement.values(**values)).rowcount:
        raise LeaseLostError(f"Batch {lease.batch_id} was discarded, or another learner has claimed it.")
