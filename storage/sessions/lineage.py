"""Pure functions that plan a rollback or a restore.

The sessions of a domain form a stack, ordered by activation. The top one has the status `active`, and those
below it have the status `replaced`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sprompts.errors import SpromptsError

UNAPPROVED_STATUSES = ("rejected", "held")
"""The statuses of a session that has neither passed the gate nor been approved, and of its batch."""


class SessionNode(NamedTuple):
    """The columns of a session that planning needs."""

    id: int
    domain_key: str
    status: str
    parent_id: int | None
    activated_revision: int
    is_pruned: bool = False

    @property
    def is_on_stack(self) -> bool:
        return self.status in ("active", "replaced")


type SessionGraph = Mapping[int, SessionNode]
"""All sessions of a registry, by id."""


@dataclass(frozen=True)
class ChangePlan:
    """A change to the set of active sessions."""

    rolled_back_ids: tuple[int, ...] = ()
    """Sessions to remove from their stacks. They are either active or replaced now."""
    activated_ids: tuple[int, ...] = ()
    replaced_ids: tuple[int, ...] = ()
    """Sessions that stay on their stacks, inactive until the session above them is rolled back."""

    def apply_to(self, active_ids: Collection[int]) -> tuple[int, ...]:
        """Return the sorted ids that are active after this change, given the `active_ids` before it."""
        remaining_ids = set(active_ids).difference(self.rolled_back_ids, self.replaced_ids)
        return tuple(sorted(remaining_ids.union(self.activated_ids)))

    def to_json(self) -> dict[str, Any]:
        return {
            "taken_out": list(self.rolled_back_ids),
            "brought_back": list(self.activated_ids),
            "replaced": list(self.replaced_ids),
        }


def plan_activation(session_id: int, replaced_id: int | None) -> ChangePlan:
    """Plan to activate `session_id` in place of `replaced_id`, its domain's active session if it has one."""
    return ChangePlan(activated_ids=(session_id,), replaced_ids=() if replaced_id is None else (replaced_id,))


def plan_rollback(
    graph: SessionGraph,
    session_id: int | None = None,
    to_session_id: int | None = None,
    *,
    skip_pruned: bool = False,
) -> ChangePlan:
    """Plan to roll back sessions with their descendants, and to reactivate the sessions that they replaced.

    Args:
        session_id: The session to roll back. The default is the most recently activated one.
        to_session_id: Instead, roll back every session that was activated after this one.
        skip_pruned: Also roll back each pruned session that would be reactivated, instead of raising
            `SpromptsError`. Its domain gets an older session, or none.
    """
    if session_id is not None and to_session_id is not None:
        raise SpromptsError("Name either a session to roll back or one to roll back to, not both.")
    if to_session_id is not None:
        root_ids = _find_activated_after(graph, to_session_id)
    elif session_id is not None:
        root_ids = {get_node(graph, session_id).id}
    else:
        root_ids = {_find_last_activated(graph)}
    rolled_back_ids = {node_id for node_id in find_subtree_ids(graph, root_ids) if graph[node_id].is_on_stack}
    if not rolled_back_ids:
        raise SpromptsError(f"Session {session_id} is already inactive.")

    remaining = [node for node in graph.values() if node.is_on_stack and node.id not in rolled_back_ids]
    top_by_domain: dict[str, SessionNode] = {}
    for node in sorted(remaining, key=lambda node: node.activated_revision, reverse=True):
        if node.domain_key in top_by_domain:
            continue
        if not node.is_pruned:
            top_by_domain[node.domain_key] = node
        elif skip_pruned:
            rolled_back_ids.add(node.id)
        else:
            raise SpromptsError(
                f"This rollback would reactivate session {node.id}, whose tensors were pruned (see "
                "rollback_depth). Roll back fewer sessions, restore a backup that has it, or pass "
                "--skip-pruned to leave its domain with an older session or none."
            )
    activated_ids = [node.id for node in top_by_domain.values() if node.status != "active"]
    return ChangePlan(
        rolled_back_ids=tuple(sorted(rolled_back_ids)), activated_ids=tuple(sorted(activated_ids))
    )


def plan_restore(graph: SessionGraph, session_id: int) -> ChangePlan:
    """Plan to activate a replaced or rolled-back session in place of its domain's active session."""
    restored = get_node(graph, session_id)
    if restored.status == "active":
        raise SpromptsError(f"Session {session_id} is already active.")
    if restored.status == "deleted":
        raise SpromptsError(f"Session {session_id} was deleted, so it cannot be restored.")
    if restored.status in UNAPPROVED_STATUSES:
        raise SpromptsError(f"Session {session_id} is {restored.status}; `sessions approve` activates it.")
    # Its descendants cannot stay below it on the stack: rolling it back would remove them, not activate them.
    descendant_ids = find_subtree_ids(graph, {session_id}) - {session_id}
    rolled_back_ids = {node_id for node_id in descendant_ids if graph[node_id].is_on_stack}
    active_ids = {
        node.id
        for node in graph.values()
        if node.domain_key == restored.domain_key and node.status == "active"
    }
    return ChangePlan(
        rolled_back_ids=tuple(sorted(rolled_back_ids)),
        activated_ids=(session_id,),
        replaced_ids=tuple(active_ids - rolled_back_ids),
    )


def find_unserved_by_pruning(graph: SessionGraph, plan: ChangePlan) -> list[int]:
    """Return the active sessions whose domain `plan` leaves with none, rolling back pruned sessions too."""
    removed_nodes = [graph[node_id] for node_id in plan.rolled_back_ids]
    domain_keys = {node.domain_key for node in removed_nodes if node.is_pruned}
    domain_keys -= {graph[node_id].domain_key for node_id in plan.activated_ids}
    return [node.id for node in removed_nodes if node.status == "active" and node.domain_key in domain_keys]


def get_node(graph: SessionGraph, session_id: int) -> SessionNode:
    """Return the node of a user-supplied `session_id`, or raise `SpromptsError`."""
    if session_id not in graph:
        raise SpromptsError(f"There is no session {session_id}.")
    return graph[session_id]


def find_subtree_ids(graph: SessionGraph, root_ids: Collection[int]) -> set[int]:
    """Return `root_ids` and the ids of all their descendants."""
    subtree_ids = set(root_ids)
    for node_id in sorted(graph):  # One pass suffices, because a parent has a lower id than its children.
        if graph[node_id].parent_id in subtree_ids:
            subtree_ids.add(node_id)
    return subtree_ids


def _find_last_activated(graph: SessionGraph) -> int:
    active_nodes = [node for node in graph.values() if node.status == "active"]
    if not active_nodes:
        raise SpromptsError("No session is active, so there is nothing to roll back.")
    return max(active_nodes, key=lambda node: node.activated_revision).id


def _find_activated_after(graph: SessionGraph, session_id: int) -> set[int]:
    target = get_node(graph, session_id)
    if not target.is_on_stack:
        hint = "; `sessions restore` reactivates it" if target.status == "rolled_back" else ""
        raise SpromptsError(f"Session {session_id} is inactive{hint}.")
    later_ids = {
        node.id
        for node in graph.values()
        if node.is_on_stack and node.activated_revision > target.activated_revision
    }
    if not later_ids:
        raise SpromptsError(f"No session was activated after session {session_id}.")
    return later_ids
