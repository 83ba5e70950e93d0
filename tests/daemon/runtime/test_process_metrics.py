"""The counters and histograms of one daemon."""

import time

import pytest
from fixtures.metric_samples import flatten_samples
from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.core.prediction import Prediction
from sprompts.daemon.runtime.process_metrics import MAX_DOMAIN_LABELS, ProcessMetrics


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(st.sampled_from([-500, 7, 20, 100, 1000]), min_size=1)))
def test_latency_histogram_counts_every_request_of_every_batch(latencies_by_batch):
    metrics = ProcessMetrics()
    now = time.time()
    for latencies in latencies_by_batch:
        metrics.record_responses(
            ["error"] * len(latencies), [1000 * (now - latency) for latency in latencies]
        )
    samples = flatten_samples(metrics.collect())
    all_latencies = [latency for latencies in latencies_by_batch for latency in latencies]
    for bound in ("0.005", "5.0", "60.0", "300.0", "+Inf"):
        expected_count = sum(latency < float(bound) for latency in all_latencies)
        assert samples["latency_seconds_bucket", bound] == expected_count


@pytest.mark.parametrize("name", ["latency_seconds", "pass_seconds"])
def test_histogram_has_only_the_documented_series(name):
    bounds = "0.005 0.01 0.025 0.05 0.1 0.25 0.5 1.0 2.5 5.0 10.0 30.0 60.0 300.0 +Inf"
    series = [key for key in flatten_samples(ProcessMetrics().collect()) if name in str(key)]
    assert series == [
        *((f"{name}_bucket", bound) for bound in bounds.split()),
        f"{name}_count",
        f"{name}_sum",
    ]


def test_domain_labels_are_bounded():
    metrics = ProcessMetrics()
    domain_count = MAX_DOMAIN_LABELS + 50
    predictions = [
        Prediction("a", 1, (), f"d{index}", index, 1, 0, False, None) for index in range(domain_count)
    ]
    metrics.record_responses(predictions, [0] * domain_count)
    samples = flatten_samples(metrics.collect())
    routed_counts = {key[1]: value for key, value in samples.items() if key[0] == "routed_total"}
    assert len(routed_counts) == MAX_DOMAIN_LABELS + 1
    assert routed_counts[""] == 50
    assert sum(routed_counts.values()) == domain_count


@pytest.mark.gpu
def test_gpu_memory_is_reported():
    import torch

    tensor = torch.zeros(1 << 20, device="cuda:0")
    assert flatten_samples(ProcessMetrics().collect())["gpu_allocated_bytes", "cuda:0"] >= tensor.nbytes
