"""Periodic jobs keep their intervals when the wall clock steps."""

import threading
from datetime import datetime, timedelta

import pytest
from apscheduler.schedulers import base

from sprompts.daemon.runtime.scheduler import PeriodicJob, start_scheduler


@pytest.mark.parametrize("step", [timedelta(hours=-1), timedelta(hours=2)], ids=["back", "forward"])
def test_clock_step_neither_delays_nor_triggers_a_job(monkeypatch, step):
    class SteppedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + step

    frequent_runs = threading.Semaphore(0)
    hourly_run = threading.Event()
    scheduler = start_scheduler(
        [(0.02, PeriodicJob(frequent_runs.release)), (3600, PeriodicJob(hourly_run.set))]
    )
    try:
        assert frequent_runs.acquire(timeout=30)
        monkeypatch.setattr(base, "datetime", SteppedDatetime)
        assert all(frequent_runs.acquire(timeout=30) for _ in range(20))
    finally:
        scheduler.shutdown()
    assert not hourly_run.is_set()
