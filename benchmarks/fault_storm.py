"""Injects a seeded sequence of faults into two daemons, with a private Kafka and database.

    python benchmarks/fault_storm.py [--faults 100] [--seed 0] [--database D] [--delivery D]
    python benchmarks/fault_storm.py --brokers 3 [--faults 6] [--delivery D]

By default it runs both databases with both delivery guarantees. If a sample or request is lost or duplicated,
it fails and keeps the daemons' logs. When run as root, it fills a small tmpfs to simulate a full disk.
With three brokers, it instead suspends and then kills each broker in turn, under one daemon on SQLite, and
reports the longest pause between two predictions. Requires Linux.
"""

import argparse
import itertools
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from faults.broker_failover import plan_broker_faults, run_broker_failover
from faults.fault_injection import plan_faults, run_fault_injection

DATABASES = ("sqlite", "postgresql")
DELIVERIES = ("at-least-once", "exactly-once")


def main() -> None:
    # Imported here, since each daemon process imports this script again.
    from fixtures.tiny_backbones import write_tiny_clip

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--brokers", type=int, choices=(1, 3), default=1, help="The size of the cluster.")
    parser.add_argument("--faults", type=int, help="The number of faults per run: 100, or 6 with 3 brokers.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the order and delays of the faults.")
    parser.add_argument("--database", choices=DATABASES, action="append")
    parser.add_argument("--delivery", choices=DELIVERIES, action="append")
    arguments = parser.parse_args()
    is_cluster = arguments.brokers > 1
    if is_cluster and arguments.database:
        parser.error("--database applies only to --brokers 1")
    print_progress = partial(print, file=sys.stderr, flush=True)
    databases = ["sqlite"] if is_cluster else arguments.database or DATABASES
    for database, delivery in itertools.product(databases, arguments.delivery or DELIVERIES):
        directory = Path(tempfile.mkdtemp(prefix="sprompts-faults-"))
        start_time = time.monotonic()
        print_progress(f"{database}, {delivery}, with logs in {directory}")
        backbone = write_tiny_clip(directory)
        if is_cluster:
            configuration = {"brokers": arguments.brokers, "delivery": delivery}
            broker_faults = plan_broker_faults(arguments.faults or 6)
            statistics = run_broker_failover(
                directory, backbone, broker_faults, delivery=delivery, print_line=print_progress
            )
        else:
            configuration = {"database": database, "delivery": delivery, "seed": arguments.seed}
            faults = plan_faults(database, arguments.faults or 100, arguments.seed)
            statistics = run_fault_injection(
                directory, backbone, faults, **configuration, use_tmpfs=True, print_line=print_progress
            )
        elapsed_minutes = round((time.monotonic() - start_time) / 60, 1)
        print(configuration | statistics | {"minutes": elapsed_minutes}, flush=True)
        shutil.rmtree(directory)


if __name__ == "__main__":
    main()
