"""Reads the input of `plan_sessions`, and applies its plan to the sessions and the history."""

from collections.abc import Mapping

from sqlalchemy import Connection, delete, insert, select, update

from sprompts.errors import CorruptSessionError
from sprompts.storage.backup.rows import RowValues, insert_rows, read_rows, remove_id
from sprompts.storage.backup.session_plan import SessionPlan, SessionState
from sprompts.storage.schema import history, sessions, tensors
from sprompts.storage.sessions.columns import SESSION_COLUMNS
from sprompts.storage.sessions.queries import (
    CHECKSUMS_KEY,
    get_stored_checksums,
    load_session,
    read_session_graph,
)
from sprompts.storage.sessions.revisions import read_current_revision
from sprompts.storage.sessions.transfer import compute_row_fingerprint

RESTORE_ACTION = "restore_backup"
"""The action of a restore in the history. "restore" is that of `sessions restore`."""


def read_session_states(db: Connection) -> dict[int, SessionState]:
    # The graph is read last, so that it includes every row that was read before it.
    rows = db.execute(select(*SESSION_COLUMNS)).all()
    entries = db.execute(select(history.c.action, history.c.removed_ids).order_by(history.c.id))
    last_removals = {session_id: action for action, removed_ids in entries for session_id in removed_ids}
    graph = read_session_graph(db)
    return {
        row.id: SessionState(
            node=graph[row.id],
            key=(row.domain_key, row.created_at),
            fingerprint=compute_row_fingerprint(row),
            is_rolled_back_by_restore=row.status == "rolled_back"
            and last_removals.get(row.id) == RESTORE_ACTION,
        )
        for row in rows
    }


def merge_sessions(source: Connection, db: Connection, plan: SessionPlan, reason: str) -> None:
    """Apply `plan`, except its deletions. Missing and corrupt tensors are copied from the backup `source`."""
    # A domain has at most one active session after each statement, so the activations come last.
    db.execute(update(sessions).where(sessions.c.status == "active").values(status="replaced"))
    for session_id in plan.change.rolled_back_ids:
        db.execute(
            update(sessions).where(sessions.c.id == session_id).values(status="rolled_back", reason=reason)
        )
    added_ids = set(plan.added_ids)
    for row in read_rows(source, sessions):
        if plan.id_map[row["id"]] in added_ids:
            _add_session(source, db, row, plan)
        else:
            _update_session(source, db, row, plan)
    for session_id in plan.active_ids:
        db.execute(update(sessions).where(sessions.c.id == session_id).values(status="active"))


def merge_history(source: Connection, db: Connection, id_map: Mapping[int, int]) -> None:
    """Append the backup's entries that the target lacks. A revision number that is in use is omitted."""
    known_keys = {tuple(row) for row in db.execute(select(history.c.time, history.c.action))}
    last_revision = read_current_revision(db).number

    def translate_entry(row: RowValues) -> RowValues:
        return {
            **remove_id(row),
            **{
                key: [id_map[old_id] for old_id in row[key]]
                for key in ("added_ids", "removed_ids", "active_ids")
            },
            "session_id": id_map.get(row["session_id"]),
            "revision": row["revision"] if (row["revision"] or 0) > last_revision else None,
        }

    rows = (row for row in read_rows(source, history) if (row["time"], row["action"]) not in known_keys)
    insert_rows(db, history, map(translate_entry, rows))


def _add_session(source: Connection, db: Connection, row: RowValues, plan: SessionPlan) -> None:
    session_id = plan.id_map[row["id"]]
    status = plan.statuses[session_id]
    values = row | {
        "id": session_id,
        "parent_id": plan.id_map.get(row["parent_id"]),
        "status": "replaced" if status == "active" else status,
    }
    if status == "deleted":
        values["details"] = {CHECKSUMS_KEY: get_stored_checksums(row["details"])}
    db.execute(insert(sessions).values(values))
    if status != "deleted":
        _copy_tensors(source, db, row["id"], session_id)


def _update_session(source: Connection, db: Connection, row: RowValues, plan: SessionPlan) -> None:
    session_id = plan.id_map[row["id"]]
    status = plan.statuses[session_id]
    if status == "deleted":
        return
    values: RowValues = {"status": status}
    if status in ("active", "replaced"):
        values = {"status": "replaced", "reason": None, "activated_revision": row["activated_revision"]}
    if row["status"] != "deleted" and not _is_loadable(db, session_id):
        values |= {"classes": row["classes"], "details": row["details"]}
        _copy_tensors(source, db, row["id"], session_id)
    db.execute(update(sessions).where(sessions.c.id == session_id).values(values))


def _copy_tensors(source: Connection, db: Connection, source_id: int, session_id: int) -> None:
    for row in read_rows(source, tensors, tensors.c.session_id == source_id):
        db.execute(delete(tensors).where(tensors.c.session_id == session_id))
        insert_rows(db, tensors, [row | {"session_id": session_id}])


def _is_loadable(db: Connection, session_id: int) -> bool:
    try:
        load_session(db, session_id, with_statistics=True)
    except CorruptSessionError:
        return False
    return True
