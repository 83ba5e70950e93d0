import random
from dataclasses import replace

import pytest
from sqlalchemy import text, update

from sprompts.core.export import read_export
from sprompts.core.gate_decision import GateDecision
from sprompts.errors import SpromptsError
from sprompts.storage import schema
from sprompts.storage.batches.approval import approve_session
from sprompts.storage.sessions.admission import admit_session
from sprompts.storage.sessions.deletion import delete_session
from sprompts.storage.sessions.pruning import apply_rollback_depth, plan_pruning, prune_sessions
from sprompts.storage.sessions.queries import AUTO_PRUNE_KEY, get_session_row, list_sessions, load_parent
from sprompts.storage.sessions.revisions import (
    activate_session,
    get_current_revision,
    restore_session,
    roll_back_sessions,
)
from sprompts.storage.sessions.transfer import export_sessions, import_sessions

SESSION_BYTES = 200_000


def list_pruned_ids(registry):
    return [session.id for session in list_sessions(registry) if session.is_pruned]


def measure_disk_bytes(registry, tmp_path):
    if registry.is_sqlite:
        return sum(path.stat().st_size for path in tmp_path.glob("registry.db*"))
    with registry.read() as db:
        return db.scalar(text("SELECT pg_total_relation_size('tensors')"))


def test_disk_usage_is_bounded_by_the_rollback_depth(registry, make_session, identity, tmp_path):
    generator = random.Random(0)
    empty_bytes = measure_disk_bytes(registry, tmp_path)
    parent_id = None
    for _ in range(30):
        session = replace(make_session("day"), statistics=generator.randbytes(SESSION_BYTES))
        with registry.write() as db:
            parent_id = activate_session(db, session, identity, parent_id=parent_id)
        apply_rollback_depth(registry, 2)
    assert list_pruned_ids(registry) == list(range(1, 28))
    # Transactions in other databases of a shared PostgreSQL server can delay the reuse of a few rows.
    assert measure_disk_bytes(registry, tmp_path) - empty_bytes < 12 * SESSION_BYTES


@pytest.mark.parametrize(("stored_depth", "expected_ids"), [(None, [1, 2]), (11, [1]), (100, [])])
def test_stored_depth_applies_where_none_is_given(registry, add_active_session, stored_depth, expected_ids):
    apply_rollback_depth(registry, stored_depth)
    for _ in range(13):
        add_active_session("day")
    apply_rollback_depth(registry, None)
    assert list_pruned_ids(registry) == expected_ids


def test_rollback_past_the_depth_is_refused_and_changes_nothing(registry, add_active_session):
    for domain in ("night", "day", "day", "day"):
        add_active_session(domain)
    apply_rollback_depth(registry, 1)
    roll_back_sessions(registry)
    expected_revision = get_current_revision(registry)
    assert expected_revision.session_ids == (1, 3)
    with pytest.raises(SpromptsError, match="reactivate session 2, whose tensors were pruned"):
        roll_back_sessions(registry)
    with pytest.raises(SpromptsError, match="Session 2 cannot be activated: its tensors were pruned"):
        restore_session(registry, 2)
    assert get_current_revision(registry) == expected_revision
    assert roll_back_sessions(registry, skip_pruned=True).active_ids == (1,)


def test_sessions_of_an_older_version_are_pruned_only_on_request(registry, add_active_session):
    for _ in range(4):
        add_active_session("day")
    with registry.write() as db:
        details = {
            key: value for key, value in get_session_row(db, 1).details.items() if key != AUTO_PRUNE_KEY
        }
        db.execute(update(schema.sessions).where(schema.sessions.c.id == 1).values(details=details))
    apply_rollback_depth(registry, 1)
    assert list_pruned_ids(registry) == [2]
    assert delete_session(registry, 3).active_ids == (1,)
    add_active_session("day")
    assert prune_sessions(registry, 0).pruned_ids == (1,)


def test_held_sessions_and_other_domains_are_kept(registry, add_active_session, make_session, identity):
    for domain in ("day", "day", "night", "night"):
        add_active_session(domain)
    for outcome in ("held", "rejected"):
        with registry.write() as db:
            admit_session(db, make_session("day"), identity, parent_id=2, decision=GateDecision(outcome, "x"))
    assert prune_sessions(registry, 0, domain="DAY").pruned_ids == (1, 6)
    with pytest.raises(SpromptsError, match="pruned"):
        approve_session(registry, 6)
    assert approve_session(registry, 5).active_ids == (4, 5)
    with pytest.raises(SpromptsError, match="No session has the domain dawn"):
        plan_pruning(registry, 0, domain="dawn")


def test_lineage_survives_pruning(registry, make_exportable_session, identity, tmp_path):
    for parent_id in (None, 1, 2):
        with registry.write() as db:
            activate_session(db, make_exportable_session("day"), identity, parent_id=parent_id)
    export_sessions(registry, tmp_path / "first", [1])
    prune_sessions(registry, 0)
    with pytest.raises(SpromptsError, match="Session 2 cannot be exported: its tensors were pruned"):
        export_sessions(registry, tmp_path / "second", [2])
    export_sessions(registry, tmp_path / "third")
    assert len(read_export(tmp_path / "third").sessions[3].ancestors) == 2
    import_sessions(registry, read_export(tmp_path / "first"), identity)
    assert list_pruned_ids(registry) == [2]
    assert delete_session(registry, 2).deleted_ids == (2, 3)
    assert load_parent(registry, "day").id == 1
