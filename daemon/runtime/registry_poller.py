"""The one thread that polls the registry while a daemon is idle. It wakes the others when they have work."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from sprompts.daemon.runtime.worker import Worker
from sprompts.storage.pending_work import PendingWork, PendingWorkReader
from sprompts.storage.registry import Registry

POLL_INTERVAL_SECONDS = 0.25


class Trigger(NamedTuple):
    """Calls `notify` after every poll for which `is_due` returns True. Neither may block."""

    is_due: Callable[[PendingWork], bool]
    notify: Callable[[], None]


class RegistryPoller(Worker):
    """Evaluates `triggers`. A failed poll fires them all, so that each worker reports the outage itself."""

    def __init__(self, registry: Registry, train_topic: str, triggers: Sequence[Trigger]) -> None:
        super().__init__("registry poller")
        self._reader = PendingWorkReader(registry, train_topic)
        self._triggers = triggers

    def run_until_stopped(self) -> None:
        with closing(self._reader):
            self.ready.set()
            while not self.stopping.wait(POLL_INTERVAL_SECONDS):
                pending_work = self._reader.read_pending_work()
                for is_due, notify in self._triggers:
                    if pending_work is None or is_due(pending_work):
                        notify()
