"""Splits a batch of images into chunks that fit the CPU cache, and runs them on one core each.

Threads that share every operation wait for one another dozens of times in a transformer block, so a core
that also decodes or polls Kafka stalls all of them. Chunks on separate cores wait once.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import torch

from sprompts.hardware.openmp import HAS_OPENMP, disable_openmp_in_thread, release_thread_pool

MAX_CHUNK_BYTES = 24 * 2**20
"""A larger activation leaves the CPU cache, and above 32 MiB, glibc maps new pages for every allocation."""
MIN_CONCURRENT_BYTES = 768 * 2**10
"""Times the thread count, the smallest activation of one core. With less, the cores wait for the GIL."""
MAX_IMBALANCE = 1.1
"""The largest ratio of one core's image count to the mean."""

_thread_state = threading.local()


class ChunkPlan(NamedTuple):
    """The chunks of a batch."""

    chunks: list[slice]
    is_concurrent: bool
    """Whether each chunk runs on one thread, instead of one chunk at a time on all threads."""


def plan_chunks(image_count: int, bytes_per_image: int, thread_count: int) -> ChunkPlan:
    """Return the chunks for a batch whose largest activation has `bytes_per_image`."""
    mean_per_thread = image_count / thread_count
    is_concurrent = (
        thread_count > 1
        and math.ceil(mean_per_thread) <= MAX_IMBALANCE * mean_per_thread
        and mean_per_thread * bytes_per_image >= MIN_CONCURRENT_BYTES * thread_count
    )
    max_chunk_size = max(1, MAX_CHUNK_BYTES // bytes_per_image)
    group_count = thread_count if is_concurrent else 1
    chunks = [
        chunk
        for group in _split_evenly(slice(0, image_count), group_count)
        for chunk in _split_evenly(group, math.ceil((group.stop - group.start) / max_chunk_size))
    ]
    return ChunkPlan(chunks, is_concurrent)


def get_chunk_thread_count(needs_gradient: bool) -> int:
    """Return the `thread_count` for `plan_chunks`. Autograd cannot record concurrent writes to a tensor."""
    return torch.get_num_threads() if HAS_OPENMP and not needs_gradient else 1


def run_chunks(run_chunk: Callable[[slice], None], plan: ChunkPlan) -> None:
    """Call `run_chunk` for each chunk of `plan`, in the caller's inference mode, and wait for all calls."""
    if not plan.is_concurrent:
        for chunk in plan.chunks:
            run_chunk(chunk)
        return
    is_inference_mode = torch.is_inference_mode_enabled()

    def run_without_autograd(chunk: slice) -> None:
        with torch.inference_mode(is_inference_mode), torch.no_grad():
            run_chunk(chunk)

    release_thread_pool()  # The caller's idle OpenMP workers would spin on the same cores.
    list(_get_executor().map(run_without_autograd, plan.chunks))


def _split_evenly(indices: slice, part_count: int) -> Sequence[slice]:
    length = indices.stop - indices.start
    bounds = [indices.start + length * index // max(1, part_count) for index in range(part_count + 1)]
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def _get_executor() -> ThreadPoolExecutor:
    """Return the calling thread's own executor, so that predictions never queue behind training."""
    # A fork copies an executor without its threads.
    key = (os.getpid(), torch.get_num_threads())
    if getattr(_thread_state, "key", None) != key:
        _thread_state.executor = ThreadPoolExecutor(
            torch.get_num_threads(), thread_name_prefix="chunk", initializer=disable_openmp_in_thread
        )
        _thread_state.key = key
    return _thread_state.executor
