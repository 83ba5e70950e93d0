"""The monitor's threads in a running daemon."""

import subprocess
import sys
import time
from itertools import batched

from sqlalchemy import select

from sprompts.core.session import Sample
from sprompts.daemon.learn.training import learn_session
from sprompts.daemon.monitor import workers
from sprompts.daemon.operations.dead_letters import DeadLetterFilter, replay_dead_letters
from sprompts.storage import schema
from sprompts.storage.monitoring.live_metrics import load_live_metrics


def wait_for_metrics(harness, **expected):
    """Wait until the live metrics of session 1 have these values, by JSON key."""

    def has_expected_metrics():
        with harness.registry.read() as db:
            metrics = load_live_metrics(db).get(1)
        return metrics is not None and expected.items() <= metrics.to_json().items()

    harness.flush()
    harness.wait_until(has_expected_metrics)


def test_feedback_is_joined_with_predictions_and_invalid_feedback_is_dead_lettered(harness, trained_model):
    with harness.create_daemon(trained_model):
        harness.produce("feedback", {"id": 7, "label": "A"})
        harness.produce("feedback", {"id": 8})
        for request_id in (7, 8, 8):
            harness.produce("requests", harness.create_png(), id=request_id)
        harness.produce("requests", b"no image", id=9)
        wait_for_metrics(harness, answers=2, judged=1, accuracy=1)
        harness.produce("feedback", None, id=8, label="b")
        wait_for_metrics(harness, answers=2, judged=2, accuracy=0.5)
        dead_letters = harness.wait_for_messages("dead-letters", 2)
        [dead_letter] = [message for message in dead_letters if message["kind"] == "bad_feedback"]
        assert "no label" in dead_letter["reason"]
        assert dead_letter["topic"].endswith(".feedback")
        [replay] = replay_dead_letters(harness.build_settings(), DeadLetterFilter(topic="feedback"))
        assert replay.error is None
        assert harness.wait_for_messages("dead-letters", 3)[-1]["replays"] == replay.dead_letter.id


def test_replicas_and_a_restart_count_once_and_raise_each_alarm_once(harness, stub_model, database_url):
    harness.database_url = database_url
    samples = [Sample(harness.create_png(), "ab"[index % 2]) for index in range(20)]
    learn_session(harness.registry, stub_model, "day", samples)

    def send_labeled(request_ids, *, novel, true_label):
        for request_id in request_ids:
            prediction = {"id": request_id, "session": 1, "label": "a", "distance": 1, "novel": novel}
            harness.produce("predictions", prediction)
            harness.produce("feedback", {"id": str(request_id), "label": true_label})

    with harness.create_daemon(roles=["ingest"]), harness.create_daemon(roles=["ingest"]):
        send_labeled(range(300), novel=False, true_label="a")
        wait_for_metrics(harness, answers=300, window=300)
        send_labeled(range(300, 450), novel=True, true_label="b")
        wait_for_metrics(harness, window=450, drifting=True, novelty=True)
    send_labeled(range(400, 600), novel=True, true_label="b")
    with harness.create_daemon(roles=["ingest"]):
        wait_for_metrics(harness, answers=600, novel=300, judged=600, right=300, window=600)
    harness.wait_for_event("drift.detected")
    harness.wait_for_event("novelty.detected")
    with harness.registry.read() as db:
        event_types = [body["type"] for body in db.scalars(select(schema.events.c.body))]
    assert event_types.count("drift.detected") == event_types.count("novelty.detected") == 1


def test_importing_the_daemon_loads_no_torch_river_or_web_framework():
    code = (
        "import sys, sprompts.daemon.serve; "
        "print({'torch', 'river', 'fastapi', 'starlette', 'uvicorn'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "set()"


def test_predictions_that_are_collected_over_several_polls_count_once(harness, trained_model, monkeypatch):
    monkeypatch.setattr(workers, "BUSY_RECORD_COUNT", 0)
    monkeypatch.setattr(workers, "MAX_RECORDS_PER_TRANSACTION", 250)
    with harness.create_daemon(roles=["ingest"]):
        for request_ids in batched(range(1000), 100, strict=True):
            for request_id in request_ids:
                harness.produce("predictions", {"id": request_id, "session": 1, "label": "a"})
            harness.flush()
            time.sleep(0.2)  # The predictions are spread over several polls.
        wait_for_metrics(harness, answers=1000)
