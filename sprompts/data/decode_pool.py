"""The thread pool that reads and decodes images."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched, chain
from typing import Self

MAX_THREADS = 16
"""Bounds the memory of the frames that are decoded at once. A photo is decoded almost without the GIL."""
DEFAULT_THREAD_COUNT = min(MAX_THREADS, os.cpu_count() or 1)
MAX_LARGE_IMAGE_THREADS = 8
"""The limit of a daemon's threads that may each hold a frame at the pixel limit, of up to 640 MB."""


class DecodePool:
    """Applies a function to items on worker threads, and yields the results in the order of the items.

    Items are always taken from their iterable on the caller's thread. An exception from the function is
    raised when the caller reaches its result. A forked child gets its own threads.

    Args:
        thread_count: The number of worker threads, capped at `MAX_THREADS`.
        name: The prefix of the thread names.
    """

    def __init__(self, thread_count: int = DEFAULT_THREAD_COUNT, name: str = "decode") -> None:
        self.thread_count = min(MAX_THREADS, thread_count)
        self._name = name
        self._executors_by_process: dict[int, ThreadPoolExecutor] = {}

    @property
    def _executor(self) -> ThreadPoolExecutor:
        # A fork copies an executor without its threads, so that work submitted to it would never run.
        process_id = os.getpid()
        if process_id not in self._executors_by_process:
            executor = ThreadPoolExecutor(self.thread_count, thread_name_prefix=self._name)
            self._executors_by_process.setdefault(process_id, executor)
        return self._executors_by_process[process_id]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self, wait: bool = True) -> None:
        """Stop the threads after the submitted work. With `wait`, block until they have stopped."""
        self._executor.shutdown(wait=wait)

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], chunk_size: int = 1
    ) -> Iterator[Result]:
        """Submit all `items` now, `chunk_size` per task, and return an iterator over the results."""
        if chunk_size == 1:
            return self._executor.map(function, items)
        chunk_results = self._executor.map(
            lambda chunk: list(map(function, chunk)), batched(items, chunk_size)
        )
        return chain.from_iterable(chunk_results)

    def map_bounded[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Like `map`, but with at most `thread_count` unconsumed results, which bounds their memory."""
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self._executor.submit(function, item))
            if len(pending) == self.thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def prefetch_batches[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], batch_size: int
    ) -> Iterator[list[Result]]:
        """Yield lists of `batch_size` results. The next batch is computed while the caller uses this one."""
        previous_results: Iterator[Result] | None = None
        for batch in batched(items, batch_size):
            # One task per thread: the overhead of a task per image exceeds the time to decode a thumbnail.
            results = self.map(function, batch, chunk_size=math.ceil(len(batch) / self.thread_count))
            if previous_results is not None:
                yield list(previous_results)
            previous_results = results
        if previous_results is not None:
            yield list(previous_results)
