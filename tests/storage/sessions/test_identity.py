from dataclasses import replace

import pytest

from sprompts.daemon.runtime.status_messages import NO_ACTIVE_SESSION_MESSAGE
from sprompts.daemon.runtime.status_report import get_status_report
from sprompts.errors import SpromptsError
from sprompts.storage.heartbeats import Heartbeat, delete_heartbeat, write_heartbeat
from sprompts.storage.sessions.identity import bind_identity, get_identity


def test_different_model_is_rejected_once_a_session_exists(registry, add_active_session, identity):
    add_active_session("night")
    with registry.write() as db:
        bind_identity(db, replace(identity, backbone="the same weights at another path"))
    for field, expected_text in (
        ("method", "method"),
        ("weights_digest", "weights"),
        ("preprocessing", "preprocessing"),
    ):
        with pytest.raises(SpromptsError, match=expected_text), registry.write() as db:
            bind_identity(db, replace(identity, **{field: "other"}))
    assert get_identity(registry) == identity


def test_empty_registry_is_bound_only_while_a_daemon_runs(registry, identity):
    with registry.write() as db:
        bind_identity(db, identity)
    write_heartbeat(registry, "process", Heartbeat(roles=["predict"], zero_shot=False))
    assert get_identity(registry) == identity
    assert get_status_report(registry).waiting_reason == NO_ACTIVE_SESSION_MESSAGE
    delete_heartbeat(registry, "process")
    assert get_identity(registry) is None
    assert "sprompts serve" in get_status_report(registry).waiting_reason
