"""Limits the CPU time of a monitor thread that shares the GIL with a predictor."""

import time

PAUSE_PER_CPU_SECOND = 15
MAX_PAUSE_SECONDS = 10
# The long pauses leave a burst of requests to the predictor. Under sustained load they would let the lag grow
# without limit, so they are shorter once it exceeds MAX_LAG_SECONDS, which is before `status` warns.
MAX_LAG_SECONDS = 30
LAGGING_PAUSE_PER_CPU_SECOND = 2


class CpuThrottle:
    """Measures the CPU time of the thread that creates it. If it is not `enabled`, every pause is 0."""

    def __init__(self, *, enabled: bool) -> None:
        self._is_enabled = enabled
        self._last_cpu_time = time.thread_time()

    def compute_pause_seconds(self, lag_seconds: float = 0) -> float:
        """Return how long the thread should sleep for the CPU time that it has used since the last call."""
        cpu_time = time.thread_time()
        used_seconds = cpu_time - self._last_cpu_time
        self._last_cpu_time = cpu_time
        factor = LAGGING_PAUSE_PER_CPU_SECOND if lag_seconds > MAX_LAG_SECONDS else PAUSE_PER_CPU_SECOND
        return min(factor * used_seconds, MAX_PAUSE_SECONDS) if self._is_enabled else 0
