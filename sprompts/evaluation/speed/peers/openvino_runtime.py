"""OpenVINO with NNCF's static int8 quantization for transformers, which includes SmoothQuant."""

import contextlib
import io
import queue
import sys
from pathlib import Path
from typing import Any

import numpy as np

from sprompts.evaluation.speed.peers.onnx_runtime import find_outlier_layers
from sprompts.evaluation.speed.peers.runtime import BatchRunner, StreamConfig

# Importing either library sends usage data to its vendor, unless this optional module cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

with contextlib.redirect_stdout(io.StringIO()):  # NNCF binds its log handler to stdout.
    import nncf
    import openvino

MODEL_FILE_NAME = "model.xml"
SMOOTH_QUANT_ALPHA = 0.5
"""NNCF's default of 0.95 is meant for language models."""


def quantize_model(source: Path, calibration_pixels: np.ndarray, directory: Path) -> None:
    """See `Int8Runtime`."""
    parameters = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE,  # Without VNNI, 8-bit weights overflow.
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=SMOOTH_QUANT_ALPHA),
    )
    ignored_scope = nncf.Scope(names=find_outlier_layers(source, calibration_pixels))
    with contextlib.redirect_stdout(io.StringIO()):  # NNCF draws progress bars.
        model = nncf.quantize(
            openvino.Core().read_model(source),
            nncf.Dataset(list(calibration_pixels[:, None])),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(calibration_pixels),
            ignored_scope=ignored_scope,
            advanced_parameters=parameters,
        )
    openvino.save_model(model, directory / MODEL_FILE_NAME, compress_to_fp16=False)


def create_runner(directory: Path, config: StreamConfig) -> BatchRunner:
    """See `Int8Runtime`. The model is compiled for one batch size."""
    core = openvino.Core()
    model = core.read_model(directory / MODEL_FILE_NAME)
    _, *image_shape = model.input().partial_shape
    model.reshape([config.batch_size, *image_shape])
    properties = {
        "INFERENCE_NUM_THREADS": config.thread_count,
        "NUM_STREAMS": config.stream_count,
        "ENABLE_HYPER_THREADING": True,
    }
    compiled_model = core.compile_model(model, "CPU", properties)
    free_requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for _ in range(config.stream_count):
        free_requests.put(compiled_model.create_infer_request())

    def run_batch(pixels: np.ndarray) -> np.ndarray:
        request = free_requests.get()
        try:
            request.start_async(pixels, share_inputs=True)
            request.wait()
            return request.get_output_tensor().data.copy()
        finally:
            free_requests.put(request)

    return run_batch
