"""Supervision of child processes."""

import socket
import subprocess
import sys

import pytest

from sprompts.daemon.local_broker.ports import LOOPBACK_HOST
from sprompts.daemon.local_broker.processes import run_child_process, wait_for_log_line
from sprompts.errors import SpromptsError

# Starts a child that holds a connection to the port argv[1] for as long as it lives.
PARENT_SCRIPT = """
import pathlib, sys, time
from sprompts.daemon.local_broker.processes import run_child_process
child_script = f"import socket; socket.create_connection(('127.0.0.1', {sys.argv[1]})).recv(1)"
with run_child_process([sys.executable, "-c", child_script], pathlib.Path(sys.argv[2])):
    time.sleep(90)
"""


def test_child_stops_when_its_parent_is_killed(tmp_path):
    with socket.create_server((LOOPBACK_HOST, 0)) as listener:
        listener.settimeout(60)
        arguments = [str(listener.getsockname()[1]), tmp_path / "log"]
        with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT, *arguments]) as parent:
            connection, _ = listener.accept()
            parent.kill()
    with connection:
        connection.settimeout(60)
        assert connection.recv(1) == b""


def test_startup_failure_reports_the_error_line(tmp_path):
    command = ["sh", "-c", "echo starting; echo 'java.io.IOException: disk full'; echo bye; exit 1"]
    log_file = tmp_path / "log"
    with (
        run_child_process(command, log_file) as process,
        pytest.raises(SpromptsError, match=r"Kafka could not start: .*disk full"),
    ):
        wait_for_log_line("Kafka", process, log_file, "started")
