"""CUDA graphs for inference, which one thread captures while any others replay them."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from sprompts.hardware.cuda_graph import CAPTURE_LOCK

type TensorFunction = Callable[..., Tensor]


def capture_graph(function: TensorFunction, static_inputs: Sequence[Tensor]) -> TensorFunction:
    """Return a thread-safe function that replays the kernels of `function(*static_inputs)`.

    It takes tensors with at most as many rows as `static_inputs`, and returns that many rows of the output.
    The other rows keep their values from earlier calls, so no row may affect another.

    The calling thread must have run `function` on these shapes, and must never exit, because the graph uses
    the thread's cuDNN plans. Inference mode must be off: the first capture creates generator state that
    training's captures update.
    """
    return _get_graph_pool(static_inputs[0].device).capture(function, static_inputs)


class _GraphPool:
    """The memory for the intermediate tensors of all graphs on `device`, which therefore replay in turn."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # torch reuses 32 streams for each priority, and another thread's work on this one would be captured.
        self._capture_stream = torch.cuda.Stream(device, priority=-1)
        self._handle = torch.cuda.graph_pool_handle()
        self._replay_lock = threading.Lock()
        self._last_replay = torch.cuda.current_stream(device).record_event()
        # A pool ends with its last graph. This one also holds cuBLAS's workspace for the capture stream.
        self._anchor = self._record_kernels(torch.neg, [torch.zeros(1, device=device)])

    def capture(self, function: TensorFunction, static_inputs: Sequence[Tensor]) -> TensorFunction:
        graph, static_output = self._record_kernels(function, static_inputs)

        def replay_graph(*inputs: Tensor) -> Tensor:
            row_count = len(inputs[0])
            stream = torch.cuda.current_stream(self._device)
            with self._replay_lock:
                stream.wait_event(self._last_replay)
                for static_input, tensor in zip(static_inputs, inputs, strict=True):
                    static_input[:row_count].copy_(tensor)
                graph.replay()
                output = static_output[:row_count].clone()
                self._last_replay.record(stream)
            return output

        return replay_graph

    def _record_kernels(
        self, function: TensorFunction, static_inputs: Sequence[Tensor]
    ) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        with CAPTURE_LOCK, torch.cuda.stream(self._capture_stream):
            # Unlike `torch.cuda.graph`, this neither synchronizes the device nor restricts other threads.
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                output = function(*static_inputs)
            finally:
                self._end_capture(graph)
        return graph, output

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except Exception:
            # After an invalid capture, the allocator may still be in capture mode, where it frees nothing.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._capture_stream.device_index, self._handle)
            raise


@cache
def _get_graph_pool(device: torch.device) -> _GraphPool:
    return _GraphPool(device)
