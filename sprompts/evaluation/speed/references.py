"""Tunes the reference models for the device, and estimates the training time of S-liPrompts."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from sprompts.core.session import Sample
from sprompts.evaluation.speed.library_encoder import LibraryEncoder
from sprompts.evaluation.speed.reference_models import TwoPassModels, create_bare_encoder
from sprompts.evaluation.speed.timing import TimedPredictor, measure_tuning_rate
from sprompts.hardware.device import supports_bf16
from sprompts.methods.two_pass.method import EPOCHS, TRAINING_PROGRESS_RANGE
from sprompts.model import Model

BARE_ENCODER = "bare encoder"
TUNED_TWO_PASS = "tuned two-pass"
AS_PUBLISHED = "as published"
MAX_CPU_TRAINING_SAMPLES = 48


def create_reference_predictors(
    encoder: LibraryEncoder,
    device: torch.device,
    session_count: int,
    classes: Sequence[str],
    files: Sequence[bytes],
) -> dict[str, TimedPredictor]:
    """Return the reference models, by name, for `encoder` on `device`.

    `BARE_ENCODER` and `TUNED_TWO_PASS` get the precision and batch size at which the bare encoder is fastest
    on `files`. `AS_PUBLISHED` runs in fp32. The two-pass models are included only for a CLIP backbone.
    """
    batch_sizes = (128, 256, 512) if device.type == "cuda" else (4, 8, 16)
    # Emulated bf16 is several times slower than fp32, so even measuring it takes long.
    dtypes = [torch.float32, torch.bfloat16] if supports_bf16(device) else [torch.float32]
    encoders = {dtype: encoder.copy_to(device, dtype) for dtype in dtypes}

    @cache
    def measure_bare_encoder(dtype: torch.dtype, batch_size: int) -> float:
        return measure_tuning_rate(create_bare_encoder(encoders[dtype], batch_size), files, batch_size)

    dtype = max(dtypes, key=lambda dtype: measure_bare_encoder(dtype, batch_sizes[0]))
    batch_size = max(batch_sizes, key=lambda size: measure_bare_encoder(dtype, size))
    predictors = {BARE_ENCODER: TimedPredictor(create_bare_encoder(encoders[dtype], batch_size), batch_size)}
    if not encoder.is_clip:
        return predictors
    two_pass = TwoPassModels(encoder.backbone_name, device, session_count, classes)
    # A large batch amortizes the passes of the text tower.
    published_batch_size = 256 if device.type == "cuda" else 32
    published = two_pass.create_published(encoders[torch.float32], published_batch_size)
    return predictors | {
        TUNED_TWO_PASS: TimedPredictor(two_pass.create_tuned(encoders[dtype], batch_size), batch_size),
        AS_PUBLISHED: TimedPredictor(published, published_batch_size),
    }


def estimate_s_liprompts_training_seconds(
    model: Model, backbone_name: str, samples: Sequence[Sample]
) -> float:
    """Estimate how long `s-liprompts` trains on `samples` for `EPOCHS` epochs, with the options of `model`.

    The cost is linear in epochs, so two are run and the result is extrapolated. On a CPU it is also linear
    in images, so only `MAX_CPU_TRAINING_SAMPLES` are used. The time to compute the class statistics for later
    batches is excluded, because the published method has none.
    """
    reference = Model(
        replace(
            model.options,
            method="s-liprompts",
            backbone=backbone_name,
            precision="auto",
            epochs=2,
            augment=False,
        )
    )
    is_cuda = reference.device.type == "cuda"
    subset_size = len(samples) if is_cuda else min(len(samples), MAX_CPU_TRAINING_SAMPLES)
    subset = [samples[index * len(samples) // subset_size] for index in range(subset_size)]
    time_by_progress: dict[float, float] = {}

    def record_time(fraction: float) -> None:
        if is_cuda:
            torch.cuda.current_stream(reference.device).synchronize()
        time_by_progress.setdefault(round(fraction, 6), time.perf_counter())

    start_time = time.perf_counter()
    reference.train_session("timing", subset, progress=record_time)
    epochs_start, epochs_end = TRAINING_PROGRESS_RANGE
    setup_seconds = time_by_progress[epochs_start] - start_time
    # The first epoch includes kernel warm-up, so only the second is timed.
    second_epoch_start = round((epochs_start + epochs_end) / 2, 6)
    epoch_seconds = time_by_progress[epochs_end] - time_by_progress[second_epoch_start]
    return (setup_seconds + EPOCHS * epoch_seconds) * len(samples) / subset_size
