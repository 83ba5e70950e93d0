"""A cached registry read that concurrent requests share, and for which none waits long."""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from sprompts.daemon.runtime.worker import format_error
from sprompts.errors import SpromptsError

TTL_SECONDS = 1
LOAD_TIMEOUT_SECONDS = 3
"""Well below Prometheus's scrape timeout of 10 s. A query to an unreachable database can block for 60 s."""
MAX_STALE_SECONDS = 15
"""After a timeout, the previous result is returned if it is no older than this."""


class _Entry[Value](NamedTuple):
    loaded_at: float
    result: Value | SpromptsError


class TtlCache[Value]:
    """Caches the result or the error of `load`, which runs on demand, in one background thread at a time."""

    def __init__(self, load: Callable[[], Value]) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._load_thread = threading.Thread()
        self._entry: _Entry[Value] = _Entry(-math.inf, SpromptsError())

    def get_value(self) -> Value:
        """Return the value, reloaded if it is older than TTL_SECONDS.

        Raises:
            SpromptsError: `load` failed, or it timed out and there is no recent result.
        """
        with self._lock:
            is_expired = time.monotonic() - self._entry.loaded_at > TTL_SECONDS
            if is_expired and not self._load_thread.is_alive():
                self._load_thread = threading.Thread(target=self._reload_entry, name="cache", daemon=True)
                self._load_thread.start()
            load_thread = self._load_thread
        load_thread.join(LOAD_TIMEOUT_SECONDS)
        loaded_at, result = self._entry
        if time.monotonic() - loaded_at > MAX_STALE_SECONDS:
            raise SpromptsError(f"The registry has not responded within {LOAD_TIMEOUT_SECONDS} seconds.")
        if isinstance(result, SpromptsError):
            raise result.with_traceback(None)
        return result

    def _reload_entry(self) -> None:
        result: Value | SpromptsError
        try:
            result = self._load()
        except Exception as error:
            result = SpromptsError(format_error(error))
        self._entry = _Entry(time.monotonic(), result)
