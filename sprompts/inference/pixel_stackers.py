"""The per-batch step of preprocessing, on the host and on a device."""

from collections.abc import Sequence
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from sprompts.data.images import decode_pixels
from sprompts.data.loaded_image import LoadedImage
from sprompts.hardware.resize import downscale_by_averaging, resize_on_device, resize_on_host
from sprompts.hardware.upload import upload_pixels

MAX_CHUNK_PIXELS = 2**25
"""Bounds the source pixels that a device processes at once. In floating point, they take 400 MB."""

_CPU = torch.device("cpu")


def stack_on_host(images: Sequence[LoadedImage], resolution: int) -> Tensor:
    """Return `images` as uint8 [images, resolution, resolution, 3] on the CPU."""
    arrays = [
        decode_pixels(image.data, image.target_size)[0] if image.pixels is None else image.pixels
        for image in images
    ]
    scales = [image.get_remaining_scale(resolution) for image in images]
    groups = _group_indices([(array.shape, scale) for array, scale in zip(arrays, scales, strict=True)])
    batches = [
        resize_on_host(upload_pixels([arrays[index] for index in group], _CPU), resolution, scales[group[0]])
        for group in groups
    ]
    return _merge_groups(groups, batches)


class DeviceStacker:
    """Decodes the deferred JPEGs with torchcodec, which uses nvJPEG on CUDA, and resizes on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # An image is stacked a second time if its session's resolution is not the routing resolution.
        self._decoded_planes: WeakKeyDictionary[LoadedImage, Tensor] = WeakKeyDictionary()

    def stack_pixels(self, images: Sequence[LoadedImage], resolution: int) -> Tensor:
        """Return `images` as uint8 [images, resolution, resolution, 3] on the device."""
        deferred = [image for image in images if image.pixels is None and image not in self._decoded_planes]
        for chunk in _split_by_pixel_count(deferred):
            self._decode_jpegs(chunk)
        sources = [
            self._decoded_planes[image].permute(1, 2, 0) if image.pixels is None else image.pixels
            for image in images
        ]
        scales = [image.get_remaining_scale(resolution) for image in images]
        keys = [(type(source), source.shape, scale) for source, scale in zip(sources, scales, strict=True)]
        groups = []
        for group in _group_indices(keys):
            height, width, _ = sources[group[0]].shape
            chunk_size = max(1, MAX_CHUNK_PIXELS // (height * max(width, resolution)))
            groups += [group[start : start + chunk_size] for start in range(0, len(group), chunk_size)]
        batches = [
            resize_on_device(self._stack([sources[index] for index in group]), resolution, scales[group[0]])
            for group in groups
        ]
        return _merge_groups(groups, batches)

    def _decode_jpegs(self, images: Sequence[LoadedImage]) -> None:
        from torchcodec.decoders import decode_jpeg  # It is slow to import, and a CPU never needs it.

        # For read-only `bytes`, torchcodec would change the warning filters, which is not thread-safe.
        files = [torch.frombuffer(bytearray(image.data), dtype=torch.uint8) for image in images]
        decoded = decode_jpeg(files, mode="RGB", device=self._device)  # [3, height, width] each
        for group in _group_indices([(image.width, image.height, image.jpeg_scale) for image in images]):
            planes = torch.stack([decoded[index] for index in group])
            # Stored sessions were trained on the host decoder's downscaling, so the device repeats it.
            planes = downscale_by_averaging(planes, images[group[0]].jpeg_scale)
            self._decoded_planes.update(zip([images[index] for index in group], planes, strict=True))

    def _stack(self, sources: Sequence[Tensor | np.ndarray]) -> Tensor:
        if isinstance(sources[0], Tensor):
            return torch.stack(cast(list[Tensor], sources))
        return upload_pixels(cast(list[np.ndarray], sources), self._device)


def _split_by_pixel_count(images: Sequence[LoadedImage]) -> list[list[LoadedImage]]:
    chunks: list[list[LoadedImage]] = []
    pixel_count = 0
    for image in images:
        pixel_count += image.width * image.height
        if not chunks or pixel_count > MAX_CHUNK_PIXELS:
            chunks.append([])
            pixel_count = image.width * image.height
        chunks[-1].append(image)
    return chunks


def _group_indices(keys: Sequence[object]) -> list[list[int]]:
    """Return the indices of each distinct value in `keys`."""
    groups: dict[object, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _merge_groups(groups: Sequence[Sequence[int]], batches: Sequence[Tensor]) -> Tensor:
    """Return the rows of `batches` in the order of their indices in `groups`."""
    if len(batches) == 1:
        return batches[0]
    rows: dict[int, Tensor] = {}
    for group, batch in zip(groups, batches, strict=True):
        rows.update(zip(group, batch, strict=True))
    return torch.stack([rows[index] for index in range(len(rows))])
