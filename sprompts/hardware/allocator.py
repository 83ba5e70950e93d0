"""Configures glibc's allocator to keep freed memory in the process.

By default glibc returns each large activation to the operating system, so the next activation causes page
faults again. On a virtual machine, those faults can cost as much time as the arithmetic.
"""

import ctypes
import platform

# Parameter numbers of mallopt(3), from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

_MEBIBYTE = 2**20


def retain_freed_memory() -> None:
    """Make the allocator keep up to 256 MiB of freed memory for reuse. Does nothing without glibc."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MEBIBYTE)
    libc.mallopt(_M_TRIM_THRESHOLD, 256 * _MEBIBYTE)
    libc.mallopt(_M_TOP_PAD, 64 * _MEBIBYTE)
