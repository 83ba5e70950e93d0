"""Turns image files into the backbone's input, for training and for serving."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from sprompts.data.loaded_image import LoadedImage, load_image
from sprompts.inference.device_pixel_check import check_device_decoding, check_device_resizing
from sprompts.inference.pixel_stackers import DeviceStacker, stack_on_host

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_FAILURES = 3
"""After this many failed batches in a row, the host takes over for the life of the loader."""


class PixelLoader:
    """Loads images one at a time on any thread, and resizes them in batches.

    Args:
        device: Where the batches are needed. A CUDA device resizes, and decodes standard JPEGs, if it passes
            the checks of `device_pixel_check`.
        stacker: Replaces the `DeviceStacker` that only a CUDA device gets.
    """

    def __init__(self, device: torch.device, stacker: DeviceStacker | None = None) -> None:
        self._device = device
        if stacker is None and device.type == "cuda":
            stacker = DeviceStacker(device)
        self._stacker = stacker if stacker and check_device_resizing(stacker) else None
        self.decodes_on_device = self._stacker is not None and check_device_decoding(self._stacker)
        self._failure_count = 0

    @property
    def resizes_on_device(self) -> bool:
        return self._stacker is not None

    def load_image(self, data: bytes, resolutions: Sequence[int]) -> LoadedImage:
        """Validate and load the image file `data`, which will probably be needed at one of `resolutions`.

        Raises:
            InvalidImageError: `data` is empty, is damaged, has an unsupported format or exceeds a limit.
        """
        return load_image(data, max(resolutions), self.decodes_on_device)

    def get_load_function(self, resolutions: Sequence[int]) -> Callable[[bytes], LoadedImage]:
        """Return `load_image` for `resolutions` as a picklable function that imports no torch."""
        return partial(load_image, target_size=max(resolutions), defer_jpeg=self.decodes_on_device)

    def stack_pixels(self, images: Sequence[LoadedImage], resolution: int) -> Tensor:
        """Return one or more `images` as uint8 [images, resolution, resolution, 3] on the device.

        The whole frame is resized. An image that was downscaled for a lower resolution is decoded again.
        """
        images = [
            image if image.supports_resolution(resolution) else self.load_image(image.data, [resolution])
            for image in images
        ]
        if stacker := self._stacker:
            try:
                pixels = stacker.stack_pixels(images, resolution)
            except Exception as error:  # If it left the device unusable, the copy below raises it again.
                self._record_failure(error)
            else:
                self._failure_count = 0
                return pixels
        return stack_on_host(images, resolution).to(self._device)

    def _record_failure(self, error: Exception) -> None:
        self._failure_count += 1
        if self._failure_count < MAX_CONSECUTIVE_FAILURES:
            logger.warning(
                "Preprocessing failed on %s; using the host for this batch: %r", self._device, error
            )
            return
        logger.warning("Preprocessing failed on %s; using the host from now on: %r", self._device, error)
        self.decodes_on_device = False
        self._stacker = None
