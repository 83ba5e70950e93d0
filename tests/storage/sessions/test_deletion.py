import random
import sqlite3
import subprocess
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import select

from sprompts.core.gate_decision import GateDecision
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.daemon.models import revision_watcher
from sprompts.errors import SpromptsError
from sprompts.storage import schema
from sprompts.storage.batches.approval import approve_session
from sprompts.storage.outbox import get_unpublished_events
from sprompts.storage.registry import Registry
from sprompts.storage.sessions import deletion
from sprompts.storage.sessions.admission import admit_session
from sprompts.storage.sessions.deletion import build_deletion_plan, delete_session, plan_deletion
from sprompts.storage.sessions.history import list_history
from sprompts.storage.sessions.lineage import SessionNode
from sprompts.storage.sessions.queries import get_session, list_sessions, load_parent, load_sessions
from sprompts.storage.sessions.revisions import (
    ParentChangedError,
    activate_session,
    get_current_revision,
    restore_session,
    roll_back_sessions,
)
from sprompts.storage.sessions.transfer import export_sessions


def get_statuses(registry):
    return [session.status for session in list_sessions(registry)]


def test_deletion_includes_descendants_and_reactivates_the_predecessor(registry, add_active_session):
    for domain in ("day", "night", "day", "day"):
        add_active_session(domain)
    assert plan_deletion(registry, 3).to_json() == {"deleted": [3, 4], "brought_back": [1]}
    result = delete_session(registry, 3, reason="consent withdrawn")
    assert result.to_json() == {"revision": 5, "deleted": [3, 4], "brought_back": [1], "in_service": [1, 2]}
    assert get_statuses(registry) == ["active", "active", "deleted", "deleted"]
    with registry.read() as db:
        assert set(db.scalars(select(schema.tensors.c.session_id))) == {1, 2}
    assert get_session(registry, 4).details == {}
    entries = [entry for entry in list_history(registry) if entry.action == "delete"]
    assert [(entry.session_id, entry.reason) for entry in entries] == [
        (3, "consent withdrawn"),
        (4, "consent withdrawn"),
    ]
    assert all("@" in entry.actor and entry.time for entry in entries)
    events = get_unpublished_events(registry).values()
    assert [event["session"] for event in events if event["type"] == "session.deleted"] == [3, 4]
    assert delete_session(registry, 3).deleted_ids == ()
    assert load_parent(registry, "day").id == 1


def test_deletion_includes_a_rolled_back_child_but_not_a_fresh_successor(registry, add_active_session):
    add_active_session("day")
    add_active_session("day")
    roll_back_sessions(registry)
    add_active_session("day", fresh=True)
    assert delete_session(registry, 1).deleted_ids == (1, 2)
    roll_back_sessions(registry)
    assert get_statuses(registry) == ["deleted", "deleted", "rolled_back"]
    expected_revision = get_current_revision(registry)
    delete_session(registry, 3)
    assert get_current_revision(registry) == expected_revision


def test_deleted_session_cannot_be_restored_exported_or_extended(
    registry, add_active_session, make_session, identity, tmp_path
):
    add_active_session("day")
    delete_session(registry, 1)
    with pytest.raises(SpromptsError, match="deleted"):
        restore_session(registry, 1)
    with pytest.raises(SpromptsError, match="deleted"):
        export_sessions(registry, tmp_path / "export", [1])
    # A learn worker loaded it as a parent before the deletion.
    with pytest.raises(ParentChangedError), registry.write() as db:
        activate_session(db, make_session("day"), identity, parent_id=1)
    assert get_statuses(registry) == ["deleted"]
    assert get_current_revision(registry) == (2, ())


def test_held_session_is_not_exported_and_is_deleted_with_its_parent(
    registry, add_active_session, make_session, identity, tmp_path
):
    add_active_session("day")
    with registry.write() as db:
        admit_session(db, make_session("day"), identity, parent_id=1, decision=GateDecision("held", "manual"))
    with pytest.raises(SpromptsError, match="held, so it cannot be exported"):
        export_sessions(registry, tmp_path / "export", [2])
    assert delete_session(registry, 1).deleted_ids == (1, 2)
    with pytest.raises(SpromptsError, match="deleted"):
        approve_session(registry, 2)


def test_deletion_fails_if_the_confirmed_plan_is_outdated(registry, add_active_session):
    plan = plan_deletion(registry, add_active_session("day"))
    add_active_session("day")
    with pytest.raises(SpromptsError, match="nothing was deleted"):
        delete_session(registry, 1, confirmed_plan=plan)
    assert get_statuses(registry) == ["replaced", "active"]


def test_revision_watcher_recovers_from_a_deletion_during_loading(
    registry, add_active_session, identity, monkeypatch
):
    class RecordingModel:
        def __init__(self):
            self.identity = identity
            self.active_ids = None

        def activate_sessions(self, sessions, revision):
            self.active_ids = list(sessions)

    def delete_then_load_sessions(registry, session_ids):
        delete_session(registry, 2)
        return load_sessions(registry, session_ids)

    add_active_session("day")
    add_active_session("night")
    model = RecordingModel()
    monkeypatch.setattr(revision_watcher, "load_sessions", delete_then_load_sessions)
    revision_watcher.RevisionWatcher(registry, model).refresh()
    assert model.active_ids == [1]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.booleans(), st.booleans()), min_size=1, max_size=12),
    st.data(),
)
def test_deletion_plan_covers_all_descendants_and_activates_the_top_of_each_stack(trainings, data):
    graph = {}
    active_ids = {}
    for session_id, (domain, fresh, rejected) in enumerate(trainings, 1):
        predecessor_id = active_ids.get(domain)
        graph[session_id] = SessionNode(
            id=session_id,
            domain_key=domain,
            status="rejected" if rejected else "active",
            parent_id=None if fresh else predecessor_id,
            activated_revision=session_id,
        )
        if not rejected:
            if predecessor_id is not None:
                graph[predecessor_id] = graph[predecessor_id]._replace(status="replaced")
            active_ids[domain] = session_id
    root_id = data.draw(st.sampled_from(list(graph)))
    plan = build_deletion_plan(graph, root_id)
    for node in graph.values():
        assert (node.id in plan.deleted_ids) == (node.id == root_id or node.parent_id in plan.deleted_ids)
    remaining = [node for node in graph.values() if node.is_on_stack and node.id not in plan.deleted_ids]
    still_active_ids = {node.id for node in remaining if node.status == "active"}
    top_ids = {node.domain_key: node.id for node in remaining}.values()
    assert still_active_ids | set(plan.activated_ids) == set(top_ids)


def find_tags(directory):
    """Return the numbers of the sessions whose tag occurs in a file under `directory`."""
    # A subprocess reads the files, because closing one here would release this process's SQLite locks on it.
    output = subprocess.run(["grep", "-rahoE", "<MARK[0-9]{4}", directory], capture_output=True).stdout
    return {int(tag.removeprefix(b"<MARK")) for tag in output.split()}


class TestSqliteFiles:
    @pytest.fixture
    def database_url(self, tmp_path):
        return f"sqlite:///{tmp_path / 'registry.db'}"

    @pytest.fixture
    def add_tagged_session(self, registry, identity):
        """Adds a session whose tensors and statistics repeat a tag, which any 30 of their bytes contain."""

        def add_session(number, byte_count):
            blobs = [(f"<MARK{number:04}{suffix}>".encode() * byte_count)[:byte_count] for suffix in "ts"]
            session = Session(f"d{number}", ("a",), 9, SessionDetails(9), *blobs)
            with registry.write() as db:
                activate_session(db, session, identity, parent_id=None)

        return add_session

    def test_no_bytes_of_a_deleted_session_remain(self, registry, add_tagged_session, database_url, tmp_path):
        """Without `tensors.padding`, SQLite 3.40 keeps a stale copy of the ninth deleted session."""
        rng = random.Random(15)
        remaining_ids = set(range(1, 41))
        for session_id in sorted(remaining_ids):
            add_tagged_session(session_id, rng.randint(60, rng.choice([300, 900, 30_000])))
        assert find_tags(tmp_path) == remaining_ids
        # A second connection, like a daemon's, prevents the checkpoint that SQLite runs on the last close.
        with Registry(database_url):
            for session_id in rng.sample(sorted(remaining_ids), 35)[:15]:
                delete_session(registry, session_id)
                remaining_ids.remove(session_id)
                assert find_tags(tmp_path) == remaining_ids

    def test_blocking_reader_is_reported_and_a_second_call_finishes_the_erasure(
        self, registry, add_tagged_session, tmp_path, monkeypatch
    ):
        add_tagged_session(1, 50_000)
        monkeypatch.setattr(deletion, "WAL_TRUNCATION_TIMEOUT_SECONDS", 0)
        with closing(sqlite3.connect(tmp_path / "registry.db", isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM sessions").fetchall()
            with pytest.raises(SpromptsError, match="run this command again"):
                delete_session(registry, 1)
        assert get_statuses(registry) == ["deleted"]
        assert find_tags(tmp_path) == {1}
        delete_session(registry, 1)
        assert find_tags(tmp_path) == set()
