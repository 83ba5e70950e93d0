"""The library's encoder under `torch.compile`, with batched nvJPEG and resizing on the GPU."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import batched

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.data.decode_pool import DecodePool
from sprompts.data.images import decode_pixels
from sprompts.evaluation.speed.library_encoder import LibraryEncoder

JPEG_SIGNATURE = b"\xff\xd8\xff"
MAX_DECODED_PIXELS = 2**28
"""Frames are resized in groups of at most this many pixels, which bounds their floating-point copy."""


class CompiledEncoder:
    """Encodes files in padded batches, while `decode_thread_count` threads decode the next batches.

    Args:
        encoder: On the device, in the dtype to compute in. The first call compiles it.
        compile_module: `torch.compile`, or a variant of it.
    """

    def __init__(
        self,
        encoder: LibraryEncoder,
        batch_size: int,
        decode_thread_count: int,
        compile_module: Callable[..., Callable[[Tensor], Tensor]] = torch.compile,
    ) -> None:
        self._device = encoder.device
        self._is_cuda = self._device.type == "cuda"
        self._resolution = encoder.resolution
        self._batch_size = batch_size
        self._dtype = torch.float16 if self._is_cuda else torch.float32
        self._encode_pixels = compile_module(encoder, dynamic=False)
        self._decode_pool = DecodePool(decode_thread_count)

    @torch.inference_mode()
    def __call__(self, files: Sequence[bytes]) -> Tensor:
        outputs = []
        for planes in self._decode_pool.map_bounded(self._decode_batch, batched(files, self._batch_size)):
            if self._is_cuda:
                planes.record_stream(torch.cuda.current_stream(self._device))
            outputs.append(self._encode_pixels(planes.permute(0, 2, 3, 1)))
        return torch.cat(outputs)[: len(files)].float().cpu()

    def _decode_batch(self, files: Sequence[bytes]) -> Tensor:
        """Return [batch size, 3, resolution, resolution], whose rows after those of `files` are zero."""
        stream = torch.cuda.Stream(self._device) if self._is_cuda else None
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            frames = self._decode_frames(files)
            indices_by_shape = defaultdict(list)
            for index, frame in enumerate(frames):
                indices_by_shape[frame.shape].append(index)
            shape = (self._batch_size, 3, self._resolution, self._resolution)
            planes = torch.zeros(shape, dtype=self._dtype, device=self._device)
            for (_, height, width), indices in indices_by_shape.items():
                for group in batched(indices, max(1, MAX_DECODED_PIXELS // (height * width))):
                    stacked = torch.stack([frames[index] for index in group]).to(self._dtype)
                    resized = F.interpolate(stacked, self._resolution, mode="bicubic", antialias=True)
                    planes[list(group)] = resized.clamp_(0, 255)
        if stream is not None:
            stream.synchronize()
        return planes

    def _decode_frames(self, files: Sequence[bytes]) -> list[Tensor]:
        """Return uint8 [3, height, width] on the device for each file. Only JPEG is decoded there."""
        from torchcodec.decoders import decode_jpeg

        jpegs = [file for file in files if file.startswith(JPEG_SIGNATURE)]
        jpeg_frames = iter(decode_jpeg(jpegs, device=self._device) if jpegs else [])
        return [
            next(jpeg_frames) if file.startswith(JPEG_SIGNATURE) else self._decode_on_host(file)
            for file in files
        ]

    def _decode_on_host(self, file: bytes) -> Tensor:
        pixels, _ = decode_pixels(file, self._resolution)
        return torch.tensor(pixels, device=self._device).permute(2, 0, 1)
