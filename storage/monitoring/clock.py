"""Keeps the monitor's timestamps in order when the wall clock is set back."""

import time
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from sprompts.storage.schema import session_metrics

MAX_CLOCK_SKEW_SECONDS = 10
"""How far the clocks of two daemons may differ."""


class MonitorClock(NamedTuple):
    """The time of one transaction."""

    now: float
    min_timestamp_ms: int
    """0, or later than every stored timestamp while the wall clock is behind them.

    A message with an earlier timestamp is stored with this one, and is thus ordered by its consumption.
    """

    @property
    def update_time(self) -> float:
        """The value for `session_metrics.updated_at`."""
        return max(self.now, self.min_timestamp_ms / 1000)


def read_monitor_clock(db: Connection) -> MonitorClock:
    """Return the time of the current transaction. Needs the monitoring lock."""
    last_update_time = db.scalar(select(func.max(session_metrics.c.updated_at))) or 0
    now = time.time()
    is_set_back = now < last_update_time - MAX_CLOCK_SKEW_SECONDS
    return MonitorClock(now, min_timestamp_ms=round(1000 * last_update_time) + 1 if is_set_back else 0)
