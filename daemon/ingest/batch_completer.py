"""Completes or holds the open batches that are due."""

import logging
import threading
import time
from collections.abc import Callable

from sprompts.daemon.settings import Settings
from sprompts.protocol.topics import Topics
from sprompts.storage.batches.clock_steps import rebase_timeouts
from sprompts.storage.batches.completion import CompletionCache, complete_due_batches
from sprompts.storage.batches.completion_rules import CompletionRules
from sprompts.storage.pending_work import PendingWork
from sprompts.storage.registry import Registry

logger = logging.getLogger(__name__)

MIN_CHECK_INTERVAL_SECONDS = 0.35
"""`is_check_due` is false for this long after a check, which takes longer the more batches are open."""
MIN_CLOCK_STEP_SECONDS = 2
"""The system clock was set if it has moved by this much against the monotonic clock between two calls."""


class BatchCompleter:
    """Applies the rules in `settings`, and calls `on_batch_completed` after a change. Thread-safe."""

    def __init__(
        self, settings: Settings, registry: Registry, on_batch_completed: Callable[[], None]
    ) -> None:
        self._registry = registry
        self._on_batch_completed = on_batch_completed
        self._topic = Topics.from_prefix(settings.topic_prefix).train
        self._rules = CompletionRules(
            idle_seconds=settings.quiet_seconds,
            age_seconds=settings.batch_age_seconds,
            sample_count=settings.batch_samples,
        )
        self._lock = threading.Lock()
        self._cache = CompletionCache()
        self._clock_offset: float | None = None
        self._next_check_time = 0.0

    def is_timeout_due(self) -> bool:
        """Return whether some batch's timeout expires as soon as ingest records that it is caught up."""
        return time.time() >= self._cache.deadline

    def is_check_due(self, pending_work: PendingWork) -> bool:
        """Return whether `complete_due_batches` may find anything that its last call did not."""
        cache = self._cache
        progress = cache.progress
        return time.monotonic() >= self._next_check_time and (
            progress is None
            or sum(progress.next_offsets.values()) != pending_work.train_offset_sum
            or (cache.revision or 0) != pending_work.revision
            or self.is_timeout_due()
            or abs(_get_clock_offset() - (self._clock_offset or 0)) >= MIN_CLOCK_STEP_SECONDS
        )

    def complete_due_batches(self) -> None:
        with self._lock:
            self._next_check_time = time.monotonic() + MIN_CHECK_INTERVAL_SECONDS
            self._handle_clock_step()
            log_lines = complete_due_batches(self._registry, self._topic, self._rules, self._cache)
        for log_line in log_lines:
            logger.info("%s", log_line)
        if log_lines:
            self._on_batch_completed()

    def _handle_clock_step(self) -> None:
        """Rebase the timeouts if the clock was set. At the first call, it may have been set at any time."""
        clock_offset = _get_clock_offset()
        step_seconds = 0 if self._clock_offset is None else clock_offset - self._clock_offset
        if self._clock_offset is None or abs(step_seconds) >= MIN_CLOCK_STEP_SECONDS:
            rebase_timeouts(self._registry, self._topic, step_seconds)
            self._cache = CompletionCache()
        self._clock_offset = clock_offset


def _get_clock_offset() -> float:
    return time.time() - time.monotonic()
