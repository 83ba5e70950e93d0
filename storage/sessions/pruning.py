"""Frees the tensors of old inactive sessions, which limits how far a domain can be rolled back.

A pruned session keeps its row, with its status, parent and checksums, so lineage and imports still see it.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, select, update

from sprompts.core.names import get_name_key
from sprompts.errors import SpromptsError
from sprompts.storage import schema
from sprompts.storage.bulk import build_in_clause
from sprompts.storage.registry import Registry
from sprompts.storage.schema import sessions, tensors
from sprompts.storage.sessions.columns import DETAILS_COLUMN
from sprompts.storage.sessions.queries import AUTO_PRUNE_KEY
from sprompts.storage.sessions.revisions import record_action

DEFAULT_ROLLBACK_DEPTH = 10
PRUNABLE_STATUSES = ("replaced", "rolled_back", "rejected")


class PruneCandidate(NamedTuple):
    """An inactive session that has its tensors."""

    id: int
    domain_key: str
    status: str
    activated_revision: int | None
    byte_count: int
    allows_auto_prune: bool


@dataclass(frozen=True)
class PrunePlan:
    """The sessions whose tensors are freed, and the size of those tensors."""

    pruned_ids: tuple[int, ...]
    byte_count: int

    def to_json(self) -> dict[str, Any]:
        return {"pruned": list(self.pruned_ids), "bytes": self.byte_count}


def build_prune_plan(
    candidates: Iterable[PruneCandidate], keep_count: int, *, automatic: bool = False
) -> PrunePlan:
    """Plan to prune all but the `keep_count` latest candidates of each domain and status.

    With `automatic`, only the candidates that allow it are pruned.
    """
    groups = defaultdict(list)
    for candidate in sorted(candidates, key=lambda row: (row.activated_revision or 0, row.id), reverse=True):
        groups[candidate.domain_key, candidate.status].append(candidate)
    pruned = [
        candidate
        for group in groups.values()
        for candidate in group[keep_count:]
        if candidate.allows_auto_prune or not automatic
    ]
    return PrunePlan(
        pruned_ids=tuple(sorted(candidate.id for candidate in pruned)),
        byte_count=sum(candidate.byte_count for candidate in pruned),
    )


def plan_pruning(registry: Registry, keep_count: int, *, domain: str | None = None) -> PrunePlan:
    """Return the plan that `prune_sessions` would apply now."""
    with registry.read() as db:
        return build_prune_plan(_read_candidates(db, domain), keep_count)


def prune_sessions(
    registry: Registry,
    keep_count: int,
    *,
    domain: str | None = None,
    reason: str | None = None,
    confirmed_plan: PrunePlan | None = None,
    automatic: bool = False,
) -> PrunePlan:
    """Free the tensors of the sessions that `build_prune_plan` selects.

    Args:
        domain: The only domain to prune. The default is all domains.
        confirmed_plan: The plan that the user confirmed. If the current plan differs, nothing is changed and
            `SpromptsError` is raised.
    """
    with registry.write() as db:
        plan = build_prune_plan(_read_candidates(db, domain), keep_count, automatic=automatic)
        if confirmed_plan is not None and plan != confirmed_plan:
            raise SpromptsError("The sessions changed after the confirmation, so nothing was pruned.")
        db.execute(delete(tensors).where(build_in_clause(db, tensors.c.session_id, plan.pruned_ids)))
        for session_id in plan.pruned_ids:
            record_action(db, "prune", session_id, reason)
    if plan.pruned_ids:
        registry.vacuum_table(tensors)
    return plan


def get_rollback_depth(registry: Registry) -> int:
    """Return the stored rollback depth, or DEFAULT_ROLLBACK_DEPTH if none was ever set."""
    with registry.read() as db:
        return db.scalar(select(schema.registry.c.rollback_depth)) or DEFAULT_ROLLBACK_DEPTH


def store_rollback_depth(registry: Registry, rollback_depth: int | None) -> None:
    """Make `rollback_depth` apply to every process of the registry. None keeps the stored value."""
    if rollback_depth is not None:
        with registry.write() as db:
            db.execute(update(schema.registry).values(rollback_depth=rollback_depth))


def apply_rollback_depth(registry: Registry, new_rollback_depth: int | None = None) -> None:
    """Prune the sessions beyond the rollback depth, except those stored by a version that pruned nothing.

    Args:
        new_rollback_depth: If not None, it first replaces the stored depth.
    """
    store_rollback_depth(registry, new_rollback_depth)
    rollback_depth = get_rollback_depth(registry)
    prune_sessions(registry, rollback_depth, reason=f"beyond rollback_depth={rollback_depth}", automatic=True)


def _read_candidates(db: Connection, domain: str | None) -> list[PruneCandidate]:
    byte_count = func.length(tensors.c.serving) + func.length(tensors.c.statistics)
    columns = sessions.c["id", "domain_key", "status", "activated_revision"]
    query = select(*columns, byte_count, DETAILS_COLUMN).join_from(sessions, tensors)
    if domain is not None:
        in_domain = sessions.c.domain_key == get_name_key(domain)
        if db.scalar(select(sessions.c.id).where(in_domain).limit(1)) is None:
            raise SpromptsError(f"No session has the domain {domain}.")
        query = query.where(in_domain)
    rows = db.execute(query.where(sessions.c.status.in_(PRUNABLE_STATUSES)))
    return [PruneCandidate._make([*values, AUTO_PRUNE_KEY in details]) for *values, details in rows]
