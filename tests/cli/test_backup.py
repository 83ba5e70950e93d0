"""`backup`, `restore` and `sessions prune`."""

import json

from sprompts.daemon.messages import read_event
from sprompts.storage.outbox import get_unpublished_events


def get_statuses(cli, *flags):
    return [session["status"] for session in cli("sessions", "list", "--json", *flags).parse_json()]


def test_restore_reports_its_effects_and_supports_a_dry_run(cli, registry, activate_session):
    activate_session("day")
    assert cli("backup", "copy.db", "--json").parse_json()["sessions"] == 1
    activate_session("day", parent_id=1)
    assert cli("restore", "copy.db", "--dry-run", "--json").parse_json()["rolled_back"] == [2]
    assert get_statuses(cli) == ["replaced", "active"]
    assert cli("restore", "copy.db", "--yes", "--reason", "test").stdout == (
        "Revision 3 restored copy.db. Active sessions after the restore: 1. "
        "Sessions rolled back (`sessions restore ID` reactivates one): 2.\n"
    )
    event = read_event(json.dumps(list(get_unpublished_events(registry).values())[-1]).encode())
    assert (type(event).__name__, event.rolled_back, event.reason) == ("RegistryRestored", [2], "test")
    assert "restore_backup" in cli("sessions", "history").stdout
    assert cli("status").exit_code == 0
    assert "serve --replay" in cli("restore", "copy.db", "--home", "other").stdout
    assert get_statuses(cli, "--home", "other") == ["active"]


def test_backup_and_restore_refuse_invalid_paths(cli, activate_session):
    activate_session("day")
    cli("backup", "copy.db")
    for arguments, expected_error in [
        (("backup", "copy.db"), "exists already"),
        (("backup", "home"), "not a file"),
        (("backup", "missing/copy.db"), "Cannot write"),
        (("backup", "home/registry.db", "--overwrite"), "the registry itself"),
        (("restore", "home/registry.db"), "the registry itself"),
        (("restore", "missing"), "does not exist"),
    ]:
        assert expected_error in cli(*arguments).get_error_line()
    assert cli("backup", "copy.db", "--overwrite").exit_code == 0


def test_prune_and_a_deletion_past_the_pruned_sessions(cli, activate_session):
    for parent_id in (None, 1, 2):
        activate_session("day", parent_id)
    assert cli("sessions", "prune", "--json").parse_json()["pruned"] == []
    assert cli("sessions", "prune", "--keep", 0, "--dry-run", "--json").parse_json()["pruned"] == [1, 2]
    assert cli("sessions", "prune", "--rollback-depth", 1, "--yes", "--json").parse_json()["pruned"] == [1]
    assert "replaced (pruned)" in cli("sessions", "list").stdout
    assert "--skip-pruned" in cli("sessions", "rollback", 2).get_error_line()
    assert "leaves day with no active session" in cli("sessions", "delete", 2).stderr
    assert get_statuses(cli) == ["rolled_back", "deleted", "deleted"]
