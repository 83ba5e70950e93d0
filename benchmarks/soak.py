"""Checks that a daemon leaks no memory, threads or connections under requests, activations and rollbacks.

    python benchmarks/soak.py [--minutes 30] [--rounds 200] [--database sqlite|postgresql]

Each round trains a session through Kafka and rolls it back, and waits for a prediction from both revisions.
The backbone is a tiny random ViT. Exits with 1 if a resource grows. Requires Linux and glibc 2.33.
"""

import argparse
import ctypes
import gc
import os
import re
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from faults.daemon_processes import DaemonProcesses
from faults.polling import wait_until
from faults.traffic import TrafficClient

from sprompts.daemon.local_broker.broker import run_local_broker
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.revisions import roll_back_sessions

type ResourceUsage = dict[str, float]

DOMAINS = ("dawn", "night", "dusk")
REQUEST_INTERVAL_SECONDS = 0.1
REQUESTS_PER_INVALID_REQUEST = 50
ALLOCATION_REPORT_FILE = "allocations"
MAX_GROWTH = {
    "MiB resident": 32,
    "MiB allocated": 2,
    "objects": 5_000,
    "threads": 1,
    "files": 2,
    "sockets": 2,
}
"""The allowed growth from the second fifth of the run to the last. Pools and caches fill during the first.

The allocator retains freed memory, so the resident size rises with each larger burst of requests. A small
leak shows only in the bytes allocated by malloc and in the number of Python's small objects.
"""


class Mallinfo2(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def install_allocation_reporter() -> None:
    """Make this process write ALLOCATION_REPORT_FILE in its working directory on each SIGUSR1."""
    get_malloc_info = ctypes.CDLL(None).mallinfo2
    get_malloc_info.restype = Mallinfo2

    def write_report(*_: object) -> None:
        gc.collect()
        malloc_info = get_malloc_info()
        allocated_bytes = malloc_info.uordblks + malloc_info.hblkhd
        temporary_file = Path(f"{ALLOCATION_REPORT_FILE}.tmp")
        temporary_file.write_text(f"{allocated_bytes} {sys.getallocatedblocks()}")
        temporary_file.rename(ALLOCATION_REPORT_FILE)

    gc.freeze()  # Objects created by imports are not leaks, and scanning them would take a second per report.
    signal.signal(signal.SIGUSR1, write_report)


def measure_resource_usage(pid: int) -> ResourceUsage:
    """Return the usage of each resource in MAX_GROWTH by the daemon `pid`."""
    report_file = Path(f"/proc/{pid}/cwd/{ALLOCATION_REPORT_FILE}")
    os.kill(pid, signal.SIGUSR1)
    wait_until(report_file.exists, "the daemon's allocation report")
    allocated_bytes, object_count = map(int, report_file.read_text().split())
    report_file.unlink()

    status_fields = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    descriptor_targets = []
    for descriptor_link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            descriptor_targets.append(os.readlink(descriptor_link))
    socket_count = sum(target.startswith("socket:") for target in descriptor_targets)
    return {
        "MiB resident": int(status_fields["RssAnon"]) / 1024,
        "MiB allocated": allocated_bytes / 2**20,
        "objects": object_count,
        "threads": int(status_fields["Threads"]),
        "files": len(descriptor_targets) - socket_count,
        "sockets": socket_count,
    }


def probe_revision(traffic: TrafficClient, revision: int) -> bool:
    """Send one request, and return whether the latest response received so far is from `revision`."""
    request_count = len(traffic.request_validity)
    domain = DOMAINS[request_count % len(DOMAINS)]
    traffic.send_request(domain, is_valid=request_count % REQUESTS_PER_INVALID_REQUEST > 0)
    traffic.poll()
    if not traffic.responses:
        return False
    latest_response = next(reversed(traffic.responses.values()))[0]
    return latest_response.get("revision") == revision


def run_rounds(
    traffic: TrafficClient, registry: Registry, pid: int, round_count: int, duration_seconds: float
) -> list[ResourceUsage]:
    """Spread `round_count` rounds over `duration_seconds`, and return the resource usage after each."""
    for domain in DOMAINS[:2]:
        traffic.send_batch(domain)
    revision = 2
    wait_until(partial(probe_revision, traffic, revision), "the first two sessions")
    start_time = time.monotonic()
    measurements = []
    for round_number in range(1, round_count + 1):
        # The first two domains have an active session, and the third is new each time.
        traffic.send_batch(DOMAINS[(round_number - 1) % len(DOMAINS)])
        wait_until(partial(probe_revision, traffic, revision + 1), "an activation")
        revision = roll_back_sessions(registry).revision
        wait_until(partial(probe_revision, traffic, revision), "a rollback")
        while time.monotonic() < start_time + duration_seconds * round_number / round_count:
            probe_revision(traffic, revision)
            time.sleep(REQUEST_INTERVAL_SECONDS)
        measurements.append(measure_resource_usage(pid))
        if round_number % max(1, round_count // 20) == 0:
            elapsed_minutes = (time.monotonic() - start_time) / 60
            usage_text = ", ".join(f"{round(value, 1):,} {name}" for name, value in measurements[-1].items())
            print(f"{elapsed_minutes:5.1f} min, round {round_number}: {usage_text}", flush=True)
    wait_until(traffic.has_all_responses, "a response to every request")
    return measurements


def report_leaks(measurements: Sequence[ResourceUsage]) -> list[str]:
    """Print each resource's early and late median, and return the resources that exceed MAX_GROWTH."""
    fifth = len(measurements) // 5
    leaking_resources = []
    for name, max_growth in MAX_GROWTH.items():
        early_median = statistics.median(usage[name] for usage in measurements[fifth : 2 * fifth])
        late_median = statistics.median(usage[name] for usage in measurements[-fifth:])
        print(f"{name}: {early_median:,.1f} in the second fifth, {late_median:,.1f} in the last")
        if late_median - early_median > max_growth:
            leaking_resources.append(name)
    return leaking_resources


def main() -> None:
    # Imported here, since the daemon process imports this script again.
    from fixtures.postgres_server import PostgresServer
    from fixtures.tiny_backbones import write_tiny_clip

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30, help="The minimum duration of the run.")
    parser.add_argument("--rounds", type=int, default=200, help="The number of rounds, at least 5.")
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--brokers", help="The address of a running Kafka. By default, one is started.")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database_url = f"sqlite:///{directory}/registry.db"
        if arguments.database == "postgresql":
            postgres_server = PostgresServer(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            stack.enter_context(postgres_server.run())
            database_url = postgres_server.url
        brokers = arguments.brokers or stack.enter_context(run_local_broker(directory / "kafka")).address
        topic_prefix = f"soak{uuid.uuid4().hex[:8]}"
        settings = {
            "home": directory,
            "database_url": database_url,
            "brokers": brokers,
            "topic_prefix": topic_prefix,
            "backbone": write_tiny_clip(directory),
        }
        traffic = TrafficClient(brokers, topic_prefix)
        stack.callback(traffic.delete_topics)
        stack.callback(traffic.close)
        daemons = stack.enter_context(
            closing(DaemonProcesses(directory, settings, install_allocation_reporter))
        )
        pid = daemons.start_daemon("daemon").pid
        wait_until(traffic.has_topics, "the topics")
        registry = stack.enter_context(Registry(database_url))

        measurements = run_rounds(traffic, registry, pid, arguments.rounds, arguments.minutes * 60)
        leaking_resources = report_leaks(measurements)
        print(f"{arguments.rounds} activations and rollbacks, {len(traffic.responses):,} responses")
        assert daemons.stop_daemon("daemon") == 0, daemons.read_logs()[-2000:]
    if leaking_resources:
        sys.exit(f"These resources grew beyond their limits: {', '.join(leaking_resources)}.")


if __name__ == "__main__":
    main()
