"""A bounded queue with its own threads, for requests that would delay all others on the decode thread."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

OVERLOAD_SECONDS = 20
"""A full executor rejects requests once they have been sent faster than it handles them for this long."""
REPORTED_WAIT_SECONDS = 5
REJECTION_REPORT_SECONDS = 60
OVERLOAD_POLL_SECONDS = 0.1


class ExecutorLimits(NamedTuple):
    thread_count: int
    max_requests: int
    """Counts a request from `submit_request` until `release_request`."""
    max_bytes: int
    max_started: int
    """Limits the requests that have left the queue and are not released, and so their decoded images."""


class _Backlog(NamedTuple):
    """The first request that was submitted since every thread became busy."""

    submit_time: float
    sent_time: float


def is_sustained_overload(sending_seconds: float, submitting_seconds: float) -> bool:
    """Return whether a full executor cannot catch up, given the time spans of its backlog's requests.

    Neither a burst nor an old backlog that is shrinking is an overload:

    >>> is_sustained_overload(2, 300), is_sustained_overload(3600, 300), is_sustained_overload(30, 31)
    (False, False, True)

    Args:
        sending_seconds: From the sending of the backlog's first request to the sending of its latest.
        submitting_seconds: From the submission of its first request until now.
    """
    return OVERLOAD_SECONDS < sending_seconds <= submitting_seconds


class BoundedExecutor[Request]:
    """Calls `handle_request` on its threads, which start with the first request. Thread-safe.

    Args:
        description: A plural noun phrase for the executor's requests, for messages.
        limits: A request that would exceed them waits in `submit_request`, or is rejected.
        handle_request: Must not raise.
    """

    def __init__(
        self, description: str, limits: ExecutorLimits, handle_request: Callable[[Request], None]
    ) -> None:
        self._description = description
        self._limits = limits
        self._handle_request = handle_request
        lock = threading.Lock()
        self._work_available = threading.Condition(lock)
        self._capacity_available = threading.Condition(lock)
        self._lock = lock
        self._queue: deque[tuple[Request, float]] = deque()
        self._byte_counts_by_id: dict[int, int] = {}
        self._byte_count = 0
        self._thread_count = 0
        self._busy_thread_count = 0
        self._backlog: _Backlog | None = None
        self._is_overloaded = False
        self._last_rejection_time: float | None = None
        self._is_closed = False

    @property
    def overload_message(self) -> str:
        """The error of a rejected request."""
        return (
            f"The predictor is overloaded: {self._description} have arrived faster than it can handle them "
            f"for over {OVERLOAD_SECONDS} s, and their queue is full ({self._limits.max_requests:,} requests "
            f"or {self._limits.max_bytes >> 20:,} MiB); send fewer of them, or add predictors."
        )

    def submit_request(self, request: Request, byte_count: int, sent_time: float) -> bool:
        """Queue `request`, waiting while the executor is full. Return False if it is overloaded or closed.

        Args:
            request: Holds its part of the capacity until `release_request`.
            byte_count: The memory that `request` holds.
            sent_time: When its producer sent it, in seconds. Only differences between these values matter.
        """
        with self._lock:
            while not self._is_closed:
                if self._backlog is None and self._busy_thread_count == self._limits.thread_count:
                    self._backlog = _Backlog(time.monotonic(), sent_time)
                if self._has_capacity(byte_count):
                    self._enqueue_request(request, byte_count)
                    return True
                if backlog := self._backlog:
                    self._is_overloaded |= is_sustained_overload(
                        sent_time - backlog.sent_time, time.monotonic() - backlog.submit_time
                    )
                if self._is_overloaded:
                    self._last_rejection_time = time.monotonic()
                    break
                self._capacity_available.wait(OVERLOAD_POLL_SECONDS)
            return False

    def release_request(self, request: Request) -> None:
        """Free the capacity that a handled `request` holds."""
        with self._lock:
            self._byte_count -= self._byte_counts_by_id.pop(id(request))
            self._capacity_available.notify()
            if self._queue:
                self._work_available.notify()

    def discard_queued_requests(self) -> None:
        with self._lock:
            while self._queue:
                request, _ = self._queue.popleft()
                self._byte_count -= self._byte_counts_by_id.pop(id(request))
            self._capacity_available.notify_all()

    def describe_congestion(self) -> str | None:
        """Return a message if the executor has rejected a request recently, or if its queue is slow."""
        now = time.monotonic()
        with self._lock:
            last_rejection_time = self._last_rejection_time
            queued_count = len(self._queue)
            wait_seconds = now - self._queue[0][1] if self._queue and self._backlog else 0
        if last_rejection_time is not None and now - last_rejection_time < REJECTION_REPORT_SECONDS:
            return self.overload_message
        if wait_seconds >= REPORTED_WAIT_SECONDS:
            return f"{queued_count:,} {self._description} are queued, the oldest for {wait_seconds:,.0f} s."
        return None

    def close(self) -> None:
        """Make each thread exit after its current request. This does not wait: a read may hang."""
        with self._lock:
            self._is_closed = True
            self._work_available.notify_all()
            self._capacity_available.notify_all()

    def _has_capacity(self, byte_count: int) -> bool:
        request_count = len(self._byte_counts_by_id)
        has_memory = not request_count or self._byte_count + byte_count <= self._limits.max_bytes
        return has_memory and request_count < self._limits.max_requests

    def _enqueue_request(self, request: Request, byte_count: int) -> None:
        self._queue.append((request, time.monotonic()))
        self._byte_counts_by_id[id(request)] = byte_count
        self._byte_count += byte_count
        self._work_available.notify()
        while self._thread_count < self._limits.thread_count:
            self._thread_count += 1
            threading.Thread(target=self._run_thread, name="serving-executor", daemon=True).start()

    def _run_thread(self) -> None:
        while (request := self._take_request()) is not None:
            self._handle_request(request)
            with self._lock:
                self._busy_thread_count -= 1

    def _take_request(self) -> Request | None:
        """Wait for a request that may start, and return it, or None once the executor is closed."""
        with self._lock:
            while not self._is_closed:
                started_count = len(self._byte_counts_by_id) - len(self._queue)
                if self._queue and started_count < self._limits.max_started:
                    self._busy_thread_count += 1
                    return self._queue.popleft()[0]
                # An executor with an idle thread has caught up, or is waiting for the model.
                self._backlog = None
                self._is_overloaded = False
                self._work_available.wait()
            return None
