"""Builds each peer in its fastest configuration, and rejects one whose features are wrong."""

import hashlib
import importlib.metadata
import importlib.util
import math
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.core.progress import ProgressCallback
from sprompts.errors import SpromptsError
from sprompts.evaluation.speed.library_encoder import LibraryEncoder
from sprompts.evaluation.speed.peers.compiled_encoder import CompiledEncoder
from sprompts.evaluation.speed.peers.runtime import (
    Int8Runtime,
    StreamConfig,
    StreamPredictor,
    decode_to_squares,
    export_onnx_model,
)
from sprompts.evaluation.speed.timing import TimedPredictor, measure_tuning_rate
from sprompts.hardware.device import supports_bf16
from sprompts.hardware.openmp import release_openmp_threads

ONNX_RUNTIME = "ONNX Runtime int8"
OPENVINO = "OpenVINO int8"
COMPILED = "torch.compile"
INSTALL_HINT = "To compare with {} too, run `pip install 'sprompts[bench]'`."

CALIBRATION_IMAGE_COUNT = 8
CHECKED_IMAGE_COUNT = 8
MIN_SIMILARITY = 0.8
"""Working int8 recipes leave DINOv2 above 0.9, and those that quantize its outlier layers at about 0.75."""
CUDA_BATCH_SIZE = 256
CUDA_DECODE_THREAD_COUNTS = (2, 4, 8)
RECIPE_VERSION = 1
"""Part of the names of cached models. Increment it when the export or a quantization changes."""

type DirectoryCache = Callable[[str, Callable[[Path], None]], Path]
"""Returns the directory with a name, after calling a function to populate it if it is not cached."""


class _RuntimeSpec(NamedTuple):
    module_name: str
    package_names: tuple[str, ...]


_INT8_RUNTIMES = {
    ONNX_RUNTIME: _RuntimeSpec("onnx_runtime", ("onnxruntime", "onnx")),
    OPENVINO: _RuntimeSpec("openvino_runtime", ("openvino", "nncf", "onnx", "onnxruntime")),
}


class _Candidate(NamedTuple):
    predict: Callable[[Sequence[bytes]], Tensor]
    concurrent_image_count: int
    configuration: str


@dataclass(frozen=True)
class Peer:
    """A tuned and checked runtime."""

    predictor: TimedPredictor
    configuration: str
    """The resolution and the tuned parameters, for display."""
    similarity: float
    """The mean cosine similarity of its features to those of the fp32 encoder."""
    images_per_second: float
    """A rough estimate, from the tuning."""


@dataclass
class PeerSet:
    """The peers to time, by display name, and one line for each reason why a peer is missing."""

    peers: dict[str, Peer] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def compute_typical_resolution(resolutions: Collection[int], patch_size: int) -> int:
    """Return the multiple of `patch_size` whose patch count is about the mean over `resolutions`.

    >>> compute_typical_resolution([112, 168, 392], 14)
    252
    """
    return patch_size * round(math.sqrt(fmean(resolution**2 for resolution in resolutions)) / patch_size)


def list_stream_configs(thread_count: int) -> list[StreamConfig]:
    """Return the configurations to try, from one stream per thread to one stream for all threads.

    >>> [(config.stream_count, config.batch_size) for config in list_stream_configs(16)]
    [(16, 1), (16, 4), (4, 4), (1, 8)]
    """
    layouts = [(thread_count, 1), (thread_count, 4), (1, 8)]
    if thread_count >= 8:
        layouts.insert(2, (thread_count // 4, 4))
    return [StreamConfig(thread_count, *layout) for layout in layouts]


@dataclass(frozen=True)
class PeerFactory:
    """Creates peers for one backbone, device and dataset."""

    device: torch.device
    backbone_digest: str
    calibration_files: Sequence[bytes]
    """Images for the quantization of activations."""
    files: Sequence[bytes]
    """Other images, for the tuning and the check."""
    get_cached_directory: DirectoryCache

    def create_peers(self, encoder: LibraryEncoder, resolution: int, progress: ProgressCallback) -> PeerSet:
        """Return the device's peers at the resolution of `encoder`, and the fastest also at `resolution`."""
        result = PeerSet()

        def add_peer(display_name: str, name: str, peer_encoder: LibraryEncoder) -> None:
            progress(f"Building and tuning {display_name}", 0)
            try:
                result.peers[display_name] = self.create_peer(name, peer_encoder)
            except SpromptsError as error:
                result.notes.append(f"{display_name} was not timed, because {error}")

        missing_names = []
        for name in [COMPILED] if self.device.type == "cuda" else _INT8_RUNTIMES:
            if name == COMPILED or all(map(importlib.util.find_spec, _INT8_RUNTIMES[name].package_names)):
                add_peer(name, name, encoder)
            else:
                missing_names.append(name)
        if missing_names:
            result.notes.append(INSTALL_HINT.format(" and ".join(missing_names)))
        if result.peers and resolution != encoder.resolution:
            fastest_name = max(result.peers, key=lambda name: result.peers[name].images_per_second)
            add_peer(
                f"{fastest_name} at our resolution", fastest_name, encoder.copy_at_resolution(resolution)
            )
        return result

    @release_openmp_threads()
    def create_peer(self, name: str, encoder: LibraryEncoder) -> Peer:
        """Return the fastest configuration of the peer `name` for `encoder`, which is in fp32 on the CPU.

        Raises:
            SpromptsError: The runtime failed, or its features differ from those of `encoder`.
        """
        checked_files = self.files[:CHECKED_IMAGE_COUNT]
        with torch.inference_mode(), release_openmp_threads():
            expected = encoder(torch.from_numpy(decode_to_squares(checked_files, encoder.resolution)))
        try:
            candidates = (
                self._iterate_compiled_candidates(encoder)
                if name == COMPILED
                else self._iterate_int8_candidates(_INT8_RUNTIMES[name], encoder)
            )
            rate, fastest = max(map(self._time_candidate, candidates), key=lambda result: result[0])
            similarity = float(F.cosine_similarity(fastest.predict(checked_files), expected).mean())
        except Exception as error:  # Exporters, compilers and runtimes have no common exception class.
            cause = str(error).strip().partition("\n")[0]
            raise SpromptsError(f"it failed with {type(error).__name__}: {cause}") from error
        if not similarity >= MIN_SIMILARITY:
            raise SpromptsError(
                f"the cosine similarity of its features to fp32 is {similarity:.2f}, below {MIN_SIMILARITY}."
            )
        predictor = TimedPredictor(fastest.predict, fastest.concurrent_image_count)
        return Peer(predictor, f"{encoder.resolution} px, {fastest.configuration}", similarity, rate)

    def _time_candidate(self, candidate: _Candidate) -> tuple[float, _Candidate]:
        return measure_tuning_rate(candidate.predict, self.files, candidate.concurrent_image_count), candidate

    def _iterate_compiled_candidates(self, encoder: LibraryEncoder) -> Iterator[_Candidate]:
        has_bf16 = supports_bf16(self.device)
        device_encoder = encoder.copy_to(self.device, torch.bfloat16 if has_bf16 else torch.float16)
        for thread_count in CUDA_DECODE_THREAD_COUNTS:
            configuration = (
                f"{'bf16' if has_bf16 else 'fp16'}, batch {CUDA_BATCH_SIZE}, {thread_count} decoding threads"
            )
            predict = CompiledEncoder(device_encoder, CUDA_BATCH_SIZE, thread_count)
            yield _Candidate(predict, CUDA_BATCH_SIZE, configuration)

    def _iterate_int8_candidates(self, spec: _RuntimeSpec, encoder: LibraryEncoder) -> Iterator[_Candidate]:
        runtime = cast(Int8Runtime, importlib.import_module(f"{__package__}.{spec.module_name}"))
        calibration_files = self.calibration_files[:CALIBRATION_IMAGE_COUNT]

        def write_model(directory: Path) -> None:
            with tempfile.TemporaryDirectory(dir=directory) as export_directory, release_openmp_threads():
                source = Path(export_directory) / "fp32.onnx"
                export_onnx_model(encoder, source)
                runtime.quantize_model(
                    source, decode_to_squares(calibration_files, encoder.resolution), directory
                )

        versions = [importlib.metadata.version(package) for package in spec.package_names]
        inputs = (RECIPE_VERSION, versions, self.backbone_digest, encoder.resolution, calibration_files)
        cache_key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        directory = self.get_cached_directory(f"bench-{spec.package_names[0]}-{cache_key}", write_model)
        for config in list_stream_configs(torch.get_num_threads()):
            predict = StreamPredictor(runtime.create_runner(directory, config), config, encoder.resolution)
            configuration = f"{config.stream_count} stream(s), batch {config.batch_size}"
            yield _Candidate(predict, config.stream_count * config.batch_size, configuration)
