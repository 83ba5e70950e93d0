"""A thread that restarts its work after a failure, from the state stored in Kafka and SQL."""

import logging
import threading
import time
from abc import ABC, abstractmethod

from sprompts.errors import SpromptsError

logger = logging.getLogger(__name__)

MIN_BACKOFF_SECONDS = 1
MAX_BACKOFF_SECONDS = 8
# A run that lasted longer than this resets the backoff.
STABLE_RUN_SECONDS = 60
MAX_ERROR_LENGTH = 500
MODEL_RECOVERY_TIMEOUT_SECONDS = 25
IDLE_TIMEOUT_SECONDS = 60
"""How long an idle worker waits before it looks for work without a notification."""


class ModelFailureError(SpromptsError):
    """The model fails on every input, so no request or batch is at fault."""


class Worker(threading.Thread, ABC):
    """Calls `run_until_stopped` repeatedly, with exponential backoff, until `stop` is called.

    Attributes:
        ready: Set while the worker is able to do its work.
        stopping: Set once `stop` has been called.
        last_error: A one-line description of the latest failure. It is kept after a recovery.
        fatal_error: Set once the model has failed for `MODEL_RECOVERY_TIMEOUT_SECONDS`. Only a new process
            recovers from a sticky CUDA error, so this one should exit.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.ready = threading.Event()
        self.stopping = threading.Event()
        self.last_error: str | None = None
        self.fatal_error: SpromptsError | None = None
        self._model_failure_time: float | None = None
        self._work_available = threading.Event()

    @abstractmethod
    def run_until_stopped(self) -> None:
        """Do the work. Set `ready` once operational, and return promptly after `stopping` is set."""

    def get_warning(self) -> str | None:
        """Return what needs attention although the worker is ready, or None."""
        return None

    def stop(self) -> None:
        """Request a stop without waiting for it."""
        self.stopping.set()
        self.notify_work()

    def notify_work(self) -> None:
        """End the current or the next `wait_for_work`. Thread-safe."""
        self._work_available.set()

    def wait_for_work(self) -> None:
        """Block until `notify_work` or `stop` is called, or for `IDLE_TIMEOUT_SECONDS`."""
        if not self.stopping.is_set():
            self._work_available.wait(IDLE_TIMEOUT_SECONDS)
        self._work_available.clear()

    def run(self) -> None:
        backoff_seconds = MIN_BACKOFF_SECONDS
        while not self.stopping.is_set():
            start_time = time.monotonic()
            try:
                self.run_until_stopped()
            except Exception as error:
                self.last_error = format_error(error)
                is_unexpected = not isinstance(error, SpromptsError)
                logger.error("%s: %s", self.name, self.last_error, exc_info=is_unexpected)
                self._track_model_failure(error)
            self.ready.clear()
            if time.monotonic() - start_time > STABLE_RUN_SECONDS:
                backoff_seconds = MIN_BACKOFF_SECONDS
            else:
                backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
            self.stopping.wait(backoff_seconds)

    def _track_model_failure(self, error: Exception) -> None:
        """Set `fatal_error` if every run of the last `MODEL_RECOVERY_TIMEOUT_SECONDS` had a model failure."""
        if not isinstance(error, ModelFailureError):
            self._model_failure_time = None
        elif self._model_failure_time is None or self.ready.is_set():
            self._model_failure_time = time.monotonic()
        elif time.monotonic() - self._model_failure_time >= MODEL_RECOVERY_TIMEOUT_SECONDS:
            self.fatal_error = ModelFailureError(
                f"{error} It has not recovered within {MODEL_RECOVERY_TIMEOUT_SECONDS:g} s; "
                "restart the daemon, and check the device if this repeats."
            )


def format_error(error: BaseException) -> str:
    """Return the message of a `SpromptsError`, or the type and a one-line message of any other exception."""
    if isinstance(error, SpromptsError):
        return str(error)
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:MAX_ERROR_LENGTH]}"
