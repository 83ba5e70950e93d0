"""Times the leases and retry delays of batches on the monotonic clock."""

import time

MIN_OBSERVATION_SECONDS = 6
"""A running learner renews its lease several times in this interval."""


class LeaseExpiryTracker:
    """Decides when a stored expiry time has passed, even if a system clock is set or differs between hosts.

    The remaining time is computed once, when a value is first seen, and is bounded on both sides. A renewal
    stores another value, and thereby restarts the wait.
    """

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        # By batch id: the stored expiry time, and the corresponding value of `time.monotonic`.
        self._deadlines: dict[int, tuple[float, float]] = {}

    def is_expired(self, batch_id: int, expires_at: float) -> bool:
        now = time.monotonic()
        seen_expires_at, deadline = self._deadlines.get(batch_id, (None, now))
        if expires_at != seen_expires_at:
            remaining_seconds = max(expires_at - time.time(), MIN_OBSERVATION_SECONDS)
            deadline = now + min(remaining_seconds, self._lease_seconds)
            # A batch that finished long ago is never asked about again.
            oldest_deadline = now - self._lease_seconds
            self._deadlines = {
                key: value for key, value in self._deadlines.items() if value[1] > oldest_deadline
            }
            self._deadlines[batch_id] = (expires_at, deadline)
        return now >= deadline
