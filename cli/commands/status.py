"""`sprompts status`: prints the status report once, or repeatedly with `--watch`."""

import contextlib
import io
import shutil
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from sprompts.cli import output
from sprompts.cli.commands.batches import BATCH_COLUMNS
from sprompts.cli.flags import REGISTRY_SETTINGS, JsonFlag, add_settings_flags
from sprompts.cli.signals import interrupt_on_sigterm
from sprompts.core.printable import escape_unprintable
from sprompts.daemon.settings import Settings
from sprompts.storage.registry import Registry, StorageError

if TYPE_CHECKING:
    from sprompts.daemon.runtime.status_report import Assessment, StatusReport
    from sprompts.storage.monitoring.live_metrics import LiveMetrics
    from sprompts.storage.sessions.queries import SessionSummary
    from sprompts.storage.status.traffic import TrafficSummary

WATCH_INTERVAL_SECONDS = 2
LEVEL_COLORS = {"good": "green", "warning": "yellow", "bad": "red"}
SESSION_COLUMNS = (
    "id",
    "domain",
    "samples",
    "predictions",
    "accuracy",
    "precision",
    "recall",
    "novel",
    "alarms",
)
DAEMON_COLUMNS = ("host", "pid", "roles", "device", "revision", "http", "error")

WatchFlag = Annotated[bool, typer.Option("--watch", help="Refresh every 2 seconds, until Ctrl-C.")]


@add_settings_flags(*REGISTRY_SETTINGS)
def show_status(settings: Settings, watch: WatchFlag = False, as_json: JsonFlag = False) -> None:
    """Show whether it works, whether it is getting worse, and what changed."""
    with Registry(settings.get_registry_url()) as registry:
        if watch:
            with contextlib.suppress(KeyboardInterrupt), interrupt_on_sigterm():
                _watch_status(registry, as_json=as_json)
        elif as_json:
            output.print_json(_load_report(registry).to_json())
        else:
            _print_report(_load_report(registry))


def _load_report(registry: Registry) -> StatusReport:
    # Imported here, so that the other commands start faster.
    from sprompts.daemon.runtime.status_report import get_status_report

    return get_status_report(registry)


def _watch_status(registry: Registry, *, as_json: bool) -> None:
    while True:
        result: StatusReport | StorageError
        try:
            result = _load_report(registry)
        except StorageError as error:  # An outage is displayed, and does not end the command.
            result = error
        if as_json:
            output.print_json(
                {"error": str(result)} if isinstance(result, StorageError) else result.to_json()
            )
        elif sys.stdout.isatty():
            _redraw_screen(result)
        else:
            _print_with_timestamp(result)
        time.sleep(WATCH_INTERVAL_SECONDS)


class _TerminalBuffer(io.StringIO):
    """Captures output with its color codes, which typer strips unless the stream is a terminal."""

    def isatty(self) -> bool:
        return True


def _redraw_screen(result: StatusReport | StorageError) -> None:
    """Replace the screen's content, truncated to the terminal so that the assessments stay visible."""
    from rich.console import Console
    from rich.text import Text

    with contextlib.redirect_stdout(_TerminalBuffer()) as buffer:
        _print_with_timestamp(result)
    width, height = shutil.get_terminal_size()
    console = Console(width=width)
    lines = list(Text.from_ansi(buffer.getvalue().rstrip()).wrap(console, width))
    if len(lines) >= height:
        lines[max(0, height - 2) :] = [Text(f"... and {len(lines) - height + 2} more lines")]
    with console:  # Buffers everything into one write, to prevent flicker.
        console.clear()
        console.print(*lines, sep="\n", no_wrap=True, overflow="crop")


def _print_with_timestamp(result: StatusReport | StorageError) -> None:
    output.print_line(time.strftime("%Y-%m-%d %H:%M:%S"))
    if isinstance(result, StorageError):
        output.print_line(str(result))
    else:
        _print_report(result)
    output.print_line()


def _print_report(report: StatusReport) -> None:
    _print_assessment("Is it working?", report.health)
    _print_assessment("Is it getting worse?", report.accuracy)
    _print_assessment("What changed?", report.last_change)
    output.print_line()

    status = report.status
    output.print_fields({"registry": status.location})
    if status.identity:
        output.print_fields({"method": status.identity.method, "backbone": status.identity.backbone})
    output.print_fields({"revision": status.revision})
    if status.daemons:
        output.print_fields(_format_traffic(status.traffic))

    sessions = [
        _format_session(session, status.live_metrics.get(session.id)) for session in status.active_sessions
    ]
    batches = [batch.to_json() for batch in status.batches]
    daemons = [{**daemon.to_json(), "error": daemon.last_error} for daemon in status.daemons]
    _print_section("sessions", sessions, SESSION_COLUMNS, empty_text="none active")
    _print_section("batches", batches, BATCH_COLUMNS, empty_text="none pending")
    _print_section("daemons", daemons, DAEMON_COLUMNS, empty_text="none running")


def _print_assessment(title: str, assessment: Assessment) -> None:
    color = LEVEL_COLORS.get(assessment.level)
    headline = typer.style(escape_unprintable(assessment.headline), fg=color, bold=True)
    typer.echo(f"{title:21} {headline}")
    for detail in assessment.details:
        output.print_line(f"  {detail}")


def _print_section(
    title: str, records: Sequence[output.JsonObject], columns: Sequence[str], *, empty_text: str
) -> None:
    if records:
        output.print_line()
        output.print_line(f"{title}:")
    output.print_records(records, columns, empty_message=f"{title}: {empty_text}")


def _format_traffic(traffic: TrafficSummary) -> output.JsonObject:
    throughput = f"{traffic.predictions_per_second:,.1f} per second"
    if traffic.mean_latency_seconds is not None:
        throughput += f", with a mean latency of {1000 * traffic.mean_latency_seconds:,.0f} ms"
    return {
        "predictions": throughput,
        "lag": [f"{lag.message_count:,} on {topic}" for topic, lag in traffic.lag_by_topic.items()],
        "dead letters": [f"{count:,} {kind}" for kind, count in traffic.dead_letter_counts.items()],
    }


def _format_session(session: SessionSummary, metrics: LiveMetrics | None) -> output.JsonObject:
    alarms = {"drift": metrics.has_drift_alarm, "novelty": metrics.has_novelty_alarm} if metrics else {}
    return {
        "id": session.id,
        "domain": session.domain,
        "samples": session.sample_count,
        "predictions": metrics.counts.prediction_count if metrics else 0,
        "accuracy": output.format_percent(metrics.accuracy if metrics else None),
        "precision": output.format_percent(metrics.precision if metrics else None),
        "recall": output.format_percent(metrics.recall if metrics else None),
        "novel": output.format_percent(metrics.novel_fraction if metrics else None),
        "alarms": [name for name, is_active in alarms.items() if is_active],
    }
