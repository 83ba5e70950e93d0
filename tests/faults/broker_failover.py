"""Fails one broker of three under a running daemon, and measures for how long its predictions stop."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import NamedTuple

from faults.daemon_processes import DaemonProcesses
from faults.kafka_cluster import NODE_IDS, KafkaCluster
from faults.polling import wait_until
from faults.traffic import BATCH_SIZE, TrafficClient

from sprompts.storage.registry import Registry
from sprompts.storage.sessions.queries import list_sessions

DOMAIN = "night"
DAEMON_NAME = "daemon"
FAULT_KINDS = ("suspend", "kill")
REQUEST_INTERVAL_SECONDS = 0.1
STEADY_SECONDS = 2
TIMEOUT_SECONDS = 120
# With librdkafka's defaults, the measuring client would itself wait a minute for a suspended broker.
CLIENT_CONFIG = {
    "socket.timeout.ms": 2000,
    "socket.connection.setup.timeout.ms": 2000,
    "topic.metadata.refresh.interval.ms": 500,
    "metadata.max.age.ms": 900_000,
}


class FailoverResult(NamedTuple):
    """The effect of one broker's failure and return."""

    fault: str
    pause_seconds: float
    """The longest time between two responses."""
    max_latency_seconds: float
    """The longest time from a request to its response, which also covers a stall of one partition."""


def plan_broker_faults(fault_count):
    """Return (kind, node id) pairs that suspend each node in turn, and then kill each."""
    return list(itertools.islice(itertools.cycle(itertools.product(FAULT_KINDS, NODE_IDS)), fault_count))


def run_broker_failover(directory, backbone, faults, *, delivery, print_line=print):
    """Inject `faults` in order, assert that nothing was lost or duplicated, and return statistics by name.

    A broker returns only after the daemon has recovered without it.

    Args:
        directory: Receives the daemon's home and log, and the brokers' data.
        backbone: The `backbone` setting.
        faults: (kind, node id) pairs, as from `plan_broker_faults`.
        delivery: The `delivery` setting.
        print_line: Receives the result of each fault.
    """
    with ExitStack() as stack:
        cluster = stack.enter_context(KafkaCluster(directory))
        home = directory / "home"
        settings = {"home": home, "brokers": cluster.brokers, "backbone": backbone, "delivery": delivery}
        traffic = stack.enter_context(closing(TrafficClient(cluster.brokers, "sprompts", CLIENT_CONFIG)))
        daemons = stack.enter_context(closing(DaemonProcesses(directory, settings)))
        daemons.start_daemon(DAEMON_NAME)
        wait_until(traffic.has_topics, "the topics")
        traffic.send_batch(DOMAIN)
        first_id = traffic.send_request(DOMAIN)
        wait_until(lambda: traffic.has_responses([first_id]), "the first response")

        results = []
        for kind, node_id in faults:
            results.append(_measure_failover(cluster, traffic, kind, node_id))
            print_line(results[-1])

        batch_count = 1 + len(faults)
        wait_until(lambda: len(traffic.read_events("session.activated")) >= batch_count, "every session")
        assert daemons.stop_daemon(DAEMON_NAME) == 0
        wait_until(traffic.is_caught_up, "the end of the topics")
        registry = stack.enter_context(Registry(f"sqlite:///{home}/registry.db"))
        assert [session.sample_count for session in list_sessions(registry)] == [BATCH_SIZE] * batch_count
        assert traffic.has_all_responses()
        duplicate_count = sum(len(responses) - 1 for responses in traffic.responses.values())
        assert not (delivery == "exactly-once" and duplicate_count), f"{duplicate_count} duplicate responses"
        return {
            "faults": len(faults),
            "longest pause": max(result.pause_seconds for result in results),
            "longest latency": max(result.max_latency_seconds for result in results),
            "requests": len(traffic.request_validity),
            "duplicate responses": duplicate_count,
            "logged errors": daemons.read_logs().count("ERROR"),
        }


def _measure_failover(cluster: KafkaCluster, traffic: TrafficClient, kind, node_id):
    send_times: dict[int, float] = {}

    def send_requests_until_steady():
        """Send requests until those of the first STEADY_SECONDS, and any earlier ones, have a response."""
        start_time = time.monotonic()
        awaited_ids = list(send_times)
        while time.monotonic() < start_time + STEADY_SECONDS or not traffic.has_responses(awaited_ids):
            assert time.monotonic() < start_time + TIMEOUT_SECONDS, f"no recovery from {kind} {node_id}"
            send_time = time.monotonic()
            request_id = traffic.send_request(DOMAIN)
            send_times[request_id] = send_time
            if send_time < start_time + STEADY_SECONDS:
                awaited_ids.append(request_id)
            while time.monotonic() < send_time + REQUEST_INTERVAL_SECONDS:
                traffic.poll()

    fail_node, restore_node = {
        "suspend": (cluster.suspend_node, cluster.resume_node),
        "kill": (cluster.kill_node, cluster.start_node),
    }[kind]
    send_requests_until_steady()
    fail_node(node_id)
    traffic.send_batch(DOMAIN)
    send_requests_until_steady()
    with ThreadPoolExecutor(1) as pool:
        restoration = pool.submit(lambda: (restore_node(node_id), cluster.restore_leaders()))
        while not restoration.done():
            send_requests_until_steady()
        restoration.result()
    send_requests_until_steady()
    wait_until(traffic.has_all_responses, "a response to every request")

    response_times = sorted(traffic.response_times[request_id] for request_id in send_times)
    pause_seconds = max(later - earlier for earlier, later in itertools.pairwise(response_times))
    latencies = [traffic.response_times[request_id] - sent for request_id, sent in send_times.items()]
    return FailoverResult(f"{kind} broker {node_id}", round(pause_seconds, 1), round(max(latencies), 1))
