"""Measures the predict role's memory while it drains a backlog of requests, with a minimal backbone.

    python benchmarks/backlog.py DATA/digits [at-least-once|exactly-once] [REQUESTS]

Exits with 1 if the peak memory of the last quarter exceeds that of the second by more than MAX_GROWTH_MIB.
The first quarter is excluded, since the queues fill during it.
"""

import json
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

from ceiling import create_trained_environment

from sprompts.daemon.demo.benchmark import open_kafka_predictor
from sprompts.daemon.kafka.admin import open_topic_admin
from sprompts.daemon.kafka.group_consumer import get_predict_group_id
from sprompts.daemon.serve import Daemon
from sprompts.evaluation.speed.timing import measure_latency

MAX_GROWTH_MIB = 32


def get_resident_mib() -> int:
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * resource.getpagesize() // 2**20


def main(dataset_root: Path, delivery: str, request_count: int) -> None:
    with (
        create_trained_environment(dataset_root, delivery=delivery) as (environment, model, images),
        open_kafka_predictor(environment) as predict_through_kafka,
        ThreadPoolExecutor(1) as client_pool,
        open_topic_admin(environment.settings) as admin,
    ):
        topic_info = admin.get_topic_info(admin.topics.requests)
        group_id = get_predict_group_id(environment.settings)
        backlog = list(islice(cycle(images), request_count))
        initial_offset_sum = sum(admin.get_end_offsets(topic_info))
        client_future = client_pool.submit(predict_through_kafka, backlog)
        while sum(admin.get_end_offsets(topic_info)) < initial_offset_sum + request_count:
            if client_future.done():
                break
            time.sleep(0.5)

        initial_mib = get_resident_mib()
        peak_mib_by_quarter = [0] * 4
        with Daemon(environment.settings, ["predict"], model=model):
            start_time = time.perf_counter()
            while not client_future.done():
                committed_offsets = admin.get_committed_offsets(topic_info, group_id)
                processed_count = max(0, sum(committed_offsets.values()) - initial_offset_sum)
                quarter = min(3, 4 * processed_count // request_count)
                peak_mib_by_quarter[quarter] = max(peak_mib_by_quarter[quarter], get_resident_mib())
                time.sleep(0.25)
            client_future.result()
            elapsed_seconds = time.perf_counter() - start_time
            latency_ms = measure_latency({"kafka": predict_through_kafka}, images)["kafka"]

    result = {
        "delivery": delivery,
        "requests": request_count,
        "backlog_mib": sum(map(len, backlog)) // 2**20,
        "per_second": round(request_count / elapsed_seconds),
        "resident_mib_before": initial_mib,
        "peak_mib_by_quarter": peak_mib_by_quarter,
        "single_request_ms": round(latency_ms, 1),
    }
    print(json.dumps(result))
    if not all(peak_mib_by_quarter):
        sys.exit("The backlog drained before every quarter was sampled; increase REQUESTS.")
    if peak_mib_by_quarter[3] > peak_mib_by_quarter[1] + MAX_GROWTH_MIB:
        sys.exit(f"Memory grew by more than {MAX_GROWTH_MIB} MiB while the backlog drained.")


if __name__ == "__main__":
    main(
        dataset_root=Path(sys.argv[1]),
        delivery=sys.argv[2] if len(sys.argv) > 2 else "at-least-once",
        request_count=int(sys.argv[3]) if len(sys.argv) > 3 else 100_000,
    )
