"""Runs the daemon's periodic jobs on background threads."""

import logging
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.job import Job
from apscheduler.jobstores.memory import MemoryJobStore
from apscheduler.schedulers.background import BackgroundScheduler

from sprompts.daemon.runtime.worker import format_error
from sprompts.errors import SpromptsError

logger = logging.getLogger(__name__)

_EXECUTOR_NAME = "sprompts"


class PeriodicJob:
    """Wraps `action` so that calling it never raises, and consecutive identical failures are logged once.

    Attributes:
        last_error: The failure of the latest call, or None if it succeeded.
    """

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action
        self.last_error: str | None = None

    def __call__(self) -> None:
        try:
            self._action()
        except Exception as error:
            message = format_error(error)
            if message != self.last_error:
                logger.error("%s", message, exc_info=not isinstance(error, SpromptsError))
            self.last_error = message
        else:
            self.last_error = None


type Schedule = Sequence[tuple[float, PeriodicJob]]
"""Pairs of an interval in seconds and the job to run at that interval."""


class _MonotonicJobStore(MemoryJobStore):
    """Decides by the monotonic clock which interval jobs are due."""

    def __init__(self) -> None:
        super().__init__()
        self._deadlines: dict[str, float] = {}

    def add_job(self, job: Job) -> None:
        super().add_job(job)
        self._deadlines[job.id] = time.monotonic() + job.trigger.interval_length

    def get_due_jobs(self, now: datetime) -> list[Job]:
        monotonic_now = time.monotonic()
        due_jobs = [job for job in self.get_all_jobs() if self._deadlines[job.id] <= monotonic_now]
        for job in due_jobs:
            self._deadlines[job.id] = monotonic_now + job.trigger.interval_length
            job.next_run_time = now  # The scheduler enumerates the run times from this one until `now`.
        return due_jobs

    def mark_due(self, action: PeriodicJob) -> None:
        for job in self.get_all_jobs():
            if job.func is action:
                self._deadlines[job.id] = time.monotonic()

    def get_wait_seconds(self) -> float:
        """Return the time until the next job is due."""
        return max(0, min(self._deadlines.values()) - time.monotonic())


class MonotonicScheduler(BackgroundScheduler):
    """A scheduler of interval jobs that a step of the wall clock, which APScheduler uses, does not affect."""

    def __init__(self, **options: Any) -> None:
        self._job_store = _MonotonicJobStore()
        super().__init__(jobstores={"default": self._job_store}, **options)

    def run_job_now(self, job: PeriodicJob) -> None:
        """Start the scheduled `job` without waiting for its interval, unless it is running. Thread-safe."""
        with self._jobstores_lock:
            self._job_store.mark_due(job)
        self.wakeup()

    def _process_jobs(self) -> float:
        super()._process_jobs()
        return self._job_store.get_wait_seconds()


def start_scheduler(schedule: Schedule) -> MonotonicScheduler:
    """Start running `schedule`, with one thread per job so that no job waits for another."""
    # Below ERROR, APScheduler logs every run, and every run that it skips because the last is unfinished.
    scheduler_logger = logging.getLogger(f"{__name__}.apscheduler")
    scheduler_logger.setLevel(logging.ERROR)
    logging.getLogger(f"apscheduler.executors.{_EXECUTOR_NAME}").setLevel(logging.ERROR)
    scheduler = MonotonicScheduler(
        timezone=UTC,
        logger=scheduler_logger,
        executors={_EXECUTOR_NAME: ThreadPoolExecutor(len(schedule))},
        # By default a run that is one second late is dropped, so a lease could expire on a busy machine.
        job_defaults={"misfire_grace_time": None, "coalesce": True},
    )
    for interval_seconds, job in schedule:
        scheduler.add_job(job, "interval", seconds=interval_seconds, executor=_EXECUTOR_NAME)
    scheduler.start()
    return scheduler
