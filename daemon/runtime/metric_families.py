"""Builders of Prometheus metric families whose names start with `sprompts_`."""

from collections.abc import Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

NAMESPACE = "sprompts"

type MetricValue = float | Mapping[str, float | None]
"""One number, or a number for each value of a label. None omits that sample."""


def build_counter(name: str, documentation: str, value: MetricValue, label: str = "") -> Metric:
    """Build the counter `sprompts_{name}_total`. `label` is the label's name if `value` is a mapping."""
    return _build_family(CounterMetricFamily, name, documentation, value, label)


def build_gauge(name: str, documentation: str, value: MetricValue, label: str = "") -> Metric:
    """Build the gauge `sprompts_{name}`. `label` is the label's name if `value` is a mapping."""
    return _build_family(GaugeMetricFamily, name, documentation, value, label)


def _build_family(
    family_class: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    documentation: str,
    value: MetricValue,
    label: str,
) -> Metric:
    full_name = f"{NAMESPACE}_{name}"
    if not isinstance(value, Mapping):
        return family_class(full_name, documentation, float(value))
    family = family_class(full_name, documentation, labels=[label])
    for label_value, sample_value in value.items():
        if sample_value is not None:
            family.add_metric([label_value], float(sample_value))
    return family
