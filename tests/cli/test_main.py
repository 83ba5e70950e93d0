"""Behavior common to all commands: help, settings flags, errors, exit codes and start-up imports."""

import subprocess
import sys
from pathlib import Path

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.cli.main import app
from sprompts.core.printable import escape_unprintable
from sprompts.daemon.settings import Settings
from sprompts.storage.sessions import queries


def collect_leaf_commands(command, path=()):
    """Return the commands under `command` by full name, such as `sessions list`."""
    if not hasattr(command, "commands"):
        return {" ".join(path): command}
    leaf_commands = {}
    for name, subcommand in command.commands.items():
        leaf_commands |= collect_leaf_commands(subcommand, (*path, name))
    return leaf_commands


COMMANDS = collect_leaf_commands(typer.main.get_command(app))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_accepts_every_setting(cli, name):
    result = cli(*name.split(), "--help")
    assert (result.exit_code, result.stderr) == (0, "")
    assert f"Usage: sprompts {name}" in result.stdout
    assert {parameter.name for parameter in COMMANDS[name].params} >= set(Settings.model_fields)


def test_flag_overrides_variable_which_overrides_file(cli, monkeypatch):
    def get_home_name(*flags):
        return Path(cli("status", "--json", *flags).parse_json()["registry"]).parent.name

    Path("sprompts.toml").write_text('home = "from-file"')
    assert get_home_name("--home", "from-flag") == "from-flag"
    assert get_home_name() == "home"
    monkeypatch.delenv("SPROMPTS_HOME")
    assert get_home_name() == "from-file"


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_error"),
    [
        ("lern", 2, "Did you mean 'learn'?"),
        ("learn images", 2, "--domain"),
        ("sessions show one", 2, "'ID'"),
        ("sessions show 4", 1, "no session 4"),
        ("status --epochs many", 1, "epochs"),
        ("status --config absent.toml", 1, "absent.toml"),
        ("learn absent --domain d", 1, "absent does not exist"),
        ("predict a.png", 1, "No session is active"),
        ("evaluate . --method two-pass", 1, "'two-pass'"),
        ("serve --role cook", 1, "'cook'"),
        ("demo absent", 1, "absent is not a directory"),
    ],
)
def test_error_is_one_line(cli, arguments, exit_code, expected_error):
    result = cli(*arguments.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (exit_code, "", 1)
    assert expected_error in result.get_error_line()


def test_traceback_is_printed_only_with_debug(cli, monkeypatch):
    monkeypatch.setattr(queries, "list_sessions", lambda registry: 1 / 0)
    assert "ZeroDivisionError" in cli("sessions", "list").get_error_line()
    assert "Traceback" in cli("sessions", "list", "--debug").stderr


def test_keyboard_interrupt_exits_with_130_and_no_message(cli, monkeypatch):
    def raise_interrupt(registry):
        raise KeyboardInterrupt

    monkeypatch.setattr(queries, "list_sessions", raise_interrupt)
    result = cli("sessions", "list")
    assert (result.exit_code, result.stderr.strip()) == (130, "")


def test_escape_sequence_in_a_path_is_escaped(cli):
    assert "\\x1b[2J does not exist" in cli("learn", "\x1b[2J", "--domain", "d").get_error_line()


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(max_codepoint=0xFFFF, exclude_categories=())))
def test_escaped_text_is_one_line_without_control_characters(text):
    escaped = escape_unprintable(text)
    assert len(f"<{escaped}>".encode().decode().splitlines()) == 1
    assert not {"\x1b", "\x9b", "\0", "\b"} & set(escaped)


@pytest.mark.parametrize("arguments", ["--help", "sessions list"])
def test_short_commands_do_not_import_large_libraries(registry, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sprompts", *arguments.split()]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported_modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported_modules
    assert not imported_modules & {"torch", "kafka", "alembic", "PIL", "numpy", "fastapi", "river"}


def test_command_that_loads_torch_keeps_its_exit_code_and_output(cli, tiny_clip, write_class_directory):
    paths = [write_class_directory("day", 0)[0], "absent.png"]
    arguments = ["predict", *paths, "--backbone", tiny_clip, "--classes", "a,b"]
    process = subprocess.run([sys.executable, "-m", "sprompts", *arguments], capture_output=True, text=True)
    assert (process.returncode, len(process.stdout.splitlines())) == (1, 2)
    [error_line] = process.stderr.splitlines()
    assert error_line.startswith("Error: 1 of 2 files failed")
