"""The typed findings, and the heartbeats from which they are derived."""

import time

from sqlalchemy import insert

from sprompts.storage import schema
from sprompts.storage.heartbeats import Activity, Heartbeat, Lag, RecentTraffic, write_heartbeat
from sprompts.storage.status import findings
from sprompts.storage.status.snapshot import get_status


def test_findings_carry_their_values(registry, add_active_session):
    assert findings.find_outage(get_status(registry)) == findings.NoPredictor(has_sessions=False)
    add_active_session("day")
    activity = Activity(RecentTraffic(60, response_count=100, error_count=25), {"train": Lag(9, 75)})
    for process_id in ("a", "b"):
        write_heartbeat(registry, process_id, Heartbeat(roles=["predict"], activity=activity, last_error="x"))
    status = get_status(registry)
    assert findings.find_outage(status) is None
    assert list(findings.find_warnings(status)) == [
        findings.DaemonFailure("x"),
        findings.HighErrorRate(0.25),
        findings.TopicLagging("train", Lag(9, 75)),
    ]


def test_stored_heartbeat_keeps_its_json_keys(registry):
    report = {
        "host": "daemon-1",
        "pid": 7,
        "roles": ["ingest", "predict"],
        "http": "127.0.0.1:9400",
        "device": "CPU, fp32",
        "revision": 3,
        "zero_shot": True,
        "recent": {"seconds": 60.5, "answers": 10, "errors": 2, "waited": 1.5},
        "lag": {"requests": {"messages": 4, "seconds": 0.5}},
        "dead_letters": {"bad_request": 2},
        "down": ["ingest"],
        "trouble": "ingest: no broker",
    }
    with registry.write() as db:
        db.execute(insert(schema.heartbeats).values(id="a", reported_at=time.time(), report=report))
    [daemon] = get_status(registry).daemons
    serialized = daemon.to_json()
    assert serialized.pop("seen").endswith("Z")
    assert serialized == report
