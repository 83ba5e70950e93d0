"""ONNX Runtime with dynamic int8 quantization, which its documentation recommends for transformers."""

import math
import os
from pathlib import Path

import numpy as np

from sprompts.evaluation.speed.peers.runtime import INPUT_NAME, BatchRunner, StreamConfig

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Otherwise, loading the library sends usage data to its vendor.

import onnx
import onnxruntime
from onnxruntime.quantization import quant_pre_process, quantize_dynamic

MODEL_FILE_NAME = "model.onnx"
MAX_ROUNDING_ERROR = 0.2
"""A layer stays in fp32 if rounding changes its median input token by more than this fraction."""
PROBE_IMAGE_COUNT = 2


def quantize_model(source: Path, calibration_pixels: np.ndarray, directory: Path) -> None:
    """See `Int8Runtime`."""
    excluded_nodes = find_outlier_layers(source, calibration_pixels)
    destination = directory / MODEL_FILE_NAME
    # The graph optimizations run when a session is created.
    quant_pre_process(source, destination, skip_optimization=True, skip_symbolic_shape=True)
    quantize_dynamic(
        destination,
        destination,
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=True,  # Without VNNI, 8-bit weights overflow.
        nodes_to_exclude=excluded_nodes,
    )


def create_runner(directory: Path, config: StreamConfig) -> BatchRunner:
    """See `Int8Runtime`. The streams are concurrent calls of one session."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = config.thread_count // config.stream_count
    # Threads that spin after a run would slow the decoding, and the next predictor.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(directory / MODEL_FILE_NAME, options, ["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {INPUT_NAME: pixels})[0]


def find_outlier_layers(source: Path, pixels: np.ndarray) -> list[str]:
    """Return the names of the linear layers whose input is lost under one int8 scale for all tokens.

    In DINOv2, the layer that creates the high-norm tokens is one.
    """
    model = onnx.load(source)
    weight_names = {tensor.name for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weight_names]
    input_names = [layer.input[0] for layer in layers]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(input_names))
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    layer_inputs = session.run(input_names, {INPUT_NAME: pixels[:PROBE_IMAGE_COUNT]})
    return [
        layer.name
        for layer, tokens in zip(layers, layer_inputs, strict=True)
        if _estimate_rounding_error(tokens) > MAX_ROUNDING_ERROR
    ]


def _estimate_rounding_error(tokens: np.ndarray) -> float:
    """Return the RMS error of 256 levels over the range of `tokens`, relative to the median token's RMS."""
    step = np.ptp(tokens) / 255
    return float(step / math.sqrt(12) / np.median(np.sqrt(np.square(tokens).mean(-1))))
