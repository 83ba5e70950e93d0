"""Runs a predict-only daemon on each further GPU, as a child process in the same consumer group.

A child sees only its own GPU, so it runs the same code as a daemon on a machine with one GPU.
"""

import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

from sprompts.daemon.runtime.process_metrics import (
    GpuMemory,
    ProcessMetrics,
    ServingTotals,
    measure_gpu_memory,
)
from sprompts.daemon.runtime.worker import STABLE_RUN_SECONDS, Worker, format_error
from sprompts.daemon.serving.child_process import ChildProcess
from sprompts.errors import SpromptsError

logger = logging.getLogger(__name__)

REPORT_INTERVAL_SECONDS = 1
STOP_POLL_SECONDS = 0.5
STOP_TIMEOUT_SECONDS = 15
# Each start loads the backbone, so a child that keeps failing is restarted ever more rarely.
MIN_RESTART_DELAY_SECONDS = 10
MAX_RESTART_DELAY_SECONDS = 600
_VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"


class ChildDevice(NamedTuple):
    name: str
    """As the parent calls it, such as `cuda:1`."""
    setting: str
    """The child's `device` setting."""
    environment: Mapping[str, str]


class ChildDaemon(Protocol):
    """The part of `Daemon` that a child process uses."""

    metrics: ProcessMetrics

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def raise_fatal_error(self) -> None: ...


class _Report(NamedTuple):
    totals: ServingTotals
    gpu_memory: GpuMemory | None


class _LogMessage(NamedTuple):
    logger_name: str
    level: int
    text: str
    traceback: str | None


class _FatalError(NamedTuple):
    message: str


class ChildTracebackError(Exception):
    """Carries the text of a traceback from a child process into the parent's log."""


def list_further_gpus(own_index: int, gpu_count: int, environment: Mapping[str, str]) -> list[ChildDevice]:
    """Return the GPUs after `own_index`. Those before it have failed the self-test of `device = auto`."""
    visible_devices = environment.get(_VISIBLE_DEVICES_VARIABLE)
    identifiers = visible_devices.split(",") if visible_devices else list(map(str, range(gpu_count)))
    return [
        ChildDevice(f"cuda:{index}", "cuda", {_VISIBLE_DEVICES_VARIABLE: identifiers[index].strip()})
        for index in range(own_index + 1, gpu_count)
    ]


class DeviceProcessWorker(Worker):
    """Keeps the child of `device` running, and adds its log and metrics to those of this process.

    The child writes its own heartbeat. While it is down, the other predictors have its partitions.

    Args:
        device: The child's device.
        create_daemon: Is pickled, and called in the child.
        metrics: Receives the child's totals, which do not decrease when it restarts.
    """

    def __init__(
        self, device: ChildDevice, create_daemon: Callable[[], ChildDaemon], metrics: ProcessMetrics
    ) -> None:
        super().__init__(f"predict on {device.name}")
        self.process_id: int | None = None
        self._device = device
        self._create_daemon = create_daemon
        self._metrics = metrics
        self._totals = ServingTotals()
        self._restart_delay_seconds = 0.0

    def run_until_stopped(self) -> None:
        if self.stopping.wait(self._restart_delay_seconds):
            return
        start_time = time.monotonic()
        log_level = logging.getLogger("sprompts").getEffectiveLevel()
        child = ChildProcess(partial(_run_daemon, self._create_daemon, log_level), self._device.environment)
        self.process_id = child.process_id
        try:
            error_message = self._relay_messages(child.connection)
        finally:
            exit_code = child.close(timeout_seconds=1)
            self._metrics.record_child_report(self._device.name, self._totals, None)
        if self.stopping.is_set():
            return
        if self.ready.is_set() and time.monotonic() - start_time > STABLE_RUN_SECONDS:
            self._restart_delay_seconds = 0
        else:
            doubled_delay = max(MIN_RESTART_DELAY_SECONDS, 2 * self._restart_delay_seconds)
            self._restart_delay_seconds = min(doubled_delay, MAX_RESTART_DELAY_SECONDS)
        cause = f"by signal {-exit_code}" if exit_code < 0 else f"with exit code {exit_code}"
        raise SpromptsError(error_message or f"Its process ended {cause}, and will be restarted.")

    def _relay_messages(self, connection: Connection) -> str | None:
        """Handle the child's messages until it exits, and return its fatal error if it has sent one."""
        earlier_totals = self._totals
        error_message = None
        stop_deadline = None
        with suppress(EOFError, OSError):
            while stop_deadline is None or time.monotonic() < stop_deadline:
                if self.stopping.is_set() and stop_deadline is None:
                    stop_deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
                    connection.send(None)
                match connection.recv() if connection.poll(STOP_POLL_SECONDS) else None:
                    case _Report(totals, gpu_memory):
                        self._totals = deepcopy(earlier_totals)
                        self._totals.add_totals(totals)
                        self._metrics.record_child_report(self._device.name, self._totals, gpu_memory)
                        self.ready.set()
                    case _LogMessage(logger_name, level, text, traceback_text):
                        cause = ChildTracebackError(f"\n{traceback_text}") if traceback_text else None
                        child_logger = logging.getLogger(logger_name)
                        child_logger.log(level, "%s: %s", self._device.name, text, exc_info=cause)
                    case _FatalError(message):
                        error_message = message
            logger.warning("%s did not stop within %d s, and is killed.", self.name, STOP_TIMEOUT_SECONDS)
        return error_message


class _ParentHandler(logging.Handler):
    """Sends log records and other messages to the parent process, as long as that lives."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._send_lock = threading.Lock()

    def send_message(self, message: _Report | _LogMessage | _FatalError) -> None:
        with self._send_lock, suppress(OSError):
            self._connection.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        traceback_text = "".join(traceback.format_exception(error)).rstrip() if error else None
        self.send_message(_LogMessage(record.name, record.levelno, record.getMessage(), traceback_text))


def _run_daemon(create_daemon: Callable[[], ChildDaemon], log_level: int, connection: Connection) -> None:
    """Run a daemon in the child process, until the parent sends a message or dies."""
    parent = _ParentHandler(connection)
    logging.getLogger("sprompts").setLevel(log_level)
    logging.getLogger("sprompts").addHandler(parent)
    logging.root.addHandler(logging.NullHandler())
    logging.captureWarnings(True)
    daemon = create_daemon()

    def send_report() -> None:
        gpu_memory = next(iter(measure_gpu_memory().values()), None)
        parent.send_message(_Report(daemon.metrics.copy_totals(), gpu_memory))

    try:
        _start_unless_stopped(daemon, connection)
        send_report()
        while not connection.poll(REPORT_INTERVAL_SECONDS):
            daemon.raise_fatal_error()
            send_report()
    except KeyboardInterrupt:
        pass
    except Exception as error:
        if not isinstance(error, SpromptsError):
            logger.exception("The daemon failed.")
        parent.send_message(_FatalError(format_error(error)))
    daemon.stop()
    send_report()


def _start_unless_stopped(daemon: ChildDaemon, connection: Connection) -> None:
    """Start `daemon`, which takes seconds, but raise `KeyboardInterrupt` once `connection` has input."""

    def interrupt_at_stop() -> None:
        connection.poll(None)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_at_stop, name="stop watcher", daemon=True).start()
    try:
        daemon.start()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
