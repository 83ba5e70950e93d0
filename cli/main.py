"""Registers the commands, runs one, and converts an exception to an error line and an exit code.

Every command module is imported at start-up. To keep that fast, a command imports torch, kafka-python, NumPy,
Pillow and other slow modules inside its function.
"""

import errno
import io
import logging
import sys
from collections.abc import Sequence

import typer

from sprompts.cli.commands import (
    backup,
    batches,
    bench,
    broker,
    dead_letters,
    demo,
    evaluate,
    prediction,
    serve,
    sessions,
    status,
    training,
)
from sprompts.cli.logging import configure_logging
from sprompts.core.printable import escape_unprintable
from sprompts.errors import SpromptsError

logger = logging.getLogger(__name__)

app = typer.Typer(
    help="An image classifier that keeps learning from Kafka, one prompt session per domain.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("demo")(demo.run_demo)
app.command("broker")(broker.run_broker)
app.command("serve")(serve.run_daemon)
app.command("send")(training.send_batch)
app.command("ask")(prediction.predict_through_kafka)
app.command("learn")(training.train_offline)
app.command("predict")(prediction.predict_offline)
app.command("evaluate")(evaluate.evaluate_methods)
app.command("bench")(bench.run_benchmark)
app.command("status")(status.show_status)
app.command("backup")(backup.back_up_registry)
app.command("restore")(backup.restore_registry)
app.add_typer(sessions.app, name="sessions")
app.add_typer(batches.app, name="batches")
app.add_typer(dead_letters.app, name="dead-letters")


def main() -> None:
    """Run the command in `sys.argv` and exit with its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding cannot represent must not fail the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run_command(sys.argv[1:]))


def run_command(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code. A failure is printed as one line on stderr."""
    with configure_logging():
        try:
            command = typer.main.get_command(app)
            return command.main(arguments or ["--help"], "sprompts", standalone_mode=False) or 0
        except Exception as error:
            logger.debug("The command failed with this traceback:", exc_info=True)
            print(f"Error: {escape_unprintable(_format_error(error))}", file=sys.stderr)
            return error.exit_code if isinstance(error, typer.TyperException) else 1


def _format_error(error: Exception) -> str:
    """Return `error` as a single line that ends in punctuation."""
    match error:
        case SpromptsError():
            message = str(error)
        case typer.TyperException():
            command_path = getattr(getattr(error, "ctx", None), "command_path", "sprompts")
            message = f"{error.format_message().rstrip('.')} (see `{command_path} --help`)"
        case OSError(filename=str(path), strerror=str(reason)):
            message = f"Cannot use {path}: {reason}"
        case OSError(errno=errno.ENOSPC):
            message = "The disk is full"
        case MemoryError():
            message = "Out of memory"
        case _:
            message = f"Unexpected {type(error).__name__}: {error} (--debug prints the traceback)"
    message = " ".join(line.strip() for line in message.splitlines())
    return message if message.endswith((".", "?")) else f"{message}."
