"""Measures how time and memory scale with the numbers of sessions, classes and images, and with `speed`.

    python benchmarks/scale.py serving DATA/digits/mnist_m
    python benchmarks/scale.py speeds DATA/pacs/photo
    python benchmarks/scale.py learning DATA/digits/mnist_m 20000 BACKBONE

Run `learning` once for each image count, since it reports the peak memory of its process.
"""

import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import safetensors.torch
import torch
from scoring import ignore_progress

from sprompts.core import tensor_keys
from sprompts.core.options import Options
from sprompts.core.session import Session
from sprompts.data.labeled_files import FileSamples, LabeledFile, list_labeled_files
from sprompts.evaluation.speed.timing import TimedPredictor, measure_throughput
from sprompts.methods.one_pass.prompt_tuning import PROMPT_LENGTH
from sprompts.model import Model

LARGE_CLASS_COUNT = 345
ROUND_SECONDS = 1.5
# Blocks, keys and values, attention heads, prompt tokens, head width.
VIT_B_PROMPT_SHAPE = (6, 2, 12, PROMPT_LENGTH, 64)


def measure_serving(files: Sequence[LabeledFile]) -> None:
    """Print session sizes, and the throughput with many sessions or classes. `files` must be digits."""
    model = Model(Options(epochs=0))
    seven_class_files = [file for file in files[::2] if file.label < "7"]
    synthetic_files = assign_synthetic_classes(files, LARGE_CLASS_COUNT)
    small_session = add_random_prompts(model.train_session("benchmark", FileSamples(seven_class_files)))
    large_session = add_random_prompts(model.train_session("benchmark", FileSamples(synthetic_files)))
    for session in (large_session, small_session):
        print(
            f"At {len(session.classes)} classes: {len(session.tensors):,} bytes of serving tensors, "
            f"{len(session.statistics):,} of class statistics"
        )
    predictors = {
        "2 sessions": create_replicated_predictor(small_session, session_count=2),
        "200 sessions": create_replicated_predictor(small_session, session_count=200),
        f"2 sessions, {LARGE_CLASS_COUNT} classes": create_replicated_predictor(
            large_session, session_count=2
        ),
    }
    images = [file.path.read_bytes() for file in files[::3]]
    print(
        measure_throughput(
            predictors, images, round_count=5, round_seconds=ROUND_SECONDS, progress=ignore_progress
        )
    )


def measure_speeds(files: Sequence[LabeledFile]) -> None:
    """Print the throughput for each value of the `speed` setting."""
    predictors = {}
    for speed in ("exact", "balanced", "fastest"):
        model = Model(Options(speed=speed, epochs=0))
        session = model.train_session("benchmark", FileSamples(files[:: len(files) // 20]))
        model.activate_sessions({1: session})
        predictors[speed] = TimedPredictor(model.predict, model.batch_size)
    images = [file.path.read_bytes() for file in files]
    print(
        measure_throughput(
            predictors, images, round_count=3, round_seconds=ROUND_SECONDS, progress=ignore_progress
        )
    )


def measure_training(files: Sequence[LabeledFile], image_count: int, backbone: str) -> None:
    """Print the time and peak memory of training on `image_count` images, which repeat `files`."""
    model = Model(Options(backbone=backbone, epochs=3))
    start_time = time.perf_counter()
    model.train_session("benchmark", FileSamples(list(islice(cycle(files), image_count))))
    elapsed_seconds = time.perf_counter() - start_time
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{image_count} images: {elapsed_seconds:.1f} s, peak memory {peak_kib // 1024} MiB")


def create_replicated_predictor(session: Session, session_count: int) -> TimedPredictor:
    """Return a predictor with `session_count` active copies of `session`, which it uses in turn."""
    model = Model()
    model.activate_sessions({index: replace(session, domain=str(index)) for index in range(session_count)})
    # The router would send every image to the first copy, so each image names a domain.
    domains = [str(index % session_count) for index in range(100_000)]
    return TimedPredictor(lambda images: model.predict(images, domains[: len(images)]), model.batch_size)


def assign_synthetic_classes(files: Sequence[LabeledFile], class_count: int) -> list[LabeledFile]:
    """Return `class_count` arbitrary classes with two of `files` each."""
    selected_files = islice(cycle(files), 2 * class_count)
    return [file._replace(label=f"sku {index % class_count}") for index, file in enumerate(selected_files)]


def add_random_prompts(session: Session) -> Session:
    """Return `session` with random ViT-B prompts. It was trained without, and serving is slower with them."""
    tensors = safetensors.torch.load(session.tensors)
    tensors = {
        key: tensor for key, tensor in tensors.items() if not key.startswith(tensor_keys.SHARED_PREFIX)
    }
    tensors[tensor_keys.PROMPTS] = torch.randn(VIT_B_PROMPT_SHAPE).half()
    return replace(session, tensors=safetensors.torch.save(tensors))


def main(arguments: Sequence[str]) -> None:
    match arguments:
        case ["serving", domain_directory]:
            measure_serving(list_labeled_files(Path(domain_directory, "train")))
        case ["speeds", domain_directory]:
            measure_speeds(list_labeled_files(Path(domain_directory, "train")))
        case ["learning", domain_directory, image_count, backbone]:
            measure_training(list_labeled_files(Path(domain_directory, "train")), int(image_count), backbone)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
