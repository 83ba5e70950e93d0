"""The predictors of further GPUs, with stub daemons and CPUs in place of GPUs."""

import logging
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from faults.polling import wait_until
from fixtures.metric_samples import flatten_samples
from fixtures.stub_daemon import StubDaemon

from sprompts.daemon import serve
from sprompts.daemon.learn.training import learn_session
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.predict import device_process
from sprompts.daemon.predict.device_process import ChildDevice, DeviceProcessWorker, list_further_gpus
from sprompts.daemon.runtime import worker as worker_module
from sprompts.daemon.runtime.process_metrics import ProcessMetrics
from sprompts.daemon.settings import Settings
from sprompts.storage.status.snapshot import get_status

PARENT_SCRIPT = """
import os, signal, sys
from functools import partial
from pathlib import Path
from fixtures.stub_daemon import StubDaemon
from sprompts.daemon.predict.device_process import DeviceProcessWorker, list_further_gpus
from sprompts.daemon.runtime.process_metrics import ProcessMetrics

[device] = list_further_gpus(0, 2, {})
worker = DeviceProcessWorker(device, partial(StubDaemon, "serve", Path(sys.argv[1])), ProcessMetrics())
worker.start()
worker.ready.wait(60)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("own_index", "gpu_count", "environment", "expected"),
    [
        (0, 1, {}, []),
        (0, 3, {}, [("cuda:1", "1"), ("cuda:2", "2")]),
        (1, 3, {"CUDA_VISIBLE_DEVICES": "5, 2, GPU-ab"}, [("cuda:2", "GPU-ab")]),
    ],
)
def test_each_further_gpu_is_the_only_one_visible_to_its_child(own_index, gpu_count, environment, expected):
    devices = list_further_gpus(own_index, gpu_count, environment)
    assert [(device.name, device.environment["CUDA_VISIBLE_DEVICES"]) for device in devices] == expected


@pytest.mark.parametrize(
    ("setting", "device_type", "expected"),
    [("auto", "cuda", ["cuda:1"]), ("auto", "cpu", []), ("cuda", "cuda", []), ("cuda:0", "cuda", [])],
)
def test_only_the_device_auto_uses_further_gpus(monkeypatch, setting, device_type, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    model = SimpleNamespace(device=SimpleNamespace(type=device_type, index=0))
    assert [device.name for device in serve._list_child_devices(Settings(device=setting), model)] == expected


@contextmanager
def run_stub_child(behavior, stop_file, metrics=None):
    [device] = list_further_gpus(0, 2, {})
    worker = DeviceProcessWorker(
        device, partial(StubDaemon, behavior, stop_file), metrics or ProcessMetrics()
    )
    worker.start()
    try:
        yield worker
    finally:
        worker.stop()
        worker.join(60)
    with pytest.raises(ProcessLookupError):
        os.kill(worker.process_id, 0)


def count_responses(metrics, outcome):
    return flatten_samples(metrics.collect())["answers_total", outcome]


def test_a_killed_child_is_reported_and_restarted_and_its_counts_remain(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO, "sprompts")
    monkeypatch.setattr(device_process, "MIN_RESTART_DELAY_SECONDS", 0)
    monkeypatch.setattr(worker_module, "MAX_BACKOFF_SECONDS", 0)
    metrics = ProcessMetrics()
    with run_stub_child("serve", tmp_path / "stopped", metrics) as worker:
        assert worker.ready.wait(60)
        os.kill(worker.process_id, signal.SIGTERM)  # It is ignored.
        os.kill(worker.process_id, signal.SIGKILL)
        wait_until(lambda: count_responses(metrics, "error") == 2, "the counts of both children")
        assert worker.last_error == "Its process ended by signal 9, and will be restarted."
    assert (tmp_path / "stopped").exists()
    assert flatten_samples(metrics.collect())["latency_seconds_count"] == 2
    assert metrics.sample_activity().recent_traffic.response_count == 0  # The child has its own heartbeat.
    assert caplog.messages.count("cuda:1: Starting on GPU 1.") == 2
    assert "ValueError: cause" in caplog.text


def test_a_child_that_cannot_start_reports_the_cause(tmp_path):
    with run_stub_child("fail", tmp_path / "stopped") as worker:
        assert wait_until(lambda: worker.last_error, "the error") == "The device cannot be used."


def test_a_stop_interrupts_a_starting_child(tmp_path, caplog):
    caplog.set_level(logging.INFO, "sprompts")
    with run_stub_child("hang", tmp_path / "stopped") as worker:
        wait_until(lambda: "Starting" in caplog.text, "the child")
    assert (tmp_path / "stopped").exists()
    assert worker.last_error is None


def test_a_child_stops_cleanly_when_its_parent_is_killed(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", PARENT_SCRIPT, tmp_path / "stopped"]
    assert subprocess.run(command, env=environment, timeout=90, check=False).returncode == -signal.SIGKILL
    wait_until((tmp_path / "stopped").exists, "the child's stop")


def test_two_devices_share_the_requests_of_one_daemon(harness, tiny_clip, make_samples, monkeypatch):
    monkeypatch.setattr(serve, "_list_child_devices", lambda *_: [ChildDevice("cpu:1", "cpu", {})])
    samples = make_samples(0)
    settings = harness.build_settings(backbone=tiny_clip, device="cpu", epochs=0)
    learn_session(harness.registry, open_model(settings, harness.registry), "day", samples)

    def send_requests_and_count_child_responses():
        for partition in range(6):
            harness.produce("requests", samples[0].image, partition=partition)
        harness.flush()
        total_count = count_responses(daemon.metrics, "ok")
        return total_count - daemon.metrics.copy_totals().prediction_counts_by_domain.total()

    with serve.Daemon(settings, ["predict"]) as daemon:
        harness.wait_until(lambda: len({status.pid for status in get_status(harness.registry).daemons}) == 2)
        harness.wait_until(lambda: send_requests_and_count_child_responses() >= 6, 180)
    assert get_status(harness.registry).daemons == []
    request_count = sum(harness.get_committed_request_offsets())
    responses = harness.wait_for_messages("predictions", request_count)
    assert count_responses(daemon.metrics, "ok") >= request_count
    assert len({(response["label"], round(response["confidence"], 2)) for response in responses}) == 1
