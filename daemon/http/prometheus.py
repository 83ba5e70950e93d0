"""The body of `/metrics`: the metrics of this process and, while it is readable, those of the registry."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric

from sprompts.daemon.runtime.metric_families import NAMESPACE, build_gauge
from sprompts.daemon.runtime.process_metrics import MAX_DOMAIN_LABELS, ProcessMetrics
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.storage.batches.queries import UNFINISHED_STATUSES
from sprompts.storage.monitoring.live_metrics import LiveMetrics
from sprompts.storage.status.snapshot import RegistryStatus

PROMETHEUS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_DOMAIN_GAUGES: dict[str, tuple[str, Callable[[LiveMetrics], float | None]]] = {
    "accuracy": ("Rolling accuracy of the domain's session, from feedback.", lambda live: live.accuracy),
    "precision": ("Rolling precision, as a mean over classes.", lambda live: live.precision),
    "recall": ("Rolling recall, as a mean over classes.", lambda live: live.recall),
    "accuracy_window": ("Predictions with feedback in the rolling window.", lambda live: live.window_size),
    "novel_share": ("Fraction of recent predictions that were novel.", lambda live: live.novel_fraction),
    "drift_alarm": ("1 while the domain has a drift alarm.", lambda live: live.has_drift_alarm),
    "novelty_alarm": ("1 while the domain has a novelty alarm.", lambda live: live.has_novelty_alarm),
}
"""The help text and the value of each gauge that has one sample for each active session."""


class MetricsExporter:
    """A Prometheus collector. `get_status` raises SpromptsError if the registry cannot be read."""

    def __init__(
        self,
        settings: Settings,
        process_metrics: ProcessMetrics,
        get_unready_reason: Callable[[], str | None],
        get_status: Callable[[], RegistryStatus],
    ) -> None:
        self._max_buffer_bytes = settings.max_buffer_bytes
        self._process_metrics = process_metrics
        self._get_unready_reason = get_unready_reason
        self._get_status = get_status
        self._collectors = CollectorRegistry()
        self._collectors.register(self)
        ProcessCollector(namespace=NAMESPACE, registry=self._collectors)

    def render_metrics(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._collectors)

    def collect(self) -> Iterator[Metric]:
        is_ready = self._get_unready_reason() is None
        yield build_gauge("ready", "1 while this process can perform its roles.", is_ready)
        yield from self._process_metrics.collect()
        try:
            status = self._get_status()
        except SpromptsError:
            status = None
        yield build_gauge("registry_up", "1 if the registry could be read.", status is not None)
        if status is not None:
            yield from _collect_buffer_metrics(status, self._max_buffer_bytes)
            yield from _collect_session_metrics(status)


def _collect_buffer_metrics(status: RegistryStatus, max_buffer_bytes: int) -> Iterator[Metric]:
    yield build_gauge("buffer_bytes", "Size of the buffered training images.", status.buffer.byte_count)
    yield build_gauge("buffer_limit_bytes", "The max_buffer_bytes of this process.", max_buffer_bytes)
    yield build_gauge("buffer_paused", "1 while ingest waits for buffer capacity.", status.buffer.paused)
    batch_counts: Counter[str] = Counter(dict.fromkeys(UNFINISHED_STATUSES, 0))
    sample_counts = batch_counts.copy()
    for batch in status.batches:
        batch_counts[batch.status] += 1
        sample_counts[batch.status] += batch.sample_count
    yield build_gauge("batches", "Batches in the buffer.", batch_counts, "status")
    yield build_gauge("buffer_samples", "Samples in the buffer.", sample_counts, "status")
    progress = {batch.domain: batch.progress or 0 for batch in status.batches if batch.status == "learning"}
    yield build_gauge(
        "training_progress", "Progress of each batch in training, from 0 to 1.", progress, "domain"
    )


def _collect_session_metrics(status: RegistryStatus) -> Iterator[Metric]:
    yield build_gauge("revision", "The latest revision of the registry.", status.revision)
    session_counts = {"active": 0, "held": 0, "rejected": 0, **status.session_counts}
    yield build_gauge("sessions", "Sessions in the registry.", session_counts, "status")
    metrics_by_domain = dict(islice(status.live_metrics_by_domain.items(), MAX_DOMAIN_LABELS))
    for name, (documentation, get_value) in _DOMAIN_GAUGES.items():
        values = {domain: get_value(metrics) for domain, metrics in metrics_by_domain.items()}
        yield build_gauge(name, documentation, values, "domain")
