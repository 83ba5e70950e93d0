"""Computes what is safe to commit under one partition assignment, although requests finish in any order.

A partition's commit offset is that of its oldest unfinished request. If later requests have finished, the
commit also carries an annotation from which the next consumer can tell them apart, so that none is repeated.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise, takewhile
from operator import sub
from typing import Any, NamedTuple

from sprompts.daemon.kafka.records import Record
from sprompts.protocol.log_position import UNKNOWN_EPOCH


class Commit(NamedTuple):
    """Both fields are keyed by partition. A partition whose requests finished in order has no annotation."""

    offsets: dict[int, int]
    annotations: dict[int, str]


def encode_annotation(end_offset: int, unfinished_offsets: Sequence[int]) -> str:
    """Encode that all requests below `end_offset` are finished, except the ascending `unfinished_offsets`.

    The text is `end_offset` and then the descending steps to each unfinished offset, in hexadecimal.

    >>> encode_annotation(256, [240, 250, 251])
    '100,5,1,a'
    """
    descending_offsets = [end_offset, *reversed(unfinished_offsets)]
    steps = [higher - lower for higher, lower in pairwise(descending_offsets)]
    return ",".join(f"{number:x}" for number in (end_offset, *steps))


def decode_annotation(annotation: str) -> tuple[int, list[int]]:
    """Return the arguments of `encode_annotation`.

    >>> decode_annotation("100,5,1,a")
    (256, [240, 250, 251])
    """
    end_offset, *descending_offsets = accumulate((int(number, 16) for number in annotation.split(",")), sub)
    return end_offset, descending_offsets[::-1]


class _PartitionProgress:
    """Every request below `max(position, finished_end)` is finished, unless it is in `unfinished`."""

    def __init__(self, start_offset: int, annotation: str | None, start_epoch: int) -> None:
        finished_end, offsets = decode_annotation(annotation) if annotation else (start_offset, [])
        self.start_epoch = start_epoch
        self.position = start_offset
        self.finished_end = finished_end
        # A dict is an ordered set, and offsets are added in ascending order.
        self.unfinished = dict.fromkeys(offset for offset in offsets if offset >= start_offset)
        self.awaiting_fetch = set(self.unfinished)

    def register_request(self, record: Record) -> bool:
        """Return whether the fetched `record` still needs a response."""
        offset = record.offset
        if offset < self.finished_end and UNKNOWN_EPOCH < self.start_epoch < record.leader_epoch:
            # The record is newer than the annotation, so the log was truncated after the start offset.
            self.truncate(offset)
        self.position = offset + 1
        if offset >= self.finished_end:
            self.unfinished[offset] = None
        self.awaiting_fetch.discard(offset)
        return offset in self.unfinished

    def advance_position(self, position: int) -> None:
        """Skip transaction markers, and aborted or expired requests."""
        self.position = max(self.position, position)
        for offset in [offset for offset in self.awaiting_fetch if offset < self.position]:
            self.awaiting_fetch.remove(offset)
            del self.unfinished[offset]

    def finish_request(self, offset: int) -> None:
        if offset in self.unfinished:
            del self.unfinished[offset]
            self.finished_end = max(self.finished_end, offset + 1)

    def truncate(self, end_offset: int) -> None:
        self.position = min(self.position, end_offset)
        self.finished_end = min(self.finished_end, end_offset)
        self.unfinished = dict.fromkeys(offset for offset in self.unfinished if offset < end_offset)
        self.awaiting_fetch &= self.unfinished.keys()


class OffsetTracker:
    """Tracks fetched and finished requests. Thread-safe. A rebalance closes the tracker and replaces it.

    Args:
        start_offsets: The first offset to be fetched, by partition.
        group_metadata: The member id and generation of the assignment.
        start_annotations: The annotations that were committed with `start_offsets`.
        start_epochs: The leader epochs that were committed with `start_offsets`.

    Attributes:
        is_closed: Whether the tracker's offsets must no longer be committed.
    """

    def __init__(
        self,
        start_offsets: Mapping[int, int],
        group_metadata: Any = None,
        start_annotations: Mapping[int, str] | None = None,
        start_epochs: Mapping[int, int] | None = None,
    ) -> None:
        self.group_metadata = group_metadata
        self.is_closed = False
        self._lock = threading.Lock()
        self._partitions = {
            partition: _PartitionProgress(
                offset,
                (start_annotations or {}).get(partition),
                (start_epochs or {}).get(partition, UNKNOWN_EPOCH),
            )
            for partition, offset in start_offsets.items()
        }

    def mark_fetched(self, records: Iterable[Record], positions: Mapping[int, int]) -> list[Record]:
        """Register the `records` of one poll and the `positions` after it; return the unfinished records."""
        with self._lock:
            unfinished_records = [
                record for record in records if self._partitions[record.partition].register_request(record)
            ]
            for partition, progress in self._partitions.items():
                progress.advance_position(positions.get(partition, 0))
        return unfinished_records

    def mark_processed(self, requests: Iterable[tuple[int, int]]) -> None:
        """Mark the requests at these (partition, offset) pairs as finished."""
        with self._lock:
            for partition, offset in requests:
                self._partitions[partition].finish_request(offset)

    def mark_truncated(self, partition: int, end_offset: int) -> None:
        """Forget the requests from `end_offset` on, which the broker has lost. It reuses their offsets."""
        with self._lock:
            if progress := self._partitions.get(partition):
                progress.truncate(end_offset)

    def build_commit(self) -> Commit:
        commit = Commit({}, {})
        with self._lock:
            for partition, progress in self._partitions.items():
                end_offset = progress.finished_end
                commit.offsets[partition] = next(
                    iter(progress.unfinished), max(progress.position, end_offset)
                )
                if overtaken_offsets := list(takewhile(end_offset.__gt__, progress.unfinished)):
                    commit.annotations[partition] = encode_annotation(end_offset, overtaken_offsets)
        return commit
