import pytest
from sqlalchemy import select, text, update

from sprompts.errors import CorruptSessionError, SpromptsError
from sprompts.storage.schema import sessions
from sprompts.storage.sessions.deletion import delete_session
from sprompts.storage.sessions.pruning import apply_rollback_depth
from sprompts.storage.sessions.queries import get_session, list_sessions, load_active_sessions, load_sessions


def test_session_json_has_the_published_keys(registry, add_active_session):
    add_active_session("night")
    session_json = get_session(registry, add_active_session("night")).to_json()
    assert list(session_json.items()) == [
        ("id", 2),
        ("domain", "night"),
        ("status", "active"),
        ("samples", 40),
        ("classes", ["a", "b"]),
        ("parent", 1),
        ("created", session_json["created"]),
        ("reason", None),
        ("pruned", False),
        ("normal", None),
        ("batch", None),
        ("details", {"seen": 40}),
    ]
    assert session_json["created"].endswith("Z")


@pytest.mark.parametrize("session_id", [1, 2**31, -(2**70)])
def test_unknown_session_id_is_reported(registry, session_id):
    with pytest.raises(SpromptsError, match=f"There is no session {session_id}"):
        get_session(registry, session_id)


def test_session_with_malformed_details_is_corrupt_but_can_be_shown(registry, add_active_session):
    corrupt_id = add_active_session("day")
    intact_id = add_active_session("night")
    with registry.write() as db:
        details = db.scalar(select(sessions.c.details).where(sessions.c.id == corrupt_id))
        details["side"] = 224  # A resolution without a head.
        db.execute(update(sessions).where(sessions.c.id == corrupt_id).values(details=details))
    with pytest.raises(CorruptSessionError) as error:
        load_sessions(registry, [corrupt_id])
    assert error.value.session_id == corrupt_id
    assert list(load_active_sessions(registry)) == [intact_id]
    assert get_session(registry, corrupt_id).details == {"seen": 40, "side": 224}


@pytest.mark.parametrize("column", ["classes", "details"])
def test_session_with_invalid_json_is_corrupt_but_can_be_replaced_and_deleted(
    registry, add_active_session, column
):
    add_active_session("day")
    add_active_session("night")
    with registry.write() as db:
        invalid_value = "[{" if registry.is_sqlite else '"text"'  # PostgreSQL stores only valid JSON.
        db.execute(text(f"UPDATE sessions SET {column} = '{invalid_value}' WHERE id = 1"))
    with pytest.raises(CorruptSessionError):
        load_sessions(registry, [1])
    assert list(load_active_sessions(registry)) == [2]
    add_active_session("day", fresh=True)
    apply_rollback_depth(registry, 1)
    delete_session(registry, 1)
    assert [session.status for session in list_sessions(registry)] == ["deleted", "active", "active"]
