"""Shows that every fault point and patched constant takes effect, so that no fault test passes vacuously."""

import resource
import sys
import uuid
from contextlib import closing
from functools import partial

import pytest
from faults import daemon_processes
from faults.daemon_processes import DaemonProcesses
from faults.fault_points import (
    CRASH_POINTS,
    GROUP_SESSION_TIMEOUT_MS,
    IDLE_TRANSACTION_TIMEOUT_SECONDS,
    FaultPoints,
)
from faults.polling import wait_until
from faults.traffic import TrafficClient
from sqlalchemy import text

from sprompts.daemon.kafka import connection, consumer
from sprompts.daemon.settings import Settings
from sprompts.storage.registry import Registry, StorageError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after torch has been imported")


@pytest.fixture
def fault_points(tmp_path):
    return FaultPoints(tmp_path)


def test_one_batch_and_one_request_trigger_every_point(fault_points, tmp_path, broker, tiny_clip):
    topic_prefix = f"t{uuid.uuid4().hex[:12]}"
    settings = {
        "home": tmp_path / "home",
        "brokers": broker,
        "topic_prefix": topic_prefix,
        "backbone": tiny_clip,
    }
    training_points = [point for point in CRASH_POINTS if point != "prediction"]
    training_points += ["before migration", "after training", "out of memory"]
    for point in training_points:
        fault_points.arm_point(point)
    with (
        closing(TrafficClient(broker, topic_prefix)) as traffic,
        closing(DaemonProcesses(tmp_path, settings, fault_points.install)) as daemons,
    ):
        pid = daemons.start_daemon("daemon").pid
        wait_until(traffic.has_topics, "the topics")
        traffic.send_batch("day")
        for point in training_points:
            assert fault_points.wait_for_trigger(point) == pid
        assert "ran out of memory; retrying" in daemons.read_logs()

        # Armed only now, so that the request triggers it, and not a prediction that the gate makes.
        fault_points.arm_point("prediction")
        traffic.send_request("day")
        assert fault_points.wait_for_trigger("prediction") == pid
    traffic.delete_topics()


def test_failed_registry_write_triggers_the_write_error_point(fault_points, tmp_path):
    with fault_points.install(), Registry(f"sqlite:///{tmp_path / 'registry.db'}") as registry:
        fault_points.arm_point("write error")
        with pytest.raises(StorageError), registry.write() as db:
            db.execute(text("DELETE FROM absent_table"))
    assert fault_points.pop_triggering_pid("write error")


def test_failed_tensor_write_triggers_the_write_error_point(fault_points, tmp_path):
    import torch

    from sprompts.training.tensor_store import TensorStore

    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fault_points.arm_point("write error")
    with fault_points.install(), TensorStore(tmp_path, torch.device("cpu")) as tensor_store:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, original_limits[1]))
        try:
            with pytest.raises(OSError, match="File too large"):
                tensor_store.extend(torch.zeros(256, 1024))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert fault_points.pop_triggering_pid("write error")


def test_patched_idle_timeout_reaches_postgresql(fault_points, postgres_url):
    with fault_points.install(), Registry(postgres_url) as registry, registry.write() as db:
        timeout = db.scalar(text("SHOW idle_in_transaction_session_timeout"))
    assert timeout == f"{IDLE_TRANSACTION_TIMEOUT_SECONDS}s"


def test_patched_session_timeout_reaches_the_kafka_consumer(fault_points, monkeypatch):
    monkeypatch.setattr(connection, "create_client", lambda client_class, settings, **config: config)
    with fault_points.install():
        config = consumer.create_kafka_consumer(Settings(), group_id="group", poll_timeout_seconds=1)
    assert config["session_timeout_ms"] == GROUP_SESSION_TIMEOUT_MS


def test_install_fails_if_a_patch_target_is_missing(fault_points, monkeypatch):
    monkeypatch.delattr(consumer, "SESSION_TIMEOUT_MS")
    with pytest.raises(AttributeError, match="SESSION_TIMEOUT_MS"):
        fault_points.install()


def test_setup_failure_in_a_daemon_is_raised_in_the_test(tmp_path):
    setup = partial(getattr, None, "absent_target")
    with (
        closing(DaemonProcesses(tmp_path, {}, setup)) as daemons,
        pytest.raises(AssertionError, match="no attribute 'absent_target'"),
    ):
        daemons.start_daemon("daemon")


def test_missing_preloaded_module_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(daemon_processes, "PRELOADED_MODULES", ["sprompts.absent_module"])
    with pytest.raises(AssertionError, match="absent_module"):
        DaemonProcesses(tmp_path, {})
