"""Retries training with smaller batches when memory runs out. The result differs only by rounding."""

import gc
import logging
from collections.abc import Callable

import torch

from sprompts.errors import SpromptsError
from sprompts.hardware.cuda_graph import CAPTURE_LOCK

logger = logging.getLogger(__name__)

BATCH_SIZE_REDUCTION_FACTOR = 4
# The CPU allocator, cuBLAS, the CUDA runtime and faiss all raise a plain RuntimeError.
_OUT_OF_MEMORY_MESSAGES = (
    "can't allocate memory",
    "not enough memory",
    "out of memory",
    "alloc_failed",
    "bad_alloc",
)


def retry_on_out_of_memory[T](operation: Callable[[int], T], max_batch_size: int) -> T:
    """Return `operation(batch_size_divisor)`, raising the divisor from 1 after each out-of-memory error.

    Args:
        operation: Divides its batch sizes by its argument.
        max_batch_size: The largest batch size that `operation` uses with a divisor of 1.

    Raises:
        SpromptsError: Memory ran out with a divisor of at least `max_batch_size`.
    """
    batch_size_divisor = 1
    while True:
        try:
            return operation(batch_size_divisor)
        except Exception as error:
            if not is_out_of_memory_error(error):
                raise
        # The traceback references the failed attempt's tensors until the except block has exited.
        gc.collect()
        with CAPTURE_LOCK:
            torch.cuda.empty_cache()
        if batch_size_divisor >= max_batch_size:
            raise SpromptsError("Training ran out of memory, even with a batch size of 1.")
        batch_size_divisor *= BATCH_SIZE_REDUCTION_FACTOR
        logger.warning(
            "Training ran out of memory; retrying with 1/%d of the batch size.", batch_size_divisor
        )


def is_out_of_memory_error(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception in its context chain, reports a failed allocation.

    The chain matters because a failed allocation during CUDA graph capture causes a second error.
    """
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    message = str(error).lower() if isinstance(error, RuntimeError) else ""
    if any(fragment in message for fragment in _OUT_OF_MEMORY_MESSAGES):
        return True
    return is_out_of_memory_error(error.__context__)
