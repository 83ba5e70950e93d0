"""Runs the CUDA tests, then times serving and training on a GPU beside the compiled peer.

    python benchmarks/gpu.py [--skip-tests] [--skip-timing]
    python benchmarks/gpu.py --device cpu --quick      # checks this script on tiny backbones

It needs no network: the backbones have random weights, which cost as much to run as trained ones. It imports
only the model package, so it also runs on a CUDA image's Python 3.12, from the checkout. The backbones are
loaded and compiled while the tests run, and nothing is timed until the tests have ended.
"""

import argparse
import io
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
import timm
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_sample_images

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(REPOSITORY))

from sprompts.backbones.sources import split_backbone_name  # noqa: E402
from sprompts.core.options import DEFAULT_BACKBONE  # noqa: E402
from sprompts.core.session import Sample, Session  # noqa: E402
from sprompts.evaluation.speed.library_encoder import LibraryEncoder  # noqa: E402
from sprompts.evaluation.speed.peers.compiled_encoder import CompiledEncoder  # noqa: E402
from sprompts.evaluation.speed.timing import (  # noqa: E402
    PredictFunction,
    TimedPredictor,
    measure_latency,
    measure_rate,
    measure_throughput,
)
from sprompts.evaluation.speed.warm_up import warm_up_fast_paths  # noqa: E402
from sprompts.model import Model  # noqa: E402

CLASSES = ("a", "b", "c", "d")
PHOTO_SIZE = (640, 480)
OTHER_SIZES = ((227, 227), (1920, 1080))
TEST_PATHS = ("tests/model", "tests/evaluation/test_comparison.py", "tests/evaluation/speed/test_peers.py")
TEST_TIMEOUT_SECONDS = 300
PEER = "compiled peer"


class Workload(NamedTuple):
    """How much is trained and timed."""

    batch_size: int
    training_image_count: int
    round_count: int
    round_seconds: float
    decode_thread_counts: Sequence[int]
    """The peer is timed with each, and the fastest counts."""
    compile_backend: str


FULL_WORKLOAD = Workload(256, 500, 3, 0.7, (2, 4, 8), "inductor")
QUICK_WORKLOAD = Workload(4, 40, 1, 0.02, (2,), "eager")


def start_tests(device: str) -> subprocess.Popen[bytes]:
    """Start the tests that need a GPU and no download. On a CPU, start those of the device path."""
    if device == "cpu":
        selection = ["-m", "not gpu", "tests/model/inference/test_device_pass.py"]
    else:
        selection = ["--numprocesses=6", "-m", "gpu and not real_weights", *TEST_PATHS]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *selection]
    return subprocess.Popen(command, cwd=REPOSITORY, env=os.environ | {"OMP_NUM_THREADS": "2"})


def wait_for_tests(process: subprocess.Popen[bytes], deadline: float) -> bool:
    """Return whether the tests passed. At `deadline`, a `time.monotonic` value, they are interrupted."""
    try:
        return process.wait(max(0, deadline - time.monotonic())) == 0
    except subprocess.TimeoutExpired:
        print(f"The tests exceeded {TEST_TIMEOUT_SECONDS} s, so the timings may be disturbed.")
        process.send_signal(signal.SIGINT)  # pytest then reports the failures so far.
        return False


def write_random_clip(directory: Path, is_tiny: bool) -> None:
    config = open_clip.get_model_config("ViT-B-16-quickgelu")
    if is_tiny:
        config["vision_cfg"] |= {"layers": 4, "width": 16, "head_width": 16}
        config["text_cfg"] |= {"layers": 1, "width": 8, "heads": 1}
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))


def write_random_dinov2(directory: Path, is_tiny: bool) -> None:
    """Write the architecture that the default pair uses for photos."""
    architecture = split_backbone_name(DEFAULT_BACKBONE)[0].partition(".")[0]
    arguments: dict[str, Any] = {"init_values": 0.1}
    if is_tiny:
        arguments |= {"embed_dim": 16, "depth": 4, "num_heads": 1}
    model = timm.create_model(architecture, **arguments)
    save_file(model.state_dict(), directory / "model.safetensors")
    data_config = {key: model.pretrained_cfg[key] for key in ("input_size", "mean", "std", "classifier")}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": data_config}
    (directory / "config.json").write_text(json.dumps(config))


BACKBONE_WRITERS = {"DINOv2 B/14": write_random_dinov2, "CLIP B/16": write_random_clip}


def create_jpegs(size: tuple[int, int], count: int, seed: int) -> list[bytes]:
    """Return random crops of scikit-learn's two sample photos, resized to `size`, at JPEG quality 90."""
    photos = [Image.fromarray(photo) for photo in load_sample_images().images]
    generator = random.Random(seed)
    files = []
    for index in range(count):
        left = generator.randrange(120)
        top = generator.randrange(100)
        image = photos[index % 2].crop((left, top, left + 520, top + 320)).resize(size)
        file = io.BytesIO()
        image.save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def create_samples(count: int, seed: int) -> list[Sample]:
    """Return photos with labels that no resolution predicts better than another."""
    files = create_jpegs(PHOTO_SIZE, count, seed)
    return [Sample(file, CLASSES[index // 2 % len(CLASSES)]) for index, file in enumerate(files)]


class BackboneBenchmark:
    """Loads and compiles the model and the peer for the backbone in `directory`."""

    def __init__(self, directory: Path, device: str, workload: Workload) -> None:
        self._workload = workload
        # With a fixed number of epochs, prompts are tuned whatever the random weights make of the labels.
        self._model = model = Model(
            backbone=directory, device=device, batch_size=workload.batch_size, epochs=3
        )
        self._files = create_jpegs(PHOTO_SIZE, min(64, workload.batch_size), seed=0)
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        encoder = LibraryEncoder.load(str(directory), model.backbone.vit.preprocessing).copy_to(
            model.device, dtype
        )
        self._peer_resolution = encoder.resolution
        compile_module = partial(torch.compile, backend=workload.compile_backend)
        self._peers: dict[str, PredictFunction] = {
            f"{PEER}, {count} decoding threads": CompiledEncoder(
                encoder, workload.batch_size, count, compile_module
            )
            for count in workload.decode_thread_counts
        }
        try:
            for peer in self._peers.values():
                peer(self._files)
        except Exception:  # The other rows are still worth the GPU's time.
            traceback.print_exc()
            self._peers = {}
        if model.pass_graphs:
            model.pass_graphs.start_compiler()
            model.pass_graphs.wait_until_idle()

    def print_results(self) -> None:
        model = self._model
        print(f"{model.device_name}; the peer runs at {self._peer_resolution} px")
        sessions = [self._train_session(seed) for seed in (1, 2)]
        self._activate_copies(sessions, 2)
        self._print_eager_rows()
        for size in (PHOTO_SIZE, *OTHER_SIZES):
            self._print_serving_rows(create_jpegs(size, len(self._files), seed=0), size, self._peers)
        self._print_fast_paths()
        self._activate_copies(sessions, 200)
        self._print_serving_rows(self._files, PHOTO_SIZE, {})
        self._print_fast_paths()

    def _train_session(self, seed: int) -> Session:
        samples = create_samples(self._workload.training_image_count, seed)
        start_time = time.perf_counter()
        session = self._model.train_session(f"domain {seed}", samples)
        seconds = time.perf_counter() - start_time
        resolution = session.details.require_serving().resolution
        print(f"training {len(samples)} images, 3 epochs: {seconds:.2f} s; it serves at {resolution} px")
        return session

    def _activate_copies(self, sessions: Sequence[Session], count: int) -> None:
        copies = {index: replace(sessions[index % 2], domain=f"domain {index}") for index in range(count)}
        start_time = time.perf_counter()
        self._model.activate_sessions(copies)
        print(f"{count} sessions, activated in {time.perf_counter() - start_time:.2f} s")

    def _print_eager_rows(self) -> None:
        """Time what serves until the fast paths are ready. Only the active snapshot gets them."""
        model = self._model
        predict = partial(model.predict, snapshot=model.build_snapshot(model.sessions))
        print(f"  {PHOTO_SIZE[0]} x {PHOTO_SIZE[1]}, without graphs")
        self._print_rates({"sprompts": predict}, self._files)

    def _print_serving_rows(
        self, files: Sequence[bytes], size: tuple[int, int], peers: dict[str, PredictFunction]
    ) -> None:
        model = self._model
        warm_up_fast_paths(model, files)
        print(f"  {size[0]} x {size[1]}, {sum(map(len, files)) // len(files) // 1000} KB")
        rates = self._print_rates({"sprompts": model.predict, **peers}, files)
        if peers:
            print(f"    {rates['sprompts'] / max(rates[name] for name in peers):.2f} times the {PEER}")
        if size == PHOTO_SIZE:
            loader = model.pixel_loader
            resolution = max(model.snapshot.tables)
            images = [loader.load_image(file, [resolution]) for file in files]
            image_count = 4 * self._workload.round_count * self._workload.batch_size
            rate = measure_rate(model.predict, images, image_count)  # type: ignore[arg-type]
            print(f"    {'sprompts, decoded beforehand':36} {rate:8,.0f} images/s")

    def _print_rates(self, functions: dict[str, PredictFunction], files: Sequence[bytes]) -> dict[str, float]:
        workload = self._workload
        predictors = {
            name: TimedPredictor(function, workload.batch_size) for name, function in functions.items()
        }
        rates = measure_throughput(
            predictors, files, workload.round_count, workload.round_seconds, lambda stage, fraction: None
        )
        latency = measure_latency({"sprompts": functions["sprompts"]}, files)["sprompts"]
        for name, rate in rates.items():
            suffix = f"; a lone request takes {latency:.1f} ms" if name == "sprompts" else ""
            print(f"    {name:36} {rate:8,.0f} images/s{suffix}")
        return rates

    def _print_fast_paths(self) -> None:
        model = self._model
        graphs = model.pass_graphs.graphs if model.pass_graphs else {}
        compiled_count = sum(graph.is_compiled for graph in graphs.values())
        print(
            f"  resizes_on_device={model.pixel_loader.resizes_on_device}, "
            f"decodes_on_device={model.pixel_loader.decodes_on_device}, "
            f"{len(graphs)} CUDA graphs, {compiled_count} with compiled blocks"
        )
        if model.device.type == "cuda":
            print(f"  {torch.cuda.memory_reserved(model.device) / 2**30:.1f} GiB reserved by this process")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--quick", action="store_true", help="tiny backbones and few images")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--skip-timing", action="store_true")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("This benchmark requires a CUDA device, or --device cpu --quick.")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    logging.basicConfig(stream=sys.stdout)
    logging.getLogger("sprompts.inference").setLevel(logging.INFO)  # Says why a fast path is not used.
    start_time = time.monotonic()
    tests = None if arguments.skip_tests else start_tests(arguments.device)
    workload = QUICK_WORKLOAD if arguments.quick else FULL_WORKLOAD
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as root:
        constants.HF_ASSETS_CACHE = root  # Keeps the random weights out of the user's cache.
        benchmarks = {}
        for name, write_backbone in {} if arguments.skip_timing else BACKBONE_WRITERS.items():
            directory = Path(tempfile.mkdtemp(dir=root))
            write_backbone(directory, arguments.quick)
            benchmarks[name] = BackboneBenchmark(directory, arguments.device, workload)
        has_passed = tests is None or wait_for_tests(tests, start_time + TEST_TIMEOUT_SECONDS)
        print(f"torch {torch.__version__}, {os.cpu_count()} CPU cores")
        for name, benchmark in benchmarks.items():
            print(f"\n{name}, after {time.monotonic() - start_time:.0f} s")
            try:
                benchmark.print_results()
            except Exception:  # The other backbone may still work.
                traceback.print_exc()
                has_passed = False
    print(f"\n{'Passed' if has_passed else 'FAILED'} after {time.monotonic() - start_time:.0f} s.")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
