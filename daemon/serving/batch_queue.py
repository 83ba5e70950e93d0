"""A queue between threads that is filled and drained many items at a time."""

import threading
from collections import deque
from collections.abc import Iterable


class BatchQueue[Item]:
    """An unbounded FIFO queue. After `close`, no method blocks and `take_batch` returns an empty list."""

    def __init__(self) -> None:
        self._items: deque[Item] = deque()
        self._condition = threading.Condition()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._items)

    def put_items(self, items: Iterable[Item]) -> None:
        with self._condition:
            self._items.extend(items)
            self._condition.notify_all()

    def take_batch(self, max_items: int, linger_seconds: float = 0) -> list[Item]:
        """Wait for one item, then up to `linger_seconds` for `max_items`, and remove up to that many."""
        with self._condition:
            while not self._is_closed:
                self._condition.wait_for(lambda: self._items or self._is_closed)
                if linger_seconds:
                    self._condition.wait_for(
                        lambda: len(self._items) >= max_items or self._is_closed, linger_seconds
                    )
                if self._items and not self._is_closed:
                    self._condition.notify_all()
                    return [self._items.popleft() for _ in range(min(max_items, len(self._items)))]
            return []

    def wait_for_capacity(self, capacity: int, timeout_seconds: float | None = None) -> None:
        """Block until the queue holds fewer than `capacity` items, or `timeout_seconds` have passed."""
        with self._condition:
            self._condition.wait_for(lambda: len(self._items) < capacity or self._is_closed, timeout_seconds)

    def clear(self) -> None:
        with self._condition:
            self._items.clear()
            self._condition.notify_all()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
