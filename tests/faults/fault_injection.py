"""Injects a sequence of faults into two daemons under continuous traffic, and checks the invariants.

The seed determines the faults, their order and their delays. Which message a fault hits depends on timing.
"""

import itertools
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from faults import invariants
from faults.daemon_processes import DaemonProcesses
from faults.fault_points import (
    CRASH_POINTS,
    CRASHING_DOMAIN,
    IDLE_TRANSACTION_TIMEOUT_SECONDS,
    OUT_OF_MEMORY_DOMAIN,
    FaultPoints,
)
from faults.infrastructure import Infrastructure
from faults.polling import wait_until
from faults.traffic import TrafficClient

from sprompts.daemon.runtime.loading import LOADING_MESSAGE
from sprompts.storage.batches.operations import retry_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.heartbeats import list_running_daemons
from sprompts.storage.registry import Registry

DAEMON_NAMES = ("first", "second")
DOMAINS = ("day", "night", "dusk")
LEASE_SECONDS = 3
REQUEST_INTERVAL_SECONDS = 0.05
REQUESTS_PER_BATCH = 30
REQUESTS_PER_INVALID_REQUEST = 25


def plan_faults(database, fault_count, seed):
    """Return `fault_count` fault names, which cycle through every kind and are then shuffled.

    The name of a crash point means SIGKILL at that point. Broker faults are a third as frequent as the
    others, since Kafka starts slowly.
    """
    frequent_faults = [
        *CRASH_POINTS,
        "delivery crash",
        "rebalance",
        "suspension",
        "full disk",
        "out of memory",
    ]
    if database == "postgresql":
        frequent_faults += ["postgresql restart", "postgresql crash"]
    fault_cycle = itertools.cycle(["broker restart", "broker crash", *frequent_faults * 3])
    faults = list(itertools.islice(fault_cycle, fault_count))
    random.Random(seed).shuffle(faults)
    return faults


def run_fault_injection(
    directory, backbone, faults, *, database, delivery, seed=0, use_tmpfs=False, print_line=print
):
    """Inject `faults` in order, assert that nothing was lost or duplicated, and return statistics by name.

    Args:
        directory: Receives the daemons' logs and the broker's data.
        backbone: The `backbone` setting.
        faults: Fault names, as from `plan_faults`.
        database: "sqlite" or "postgresql".
        delivery: The `delivery` setting.
        seed: Seeds the delays, and the points at which daemons are suspended.
        use_tmpfs: See `Infrastructure`.
        print_line: Receives a progress line after each fault.
    """
    with ExitStack() as stack:
        infrastructure = stack.enter_context(Infrastructure(directory, database, use_tmpfs=use_tmpfs))
        fault_points = FaultPoints(directory)
        settings = {
            "home": infrastructure.home,
            "database_url": infrastructure.database_url,
            "brokers": infrastructure.brokers,
            "backbone": backbone,
            "delivery": delivery,
            "lease_seconds": LEASE_SECONDS,
        }
        traffic = stack.enter_context(closing(TrafficClient(infrastructure.brokers, "sprompts")))
        daemons = stack.enter_context(closing(DaemonProcesses(directory, settings, fault_points.install)))
        for name in DAEMON_NAMES:
            daemons.start_daemon(name)
        wait_until(traffic.has_topics, "the topics")

        injector = FaultInjector(infrastructure, daemons, fault_points, traffic, random.Random(seed))
        stop_event = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            traffic_future = pool.submit(_send_traffic, traffic, stop_event)
            try:
                for fault_number, fault in enumerate(faults, start=1):
                    start_time = time.monotonic()
                    injector.inject_fault(fault)
                    print_line(f"{fault_number}. {fault} ({time.monotonic() - start_time:.1f} s)")
            finally:
                stop_event.set()
            traffic_future.result()

        registry = stack.enter_context(Registry(infrastructure.database_url))
        retried_count = injector.wait_for_recovery(registry)
        assert [daemons.stop_daemon(name) for name in DAEMON_NAMES] == [0, 0]
        wait_until(traffic.is_caught_up, "the end of the topics")
        counts = invariants.check_invariants(
            registry, traffic, infrastructure.home, exactly_once=delivery == "exactly-once"
        )
        logs = daemons.read_logs()
        assert "Traceback" not in logs
        # A daemon that starts while the registry is unavailable logs the cause and exits with code 1.
        assert injector.exit_code_counts.keys() <= {0, 1, -signal.SIGKILL}
        if infrastructure.is_tmpfs_mounted:  # Otherwise the file size limit may have blocked the log line.
            assert injector.exit_code_counts[1] == logs.count("Error: Cannot use the registry")
        return {
            "faults": len(faults),
            "kills": injector.exit_code_counts[-signal.SIGKILL],
            **counts,
            "retried batches": retried_count,
            "disk": "tmpfs" if infrastructure.is_tmpfs_mounted else "RLIMIT_FSIZE",
        }


def _send_traffic(traffic: TrafficClient, stop_event):
    """Send requests at a fixed interval, and batches for each domain in turn, until `stop_event` is set."""
    for request_index in itertools.count():
        domain = DOMAINS[request_index // REQUESTS_PER_BATCH % len(DOMAINS)]
        if request_index % REQUESTS_PER_BATCH == 0:
            traffic.send_batch(domain)
        traffic.send_request(domain, is_valid=request_index % REQUESTS_PER_INVALID_REQUEST > 0)
        if stop_event.wait(REQUEST_INTERVAL_SECONDS):
            return


class FaultInjector:
    """Injects faults, and restarts the daemons that exit, as an orchestrator would."""

    def __init__(
        self,
        infrastructure: Infrastructure,
        daemons: DaemonProcesses,
        fault_points: FaultPoints,
        traffic: TrafficClient,
        rng: random.Random,
    ):
        self.exit_code_counts: Counter[int] = Counter()
        self._infrastructure = infrastructure
        self._daemons = daemons
        self._fault_points = fault_points
        self._traffic = traffic
        self._rng = rng

    def inject_fault(self, fault):
        """Inject `fault`, and return once it has occurred, without waiting for the daemons to recover."""
        self._supervise_until(
            lambda: all(process.is_alive() for process in self._daemons.processes.values()),
            "every daemon to be alive",
        )
        delay_seconds = self._rng.uniform(0.001, 0.6)
        match fault:
            case "broker restart" | "broker crash":
                self._infrastructure.restart_broker(crash=fault == "broker crash")
            case "postgresql restart" | "postgresql crash":
                self._infrastructure.restart_postgres(crash=fault == "postgresql crash")
            case "rebalance":
                self._trigger_point("prediction", signal.SIGTERM)
            case "suspension":
                pid = self._trigger_point(self._rng.choice(CRASH_POINTS), signal.SIGSTOP)
                time.sleep(IDLE_TRANSACTION_TIMEOUT_SECONDS + 2)
                self._daemons.send_signal(self._daemons.find_name(pid), signal.SIGCONT)
            case "full disk":
                self._trigger_point("activation, after commit")
                self._fault_points.arm_point("write error")
                with self._infrastructure.fill_disk(self._daemons.get_pids()):
                    self._wait_for_trigger("write error")
                    time.sleep(LEASE_SECONDS * (1 + delay_seconds))
            case "out of memory":
                self._trigger_point("out of memory")
            case "delivery crash":  # SIGKILL between a prediction and the commit of its request's offset.
                self._trigger_point("prediction", signal.SIGKILL, delay_seconds / self._rng.choice([1, 20]))
            case _:
                assert fault in CRASH_POINTS, f"unknown fault {fault!r}"
                self._trigger_point(fault, signal.SIGKILL)

    def wait_for_recovery(self, registry):
        """Send three batches that cannot be learned, and wait until all other work is complete.

        Returns:
            The number of valid batches that had to be retried because faults expired their lease three times.
        """
        self._traffic.send_batch(CRASHING_DOMAIN)
        self._traffic.send_batch(OUT_OF_MEMORY_DOMAIN)
        self._traffic.send_batch(invariants.INCOMPLETE_DOMAIN, send_marker=False)
        self._traffic.flush()
        retried_batches = []

        def retry_batches_and_check_quiescence():
            for batch in list_batches(registry):
                if batch.domain in DOMAINS and batch.status == "failed":
                    assert invariants.LEASE_EXPIRED_REASON in (batch.reason or ""), batch
                    retried_batches.append(retry_batch(registry, batch.id))
            return invariants.is_quiescent(registry, self._traffic)

        self._supervise_until(retry_batches_and_check_quiescence, "every batch to be learned and erased")
        self._supervise_until(self._traffic.has_all_responses, "a response to every request")
        # A daemon that is still starting does not yet exit cleanly on SIGTERM.
        self._supervise_until(
            lambda: _get_started_pids(registry) >= self._daemons.get_pids(), "every daemon to finish starting"
        )
        return len(retried_batches)

    def _trigger_point(self, point, signal_number=0, delay_seconds=0.0):
        """Arm `point`, wait for its effect, and return the pid of the daemon that triggered it."""
        self._fault_points.arm_point(point, signal_number, delay_seconds)
        pid = self._wait_for_trigger(point)
        if signal_number in (signal.SIGKILL, signal.SIGTERM):
            self._supervise_until(lambda: not self._daemons.find_name(pid), f"process {pid} to exit")
        return pid

    def _wait_for_trigger(self, point):
        return self._supervise_until(
            lambda: self._fault_points.pop_triggering_pid(point), f"the fault point {point!r}"
        )

    def _supervise_until(self, condition, description):
        """Like `wait_until`, but restart each daemon that has exited before every call of `condition`."""

        def restart_daemons_and_check():
            for name, process in list(self._daemons.processes.items()):
                if not process.is_alive():
                    self.exit_code_counts[process.exitcode] += 1
                    self._daemons.start_daemon(name)
            return condition()

        return wait_until(restart_daemons_and_check, description)


def _get_started_pids(registry):
    """Return the pids of the daemons that send heartbeats and have loaded their model."""
    with registry.read() as db:
        return {daemon.pid for daemon in list_running_daemons(db) if daemon.last_error != LOADING_MESSAGE}
