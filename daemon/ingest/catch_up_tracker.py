"""Records the times up to which ingest has read everything that was sent to the training topic."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sprompts.daemon.runtime.offset_store import SqlOffsetConsumer
from sprompts.storage.offsets import record_caught_up
from sprompts.storage.registry import Registry

MIN_WATERMARK_INTERVAL_SECONDS = 1
MAX_WATERMARK_INTERVAL_SECONDS = 15
"""Half of `MAX_CAUGHT_UP_GAP_SECONDS`, so that the caught-up interval continues."""


class _Watermark(NamedTuple):
    """The topic's end offsets at `timestamp`. Reaching them proves that all earlier messages were read."""

    timestamp: float
    end_offsets: Mapping[int, int]


class CatchUpTracker:
    """A batch's idle timeout counts only time that is recorded here, so consumer lag never completes it.

    Watermarks are taken at the shorter interval only after an interruption, or while `is_timeout_due()`.
    """

    def __init__(
        self, registry: Registry, consumer: SqlOffsetConsumer, is_timeout_due: Callable[[], bool]
    ) -> None:
        self._registry = registry
        self._consumer = consumer
        self._is_timeout_due = is_timeout_due
        self._topic_info = consumer.topic_info
        self._watermark: _Watermark | None = None
        self._last_watermark_time = 0.0
        self._was_interrupted = True

    def mark_interrupted(self) -> None:
        """Restart the idle timeouts when reading next catches up. Call it on a pause or a rebalance."""
        self._was_interrupted = True
        self._watermark = None

    def update_positions(self, positions: Mapping[int, int]) -> None:
        """Take a watermark if one is due, and record its time once the stored `positions` have reached it."""
        is_urgent = self._was_interrupted or self._is_timeout_due()
        interval_seconds = MIN_WATERMARK_INTERVAL_SECONDS if is_urgent else MAX_WATERMARK_INTERVAL_SECONDS
        if self._watermark is None and time.monotonic() - self._last_watermark_time >= interval_seconds:
            self._take_watermark()
        watermark = self._watermark
        if watermark is None or not positions:
            return
        if all(offset >= watermark.end_offsets[partition] for partition, offset in positions.items()):
            with self._registry.write() as db:
                self._consumer.check_stored_offsets(db)
                record_caught_up(
                    db, self._topic_info, list(positions), watermark.timestamp, resumed=self._was_interrupted
                )
            self._watermark = None
            self._was_interrupted = False

    def _take_watermark(self) -> None:
        self._last_watermark_time = time.monotonic()
        timestamp = time.time()
        # Unread messages may be in a partition that was added, or in one without a leader.
        self._consumer.check_topic_unchanged()
        end_offsets = self._consumer.admin.get_available_end_offsets(self._topic_info)
        if len(end_offsets) == self._topic_info.partition_count:
            self._watermark = _Watermark(timestamp, end_offsets)
        else:
            self.mark_interrupted()
