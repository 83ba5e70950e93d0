"""The daemon's text and JSON log formats."""

import json
import logging
import re

from sprompts.cli.logging import configure_logging, set_log_format

NAME_WITH_CONTROL_CHARACTERS = "two\nlines \x1b[2J"


def capture_log_lines(capsys, log_format):
    log = logging.getLogger("sprompts.x")
    with configure_logging():
        set_log_format(log_format)
        log.warning("Training %s.", NAME_WITH_CONTROL_CHARACTERS)
        log.error("Failed on %s.", NAME_WITH_CONTROL_CHARACTERS, exc_info=ValueError("cause"))
    return capsys.readouterr().err.splitlines()


def test_name_cannot_inject_a_log_line(capsys):
    assert [re.sub(r"^[\d-]+ [\d:]+ ", "", line) for line in capture_log_lines(capsys, "text")] == [
        "WARNING Training two\\nlines \\x1b[2J.",
        "ERROR Failed on two\\nlines \\x1b[2J.",
        "ValueError: cause",
    ]
    warning, error = map(json.loads, capture_log_lines(capsys, "json"))
    assert re.fullmatch(r"[\d-]+T[\d:.]+Z", warning.pop("time"))
    expected_message = f"Training {NAME_WITH_CONTROL_CHARACTERS}."
    assert warning == {"level": "warning", "logger": "sprompts.x", "message": expected_message}
    assert error["traceback"] == "ValueError: cause"


def test_fatal_error_is_logged_as_json_in_json_format(cli):
    result = cli("serve", "--log-format", "json", "--role", "cook")
    record = json.loads(result.stderr)
    assert (result.exit_code, record["level"]) == (1, "critical")
    assert "no role 'cook'" in record["message"]
