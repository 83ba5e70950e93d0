"""Writes the log to stderr: plain for commands, and timestamped text or JSON for the daemon."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator

import typer

from sprompts.core.printable import escape_unprintable
from sprompts.storage.timestamps import format_timestamp

_LEVEL_COLORS = {"WARNING": "yellow", "ERROR": "red", "CRITICAL": "red"}


class _PlainFormatter(logging.Formatter):
    """The message and any traceback, with control characters escaped."""

    def format(self, record: logging.LogRecord) -> str:
        traceback_lines = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        return "\n".join(map(escape_unprintable, [record.getMessage(), *traceback_lines]))


class _TimestampedFormatter(_PlainFormatter):
    """The plain format after the local time and the level, which are colored on a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        timestamp = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        level = record.levelname
        if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
            timestamp = typer.style(timestamp, dim=True)
            level = typer.style(f"{level:7}", fg=_LEVEL_COLORS.get(level))
        return f"{timestamp} {level} {super().format(record)}"


class _JsonFormatter(logging.Formatter):
    """One JSON object per line."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": format_timestamp(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


class _StderrHandler(logging.Handler):
    """Resolves `sys.stderr` for each record, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # The daemon must keep running after its terminal is closed.
            # One write including the newline, so that concurrent output cannot split the line.
            print(f"{self.format(record)}\n", end="", file=sys.stderr, flush=True)


_HANDLER = _StderrHandler()


@contextlib.contextmanager
def configure_logging() -> Iterator[None]:
    """Log `sprompts` records from INFO upward to stderr, and discard other loggers' records and warnings.

    Libraries log errors that they then retry; this package reports the failures that are final.
    """
    package_logger = logging.getLogger("sprompts")
    previous_level = package_logger.level
    null_handler = logging.NullHandler()
    _HANDLER.setFormatter(_PlainFormatter())
    package_logger.setLevel(logging.INFO)
    package_logger.addHandler(_HANDLER)
    logging.root.addHandler(null_handler)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        logging.root.removeHandler(null_handler)
        package_logger.removeHandler(_HANDLER)
        package_logger.setLevel(previous_level)


def set_log_format(log_format: str) -> None:
    """Switch to the daemon's timestamped format. `log_format` is `text` or `json`."""
    _HANDLER.setFormatter(_JsonFormatter() if log_format == "json" else _TimestampedFormatter())
