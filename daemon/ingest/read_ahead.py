"""Validates the images of the next poll on other threads, while the caller stores those of this one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sprompts.daemon.ingest.validation import ValidatedRecord, validate_in_chunks
from sprompts.daemon.kafka.group_consumer import PollResult
from sprompts.daemon.runtime.offset_store import SqlOffsetConsumer
from sprompts.daemon.runtime.parallel_decoding import should_decode_in_parallel
from sprompts.daemon.uris.fetcher import UriFetcher
from sprompts.data.decode_pool import DEFAULT_THREAD_COUNT, MAX_LARGE_IMAGE_THREADS

VALIDATION_THREAD_COUNT = min(MAX_LARGE_IMAGE_THREADS, DEFAULT_THREAD_COUNT)
MIN_READ_AHEAD_BYTES = 1 << 20
"""A smaller poll shows that ingest is caught up, so that waiting for the next would only delay it."""


class ValidatedPoll(NamedTuple):
    """A `PollResult` whose records are being validated."""

    chunks: Iterator[list[ValidatedRecord]]
    positions: dict[int, int]
    reassigned: bool
    byte_count: int


class ReadAheadValidator:
    """Polls `consumer`, and holds at most one poll besides the one that it has returned. Not thread-safe."""

    def __init__(self, consumer: SqlOffsetConsumer, uri_fetcher: UriFetcher) -> None:
        self._consumer = consumer
        self._uri_fetcher = uri_fetcher
        self._executor = ThreadPoolExecutor(VALIDATION_THREAD_COUNT, thread_name_prefix="validate")
        self._next_poll: ValidatedPoll | None = None

    def poll(self) -> ValidatedPoll:
        """Return the next poll. Before the next call, store all of it or call `discard_next_poll`."""
        current_poll = self._next_poll or self._start_validation(self._consumer.poll())
        self._next_poll = None
        if current_poll.byte_count >= MIN_READ_AHEAD_BYTES:
            next_poll = self._start_validation(self._consumer.poll(read_ahead=True))
            if next_poll.reassigned:  # The consumer is back at the stored offsets.
                return next_poll
            self._next_poll = next_poll
        return current_poll

    def discard_next_poll(self) -> None:
        """Forget the records that were read ahead. Call it if another poll has reported a rebalance."""
        self._next_poll = None

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _start_validation(self, result: PollResult) -> ValidatedPoll:
        byte_counts = [len(record.value or b"") for record in result.records]
        is_parallel = should_decode_in_parallel(byte_counts)
        chunks = validate_in_chunks(
            result.records, self._uri_fetcher, self._executor if is_parallel else None
        )
        return ValidatedPoll(chunks, result.positions, result.reassigned, sum(byte_counts))
