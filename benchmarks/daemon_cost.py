"""Measures the CPU use of an idle daemon, or the rate at which it ingests 150 KB photos from Kafka.

    SPROMPTS_BROKERS=127.0.0.1:9092 python benchmarks/daemon_cost.py
    SPROMPTS_BROKERS=127.0.0.1:9092 python benchmarks/daemon_cost.py --ingest DATA/defects

It requires Linux and a running broker, on which it creates temporary topics. The daemon's settings pass
through: SPROMPTS_CLASSES gives the idle predictor a model to serve, and SPROMPTS_DATABASE_URL names a
PostgreSQL server on which a temporary database is created.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient
from sqlalchemy import URL, create_engine, make_url, text

from sprompts.daemon.local_broker.ports import find_free_port
from sprompts.protocol.topics import Topics

SERVE_COMMAND = [sys.executable, "-m", "sprompts", "serve"]
TIMEOUT_SECONDS = 180
SETTLING_SECONDS = 12
IDLE_SECONDS = 30
PHOTO_COUNT = 3_000
PHOTO_BYTE_COUNTS = range(135_000, 165_000)
PARTITION_COUNT = 6


class Deployment(NamedTuple):
    process: subprocess.Popen[bytes]
    topics: Topics
    database_url: URL


def wait_until(condition: Callable[[], object], interval_seconds: float) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"{condition.__name__} stayed false for {TIMEOUT_SECONDS} s.")
        time.sleep(interval_seconds)


@contextmanager
def create_database(home: str) -> Iterator[URL]:
    if "SPROMPTS_DATABASE_URL" not in os.environ:
        yield make_url(f"sqlite:///{home}/registry.db")
        return
    server_url = make_url(os.environ["SPROMPTS_DATABASE_URL"]).set(drivername="postgresql+psycopg")
    name = f"benchmark_{uuid.uuid4().hex}"
    with create_engine(server_url, isolation_level="AUTOCOMMIT").connect() as db:
        db.execute(text(f"CREATE DATABASE {name}"))
        try:
            yield server_url.set(database=name)
        finally:
            db.execute(text(f"DROP DATABASE {name} WITH (FORCE)"))


@contextmanager
def run_daemon(checkout: Path, arguments: Sequence[str] = ()) -> Iterator[Deployment]:
    """Run `serve` from `checkout` on new topics and a new registry, and yield once it is ready."""
    prefix = uuid.uuid4().hex
    topics = Topics.from_prefix(prefix)
    port = find_free_port()
    admin = AdminClient({"bootstrap.servers": os.environ["SPROMPTS_BROKERS"]})

    def is_ready() -> bool:
        if process.poll() is not None:
            sys.exit(f"The daemon exited with the status {process.returncode}.")
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz"):
            return True
        return False

    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        database_url = stack.enter_context(create_database(home))
        stack.callback(lambda: [future.exception(30) for future in admin.delete_topics([*topics]).values()])
        environment = os.environ | {
            "SPROMPTS_HOME": home,
            "SPROMPTS_DATABASE_URL": database_url.render_as_string(hide_password=False),
            "SPROMPTS_TOPIC_PREFIX": prefix,
            "SPROMPTS_HTTP": f"127.0.0.1:{port}",
        }
        command = [*SERVE_COMMAND, *arguments]
        process = stack.enter_context(subprocess.Popen(command, cwd=checkout, env=environment))
        stack.callback(process.kill)
        wait_until(is_ready, 0.5)
        yield Deployment(process, topics, database_url)


def read_thread_seconds(process_id: int) -> Counter[str]:
    """Return the CPU time of the process's live threads, by thread name."""
    seconds: Counter[str] = Counter()
    for task in Path(f"/proc/{process_id}/task").iterdir():
        with suppress(OSError):  # The thread has exited.
            nanoseconds = int((task / "schedstat").read_text().split()[0])
            seconds[(task / "comm").read_text().strip()] += nanoseconds / 1e9  # type: ignore[assignment]
    return seconds


def read_process_seconds(process_id: int) -> float:
    """Return the CPU time of the process, including that of threads which have exited."""
    fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_idle_daemon(checkout: Path) -> None:
    with run_daemon(checkout) as deployment:
        time.sleep(SETTLING_SECONDS)
        start_seconds = read_thread_seconds(deployment.process.pid)
        time.sleep(IDLE_SECONDS)
        used_seconds = read_thread_seconds(deployment.process.pid) - start_seconds
    for name, seconds in used_seconds.most_common():
        print(f"{seconds / IDLE_SECONDS:7.2%}  {name}")
    print(f"{used_seconds.total() / IDLE_SECONDS:7.2%}  of a core in total")


def read_photos(dataset_root: Path) -> list[bytes]:
    """Return `PHOTO_COUNT` JPEG files of about 150 KB from below `dataset_root`, repeated as needed."""
    paths = [path for path in sorted(dataset_root.rglob("*.jpg")) if path.stat().st_size in PHOTO_BYTE_COUNTS]
    if not paths:
        sys.exit(f"{dataset_root} has no .jpg file whose size is in {PHOTO_BYTE_COUNTS}.")
    return list(islice(cycle(map(Path.read_bytes, paths)), PHOTO_COUNT))


def measure_ingest(checkout: Path, dataset_root: Path) -> None:
    photos = read_photos(dataset_root)
    producer = Producer({"bootstrap.servers": os.environ["SPROMPTS_BROKERS"]})
    with (
        run_daemon(checkout, ["--role", "ingest"]) as (process, topics, database_url),
        create_engine(database_url, isolation_level="AUTOCOMMIT").connect() as db,
    ):

        def is_stored() -> bool:
            return bool(db.scalar(text("SELECT sum(samples) FROM batches")) == PHOTO_COUNT)

        # The daemon is suspended while the backlog is written, so that the producer's cost is excluded.
        process.send_signal(signal.SIGSTOP)
        for index, photo in enumerate(photos):
            headers: list[tuple[str, str | bytes | None]] = [("domain", "photos"), ("label", str(index % 4))]
            producer.produce(topics.train, photo, partition=index % PARTITION_COUNT, headers=headers)
        producer.flush()
        start_cpu_seconds = read_process_seconds(process.pid)
        start_time = time.monotonic()
        process.send_signal(signal.SIGCONT)
        wait_until(is_stored, 0.03)
        elapsed_seconds = time.monotonic() - start_time
        cpu_seconds = read_process_seconds(process.pid) - start_cpu_seconds
    byte_count = sum(map(len, photos))
    print(
        f"{PHOTO_COUNT:,} photos of {byte_count / PHOTO_COUNT / 1e3:.0f} KB: "
        f"{byte_count / elapsed_seconds / 1e6:.0f} MB/s, "
        f"{1e3 * cpu_seconds / PHOTO_COUNT:.2f} ms of the daemon's CPU time each"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ingest", type=Path, metavar="DATASET", help="Send the photos of this directory.")
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1], help="The tree to run.")
    arguments = parser.parse_args()
    if arguments.ingest:
        measure_ingest(arguments.checkout, arguments.ingest)
    else:
        measure_idle_daemon(arguments.checkout)


if __name__ == "__main__":
    main()
