"""Measures throughput and latency. Predictors are interleaved, so that load on the host affects all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from statistics import median
from typing import NamedTuple

from sprompts.core.progress import ProgressCallback

LATENCY_REQUEST_COUNT = 30
ESTIMATE_BATCH_COUNT = 6
"""The number of batches that `estimate_throughput` times."""
MIN_TUNING_SECONDS = 0.7
MAX_TUNING_BATCH_COUNT = 16

type PredictFunction = Callable[[Sequence[bytes]], object]
"""Classifies encoded images, and returns only when all predictions are complete."""


class TimedPredictor(NamedTuple):
    """A function to time, and the batch size that it uses internally."""

    predict: PredictFunction
    batch_size: int


def measure_throughput(
    predictors: Mapping[str, TimedPredictor],
    files: Sequence[bytes],
    round_count: int,
    round_seconds: float,
    progress: ProgressCallback,
) -> dict[str, float]:
    """Return each predictor's median images per second over `round_count` rounds.

    In a round, each predictor classifies whole batches of `files` for about `round_seconds`.
    """
    image_counts = {}
    for name, (predict, batch_size) in predictors.items():
        progress(f"Warming up {name}", 0)
        measure_rate(predict, files, batch_size)  # The first call may start a process, so it is not timed.
        rate = measure_rate(predict, files, batch_size)
        if batch_size / rate < round_seconds / 4:
            rate = measure_rate(predict, files, 4 * batch_size)
        image_counts[name] = batch_size * max(1, round(round_seconds * rate / batch_size))
    rates: dict[str, list[float]] = {name: [] for name in predictors}
    for round_index in range(round_count):
        for name, (predict, _) in predictors.items():
            progress(f"Timing {name}", round_index / round_count)
            rates[name].append(measure_rate(predict, files, image_counts[name]))
    return {name: median(values) for name, values in rates.items()}


def estimate_throughput(predict: PredictFunction, files: Sequence[bytes], batch_size: int) -> float:
    """Return images per second over `ESTIMATE_BATCH_COUNT` batches, after one warm-up batch."""
    measure_rate(predict, files, batch_size)
    return measure_rate(predict, files, ESTIMATE_BATCH_COUNT * batch_size)


def measure_tuning_rate(predict: PredictFunction, files: Sequence[bytes], batch_size: int) -> float:
    """Return images per second after a warm-up, over `MIN_TUNING_SECONDS` or `MAX_TUNING_BATCH_COUNT`."""
    measure_rate(predict, files, batch_size)
    image_count = batch_size
    while image_count / (rate := measure_rate(predict, files, image_count)) < MIN_TUNING_SECONDS:
        if image_count >= MAX_TUNING_BATCH_COUNT * batch_size:
            break
        image_count *= 2
    return rate


def measure_latency(
    predict_functions: Mapping[str, PredictFunction], files: Sequence[bytes]
) -> dict[str, float]:
    """Return each function's median latency for a single image, in milliseconds."""
    latencies: dict[str, list[float]] = {name: [] for name in predict_functions}
    for file in islice(cycle(files), LATENCY_REQUEST_COUNT):
        for name, predict in predict_functions.items():
            latencies[name].append(1000 / measure_rate(predict, [file], 1))
    return {name: median(values) for name, values in latencies.items()}


def measure_rate(predict: PredictFunction, files: Sequence[bytes], image_count: int) -> float:
    """Return the images per second of one call with `image_count` images, repeating `files` as needed."""
    images = list(islice(cycle(files), image_count))
    start_time = time.perf_counter()
    predict(images)
    return image_count / (time.perf_counter() - start_time)
