"""Decides where a registry starts to read a partition, and tracks what it skips for a later replay."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from sprompts.protocol.log_position import LogPosition


@dataclass(frozen=True)
class SkippedRanges:
    """The offsets of one partition that this registry has passed without reading them."""

    ranges: tuple[range, ...] = ()
    """Ascending and disjoint."""
    replay_end: int | None = None
    """Set by a replay, to the offset at which it interrupted reading. Below it, only `ranges` are read."""
    is_replay_requested: bool = False
    """Whether a replay starts at the next assignment of the partition."""

    def should_read(self, offset: int) -> bool:
        return offset >= (self.replay_end or 0) or any(offset in skipped for skipped in self.ranges)

    def is_awaiting_replay(self, offset: int) -> bool:
        """Return whether `offset` was skipped, and no replay has started since."""
        return self.replay_end is None and any(offset in skipped for skipped in self.ranges)

    def get_handled_position(self, stored: LogPosition) -> LogPosition:
        """Return the furthest position reached, which is after `stored` during a replay."""
        return stored._replace(offset=max(stored.offset, self.replay_end or 0))

    def truncate(self, end_offset: int) -> Self:
        """Return a copy without the offsets from `end_offset` on, which new messages will reuse."""
        ranges = (range(skipped.start, min(skipped.stop, end_offset)) for skipped in self.ranges)
        replay_end = None if self.replay_end is None else min(self.replay_end, end_offset)
        return replace(self, ranges=tuple(filter(None, ranges)), replay_end=replay_end)

    def to_json(self) -> dict[str, Any]:
        return {
            "ranges": [[skipped.start, skipped.stop] for skipped in self.ranges],
            "end": self.replay_end,
            "requested": self.is_replay_requested,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any] | None) -> Self:
        if fields is None:
            return cls()
        ranges = tuple(range(start, stop) for start, stop in fields["ranges"])
        return cls(ranges, replay_end=fields["end"], is_replay_requested=fields["requested"])


class StartPlan(NamedTuple):
    position: LogPosition
    skipped: SkippedRanges
    newly_skipped: range
    """The offsets that this plan adds to `skipped` and does not replay."""


def plan_start(stored: LogPosition, skipped: SkippedRanges, handled: LogPosition | None) -> StartPlan:
    """Return where to start reading a partition that has just been assigned.

    Args:
        stored: The registry's position.
        skipped: What the registry has skipped so far.
        handled: How far any registry has handled the partition, or None if none has.
    """
    ranges = skipped.ranges
    is_replaying = skipped.replay_end is not None
    if is_replaying:
        unread_ranges = (range(max(unread.start, stored.offset), unread.stop) for unread in ranges)
        ranges = tuple(filter(None, unread_ranges))
    position = skipped.get_handled_position(stored)
    newly_skipped = range(0)
    if handled and handled.is_after(position):
        # `handled` has the lower offset if the log has been truncated since `stored`.
        newly_skipped = range(position.offset, handled.offset)
        ranges = SkippedRanges((*ranges, newly_skipped)).truncate(handled.offset).ranges
        position = handled
        is_replaying = False
    if ranges and (is_replaying or skipped.is_replay_requested):
        replay_start = position._replace(offset=ranges[0].start)
        return StartPlan(replay_start, SkippedRanges(ranges, replay_end=position.offset), range(0))
    return StartPlan(position, SkippedRanges(ranges), newly_skipped)
