"""Shows the progress of long operations on stderr."""

import contextlib
import sys
import time
from collections.abc import Iterator

from sprompts.core.printable import escape_unprintable
from sprompts.core.progress import ProgressCallback

_LINE_INTERVAL_SECONDS = 10


def show_progress() -> contextlib.AbstractContextManager[ProgressCallback]:
    """Return a context manager for a callback that draws a bar on a terminal, and prints lines otherwise."""
    return _show_progress_bar() if sys.stderr.isatty() else contextlib.nullcontext(_ProgressLinePrinter())


@contextlib.contextmanager
def _show_progress_bar() -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        console=Console(stderr=True),
        transient=True,
        # Results are printed above the bar if stdout is a terminal too, and directly to a file or pipe.
        redirect_stdout=sys.stdout.isatty(),
    )
    with bar:
        task_id = bar.add_task("", total=1, visible=False)

        def update_bar(stage: str, fraction: float) -> None:
            bar.update(task_id, description=escape_unprintable(stage), completed=fraction, visible=True)

        yield update_bar


class _ProgressLinePrinter:
    """Prints a line when the stage changes, and then at most every `_LINE_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        self._stage = ""
        self._next_line_at = 0.0

    def __call__(self, stage: str, fraction: float) -> None:
        is_new_stage = stage != self._stage
        if not is_new_stage and time.monotonic() < self._next_line_at:
            return
        # A stage's first line has no percentage: if it is the only line, "1%" would suggest a stall.
        suffix = "..." if is_new_stage or not fraction else f": {fraction:.0%}"
        self._stage = stage
        self._next_line_at = time.monotonic() + _LINE_INTERVAL_SECONDS
        print(escape_unprintable(stage) + suffix, file=sys.stderr, flush=True)
