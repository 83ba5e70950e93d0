"""Decides which batches may interrupt the training of a larger one."""

from dataclasses import dataclass

SIZE_RATIO = 2
"""A batch interrupts only one with at least this many times its samples, which bounds the nesting depth."""


@dataclass
class PreemptionBudget:
    """Lets small batches go first, and leaves the interrupted batch at least half of the learner's time.

    Each interruption is followed by a cooldown of the same duration. During it, only batches that are
    smaller again by `SIZE_RATIO` may interrupt. Times are values of `time.monotonic`.
    """

    sample_count: int
    cooldown_end_time: float = 0
    last_sample_count: int = 0

    def get_max_sample_count(self, now: float) -> int:
        """Return the size of the largest batch that may interrupt at the time `now`."""
        return (self.last_sample_count if now < self.cooldown_end_time else self.sample_count) // SIZE_RATIO

    def record_interruption(self, sample_count: int, start_time: float, end_time: float) -> None:
        cooldown_seconds = max(self.cooldown_end_time - start_time, 0) + (end_time - start_time)
        self.cooldown_end_time = end_time + cooldown_seconds
        self.last_sample_count = sample_count
