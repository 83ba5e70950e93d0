"""A pure function that plans what a restore does to the sessions of the target registry."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sprompts.storage.sessions.lineage import ChangePlan, SessionNode, find_subtree_ids


class SessionState(NamedTuple):
    """A session of the backup or of the target."""

    node: SessionNode
    key: Hashable
    """Equal for the same session in any registry, whatever its id."""
    fingerprint: str
    is_rolled_back_by_restore: bool = False
    """An earlier restore rolled it back, rather than an operator who named it."""


@dataclass(frozen=True)
class SessionPlan:
    """All ids are those of the target, except the keys of `id_map`."""

    id_map: Mapping[int, int]
    """The id in the target, by id in the backup."""
    added_ids: tuple[int, ...]
    statuses: Mapping[int, str]
    """The new status of every session, before `deleted_ids` are deleted."""
    change: ChangePlan
    deleted_ids: tuple[int, ...]
    """Sessions that the backup records as deleted and the target does not, with their descendants."""
    excluded_ids: tuple[int, ...]
    """Sessions that do not get their status from the backup, since the target deleted or rolled them back."""

    @property
    def active_ids(self) -> tuple[int, ...]:
        return tuple(sorted(key for key, status in self.statuses.items() if status == "active"))


def assign_ids(new_ids: Collection[int], used_ids: Collection[int], last_reserved_id: int) -> dict[int, int]:
    """Map `new_ids` to themselves if they all follow `used_ids`, and otherwise past `last_reserved_id`.

    >>> assign_ids([3, 4], [1, 2], 10), assign_ids([2, 4], [1, 2], 10)
    ({3: 3, 4: 4}, {2: 11, 4: 12})
    """
    if min(new_ids, default=0) > max(used_ids, default=0):
        return {new_id: new_id for new_id in new_ids}
    return {new_id: target_id for target_id, new_id in enumerate(sorted(new_ids), last_reserved_id + 1)}


def plan_sessions(
    backup: Mapping[int, SessionState],
    target: Mapping[int, SessionState],
    last_reserved_id: int,
    *,
    include_removed: bool = False,
) -> SessionPlan:
    """Plan to give each domain the stack that it has in `backup`. Other sessions on a stack are rolled back.

    Args:
        last_reserved_id: An added session whose id is not free gets one above this.
        include_removed: Also bring back the sessions that the target has deleted or rolled back.
    """
    ids_by_key = {state.key: session_id for session_id, state in target.items()}
    id_map = {state.node.id: ids_by_key[state.key] for state in backup.values() if state.key in ids_by_key}
    added_id_map = assign_ids(backup.keys() - id_map.keys(), target.keys(), last_reserved_id)
    id_map |= added_id_map
    removals = {} if include_removed else _find_removals(backup, target, id_map)

    graph = {session_id: state.node for session_id, state in target.items()}
    statuses = {node.id: "rolled_back" if node.is_on_stack else node.status for node in graph.values()}
    stacked_nodes = []
    for node in (state.node for state in backup.values()):
        session_id = id_map[node.id]
        current = graph.get(session_id)
        if node.id in removals:
            statuses[session_id] = removals[node.id]
        elif node.is_on_stack:
            has_tensors = current is not None and not current.is_pruned and current.status != "deleted"
            stacked_nodes.append(node._replace(id=session_id, is_pruned=node.is_pruned and not has_tensors))
        elif current is None or (current.status == "deleted" and node.status != "deleted"):
            statuses[session_id] = node.status
    statuses |= _assign_stack_statuses(stacked_nodes)

    backup_deleted_ids = {id_map[key] for key, state in backup.items() if state.node.status == "deleted"}
    deleted_ids = find_subtree_ids(graph, backup_deleted_ids)
    return SessionPlan(
        id_map=id_map,
        added_ids=tuple(sorted(added_id_map.values())),
        statuses=statuses,
        change=_build_change(graph, statuses),
        deleted_ids=tuple(sorted(key for key in deleted_ids if statuses[key] != "deleted")),
        excluded_ids=tuple(sorted(id_map[key] for key in removals)),
    )


def _find_removals(
    backup: Mapping[int, SessionState], target: Mapping[int, SessionState], id_map: Mapping[int, int]
) -> dict[int, str]:
    """Return "deleted" or "rolled_back" for the sessions that the target has removed, by id in the backup."""
    deleted_fingerprints = {state.fingerprint for state in target.values() if state.node.status == "deleted"}
    removals: dict[int, str] = {}
    for session_id, (node, _, fingerprint, _) in sorted(backup.items()):
        current = target.get(id_map[session_id])
        if current and not current.is_rolled_back_by_restore:
            status: str | None = current.node.status
        elif current is None and fingerprint in deleted_fingerprints:
            status = "deleted"
        else:
            status = removals.get(node.parent_id or 0)
        if (status == "deleted" and node.status != "deleted") or (
            status == "rolled_back" and node.is_on_stack
        ):
            removals[session_id] = status
    return removals


def _assign_stack_statuses(nodes: Collection[SessionNode]) -> dict[int, str]:
    """Activate each domain's latest session that has its tensors, and roll back the pruned ones above it."""
    statuses = {}
    served_domain_keys = set()
    for node in sorted(nodes, key=lambda node: node.activated_revision, reverse=True):
        if node.domain_key in served_domain_keys:
            statuses[node.id] = "replaced"
        elif node.is_pruned:
            statuses[node.id] = "rolled_back"
        else:
            statuses[node.id] = "active"
            served_domain_keys.add(node.domain_key)
    return statuses


def _build_change(graph: Mapping[int, SessionNode], statuses: Mapping[int, str]) -> ChangePlan:
    active_ids = {node.id for node in graph.values() if node.status == "active"}
    stacked_ids = {node.id for node in graph.values() if node.is_on_stack}
    return ChangePlan(
        rolled_back_ids=tuple(sorted(key for key in stacked_ids if statuses[key] == "rolled_back")),
        activated_ids=tuple(sorted(key for key in statuses.keys() - active_ids if statuses[key] == "active")),
        replaced_ids=tuple(sorted(key for key in active_ids if statuses[key] == "replaced")),
    )
