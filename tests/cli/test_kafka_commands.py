"""The commands that need a broker or a running daemon."""

import signal
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sprompts.daemon.kafka import connection
from sprompts.daemon.local_broker import broker as local_broker
from sprompts.daemon.local_broker.ports import find_free_port
from sprompts.daemon.settings import Settings

SPROMPTS_COMMAND = [sys.executable, "-m", "sprompts"]


def get_ids_and_labels(predictions):
    return [(prediction["id"], prediction["label"]) for prediction in predictions]


def test_send_and_ask_through_a_daemon(cli, broker, write_class_directory, tiny_clip, monkeypatch):
    for name, value in {"BROKERS": broker, "TOPIC_PREFIX": uuid.uuid4().hex, "HTTP": "off"}.items():
        monkeypatch.setenv(f"SPROMPTS_{name}", value)
    paths = write_class_directory("day", 0)
    assert "sprompts serve" in cli("ask", paths[0], "--timeout", 0).get_error_line()
    assert not Settings().default_database_path.exists()
    assert cli("send", "day", "--domain", "day", "--json").parse_json()["samples"] == 16
    serve_command = [*SPROMPTS_COMMAND, "serve", "--backbone", tiny_clip]
    with subprocess.Popen(serve_command, stderr=subprocess.PIPE) as daemon:
        try:
            ask_result = cli("ask", paths[0], "absent.png", paths[-1], "--json", "--timeout", 200)
            status = cli("status").stdout
        finally:
            daemon.terminate()
        log = daemon.stderr.read().decode()
    assert daemon.returncode == 0
    assert "INFO Serving revision 1" in log, f"{log}\n{status}"
    assert "ingest, learn, predict" in status
    assert "1 of 3 files failed" in ask_result.get_error_line()
    offline_predictions = cli("predict", paths[0], paths[-1], "--json").parse_json_lines()
    assert get_ids_and_labels(ask_result.parse_json_lines()[::2]) == get_ids_and_labels(offline_predictions)


def test_broker_runs_until_sigterm(cli):
    broker_command = [*SPROMPTS_COMMAND, "broker", "--port", "0"]
    with subprocess.Popen(broker_command, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(process.stdout.readline().partition("127.0.0.1:")[2].partition(",")[0])
            assert "already in use" in cli("broker", "--port", port, "--home", "other").get_error_line()
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_send_waits_for_a_broker_that_is_starting(cli, write_class_directory, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_MS", 1000)
    port = find_free_port()
    broker_directory = Settings().ensure_private_home() / local_broker.DIRECTORY_NAME
    write_class_directory("day", 0)
    send_command = ("send", "day", "--domain", "day", "--brokers", f"127.0.0.1:{port}")
    assert "No Kafka broker is reachable" in cli(*send_command).get_error_line()

    download_started = threading.Event()
    client_is_waiting = threading.Event()
    get_jar_directory = local_broker._get_jar_directory
    wait_for_broker_start = local_broker.wait_for_broker_start

    def get_jar_directory_after_client_waits():
        download_started.set()
        assert client_is_waiting.wait(60)
        monkeypatch.setattr(connection, "CONNECT_TIMEOUT_MS", 30_000)
        return get_jar_directory()

    def signal_and_wait(directory):
        client_is_waiting.set()
        return wait_for_broker_start(directory)

    monkeypatch.setattr(local_broker, "_get_jar_directory", get_jar_directory_after_client_waits)
    monkeypatch.setattr(local_broker, "wait_for_broker_start", signal_and_wait)
    with ExitStack() as exit_stack, ThreadPoolExecutor(1) as executor:
        executor.submit(exit_stack.enter_context, local_broker.run_local_broker(broker_directory, port))
        assert download_started.wait(60)
        result = cli(*send_command)
    assert "Sent 16 images" in result.stdout, result.stderr
    assert result.stderr.splitlines()[:3] == [
        "Waiting for `sprompts broker` to be ready.",
        "Checking...",
        "Sending...",
    ]
