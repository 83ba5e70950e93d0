"""`sprompts status --watch`."""

import re
import sys
import time
from types import SimpleNamespace

import pytest

from sprompts.cli.commands import status


@pytest.fixture
def replace_sleeps(monkeypatch):
    """Runs one of the given actions in place of each sleep, and then simulates Ctrl-C."""

    def install(*actions):
        remaining_actions = list(actions)

        def run_next_action(seconds):
            if not remaining_actions:
                raise KeyboardInterrupt
            remaining_actions.pop(0)()

        monkeypatch.setattr(status, "time", SimpleNamespace(sleep=run_next_action, strftime=time.strftime))

    return install


def test_watch_shows_changes_and_continues_through_an_outage(cli, registry, activate_session, replace_sleeps):
    def rename_table(name, new_name):
        with registry.write() as db:
            db.exec_driver_sql(f"ALTER TABLE {name} RENAME TO {new_name}")

    replace_sleeps(
        lambda: activate_session("day"),
        lambda: rename_table("buffer", "renamed_buffer"),
        lambda: rename_table("renamed_buffer", "buffer"),
    )
    result = cli("status", "--watch", "--json")
    reports = result.parse_json_lines()
    assert result.exit_code == 0
    assert [report.get("revision") for report in reports] == [0, 1, None, 1]
    assert "Cannot use the registry" in reports[2]["error"]
    replace_sleeps(lambda: activate_session("night"))
    text = cli("status", "--watch").stdout
    assert re.findall(r"What changed\? +Session \d \((\w+)\)", text) == ["day", "night"]
    assert "\x1b" not in text


def test_watch_keeps_the_assessments_visible_on_a_terminal(
    cli, activate_session, replace_sleeps, monkeypatch
):
    for index in range(30):
        activate_session(f"[red]d{index}")
    for name, value in {"LINES": "20", "COLUMNS": "70", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    replace_sleeps(lambda: None)
    _, first_screen, _ = cli("status", "--watch").stdout.split("\x1b[2J")
    lines = re.sub(r"\x1b\[[\d;]*[mH]", "", first_screen).splitlines()
    assert len(lines) == 19
    assert max(map(len, lines)) <= 70
    assert lines[1].split() == ["Is", "it", "working?", "No"]
    assert "[red]d29" in "".join(lines)
    assert lines[-1].endswith("more lines")
