"""The three assessments of `sprompts status` and the status page."""

import pytest
from sqlalchemy import insert

from sprompts.core.gate_decision import GateDecision
from sprompts.core.identity import ModelIdentity
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.daemon.runtime.status_messages import NO_ACTIVE_SESSION_MESSAGE
from sprompts.daemon.runtime.status_report import assess_accuracy, get_status_report
from sprompts.storage import schema
from sprompts.storage.heartbeats import Activity, Heartbeat, Lag, RecentTraffic, write_heartbeat
from sprompts.storage.monitoring.counts import PredictionCounts
from sprompts.storage.monitoring.live_metrics import LiveMetrics
from sprompts.storage.outbox import add_event
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.admission import PASSED, admit_session
from sprompts.storage.sessions.revisions import roll_back_sessions
from sprompts.storage.status.findings import summarize_accuracy

ALL_ROLES = ("ingest", "learn", "predict")
LONG_LAG = Lag(message_count=9000, wait_seconds=75)


@pytest.fixture
def registry(database_url):
    with Registry(database_url) as registry:
        yield registry


def add_session(registry, domain, decision=PASSED):
    session = Session(domain, ("a", "b"), 40, SessionDetails(40), b"tensors")
    identity = ModelIdentity("one-pass", "tiny", "abc")
    with registry.write() as db:
        admit_session(db, session, identity, parent_id=None, decision=decision)


def send_heartbeat(registry, process_id="a", responses=600, errors=0, lag=None, roles=ALL_ROLES, **fields):
    traffic = RecentTraffic(60, responses, errors, latency_sum_seconds=responses / 10)
    write_heartbeat(
        registry, process_id, Heartbeat(roles=roles, activity=Activity(traffic, lag or {}), **fields)
    )


def test_health_assessment(registry):
    def get_health(**heartbeat_fields):
        send_heartbeat(registry, **heartbeat_fields)
        health = get_status_report(registry).health
        return health.level, " ".join(health.details)

    assert get_health() == ("bad", NO_ACTIVE_SESSION_MESSAGE)
    add_session(registry, "day")
    assert get_health() == ("good", "1 active session; 600 predictions in the last minute.")
    predict_failure = {"failing_workers": ["predict"], "last_error": "predict: no broker"}
    for heartbeat_fields, expected_level, expected_text in [
        ({"responses": 0}, "good", "0 predictions"),
        ({"responses": 0, "lag": {"requests": Lag(5, 2)}}, "good", "0 predictions"),
        ({"errors": 6}, "good", "594 predictions"),
        ({"errors": 60}, "warning", "10% of recent requests"),
        ({"errors": 600}, "bad", "Every request"),
        ({"lag": {"requests": LONG_LAG}}, "warning", "lag on requests is 75 s, with 9,000 pending messages"),
        ({"lag": {"requests": LONG_LAG}, "responses": 0}, "bad", "none was processed"),
        ({"lag": {"train": LONG_LAG}, "responses": 0}, "warning", "lag on train"),
        ({"failing_workers": ["ingest"], "last_error": "ingest: no store"}, "warning", "ingest: no store"),
        (predict_failure, "bad", "predict: no broker"),
        ({"roles": ["learn"]}, "bad", "sprompts serve"),
    ]:
        level, details = get_health(**heartbeat_fields)
        assert level == expected_level, heartbeat_fields
        assert expected_text in details, heartbeat_fields
    send_heartbeat(registry, "b", errors=30)
    assert get_health(**predict_failure)[0] == "warning"
    traffic = get_status_report(registry).to_json()["traffic"]
    assert (traffic["rate"], traffic["prediction_rate"], traffic["latency"]) == (20, 19.5, pytest.approx(0.1))
    with registry.write() as db:
        add_event(db, "data.lost", topic="t.train", reason="3 messages expired.")
    assert get_health() == ("warning", "Messages were lost in the last day: t.train: 3 messages expired.")


def test_incomplete_batch_needs_attention(registry):
    add_session(registry, "day")
    send_heartbeat(registry)
    batch_values = {"domain": "fog", "domain_key": "fog", "name": "", "created_at": 1, "last_message_at": 1}
    with registry.write() as db:
        db.execute(insert(schema.batches).values(status="incomplete", **batch_values))
    health = get_status_report(registry).health
    assert health.level == "warning"
    assert health.details[0].startswith("Held as possibly incomplete: batch 1 (fog)")


def test_last_change_assessment(registry):
    def get_headline_and_reason():
        last_change = get_status_report(registry).to_json()["verdict"]["changed"]
        return last_change["answer"], *last_change["details"][1:]

    assert get_headline_and_reason() == ("Nothing yet",)
    add_session(registry, "day")
    add_session(registry, "night")
    assert get_headline_and_reason() == ("Session 2 (night) was activated",)
    roll_back_sessions(registry, reason="a bad camera")
    assert get_headline_and_reason() == ("Session 2 (night) was rolled back", "a bad camera")
    add_session(registry, "fog", GateDecision("held", "manual"))
    assert get_headline_and_reason() == ("Session 3 (fog) was held for approval", "manual")
    send_heartbeat(registry)
    assert get_status_report(registry).to_json()["verdict"]["working"]["details"] == [
        "Held until `sprompts sessions approve`: session 3 (fog)."
    ]


def build_metrics(accuracy=None, window_size=0, has_drift_alarm=False, has_novelty_alarm=False):
    return LiveMetrics(
        counts=PredictionCounts(),
        window_size=window_size,
        accuracy=accuracy,
        precision=None,
        recall=None,
        novel_fraction=None,
        has_drift_alarm=has_drift_alarm,
        has_novelty_alarm=has_novelty_alarm,
        updated_at=0,
    )


def test_accuracy_assessment(registry):
    def assess_domains(**metrics_by_domain):
        return assess_accuracy(summarize_accuracy(metrics_by_domain))

    add_session(registry, "without predictions")
    assert get_status_report(registry).accuracy.level == "unknown"
    assert assess_domains(a=build_metrics()).level == "unknown"
    stable = assess_domains(a=build_metrics(1.0, 300), b=build_metrics(0.6, 100), c=build_metrics())
    assert stable.level == "good"
    assert stable.details == ["Accuracy is 90.0% on the latest 400 predictions with feedback."]
    assert assess_domains(a=build_metrics(has_novelty_alarm=True)).level == "warning"
    drifting = assess_domains(**dict.fromkeys("abcde", build_metrics(0.5, 10, has_drift_alarm=True)))
    assert (drifting.level, drifting.details[0]) == ("bad", "Accuracy has fallen in a, b, c and 2 more.")


def test_report_keeps_its_json_keys(registry):
    add_session(registry, "day")
    add_session(registry, "fog", GateDecision("held", "manual"))
    report = get_status_report(registry).to_json()
    assert " ".join(report) == (
        "verdict registry uuid identity revision sessions batches buffer daemons waiting traffic change lost "
        "held session_counts"
    )
    assert " ".join(report["verdict"]) == "working worse changed"
    assert " ".join(report["verdict"]["worse"]) == "level answer details"
    assert (
        " ".join(report["sessions"][0])
        == "id domain status samples classes parent created reason pruned live"
    )
    assert " ".join(report["buffer"]) == "bytes open_batches paused overflowed trouble"
    assert " ".join(report["traffic"]) == "answers errors rate prediction_rate latency lag dead_letters"
    assert " ".join(report["change"]) == "time action session actor reason domain"
    assert " ".join(report["held"][0]) == "id domain status parent samples reason created"
