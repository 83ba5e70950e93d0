"""Export of sessions from a registry to a file, and import in the other direction."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, select

from sprompts.core.export import (
    NO_SESSIONS_MESSAGE,
    Export,
    compute_fingerprint,
    compute_session_fingerprint,
    write_export,
)
from sprompts.core.identity import ModelIdentity
from sprompts.core.names import get_name_key
from sprompts.core.session import Session
from sprompts.errors import SpromptsError
from sprompts.storage.registry import Registry
from sprompts.storage.schema import sessions
from sprompts.storage.sessions import lineage, revisions
from sprompts.storage.sessions.admission import hold_imported_session
from sprompts.storage.sessions.columns import SESSION_COLUMNS
from sprompts.storage.sessions.identity import bind_identity, get_identity
from sprompts.storage.sessions.queries import (
    find_active_id,
    get_stored_checksums,
    load_session,
    read_session_graph,
)


@dataclass(frozen=True)
class ImportResult:
    """The outcome for one session of an export file."""

    id_in_file: int
    domain: str
    id: int
    """Its id in this registry, or that of the deleted ancestor because of which it was not imported."""
    status: str
    imported: bool
    """False if the registry already had the session, which then keeps its status."""
    replaced_id: int | None

    def to_json(self) -> dict[str, Any]:
        return {
            "id_in_file": self.id_in_file,
            "domain": self.domain,
            "id": self.id,
            "status": self.status,
            "imported": self.imported,
            "replaced": self.replaced_id,
        }


def export_sessions(
    registry: Registry,
    path: Path,
    session_ids: Collection[int] = (),
    *,
    overwrite: bool = False,
    reason: str | None = None,
) -> list[int]:
    """Write `session_ids`, or by default the active sessions, to `path`, and return their sorted ids."""
    with registry.read() as db:
        session_ids = sorted(set(session_ids or revisions.read_current_revision(db).session_ids))
        _check_exportable(read_session_graph(db), session_ids)
        rows_by_id = _read_rows(db)
        exported_sessions = {}
        for session_id in session_ids:
            session = load_session(db, session_id, with_statistics=True)
            ancestors = _list_ancestor_fingerprints(rows_by_id, session_id)
            exported_sessions[session_id] = replace(session, ancestors=ancestors)
    identity = get_identity(registry)
    if identity is None:
        raise SpromptsError(NO_SESSIONS_MESSAGE)
    write_export(path, Export(identity, exported_sessions), overwrite=overwrite)
    with registry.write() as db:
        for session_id in session_ids:
            revisions.record_action(db, "export", session_id, reason or f"to {path.name}")
    return session_ids


def import_sessions(
    registry: Registry,
    export: Export,
    identity: ModelIdentity,
    reason: str | None = None,
    *,
    manual: bool = False,
    include_deleted: bool = False,
) -> list[ImportResult]:
    """Store, in one transaction, each session of `export` that the registry does not have.

    The caller must first verify that the model with this `identity` can load the sessions.

    Args:
        manual: Hold the sessions for approval instead of activating them.
        include_deleted: Also import sessions that this registry has deleted, and their descendants.
    """
    with registry.write() as db:
        bind_identity(db, identity)
        rows = [row for row in _read_rows(db).values() if row.status != "deleted" or not include_deleted]
        rows.sort(key=lambda row: row.status != "deleted")  # Of equal sessions, an undeleted one counts.
        rows_by_fingerprint = {compute_row_fingerprint(row): row for row in rows}
        return [
            _import_session(db, id_in_file, session, rows_by_fingerprint, reason, manual=manual)
            for id_in_file, session in export.sessions.items()
        ]


def compute_row_fingerprint(row: Row[Any]) -> str:
    """Return the fingerprint of a row of `sessions`, which deletion and pruning preserve."""
    return compute_fingerprint(row.domain, row.classes, get_stored_checksums(row.details))


def _import_session(
    db: Connection,
    id_in_file: int,
    session: Session,
    rows_by_fingerprint: Mapping[str, Row[Any]],
    reason: str | None,
    *,
    manual: bool,
) -> ImportResult:
    build_result = partial(ImportResult, id_in_file, session.domain, replaced_id=None)
    if existing := rows_by_fingerprint.get(compute_session_fingerprint(session)):
        if existing.status != "deleted":
            # This refills a pruned session, and repairs a corrupt one.
            revisions.store_tensors(db, existing.id, session)
        return build_result(existing.id, existing.status, imported=False)
    # Its nearest ancestor in this registry becomes its parent, so that rolling back or deleting that ancestor
    # includes this session, as it would in the source registry.
    domain_key = get_name_key(session.domain)
    ancestor_rows = (rows_by_fingerprint.get(fingerprint) for fingerprint in session.ancestors)
    parent = next((row for row in ancestor_rows if row and row.domain_key == domain_key), None)
    if parent and parent.status == "deleted":
        return build_result(parent.id, parent.status, imported=False)
    parent_id = parent.id if parent else None
    if hold_reason := _get_hold_reason(parent, manual=manual):
        session_id = hold_imported_session(db, session, parent_id, hold_reason=hold_reason, note=reason)
        return build_result(session_id, "held", imported=True)
    replaced_id = find_active_id(db, domain_key)
    session_id = revisions.insert_session(db, session, parent_id)
    revisions.apply_plan(db, lineage.plan_activation(session_id, replaced_id), "import", session_id, reason)
    return build_result(session_id, "active", imported=True, replaced_id=replaced_id)


def _get_hold_reason(parent: Row[Any] | None, *, manual: bool) -> str | None:
    if parent and parent.status in ("rolled_back", *lineage.UNAPPROVED_STATUSES):
        return f"it inherits from session {parent.id}, which is {parent.status.replace('_', ' ')}"
    return "it was imported, and activation is manual" if manual else None


def _check_exportable(graph: lineage.SessionGraph, session_ids: Collection[int]) -> None:
    ids_by_domain: dict[str, int] = {}
    for session_id in session_ids:
        node = lineage.get_node(graph, session_id)
        # An import activates the session, so exporting an unapproved one would bypass the gate.
        if node.status in ("deleted", *lineage.UNAPPROVED_STATUSES):
            raise SpromptsError(f"Session {session_id} is {node.status}, so it cannot be exported.")
        if node.is_pruned:
            raise SpromptsError(f"Session {session_id} cannot be exported: its tensors were pruned.")
        first_id = ids_by_domain.setdefault(node.domain_key, session_id)
        if first_id != session_id:
            raise SpromptsError(
                f"Sessions {first_id} and {session_id} have the same domain; export each to its own file."
            )


def _read_rows(db: Connection) -> dict[int, Row[Any]]:
    return {row.id: row for row in db.execute(select(*SESSION_COLUMNS).order_by(sessions.c.id))}


def _list_ancestor_fingerprints(rows_by_id: Mapping[int, Row[Any]], session_id: int) -> tuple[str, ...]:
    """Return the fingerprints of a session's ancestors, nearest first."""
    fingerprints = []
    row = rows_by_id.get(session_id)
    while row and (row := rows_by_id.get(row.parent_id)):
        fingerprints.append(compute_row_fingerprint(row))
    return tuple(fingerprints)
