"""Measures serving and training speed against reference implementations, in one run on a real broker."""

import contextlib
import multiprocessing
import random
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high
from typing import Any

import torch

from sprompts.backbones.loading import Backbone
from sprompts.backbones.sources import split_backbone_name
from sprompts.core.progress import ProgressCallback
from sprompts.daemon.demo.benchmark_client import send_requests_and_wait
from sprompts.daemon.demo.environment import TemporaryEnvironment, create_temporary_environment
from sprompts.daemon.local_broker.tool_cache import get_cached_directory
from sprompts.daemon.serve import Daemon
from sprompts.daemon.settings import Settings
from sprompts.data.labeled_files import FileSamples, LabeledFile
from sprompts.evaluation.speed.library_encoder import LibraryEncoder
from sprompts.evaluation.speed.peers.selection import (
    CALIBRATION_IMAGE_COUNT,
    Peer,
    PeerFactory,
    compute_typical_resolution,
)
from sprompts.evaluation.speed.references import (
    BARE_ENCODER,
    create_reference_predictors,
    estimate_s_liprompts_training_seconds,
)
from sprompts.evaluation.speed.timing import (
    PredictFunction,
    TimedPredictor,
    measure_latency,
    measure_throughput,
)
from sprompts.evaluation.speed.warm_up import warm_up_fast_paths
from sprompts.model import Model

MAX_TEST_IMAGES = 512
THROUGH_KAFKA = "sprompts through Kafka"
IN_PROCESS = "sprompts in Python"


@dataclass(frozen=True)
class ServingSpeed:
    """The measured speed of one predictor."""

    name: str
    images_per_second: float
    relative_throughput: float
    """`images_per_second` divided by that of the bare encoder."""
    latency_ms: float | None
    """Of a request for a single image; None if it was not measured."""
    kafka_speedup: float
    """The throughput of `THROUGH_KAFKA` divided by `images_per_second`."""
    configuration: str | None
    """The resolution and the tuned parameters of a peer."""
    similarity: float | None
    """The mean cosine similarity of a peer's features to those of the fp32 encoder."""

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "images_per_second": self.images_per_second,
            "times_bare": self.relative_throughput,
            "lone_ms": self.latency_ms,
            "kafka_speedup": self.kafka_speedup,
            "configuration": self.configuration,
            "similarity": self.similarity,
        }


@dataclass(frozen=True)
class TrainingSpeed:
    """The time to train all domains, and the estimate for `s-liprompts` on the same images."""

    image_count: int
    seconds: float
    s_liprompts_seconds: float | None
    """None unless the backbone is a CLIP model."""

    def to_json(self) -> dict[str, Any]:
        return {
            "images": self.image_count,
            "seconds": self.seconds,
            "s_liprompts_seconds": self.s_liprompts_seconds,
        }


@dataclass(frozen=True)
class BenchmarkResult:
    """The result of `sprompts bench`."""

    device: str
    thread_count: int
    backbone: str
    """The model that the baselines run. Of a pair, it is the one that most sessions use."""
    serving: Sequence[ServingSpeed]
    training: TrainingSpeed
    notes: Sequence[str]
    """The reasons why peers were not timed."""

    def to_json(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "threads": self.thread_count,
            "backbone": self.backbone,
            "serving": [speed.to_json() for speed in self.serving],
            "learning": self.training.to_json(),
            "notes": list(self.notes),
        }


def run_benchmark(
    settings: Settings,
    dataset_root: Path | None,
    *,
    round_count: int,
    round_seconds: float,
    progress: ProgressCallback,
) -> BenchmarkResult:
    """Train every domain through Kafka, then time predictions for the test images.

    Args:
        dataset_root: Contains `<domain>/{train,test}/<class>/`. None selects the built-in digit domains.
        round_count: The number of throughput measurements per predictor; their median is reported.
        round_seconds: The duration of one measurement.
    """
    with create_temporary_environment(settings, dataset_root, progress) as environment:
        progress("Loading the model", 0)
        model = Model(environment.settings.build_options())
        domains = environment.domains
        train_files = [file for domain in domains for file in domain.train]
        test_files = [file for domain in domains for file in domain.test]
        images = _read_random_images(test_files, MAX_TEST_IMAGES)
        classes = sorted({file.label for file in train_files})

        model.predict(images[:1])  # Warm up.

        with Daemon(environment.settings, model=model), open_kafka_predictor(environment) as kafka_predict:
            training_seconds = sum(environment.train_domain(domain, progress) for domain in domains)
            environment.wait_for_revision([file.path for file in test_files])

            progress("Selecting each baseline's fastest precision and batch size", 0)
            backbone, resolution = _select_serving_backbone(model)
            encoder = LibraryEncoder.load(split_backbone_name(backbone.name)[0], backbone.vit.preprocessing)
            references = create_reference_predictors(encoder, model.device, len(domains), classes, images)
            peer_factory = PeerFactory(
                device=model.device,
                backbone_digest=backbone.digest,
                calibration_files=_read_random_images(train_files, CALIBRATION_IMAGE_COUNT),
                files=images,
                get_cached_directory=get_cached_directory,
            )
            peer_set = peer_factory.create_peers(encoder, resolution, progress)
            predictors = {
                THROUGH_KAFKA: TimedPredictor(kafka_predict, model.batch_size),
                IN_PROCESS: TimedPredictor(model.predict, model.batch_size),
                **references,
                **{name: peer.predictor for name, peer in peer_set.peers.items()},
            }
            warm_up_fast_paths(model, images)
            throughputs = measure_throughput(predictors, images, round_count, round_seconds, progress)
            progress("Measuring single-request latency", 0)
            latency_functions = {
                name: predictors[name].predict for name in (THROUGH_KAFKA, IN_PROCESS, BARE_ENCODER)
            }
            latencies_ms = measure_latency(latency_functions, images)

        s_liprompts_seconds = None
        if encoder.is_clip:
            progress("Timing s-liprompts", 0)
            s_liprompts_seconds = estimate_s_liprompts_training_seconds(
                model, encoder.backbone_name, FileSamples(train_files)
            )

    return BenchmarkResult(
        device=model.device_name,
        thread_count=torch.get_num_threads(),
        backbone=encoder.backbone_name,
        serving=_list_serving_speeds(throughputs, latencies_ms, peer_set.peers),
        training=TrainingSpeed(len(train_files), training_seconds, s_liprompts_seconds),
        notes=peer_set.notes,
    )


def _select_serving_backbone(model: Model) -> tuple[Backbone, int]:
    """Return the backbone of the median active session, and the typical resolution of its sessions."""
    resolutions = [weights.resolution for weights in model.snapshot.weights.values()]
    get_backbone = model.method.get_backbone
    backbone = get_backbone(median_high(resolutions))
    resolutions = [resolution for resolution in resolutions if get_backbone(resolution).vit is backbone.vit]
    return backbone, compute_typical_resolution(resolutions, backbone.vit.patch_size)


def _read_random_images(files: Sequence[LabeledFile], max_count: int) -> list[bytes]:
    return [file.path.read_bytes() for file in random.Random(0).sample(files, min(max_count, len(files)))]


def _list_serving_speeds(
    throughputs: Mapping[str, float], latencies_ms: Mapping[str, float], peers: Mapping[str, Peer]
) -> list[ServingSpeed]:
    return [
        ServingSpeed(
            name=name,
            images_per_second=throughput,
            relative_throughput=throughput / throughputs[BARE_ENCODER],
            latency_ms=latencies_ms.get(name),
            kafka_speedup=throughputs[THROUGH_KAFKA] / throughput,
            configuration=peers[name].configuration if name in peers else None,
            similarity=peers[name].similarity if name in peers else None,
        )
        for name, throughput in throughputs.items()
    ]


@contextlib.contextmanager
def open_kafka_predictor(environment: TemporaryEnvironment) -> Iterator[PredictFunction]:
    """Yield a function that sends encoded images through Kafka and waits for all responses.

    The client runs in a separate process, as a user's would, so it does not contend for the daemon's GIL.
    """
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as executor:

        def predict_images(images: Sequence[bytes]) -> None:
            executor.submit(send_requests_and_wait, environment.settings, images).result()

        yield predict_images
