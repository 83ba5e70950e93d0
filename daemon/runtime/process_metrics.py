"""The counters and histograms of one daemon, for `/metrics` and for its heartbeat."""

import math
import sys
import threading
import time
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, get_args

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from sprompts.core.prediction import Prediction
from sprompts.daemon.runtime.metric_families import NAMESPACE, build_counter, build_gauge
from sprompts.protocol.dead_letter import DeadLetterKind
from sprompts.storage.heartbeats import Activity, Lag, RecentTraffic

BUCKET_BOUNDS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_UPPER_BOUNDS = (*BUCKET_BOUNDS_SECONDS, math.inf)
MAX_DOMAIN_LABELS = 1_000
"""Bounds the cardinality of the metrics that have a `domain` label."""
RECENT_WINDOW_SECONDS = 60


class _Checkpoint(NamedTuple):
    """The cumulative totals at one time of the monotonic clock."""

    time: float
    response_count: int
    error_count: int
    latency_sum_seconds: float


@dataclass
class _Histogram:
    """Unlike the library's histogram, it observes a batch of values at once, and can be added to another."""

    cumulative_counts: Counter[float] = field(default_factory=Counter)
    """By upper bound."""
    sum_seconds: float = 0.0

    def observe_values(self, values_seconds: Iterable[float]) -> None:
        sorted_values = sorted(values_seconds)
        self.sum_seconds += sum(sorted_values)
        for bound in _UPPER_BOUNDS:
            self.cumulative_counts[bound] += bisect_right(sorted_values, bound)

    def add_histogram(self, other: Self) -> None:
        self.cumulative_counts.update(other.cumulative_counts)
        self.sum_seconds += other.sum_seconds

    def build_family(self, name: str, documentation: str) -> Metric:
        buckets = [(floatToGoString(bound), self.cumulative_counts[bound]) for bound in _UPPER_BOUNDS]
        return HistogramMetricFamily(f"{NAMESPACE}_{name}", documentation, buckets, self.sum_seconds)


@dataclass
class ServingTotals:
    """What one or more predictors have counted since they started."""

    prediction_counts_by_domain: Counter[str] = field(default_factory=Counter)
    error_count: int = 0
    novel_count: int = 0
    latencies: _Histogram = field(default_factory=_Histogram)
    forward_passes: _Histogram = field(default_factory=_Histogram)

    def add_predictions(self, counts_by_domain: Mapping[str, int]) -> None:
        domain_counts = self.prediction_counts_by_domain
        for domain, count in counts_by_domain.items():
            has_label = domain in domain_counts or len(domain_counts) < MAX_DOMAIN_LABELS
            domain_counts[domain if has_label else ""] += count

    def add_totals(self, other: Self) -> None:
        self.add_predictions(other.prediction_counts_by_domain)
        self.error_count += other.error_count
        self.novel_count += other.novel_count
        self.latencies.add_histogram(other.latencies)
        self.forward_passes.add_histogram(other.forward_passes)


class GpuMemory(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int


class ProcessMetrics:
    """Thread-safe. It uses no global Prometheus registry, so that several daemons can share a process."""

    def __init__(self) -> None:
        self.lag_by_topic: Mapping[str, Lag] = {}
        """Keyed by the topic name without its prefix. Empty while the lag cannot be measured."""
        self._lock = threading.Lock()
        self._totals = ServingTotals()
        self._child_reports: dict[str, tuple[ServingTotals, GpuMemory | None]] = {}
        self._dead_letter_counts = Counter(dict.fromkeys(get_args(DeadLetterKind), 0))
        self._training_message_count = 0
        self._checkpoints = deque([self._create_checkpoint()])

    def record_responses(self, outcomes: Sequence[object], timestamps_ms: Iterable[int]) -> None:
        """Count the responses to a batch of requests.

        Args:
            outcomes: A Prediction for each request that succeeded. Any other value counts as an error.
            timestamps_ms: The Kafka timestamps of the requests. One that is unset, or in the future because
                the producer's clock is ahead, gives a latency of 0.
        """
        now_ms = 1000 * time.time()
        latencies = [(now_ms - sent_ms) / 1000 if 0 < sent_ms < now_ms else 0.0 for sent_ms in timestamps_ms]
        predictions = [outcome for outcome in outcomes if isinstance(outcome, Prediction)]
        error_count = len(outcomes) - len(predictions)
        with self._lock:
            totals = self._totals
            totals.latencies.observe_values(latencies)
            totals.add_predictions(Counter([prediction.domain or "" for prediction in predictions]))
            totals.novel_count += sum([prediction.novel for prediction in predictions])
            totals.error_count += error_count
            self._dead_letter_counts["bad_request"] += error_count

    def record_forward_pass(self, duration_seconds: float) -> None:
        with self._lock:
            self._totals.forward_passes.observe_values([duration_seconds])

    def record_training_messages(self, message_count: int) -> None:
        with self._lock:
            self._training_message_count += message_count

    def record_dead_letters(self, kinds: Iterable[str]) -> None:
        """Count one dead letter for each item of `kinds`."""
        with self._lock:
            self._dead_letter_counts.update(kinds)

    def record_child_report(self, device: str, totals: ServingTotals, memory: GpuMemory | None) -> None:
        """Replace what `collect` adds for the predictor process of `device`, which has its own heartbeat."""
        with self._lock:
            self._child_reports[device] = (totals, memory)

    def copy_totals(self) -> ServingTotals:
        """Return the totals of this process, without those of its children."""
        with self._lock:
            return deepcopy(self._totals)

    def sample_activity(self) -> Activity:
        """Return the activity for a heartbeat, with the traffic of about the last RECENT_WINDOW_SECONDS.

        Each call records a checkpoint, at which the window of a later call may start.
        """
        with self._lock:
            end = self._create_checkpoint()
            self._checkpoints.append(end)
            while end.time - self._checkpoints[1].time >= RECENT_WINDOW_SECONDS:
                self._checkpoints.popleft()
            start = self._checkpoints[0]
            dead_letter_counts = {kind: count for kind, count in self._dead_letter_counts.items() if count}
        recent_traffic = RecentTraffic(
            duration_seconds=end.time - start.time,
            response_count=end.response_count - start.response_count,
            error_count=end.error_count - start.error_count,
            latency_sum_seconds=end.latency_sum_seconds - start.latency_sum_seconds,
        )
        return Activity(recent_traffic, self.lag_by_topic, dead_letter_counts)

    def collect(self) -> Iterator[Metric]:
        """Yield the metric families, as a Prometheus collector does."""
        with self._lock:
            totals = deepcopy(self._totals)
            child_reports = dict(self._child_reports)
            dead_letter_counts = self._dead_letter_counts.copy()
        memory_by_device = measure_gpu_memory()
        for device, (child_totals, memory) in child_reports.items():
            totals.add_totals(child_totals)
            dead_letter_counts["bad_request"] += child_totals.error_count
            if memory:
                memory_by_device[device] = memory
        domain_counts = totals.prediction_counts_by_domain
        outcome_counts = {"ok": domain_counts.total(), "error": totals.error_count}
        yield build_counter("answers", "Responses to requests.", outcome_counts, "outcome")
        yield build_counter("routed", "Predictions, by the domain of their session.", domain_counts, "domain")
        yield build_counter("novel", "Predictions marked as novel.", totals.novel_count)
        yield build_counter("training_messages", "Training messages consumed.", self._training_message_count)
        yield build_counter("dead_letters", "Dead letters written.", dead_letter_counts, "kind")
        yield totals.latencies.build_family(
            "latency_seconds", "Time from the Kafka timestamp of a request to its response."
        )
        yield totals.forward_passes.build_family("pass_seconds", "Duration of a forward pass.")
        lag_by_topic = self.lag_by_topic
        message_counts = {topic: lag.message_count for topic, lag in lag_by_topic.items()}
        wait_seconds = {topic: lag.wait_seconds for topic, lag in lag_by_topic.items()}
        yield build_gauge("lag_messages", "Unprocessed messages.", message_counts, "topic")
        yield build_gauge("lag_seconds", "Wait of the oldest unprocessed message.", wait_seconds, "topic")
        if memory_by_device:
            allocated = {device: memory.allocated_bytes for device, memory in memory_by_device.items()}
            reserved = {device: memory.reserved_bytes for device, memory in memory_by_device.items()}
            yield build_gauge(
                "gpu_allocated_bytes", "GPU memory that torch has allocated.", allocated, "device"
            )
            yield build_gauge("gpu_reserved_bytes", "GPU memory that torch has reserved.", reserved, "device")

    def _create_checkpoint(self) -> _Checkpoint:
        totals = self._totals
        response_count = totals.prediction_counts_by_domain.total() + totals.error_count
        return _Checkpoint(time.monotonic(), response_count, totals.error_count, totals.latencies.sum_seconds)


def measure_gpu_memory() -> dict[str, GpuMemory]:
    """Return the memory of each GPU that this process uses, by device name."""
    # A scrape must neither import torch nor initialize CUDA. It may also run while torch is being imported.
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return {}
    return {
        f"cuda:{index}": GpuMemory(cuda.memory_allocated(index), cuda.memory_reserved(index))
        for index in range(cuda.device_count())
        if cuda.memory_reserved(index)
    }
