"""Releases the OpenMP worker threads of a Python thread that has finished computing.

Every Python thread that calls torch gets its own permanent pool of workers. When the workers outnumber the
cores, GNU OpenMP puts them to sleep after each operation, even if the other pools are idle. That doubles the
latency of a single image, whereas restarting a pool takes microseconds.

The workers are also released before a fork: the child would otherwise wait for them forever.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_OMP_PAUSE_SOFT = 1
HAS_OPENMP = sys.platform == "linux" and torch.backends.openmp.is_available()
# torch loads its OpenMP runtime into the global symbol namespace.
_omp_pause_resource_all = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None) if HAS_OPENMP else None


@contextmanager
def release_openmp_threads() -> Iterator[None]:
    """Release the calling thread's OpenMP workers when the block or the decorated function exits."""
    try:
        yield
    finally:
        release_thread_pool()


def release_thread_pool() -> None:
    """Release the calling thread's OpenMP workers now."""
    if _omp_pause_resource_all:
        _omp_pause_resource_all(_OMP_PAUSE_SOFT)


def disable_openmp_in_thread() -> None:
    """Make torch compute on the calling thread alone. `torch.set_num_threads` would affect later threads."""
    if not HAS_OPENMP:
        return
    torch.get_num_threads()  # A thread's first call applies the process-wide count.
    libraries = ctypes.CDLL(torch._C.__file__)
    libraries.omp_set_num_threads(1)
    if torch.backends.mkl.is_available():
        libraries.MKL_Set_Num_Threads_Local(1)


os.register_at_fork(before=release_thread_pool)
