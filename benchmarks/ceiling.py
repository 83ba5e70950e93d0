"""Measures the maximum throughput of one daemon through Kafka, with a backbone of negligible cost.

    OMP_NUM_THREADS=1 python benchmarks/ceiling.py DATA/digits

Decoding, resizing to 128 px, routing and the heads are real, and the batch size is that of a GPU. The result
is therefore an upper bound for any device. With more threads, those of torch take CPU time from the broker
and the client while they wait.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import open_clip
from safetensors.torch import save_file
from scoring import ignore_progress

from sprompts.daemon.demo.benchmark import open_kafka_predictor
from sprompts.daemon.demo.environment import TemporaryEnvironment, create_temporary_environment
from sprompts.daemon.serve import Daemon
from sprompts.daemon.settings import Settings
from sprompts.evaluation.speed.timing import TimedPredictor, measure_rate, measure_throughput
from sprompts.model import Model

# Four patches of 8 features each. Most of its small cost is in reading the pixels.
MINIMAL_CLIP_CONFIG: dict[str, Any] = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 128, "patch_size": 64, "layers": 2, "width": 8, "head_width": 8},
    "text_cfg": {"context_length": 16, "vocab_size": 49408, "layers": 1, "width": 8, "heads": 1},
}
IMAGES_PER_CALL = 4096
CPU_TIME_IMAGE_COUNT = 4 * IMAGES_PER_CALL


@contextmanager
def create_trained_environment(
    dataset_root: Path, **overrides: Any
) -> Iterator[tuple[TemporaryEnvironment, Model, list[bytes]]]:
    """Train the minimal backbone on `dataset_root`, with a temporary broker and registry.

    Yields:
        The environment, in which no daemon is running, the model, and the encoded test images.
    """
    with tempfile.TemporaryDirectory() as backbone_directory:
        weights = open_clip.CLIP(**MINIMAL_CLIP_CONFIG).state_dict()
        save_file(weights, Path(backbone_directory, "open_clip_model.safetensors"))
        config_text = json.dumps({"model_cfg": MINIMAL_CLIP_CONFIG})
        Path(backbone_directory, "open_clip_config.json").write_text(config_text)
        settings = Settings(backbone=backbone_directory, epochs=0, request_batch=256, **overrides)
        with create_temporary_environment(settings, dataset_root, ignore_progress) as environment:
            model = Model(environment.settings.build_options())
            test_paths = [file.path for domain in environment.domains for file in domain.test]
            with Daemon(environment.settings, model=model):
                for domain in environment.domains:
                    environment.train_domain(domain, ignore_progress)
                environment.wait_for_revision(test_paths)
            yield environment, model, [path.read_bytes() for path in test_paths]


def main(dataset_root: Path) -> None:
    with (
        create_trained_environment(dataset_root) as (environment, model, images),
        Daemon(environment.settings, model=model),
        open_kafka_predictor(environment) as predict_through_kafka,
    ):
        predictors = {
            "through Kafka": TimedPredictor(predict_through_kafka, IMAGES_PER_CALL),
            "in Python": TimedPredictor(model.predict, IMAGES_PER_CALL),
        }
        print(
            measure_throughput(predictors, images, round_count=5, round_seconds=3, progress=ignore_progress)
        )
        for name, predictor in predictors.items():
            start_time = time.process_time()
            measure_rate(predictor.predict, images, CPU_TIME_IMAGE_COUNT)
            microseconds = 1e6 * (time.process_time() - start_time) / CPU_TIME_IMAGE_COUNT
            print(f"{name}: {microseconds:.0f} us of this process's CPU time per image")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
