"""`sprompts sessions`: list, show, rollback, restore, delete and history."""

import io
import sys

import pytest

from sprompts.cli import output


def get_statuses(cli):
    return [session["status"] for session in cli("sessions", "list", "--json").parse_json()]


def set_terminal_input(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)


def test_commands_on_an_empty_registry(cli):
    assert get_statuses(cli) == []
    assert "No session" in cli("sessions", "list").stdout
    assert "nothing to roll back" in cli("sessions", "rollback").get_error_line()


def test_roll_back_restore_and_history(cli, activate_session):
    activate_session("day")
    activate_session("night")
    activate_session("day", parent_id=1)
    result = cli("sessions", "rollback", "--reason", "blurred")
    assert result.stdout == "Revision 4 deactivated session 3 (day) and reactivated session 1 (day).\n"
    assert get_statuses(cli) == ["active", "active", "rolled_back"]
    assert cli("sessions", "restore", 3, "--json").parse_json()["in_service"] == [2, 3]
    assert cli("sessions", "rollback", 2, "--json").parse_json()["in_service"] == [3]
    assert cli("sessions", "rollback", "--to", 1, "--json").parse_json()["in_service"] == [1]
    history = cli("sessions", "history", "--json").parse_json()
    assert [entry["action"] for entry in history[3:]] == ["rollback", "restore", "rollback", "rollback"]
    assert "blurred" in cli("sessions", "history").stdout


@pytest.mark.parametrize(
    ("user_input", "flags", "expected_status"),
    [("y\n", [], "rolled_back"), ("\n", [], "active"), ("", [], "active"), ("", ["--yes"], "rolled_back")],
)
def test_rollback_asks_for_confirmation_on_a_terminal(
    cli, activate_session, monkeypatch, user_input, flags, expected_status
):
    activate_session("day")
    set_terminal_input(monkeypatch, user_input)
    result = cli("sessions", "rollback", *flags)
    assert ("Deactivate session 1 (day)?" in result.stderr) == (not flags)
    assert (result.exit_code == 0) == (expected_status == "rolled_back")
    assert get_statuses(cli) == [expected_status]


@pytest.mark.parametrize("command", ["sessions list", "sessions show 1", "sessions history", "status"])
def test_names_are_not_truncated_or_interpreted_as_markup(cli, activate_session, command):
    name = "[/bold] :smile: 夜 " + "x" * 200
    activate_session(name)
    assert name in cli(*command.split()).stdout


def test_show_and_status_as_json(cli, activate_session):
    activate_session("day")
    assert cli("sessions", "show", 1, "--json").parse_json()["classes"] == ["ok", "bad"]
    status = cli("status", "--json").parse_json()
    assert (status["revision"], status["sessions"][0]["domain"]) == (1, "day")
    assert "sprompts serve" in status["waiting"]


@pytest.mark.parametrize("command", ["rollback", "delete"])
def test_dry_run_matches_the_real_run_and_changes_nothing(cli, activate_session, command):
    activate_session("day")
    activate_session("night")
    activate_session("day", parent_id=1)
    activate_session("day", parent_id=3)
    initial_history = cli("sessions", "history").stdout
    dry_run_text = cli("sessions", command, 3, "--dry-run").stdout
    assert "session 3 (day), session 4 (day)" in dry_run_text
    assert "reactivate session 1 (day)" in dry_run_text
    plan = cli("sessions", command, 3, "--dry-run", "--json").parse_json()
    assert plan.pop("dry_run") is True
    assert cli("sessions", "history").stdout == initial_history
    change = cli("sessions", command, 3, "--json").parse_json()
    assert plan == {key: change[key] for key in plan}


@pytest.mark.parametrize(
    ("user_input", "expected_statuses"), [("y\n", ["deleted"] * 2), ("\n", ["replaced", "active"])]
)
def test_delete_lists_the_sessions_and_asks_for_confirmation(
    cli, activate_session, monkeypatch, user_input, expected_statuses
):
    activate_session("day")
    activate_session("day", parent_id=1)
    set_terminal_input(monkeypatch, user_input)
    assert (
        "permanently erase session 1 (day), session 2 (day).\nContinue?"
        in cli("sessions", "delete", 1).stderr
    )
    assert get_statuses(cli) == expected_statuses
    assert [cli(*command.split()).exit_code for command in ("sessions show 1", "status")] == [0, 0]
    assert "no session 9" in cli("sessions", "delete", 9).get_error_line()


def test_print_fields_formats_a_list_of_objects_as_a_table(capsys):
    output.print_fields({"live": {"confusion": [{"truth": "a\x1b", "label": "b", "count": 2}]}})
    assert capsys.readouterr().out == "live:\n  confusion:\n    truth  label  count\n    a\\x1b  b      2\n"
