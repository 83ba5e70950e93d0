"""Decides when decoding images on a thread pool is faster than decoding them in sequence."""

from collections.abc import Sequence

# Decoding a smaller image is mostly Python code, which more threads only slow down.
MIN_PARALLEL_IMAGE_BYTES = 8 << 10


def should_decode_in_parallel(byte_counts: Sequence[int]) -> bool:
    """Return whether there are several images whose mean encoded size exceeds `MIN_PARALLEL_IMAGE_BYTES`."""
    return len(byte_counts) > 1 and sum(byte_counts) > MIN_PARALLEL_IMAGE_BYTES * len(byte_counts)
