"""A consumer's position in one partition, in a form that stays comparable after the log is truncated."""

from typing import NamedTuple

UNKNOWN_EPOCH = -1


class LogPosition(NamedTuple):
    """The next offset to read. No record below it has a higher leader epoch than `leader_epoch`.

    A broker that loses the tail of a log reuses its offsets, but under a higher epoch.
    """

    offset: int
    leader_epoch: int = UNKNOWN_EPOCH

    def is_after(self, other: "LogPosition") -> bool:
        """Return whether a consumer reaches this position later than `other`.

        >>> LogPosition(20, leader_epoch=3).is_after(LogPosition(90, leader_epoch=1))
        True
        >>> LogPosition(20, leader_epoch=3).is_after(LogPosition(90))
        False
        """
        if UNKNOWN_EPOCH in (self.leader_epoch, other.leader_epoch):
            return self.offset > other.offset
        return (self.leader_epoch, self.offset) > (other.leader_epoch, other.offset)
