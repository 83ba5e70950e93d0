"""An idle daemon reacts to the registry through its poller alone."""

from sprompts.daemon import serve
from sprompts.daemon.ingest import catch_up_tracker
from sprompts.daemon.runtime import worker
from sprompts.storage.monitoring.live_metrics import load_live_metrics
from sprompts.storage.sessions.revisions import roll_back_sessions


def test_every_role_reacts_without_its_periodic_check(harness, stub_model, database_url, monkeypatch):
    monkeypatch.setattr(worker, "IDLE_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(serve, "TRIGGERED_JOB_INTERVAL_SECONDS", 3600)
    monkeypatch.setattr(catch_up_tracker, "MAX_WATERMARK_INTERVAL_SECONDS", 3600)
    harness.database_url = database_url

    def has_accuracy():
        with harness.registry.read() as db:
            metrics = load_live_metrics(db).get(1)
        return metrics is not None and metrics.to_json()["accuracy"] == 1

    # The two daemons share nothing but the registry and Kafka.
    with (
        harness.create_daemon(roles=["ingest"], quiet_seconds=1),
        harness.create_daemon(stub_model, ["learn", "predict"]),
    ):
        harness.send_batch("day")
        harness.wait_for_event("session.activated")
        [response] = harness.request_predictions([harness.create_png()])
        harness.produce("feedback", {"id": response["id"], "label": response["label"]})
        harness.flush()
        harness.wait_until(has_accuracy)
    with harness.create_daemon(stub_model, ["predict"]) as daemon:
        # The relay would refresh the revision too.
        monkeypatch.setattr("sprompts.daemon.runtime.event_relay.get_unpublished_events", lambda _: {})
        roll_back_sessions(harness.registry)
        harness.wait_until(lambda: not daemon.model.sessions)
