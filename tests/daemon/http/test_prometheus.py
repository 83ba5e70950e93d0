"""The `/metrics` of a running daemon."""

import socket
import time
from contextlib import closing
from http.client import HTTPConnection

from fixtures.metric_samples import flatten_samples
from prometheus_client.parser import text_string_to_metric_families

from sprompts.daemon.kafka import connection
from sprompts.storage.status.snapshot import get_status

HTTP_ADDRESS = "127.0.0.1:0"


def scrape_metrics(daemon):
    with closing(HTTPConnection(daemon.http_address, timeout=30)) as client:
        client.request("GET", "/metrics")
        return flatten_samples(text_string_to_metric_families(client.getresponse().read().decode()))


def wait_for_samples(daemon, expected):
    """Scrape until the samples include `expected`, and return all of them."""
    deadline = time.monotonic() + 90
    while not expected.items() <= (samples := scrape_metrics(daemon)).items() and time.monotonic() < deadline:
        time.sleep(0.3)
    assert {key: samples.get(key) for key in expected} == expected
    return samples


def test_metrics_of_training_prediction_and_feedback(harness, trained_model):
    domain = 'a"b\\n} 7 <i>夜'
    image = harness.create_png()
    trained_model.block_training.set()
    with harness.create_daemon(trained_model, http=HTTP_ADDRESS, max_buffer_bytes="1MiB") as daemon:
        harness.produce("train", b"no image", domain="other", label="a")
        harness.produce("train", image)
        harness.send_batch(domain, 20, complete=True)
        expected_during_training = {
            ("training_progress", domain): 0.5,
            ("buffer_samples", "learning"): 20,
            ("batches", "learning"): 1,
            "buffer_bytes": 20 * len(image),
            "buffer_limit_bytes": 1 << 20,
            "training_messages_total": 23,
            ("dead_letters_total", "bad_sample"): 1,
            ("dead_letters_total", "bad_message"): 1,
            ("lag_messages", "train"): 0,
        }
        wait_for_samples(daemon, expected_during_training)
        trained_model.block_training.clear()
        harness.wait_until(lambda: len(trained_model.sessions) == 2)
        predictions = harness.request_predictions([image] * 8, domain=domain)
        harness.request_predictions([image, image, b"no image"], domain="day")
        for prediction, true_label in zip(predictions, "aaaaaabb", strict=True):
            harness.produce("feedback", {"id": prediction["id"], "label": true_label})
        harness.produce("feedback", b"{}")
        harness.flush()
        expected_after_serving = {
            ("answers_total", "ok"): 10,
            ("answers_total", "error"): 1,
            ("routed_total", domain): 8,
            ("routed_total", "day"): 2,
            ("dead_letters_total", "bad_request"): 1,
            ("dead_letters_total", "bad_feedback"): 1,
            "latency_seconds_count": 11,
            "pass_seconds_count": len(trained_model.batch_sizes),
            ("accuracy", domain): 0.75,
            ("accuracy_window", domain): 8,
            ("drift_alarm", domain): 0,
            ("sessions", "active"): 2,
            **{("lag_messages", topic): 0 for topic in ("requests", "predictions", "feedback")},
            "revision": 2,
            "buffer_bytes": 0,
            "ready": 1,
            "registry_up": 1,
        }
        samples = wait_for_samples(daemon, expected_after_serving)
        harness.wait_until(lambda: get_status(harness.registry).traffic.response_count == 11)
    assert samples["latency_seconds_sum"] > samples["pass_seconds_sum"] > 0
    assert not {("accuracy", "day"), ("training_progress", domain)} & samples.keys()


def test_waiting_requests_show_as_lag_and_daemons_count_separately(harness, stub_model):
    with (
        harness.create_daemon(stub_model, ["predict"], http=HTTP_ADDRESS) as predict_daemon,
        harness.create_daemon(None, ["ingest"], http=HTTP_ADDRESS) as ingest_daemon,
    ):
        for _ in range(7):
            harness.produce("requests", harness.create_png())
        harness.send_batch("day", 3)
        wait_for_samples(predict_daemon, {("lag_messages", "requests"): 7, "training_messages_total": 0})
        harness.wait_until(lambda: scrape_metrics(predict_daemon)["lag_seconds", "requests"] > 0)
        assert ("lag_messages", "requests") not in wait_for_samples(
            ingest_daemon, {"training_messages_total": 3}
        )


def test_metrics_are_served_without_kafka_and_without_the_registry(harness, stub_model, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_MS", 300)
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        brokers = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        daemon = harness.create_daemon(stub_model, ["predict"], http=HTTP_ADDRESS, brokers=brokers)
        daemon.start()
        try:
            assert ("lag_messages", "requests") not in wait_for_samples(
                daemon, {"ready": 0, "registry_up": 1}
            )
            harness.wait_until(lambda: get_status(harness.registry).daemons[0].failing_workers == ["predict"])
            with harness.registry.write() as db:
                db.exec_driver_sql("ALTER TABLE buffer RENAME TO renamed_buffer")
            assert "buffer_bytes" not in wait_for_samples(
                daemon, {"registry_up": 0, ("answers_total", "ok"): 0}
            )
        finally:
            daemon.stop()
