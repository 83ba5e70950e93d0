"""The whole daemon, mostly with the real method on a tiny backbone."""

import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import chain

import pytest
from confluent_kafka.admin import ConfigResource

from sprompts.daemon.client.client import Client
from sprompts.daemon.kafka import connection
from sprompts.daemon.learn.training import learn_session
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.operations.wait_reason import get_wait_reason
from sprompts.daemon.runtime.status_report import get_status_report
from sprompts.errors import SpromptsError
from sprompts.storage.sessions.identity import get_identity
from sprompts.storage.sessions.revisions import roll_back_sessions
from sprompts.storage.status.snapshot import get_status

SERVE_SCRIPT = """
import sys
from sprompts.daemon.serve import serve
from sprompts.daemon.settings import Settings

serve(Settings.model_validate_json(sys.argv[1]))
"""


def send_interleaved_batches(harness, samples_by_domain):
    """Send the domains' samples in alternation, and then their markers."""
    batches = [[(domain, sample) for sample in samples] for domain, samples in samples_by_domain.items()]
    for domain, sample in chain.from_iterable(zip(*batches, strict=True)):
        harness.produce("train", sample.image, domain=domain, label=sample.label)
    for domain, samples in samples_by_domain.items():
        harness.produce("train", {"domain": domain, "complete": True, "count": len(samples)})
    harness.flush()


def assert_same_predictions(actual, expected):
    for field in ("label", "domain", "session"):
        assert [prediction[field] for prediction in actual] == [prediction[field] for prediction in expected]
    expected_confidences = [prediction["confidence"] for prediction in expected]
    assert [prediction["confidence"] for prediction in actual] == pytest.approx(
        expected_confidences, abs=1e-3
    )


def send_get_request(daemon, path):
    """Return the status code and the body."""
    with closing(HTTPConnection(daemon.http_address, timeout=30)) as http_connection:
        http_connection.request("GET", path)
        response = http_connection.getresponse()
        return response.status, response.read().decode()


def get_status_codes(daemon, *paths):
    return [send_get_request(daemon, path)[0] for path in paths]


def test_train_predict_roll_back_and_restart(harness, database_url, tiny_clip, make_samples):
    harness.database_url = database_url
    test_samples = [(f"d{index}", sample) for index in range(3) for sample in make_samples(index, 2, seed=9)]
    images = [sample.image for _, sample in test_samples]
    with harness.create_daemon(backbone=tiny_clip, precision="fp32"):
        send_interleaved_batches(harness, {"d0": make_samples(0, 12), "d1": make_samples(1, 12)})
        harness.wait_for_messages("events", 2)
        initial_predictions = harness.request_predictions(images)
        send_interleaved_batches(harness, {"d2": make_samples(2, 12)})
        harness.wait_for_messages("events", 3)
        actual = [
            (prediction["domain"], prediction["label"]) for prediction in harness.request_predictions(images)
        ]
        assert actual == [(domain, sample.label) for domain, sample in test_samples]
        roll_back_sessions(harness.registry)
        assert harness.wait_for_event("session.rolled_back")["domain"] == "d2"
        assert_same_predictions(harness.request_predictions(images), initial_predictions)
    with harness.create_daemon(precision="fp32"):
        assert_same_predictions(harness.request_predictions(images), initial_predictions)
    assert harness.list_batches() == []


def test_zero_shot_predictions_are_served_before_the_first_session(harness, tiny_clip, make_samples):
    with harness.create_daemon(roles=["predict"], backbone=tiny_clip, classes="cat,dog"):
        [prediction] = harness.request_predictions([make_samples(0)[0].image])
        assert get_status_report(harness.registry).waiting_reason is None
    assert prediction["session"] is None
    assert prediction["label"] in ("cat", "dog")


def test_only_successful_training_binds_the_registry_to_its_model(harness, tiny_clip, make_samples):
    registry = harness.registry
    samples = make_samples(0)
    model = open_model(harness.build_settings(backbone=tiny_clip, speed="exact"), registry)
    with pytest.raises(SpromptsError, match="cannot be learned"):
        learn_session(registry, model, "day", samples[:2])
    assert get_identity(registry) is None
    session_id = learn_session(registry, model, "day", samples)
    assert open_model(harness.build_settings(), registry).predict([samples[0].image])[0].session == session_id
    with pytest.raises(SpromptsError, match="method one-pass, not s-liprompts"):
        open_model(harness.build_settings(method="s-liprompts"), registry)
    with pytest.raises(SpromptsError, match="speed exact, not balanced"):
        open_model(harness.build_settings(speed="balanced"), registry)


def test_sigterm_during_training_releases_the_batch_and_exits_cleanly(harness, tiny_clip, make_samples):
    settings = harness.build_settings(backbone=tiny_clip, method="s-liprompts", epochs=10**6)
    command = [sys.executable, "-c", SERVE_SCRIPT, settings.model_dump_json()]
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    try:
        send_interleaved_batches(harness, {"night": make_samples(0)})
        harness.wait_until(
            lambda: process.poll() is not None or any(batch.progress for batch in harness.list_batches()),
            timeout_seconds=180,
        )
        process.send_signal(signal.SIGTERM)
        stderr = process.communicate(timeout=90)[1].decode()
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    assert "Traceback" not in stderr
    status = get_status(harness.registry)
    assert [batch.status for batch in status.batches] == ["complete"]
    assert status.daemons == []


def test_the_daemon_creates_topics_serves_probes_and_leaves_no_thread(harness, stub_model):
    initial_threads = set(threading.enumerate())
    with harness.create_daemon(stub_model, http="127.0.0.1:0", retention_hours=2) as daemon:
        assert get_status_codes(daemon, "/healthz", "/readyz", "/other") == [200, 200, 404]
        with pytest.raises(SpromptsError, match="Cannot listen"):
            harness.create_daemon(stub_model, http=daemon.http_address).start()
    harness.wait_until(lambda: set(threading.enumerate()) <= initial_threads)
    topics = harness.admin.list_topics(timeout=30).topics
    for name in ("train", "requests", "predictions", "feedback", "events", "dead-letters"):
        assert len(topics[f"{harness.prefix}.{name}"].partitions) == 6
    [future] = harness.admin.describe_configs([ConfigResource("topic", f"{harness.prefix}.train")]).values()
    configs = future.result(30)
    assert configs["max.message.bytes"].value == "16777216"
    assert configs["retention.ms"].value == "7200000"


def test_without_a_broker_the_daemon_is_live_and_reports_why_it_is_not_ready(harness, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_MS", 300)
    initial_threads = set(threading.enumerate())
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        brokers = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        daemon = harness.create_daemon(roles=["ingest"], http="127.0.0.1:0", brokers=brokers)
        daemon.start()
        try:
            harness.wait_until(
                lambda: "No Kafka broker is reachable" in send_get_request(daemon, "/readyz")[1]
            )
            assert get_status_codes(daemon, "/healthz", "/readyz") == [200, 503]
        finally:
            daemon.stop()
    harness.wait_until(lambda: set(threading.enumerate()) <= initial_threads)


def test_ask_reports_that_the_daemon_is_loading_and_then_training(harness, stub_model, monkeypatch, caplog):
    model_loaded = threading.Event()
    monkeypatch.setattr(
        "sprompts.daemon.serve.open_model", lambda *_, **__: model_loaded.wait(90) and stub_model
    )
    monkeypatch.setattr("sprompts.daemon.serve.preload_for_training", lambda model: None)
    monkeypatch.setattr("sprompts.daemon.client.predictions.WAIT_REASON_INTERVAL_SECONDS", 0.1)
    stub_model.block_training.set()
    harness.send_batch("night", complete=True)
    daemon = harness.create_daemon()
    settings = harness.build_settings()
    with (
        ThreadPoolExecutor(2) as pool,
        Client(settings, get_wait_reason=partial(get_wait_reason, settings)) as client,
    ):
        start_future = pool.submit(daemon.start)
        try:
            harness.wait_until(lambda: get_status(harness.registry).daemons)
            prediction_future = pool.submit(client.ask, harness.create_png(), timeout=90)
            harness.wait_until(lambda: "Waiting. The daemon is loading its backbone" in caplog.text)
            assert get_status_report(harness.registry).health.headline == "No"
            model_loaded.set()
            harness.wait_until(
                lambda: "Waiting. The first session, for night, is being trained." in caplog.text
            )
            stub_model.block_training.clear()
            assert prediction_future.result().domain == "night"
            assert get_status(harness.registry).daemons[0].last_error is None
        finally:
            model_loaded.set()
            stub_model.block_training.clear()
            start_future.result()
            daemon.stop()
