"""Keeps the host and the CUDA streams from waiting for each other. On a CPU, nothing here has an effect."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor


class HostCopy:
    """Starts to copy `tensor` to the host, after the work that the current stream already has."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait_for_tensor(self) -> Tensor:
        """Return the copy. This does not wait for the work that was launched after it."""
        if self._event is not None:
            self._event.synchronize()
        return self._tensor


@contextmanager
def use_training_stream(device: torch.device) -> Iterator[None]:
    """Launch the calling thread's kernels on a stream that predictions do not queue behind.

    The block may read the tensors that existed before it, and its own are complete when it exits. A tensor
    that other threads share meanwhile must be on the host, or the result of a blocking copy.
    """
    if device.type != "cuda":
        yield
        return
    stream = _get_training_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


@cache
def _get_training_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the same stream for every training, since freed memory is cached for each stream."""
    return torch.cuda.Stream(device)
