"""What the int8 runtimes on a CPU have in common: the ONNX export, and decoding beside inference."""

import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sprompts.data.images import decode_pixels
from sprompts.evaluation.speed.library_encoder import LibraryEncoder
from sprompts.hardware.openmp import disable_openmp_in_thread
from sprompts.hardware.resize import resize_on_host

INPUT_NAME = "pixels"

type BatchRunner = Callable[[np.ndarray], np.ndarray]
"""Maps uint8 [batch size, resolution, resolution, 3] to features. Each stream may call it at once."""


class StreamConfig(NamedTuple):
    """How a runtime divides its threads: `stream_count` batches of `batch_size` images run at once."""

    thread_count: int
    stream_count: int
    batch_size: int


class Int8Runtime(Protocol):
    """A module that wraps one runtime."""

    def quantize_model(self, source: Path, calibration_pixels: np.ndarray, directory: Path) -> None:
        """Write an int8 version of the ONNX file `source` into `directory`."""

    def create_runner(self, directory: Path, config: StreamConfig) -> BatchRunner:
        """Load the model that `quantize_model` wrote into `directory`."""


class StreamPredictor:
    """Decodes and encodes batches on `config.thread_count` threads, so that the two steps overlap."""

    def __init__(self, run_batch: BatchRunner, config: StreamConfig, resolution: int) -> None:
        self._run_batch = run_batch
        self._batch_size = config.batch_size
        self._resolution = resolution
        self._free_streams = threading.Semaphore(config.stream_count)
        self._executor = ThreadPoolExecutor(
            config.thread_count, thread_name_prefix="peer", initializer=disable_openmp_in_thread
        )

    def __call__(self, files: Sequence[bytes]) -> Tensor:
        outputs = self._executor.map(self._encode_batch, batched(files, self._batch_size))
        return torch.from_numpy(np.concatenate(list(outputs)))

    def _encode_batch(self, files: Sequence[bytes]) -> np.ndarray:
        pixels = decode_to_squares(files, self._resolution)
        padded = np.resize(pixels, (self._batch_size, *pixels.shape[1:]))
        with self._free_streams:
            return self._run_batch(padded)[: len(files)]


def decode_to_squares(files: Sequence[bytes], resolution: int) -> np.ndarray:
    """Return uint8 [images, resolution, resolution, 3], with the decoders and the resizing of `Model`."""
    frames = (torch.tensor(decode_pixels(file, resolution)[0]) for file in files)
    return np.concatenate([resize_on_host(frame[None], resolution).numpy() for frame in frames])


def export_onnx_model(encoder: LibraryEncoder, path: Path) -> None:
    """Write `encoder` to `path`, with one uint8 input of any batch size."""
    example = torch.zeros(2, encoder.resolution, encoder.resolution, 3, dtype=torch.uint8)
    # The tracing exporter needs no further package. It warns about itself, and about timm's shape checks.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            encoder,
            (example,),
            path,
            dynamo=False,
            opset_version=17,
            input_names=[INPUT_NAME],
            dynamic_axes={INPUT_NAME: {0: "images"}},
        )
