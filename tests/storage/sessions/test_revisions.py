import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.core.identity import ModelIdentity
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.errors import SpromptsError
from sprompts.storage.outbox import get_unpublished_events, mark_events_published
from sprompts.storage.registry import Registry, StorageError
from sprompts.storage.sessions.history import list_history
from sprompts.storage.sessions.lineage import ChangePlan
from sprompts.storage.sessions.queries import get_session, list_sessions, load_parent, load_sessions
from sprompts.storage.sessions.revisions import (
    ParentChangedError,
    activate_session,
    get_current_revision,
    plan_rollback,
    restore_session,
    roll_back_sessions,
)


def get_active_ids(registry):
    """Return the ids of the active sessions, after checking that the current revision agrees."""
    active_ids = [session.id for session in list_sessions(registry) if session.status == "active"]
    assert active_ids == list(get_current_revision(registry).session_ids)
    return active_ids


def test_new_session_replaces_that_of_its_domain_and_keeps_the_first_spelling(registry, add_active_session):
    first_id = add_active_session("Nuit")
    other_id = add_active_session("day")
    second_id = add_active_session(" NUIT ")
    assert get_active_ids(registry) == [other_id, second_id]
    info = get_session(registry, second_id)
    assert (info.domain, info.parent_id, info.details) == ("Nuit", first_id, {"seen": 40})
    session = load_sessions(registry, [other_id])[other_id]
    assert (session.tensors, session.statistics) == (b"tensors of day", b"")
    assert load_parent(registry, "DAY").session.statistics == b"statistics"


def test_successive_rollbacks_undo_activations_in_reverse_order(registry, add_active_session):
    a1, b1, a2 = map(add_active_session, "aba")
    for expected_ids in ([a1, b1], [a1], []):
        roll_back_sessions(registry)
        assert get_active_ids(registry) == expected_ids
    with pytest.raises(SpromptsError, match="nothing to roll back"):
        roll_back_sessions(registry)
    assert restore_session(registry, a2).active_ids == (a2,)


def test_rollback_includes_descendants(registry, add_active_session):
    a1, a2, b1, a3 = map(add_active_session, "aaba")
    assert plan_rollback(registry, a2) == ChangePlan(rolled_back_ids=(a2, a3), activated_ids=(a1,))
    assert roll_back_sessions(registry, a2).to_json() == {
        "revision": 5,
        "taken_out": [a2, a3],
        "brought_back": [a1],
        "replaced": [],
        "in_service": [a1, b1],
    }
    assert get_active_ids(registry) == [a1, b1]


def test_fresh_session_stays_active_when_its_predecessor_is_rolled_back(registry, add_active_session):
    predecessor_id = add_active_session("a")
    fresh_id = add_active_session("a", fresh=True)
    roll_back_sessions(registry, predecessor_id)
    assert get_active_ids(registry) == [fresh_id]
    roll_back_sessions(registry)
    assert get_active_ids(registry) == []


def test_rollback_to_a_session_removes_all_later_ones(registry, add_active_session):
    a1, b1 = map(add_active_session, "ab")
    add_active_session("a", fresh=True)
    c1 = add_active_session("c")
    roll_back_sessions(registry, to_session_id=b1)
    assert get_active_ids(registry) == [a1, b1]
    for session_id, expected_text in (
        (b1, "No session was activated"),
        (c1, "restore"),
        (99, "no session 99"),
    ):
        with pytest.raises(SpromptsError, match=expected_text):
            roll_back_sessions(registry, to_session_id=session_id)


def test_rollback_fails_if_the_confirmed_plan_is_outdated(registry, add_active_session):
    add_active_session("a")
    plan = plan_rollback(registry)
    add_active_session("b")
    with pytest.raises(SpromptsError, match="changed after the confirmation"):
        roll_back_sessions(registry, confirmed_plan=plan)
    assert len(get_active_ids(registry)) == 2


def test_activation_requires_the_parent_to_be_active(registry, add_active_session, make_session, identity):
    parent_id = add_active_session("a")
    with pytest.raises(ParentChangedError), registry.write() as db:
        activate_session(db, make_session("a"), identity, parent_id=None)
    roll_back_sessions(registry)
    with pytest.raises(ParentChangedError), registry.write() as db:
        activate_session(db, make_session("a"), identity, parent_id=parent_id)
    assert len(list_sessions(registry)) == 1


def test_history_and_events_record_each_change_with_actor_and_reason(registry, add_active_session):
    session_id = add_active_session("a")
    roll_back_sessions(registry, reason="bad\0 \x1b[2Jlabels")
    restore_session(registry, session_id)
    history = list_history(registry)
    assert [(entry.revision, entry.action, entry.active_ids) for entry in history] == [
        (1, "activate", (session_id,)),
        (2, "rollback", ()),
        (3, "restore", (session_id,)),
    ]
    assert history[1].reason == r"bad\x00 \x1b[2Jlabels"
    assert "@" in history[1].actor
    events = get_unpublished_events(registry)
    event_types = [event["type"] for event in events.values()]
    assert event_types == ["session.activated", "session.rolled_back", "session.activated"]
    mark_events_published(registry, list(events))
    assert get_unpublished_events(registry) == {}


STEPS = st.tuples(st.sampled_from(["train", "fresh", "rollback", "to", "restore"]), st.integers(1, 6))


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS, max_size=14))
def test_rollback_undoes_an_activation_after_any_history(tmp_path_factory, steps):
    def add_session(domain, fresh):
        parent = None if fresh else load_parent(registry, domain)
        session = Session(domain, ("a",), 1, SessionDetails(1), b"")
        identity = ModelIdentity(method="method", backbone="backbone", weights_digest="digest")
        with registry.write() as db:
            activate_session(db, session, identity, parent_id=parent and parent.id, fresh=fresh)

    actions = {
        "train": lambda number: add_session("ab"[number % 2], fresh=False),
        "fresh": lambda number: add_session("ab"[number % 2], fresh=True),
        "rollback": lambda number: roll_back_sessions(registry, number),
        "to": lambda number: roll_back_sessions(registry, to_session_id=number),
        "restore": lambda number: restore_session(registry, number),
    }
    with Registry(f"sqlite:///{tmp_path_factory.mktemp('history')}/registry.db") as registry:
        for action, number in steps:
            try:
                actions[action](number)
            except StorageError:
                raise
            except SpromptsError:
                continue  # The session does not exist, or the action does not apply to it.
        expected_ids = get_active_ids(registry)
        add_session("a", fresh=False)
        roll_back_sessions(registry)
        assert get_active_ids(registry) == expected_ids
