"""A model that fails on every input, as after a sticky CUDA error. The error is simulated."""

import pytest

from sprompts import Model
from sprompts.daemon import serve
from sprompts.daemon.runtime import worker
from sprompts.daemon.runtime.model_probe import probe_model
from sprompts.daemon.runtime.status_report import get_status_report
from sprompts.daemon.runtime.worker import ModelFailureError

DEVICE_ERROR = RuntimeError("CUDA error: an illegal memory access was encountered")


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(worker, "MIN_BACKOFF_SECONDS", 0.05)
    monkeypatch.setattr(worker, "MAX_BACKOFF_SECONDS", 0.05)


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_requests_wait_uncommitted_until_the_model_recovers(harness, trained_model, delivery):
    with harness.create_daemon(trained_model, ["predict"], delivery=delivery) as daemon:
        harness.request_predictions([harness.create_png()])
        trained_model.device_error = DEVICE_ERROR
        for request_id in range(20):
            harness.produce("requests", harness.create_png(), id=request_id)
        harness.flush()
        assert "illegal memory access" in harness.wait_until(daemon.get_unready_reason)
        daemon._send_heartbeat()
        health = get_status_report(harness.registry).health
        assert health.level == "bad"
        assert "predict: The model fails even on a valid probe image" in health.details[1]
        assert sum(harness.get_committed_request_offsets()) == 1

        trained_model.device_error = None
        harness.wait_until(lambda: sum(harness.get_committed_request_offsets()) == 21)
        assert daemon.get_unready_reason() is None
        assert [response.get("label") for response in harness.wait_for_messages("predictions", 21)] == [
            "a"
        ] * 21


def test_a_batch_waits_until_the_model_recovers(harness, stub_model):
    stub_model.device_error = DEVICE_ERROR
    with harness.create_daemon(stub_model, ["ingest", "learn"], lease_seconds=1) as daemon:
        harness.send_batch("night", complete=True)
        assert "learn: The model fails" in harness.wait_until(daemon.get_unready_reason)
        stub_model.training_started.clear()
        assert not stub_model.training_started.wait(1)
        assert harness.get_batch_states() == {"night": ("complete", 20)}
        stub_model.device_error = None
        assert harness.wait_until(harness.list_active_sessions)[0].domain == "night"


def test_serve_raises_if_the_model_does_not_recover(harness, trained_model, monkeypatch):
    monkeypatch.setattr(worker, "MODEL_RECOVERY_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(serve, "open_model", lambda *_, **__: trained_model)
    monkeypatch.setattr(serve, "preload_for_training", lambda model: None)
    trained_model.device_error = DEVICE_ERROR
    harness.create_topics()
    harness.produce("requests", harness.create_png())
    harness.flush()
    with pytest.raises(ModelFailureError, match=r"illegal memory access.*has not recovered"):
        serve.serve(harness.build_settings(), ["predict"])
    assert sum(harness.get_committed_request_offsets()) == 0


@pytest.mark.parametrize("has_session", [False, True])
def test_the_probe_detects_a_real_model_that_computes_nan(tiny_clip, make_samples, has_session):
    model = Model(backbone=tiny_clip, precision="fp32", epochs=0)
    if has_session:
        model.learn("day", make_samples(0))
    probe_model(model)
    model.backbone.vit.pixel_scale.fill_(float("nan"))
    with pytest.raises(ModelFailureError):
        probe_model(model)
