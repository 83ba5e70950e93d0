"""Captures a function of tensors as one CUDA graph and replays it."""

import threading
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

WARMUP_CALL_COUNT = 2
"""Calls that run eagerly. They create library handles and optimizer state, which a graph cannot capture."""
CAPTURE_LOCK = threading.Lock()
"""Held for any capture, and for what can invalidate one: synchronizing a device or emptying its cache."""


class CudaGraphRunner:
    """Runs `function` as a CUDA graph, which removes the overhead of launching its kernels.

    A training step on 16 images is hundreds of small kernels, which take longer to launch than to run.

    Every call must pass tensors of the same shapes, and the first tensor must be on the GPU. `function`
    receives copies of all the tensors on that GPU.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._call_count = 0
        self._static_inputs: list[Tensor] = []
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self, *inputs: Tensor) -> None:
        if not self._static_inputs:
            device = inputs[0].device
            self._static_inputs = [torch.empty_like(tensor, device=device) for tensor in inputs]
            self._capture_stream = _get_capture_stream(device)
            self._caller_stream = torch.cuda.current_stream(device)
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor if tensor.is_cuda else tensor.pin_memory(), non_blocking=True)
        if self._call_count <= WARMUP_CALL_COUNT:
            self._run_on_capture_stream(capture=self._call_count == WARMUP_CALL_COUNT)
        # Capturing records the kernels without running them, so the capturing call replays the graph too.
        if self._call_count >= WARMUP_CALL_COUNT:
            self._graph.replay()
        self._call_count += 1

    def _run_on_capture_stream(self, *, capture: bool) -> None:
        self._capture_stream.wait_stream(self._caller_stream)
        with CAPTURE_LOCK, torch.cuda.stream(self._capture_stream):
            if capture:
                torch.cuda.empty_cache()  # Frees the memory pools of earlier graphs.
                # Other threads serve predictions during the capture, which the default mode would fail.
                self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._function(*self._static_inputs)
            finally:
                if capture:
                    self._graph.capture_end()
        self._caller_stream.wait_stream(self._capture_stream)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream that all graphs on `device` share, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
