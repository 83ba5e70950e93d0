"""Measures the time to store a message, and to check for complete batches, as the batch buffer fills.

    python benchmarks/buffer.py [DATABASE_URL]

DATABASE_URL must name an empty database. The default is a temporary SQLite file.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable

from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.training import Marker, TrainingMessage, TrainingSample
from sprompts.storage.batches.buffer import store_records
from sprompts.storage.batches.capacity import BufferLimits
from sprompts.storage.batches.completion import CompletionCache, complete_due_batches
from sprompts.storage.batches.completion_rules import CompletionRules
from sprompts.storage.batches.records import IngestRecord
from sprompts.storage.offsets import register_topic
from sprompts.storage.registry import Registry

TOPIC = TopicInfo(name="train", id="id", partition_count=1)
LIMITS = BufferLimits(max_open_batches=20_000, max_bytes=20 * 2**30)
RULES = CompletionRules(idle_seconds=300)
IMAGE = os.urandom(2000)
MESSAGES_PER_TRANSACTION = 100
STORE_ROUND_COUNT = 20
COMPLETION_ROUND_COUNT = 5
# Pairs of the number of open batches, and the number of samples in the batch that is being appended to.
BUFFER_SIZES = [(10, 1_000), (1_000, 10_000), (10_000, 100_000)]


def measure_median_seconds(
    operation: Callable[[], object], round_count: int, clock: Callable[[], float]
) -> float:
    durations = []
    for _ in range(round_count):
        start_time = clock()
        operation()
        durations.append(clock() - start_time)
    return statistics.median(durations)


def run_benchmark(registry: Registry) -> None:
    # SQLite runs in this process, so it can be timed by CPU time, which other load does not affect.
    clock = time.process_time if registry.is_sqlite else time.perf_counter
    register_topic(registry, TOPIC)
    offsets = itertools.count()

    def store_messages(messages: Iterable[TrainingMessage]) -> None:
        records = [IngestRecord(0, next(offsets), time.time(), message) for message in messages]
        next_offsets = {0: records[-1].offset + 1}
        store_records(registry, TOPIC, records, next_offsets, end_offsets=[0], limits=LIMITS)

    def store_samples(count: int = MESSAGES_PER_TRANSACTION) -> None:
        store_messages([TrainingSample("large", "a", IMAGE)] * count)

    def open_batches(indices: range) -> None:
        """Open one batch for each index, with one sample and a marker that expects 50."""
        messages: list[TrainingMessage] = []
        for domain in map(str, indices):
            messages += [TrainingSample(domain, "a", IMAGE), Marker(domain, count=50)]
        store_messages(messages)

    def check_completion() -> None:
        complete_due_batches(registry, TOPIC.name, RULES, cache)

    def store_and_check_completion() -> None:
        store_samples(1)
        check_completion()

    cache = CompletionCache()
    batch_count = 0
    sample_count = 0
    print("open batches  samples  µs per message  ms per check after a message  ms per idle check")
    for target_batch_count, target_sample_count in BUFFER_SIZES:
        for start in range(batch_count, target_batch_count, 500):
            open_batches(range(start, min(start + 500, target_batch_count)))
        for _ in range(sample_count, target_sample_count, 1000):
            store_samples(1000)
        transaction_seconds = measure_median_seconds(store_samples, STORE_ROUND_COUNT, clock)
        message_seconds = transaction_seconds / MESSAGES_PER_TRANSACTION
        completion_seconds = measure_median_seconds(store_and_check_completion, COMPLETION_ROUND_COUNT, clock)
        idle_seconds = measure_median_seconds(check_completion, COMPLETION_ROUND_COUNT, clock)
        print(
            f"{target_batch_count:12,} {target_sample_count:8,} "
            f"{message_seconds * 1e6:15.0f} {completion_seconds * 1e3:29.1f} {idle_seconds * 1e3:18.2f}",
            flush=True,
        )
        batch_count = target_batch_count
        sample_count = target_sample_count + STORE_ROUND_COUNT * MESSAGES_PER_TRANSACTION


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        database_url = sys.argv[1] if len(sys.argv) > 1 else f"sqlite:///{directory}/registry.db"
        with Registry(database_url) as registry:
            run_benchmark(registry)


if __name__ == "__main__":
    main()
