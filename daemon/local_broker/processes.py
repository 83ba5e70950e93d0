"""Runs external programs: one-shot commands, and servers that must not outlive this process."""

import contextlib
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sprompts.errors import SpromptsError

STARTUP_TIMEOUT_SECONDS = 180
SHUTDOWN_TIMEOUT_SECONDS = 30
_LOG_POLL_SECONDS = 0.05

# Runs the command "$@" beside a background subshell that blocks on standard input, a pipe from this process.
# The pipe closes however this process exits, even by SIGKILL. The subshell then sends the signal named by
# "$0" to its process group, which includes the command.
_WATCHDOG_SCRIPT = 'exec 3<&0; (read _ <&3; kill -s "$0" 0) & exec "$@" </dev/null 3<&-'

# In order of preference: a Java exception, then a log record of level ERROR or FATAL.
_ERROR_LINE_PATTERNS = (r"^\S+(Exception|Error): ", r"\b(ERROR|FATAL)\b")


def run_command(purpose: str, command: Sequence[str | Path], **popen_options: Any) -> None:
    """Run `command` to completion with its output captured.

    Args:
        purpose: A verb phrase that completes the error message "could not ...".
        command: The program and its arguments.
        popen_options: Passed to `subprocess.run`.

    Raises:
        SpromptsError: The command's exit status is not 0.
    """
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", **popen_options)
    if result.returncode:
        raise SpromptsError(f"could not {purpose}: {extract_error_line(result.stdout + result.stderr)}")


@contextlib.contextmanager
def run_child_process(
    command: Sequence[str | Path],
    log_file: Path,
    stop_signal: signal.Signals = signal.SIGTERM,
    **popen_options: Any,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a server for the duration of the `with` block, and yield its process.

    Args:
        command: The program and its arguments.
        log_file: Overwritten with the server's standard output and standard error.
        stop_signal: Sent to the server when the block exits or this process dies. When the block exits,
            SIGKILL follows after SHUTDOWN_TIMEOUT_SECONDS.
        popen_options: Passed to `subprocess.Popen`.
    """
    signal_name = stop_signal.name.removeprefix("SIG")
    with log_file.open("wb") as log_stream:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT, signal_name, *command],
            stdin=subprocess.PIPE,
            stdout=log_stream,
            stderr=log_stream,
            start_new_session=True,
            **popen_options,
        )
    with process:
        try:
            yield process
        finally:
            try:
                process.send_signal(stop_signal)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(SHUTDOWN_TIMEOUT_SECONDS)
            finally:
                process.kill()


def wait_for_log_line(
    program_name: str, process: subprocess.Popen[bytes], log_file: Path, expected_text: str
) -> None:
    """Block until the starting server `process` has written `expected_text` to `log_file`.

    Raises:
        SpromptsError: The process exited first, or STARTUP_TIMEOUT_SECONDS elapsed.
    """
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while expected_text not in log_file.read_text(errors="replace"):
        if process.poll() is not None:
            error_line = extract_error_line(log_file.read_text(errors="replace"))
            raise SpromptsError(f"{program_name} could not start: {error_line}")
        if time.monotonic() > deadline:
            raise SpromptsError(
                f"{program_name} did not start within {STARTUP_TIMEOUT_SECONDS} s; its log is {log_file}"
            )
        time.sleep(_LOG_POLL_SECONDS)


def extract_error_line(output: str) -> str:
    """Return the first line of a failed program's `output` that reports an error, or else the last line."""
    # A line that ends in a colon has its cause on the next line, so the two are joined.
    lines = re.sub(r":\n(\[ERROR\])?\s*", ": ", output).strip().splitlines() or ["it printed no output"]
    for pattern in _ERROR_LINE_PATTERNS:
        for line in lines:
            if re.search(pattern, line):
                return line.strip()
    return lines[-1].strip()
