"""Which daemons count as running when clocks step or differ."""

import time

from sqlalchemy import update

from sprompts.storage import schema
from sprompts.storage.heartbeats import Heartbeat, list_running_daemons, write_heartbeat


def list_running_pids(registry):
    with registry.read() as db:
        return [daemon.pid for daemon in list_running_daemons(db)]


def test_heartbeat_from_before_a_backward_clock_step_has_timed_out(registry):
    write_heartbeat(registry, "crashed", Heartbeat(roles=["predict"], pid=1))
    with registry.write() as db:
        db.execute(update(schema.heartbeats).values(reported_at=time.time() + 3600))
    assert list_running_pids(registry) == []


def test_heartbeat_is_current_when_the_local_clock_is_wrong(registry, monkeypatch):
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() - 3600)
    write_heartbeat(registry, "a", Heartbeat(roles=["predict"], pid=1))
    if not registry.is_sqlite:  # With PostgreSQL, the reader may be on another host.
        monkeypatch.setattr(time, "time", real_time)
    assert list_running_pids(registry) == [1]
