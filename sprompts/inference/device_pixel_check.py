"""Decides at start which steps of preprocessing a device takes over, by comparing it with the host."""

import io
import logging
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from sprompts.data.decode_pool import DEFAULT_THREAD_COUNT
from sprompts.data.loaded_image import LoadedImage, load_image
from sprompts.inference.pixel_stackers import DeviceStacker, stack_on_host

logger = logging.getLogger(__name__)

MAX_RESIZING_ERRORS = (0.1, 2)
MAX_DECODING_ERRORS = (1.5, 24)
"""The mean and the largest difference in levels. Decoders differ in rounding and in chroma upsampling."""
_RESOLUTION = 192
_TIMED_IMAGE_COUNT = 32


def check_device_resizing(stacker: DeviceStacker) -> bool:
    """Return whether `stacker` enlarges and reduces images as the host does."""

    def find_fault() -> str | None:
        files = [_encode_test_image(32, 32), _encode_test_image(331, 275)]
        images = [load_image(file, _RESOLUTION) for file in files]
        return _find_mismatch(stacker, images, MAX_RESIZING_ERRORS)

    return _run_check("resized", find_fault)


def check_device_decoding(stacker: DeviceStacker) -> bool:
    """Return whether `stacker` decodes JPEGs as the host does, and faster than the host's threads."""

    def find_fault() -> str | None:
        photo = _encode_test_image(640, 480)
        files = [
            photo,
            _encode_test_image(331, 275),
            _encode_test_image(331, 275, subsampling="4:2:2"),
            _encode_test_image(331, 275, subsampling="4:4:4"),
            _encode_test_image(331, 275, mode="L"),
        ]
        images = [load_image(file, _RESOLUTION, defer_jpeg=True) for file in files]
        if mismatch := _find_mismatch(stacker, images, MAX_DECODING_ERRORS):
            return mismatch
        # Without a hardware engine, nvJPEG decodes the Huffman codes on the calling thread alone.
        return None if is_faster_than_host(stacker, photo) else "the host's threads are faster"

    return _run_check("decoded", find_fault)


def is_faster_than_host(stacker: DeviceStacker, jpeg: bytes) -> bool:
    """Return whether `stacker` has a higher throughput on copies of `jpeg` than the decoding threads."""
    image = load_image(jpeg, _RESOLUTION, defer_jpeg=True)

    def decode_on_device() -> None:
        copies = [replace(image) for _ in range(_TIMED_IMAGE_COUNT)]
        stacker.stack_pixels(copies, _RESOLUTION)[0, 0, 0].cpu()  # The copy waits for the device.

    device_seconds = _measure_seconds(decode_on_device) / _TIMED_IMAGE_COUNT
    host_seconds = _measure_seconds(lambda: load_image(jpeg, _RESOLUTION)) / DEFAULT_THREAD_COUNT
    return device_seconds < host_seconds


def _run_check(action: str, find_fault: Callable[[], str | None]) -> bool:
    try:
        fault = find_fault()
    except Exception as error:  # No failure of an optional path may prevent serving.
        fault = repr(error)
    if fault:
        logger.info("Images are %s on the host, not on the device: %s.", action, fault)
    return fault is None


def _find_mismatch(
    stacker: DeviceStacker, images: Sequence[LoadedImage], max_errors: tuple[float, int]
) -> str | None:
    actual = stacker.stack_pixels(images, _RESOLUTION).cpu()
    errors = (actual.float() - stack_on_host(images, _RESOLUTION)).abs().flatten(1)  # [images, values]
    mean_error = errors.mean(1).max().item()
    largest_error = errors.max().item()
    if mean_error <= max_errors[0] and largest_error <= max_errors[1]:
        return None
    return f"the results differ by {mean_error:.2f} levels on average, and by up to {largest_error:.0f}"


def _measure_seconds(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, number=1, repeat=3))


def _encode_test_image(width: int, height: int, mode: str = "RGB", subsampling: str = "4:2:0") -> bytes:
    """Return a JPEG with smooth colors and fine detail in its brightness, like a photo."""
    generator = np.random.default_rng(0)
    colors = Image.fromarray(generator.integers(48, 208, (6, 8, 3), dtype=np.uint8)).resize((width, height))
    detail = generator.integers(-16, 16, (height, width, 1))
    image = Image.fromarray((np.asarray(colors) + detail).clip(0, 255).astype(np.uint8))
    stream = io.BytesIO()
    image.convert(mode).save(stream, "JPEG", quality=85, subsampling=subsampling if mode == "RGB" else 0)
    return stream.getvalue()
