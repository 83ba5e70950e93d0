from dataclasses import replace

import pytest

from sprompts.core.export import Export, compute_session_fingerprint
from sprompts.storage.batches.approval import approve_session
from sprompts.storage.outbox import get_unpublished_events
from sprompts.storage.sessions.deletion import delete_session
from sprompts.storage.sessions.revisions import get_current_revision, roll_back_sessions
from sprompts.storage.sessions.transfer import import_sessions


@pytest.fixture
def import_session(registry, identity):
    """A function that imports one session, and returns its id, its status and whether it was stored."""

    def run_import(session, **options):
        [result] = import_sessions(registry, Export(identity, {1: session}), identity, **options)
        return result.id, result.status, result.imported

    return run_import


@pytest.fixture
def parent_and_child(make_exportable_session):
    parent = make_exportable_session("day")
    return parent, replace(make_exportable_session("day"), ancestors=(compute_session_fingerprint(parent),))


def test_manual_activation_holds_an_import_until_it_is_approved(
    registry, add_active_session, import_session, make_exportable_session
):
    add_active_session("day")
    assert import_session(make_exportable_session("day"), manual=True) == (2, "held", True)
    assert get_current_revision(registry) == (1, (1,))
    assert list(get_unpublished_events(registry).values())[-1]["type"] == "session.held"
    assert approve_session(registry, 2).active_ids == (2,)
    assert roll_back_sessions(registry).active_ids == (1,)


def test_import_skips_a_deleted_session_and_its_descendants(registry, import_session, parent_and_child):
    parent, child = parent_and_child
    import_session(parent)
    delete_session(registry, 1)
    assert import_session(parent) == import_session(child) == (1, "deleted", False)
    assert get_current_revision(registry).session_ids == ()
    assert import_session(parent, include_deleted=True) == (2, "active", True)
    assert import_session(child) == (3, "active", True)


def test_import_holds_a_descendant_of_a_rolled_back_session(registry, import_session, parent_and_child):
    parent, child = parent_and_child
    import_session(parent)
    roll_back_sessions(registry)
    assert import_session(child) == (2, "held", True)
    assert get_current_revision(registry).session_ids == ()
