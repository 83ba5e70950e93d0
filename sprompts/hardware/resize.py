"""Resizes batches of images with the result of Pillow's bicubic filter, up to rounding."""

import torch
from torch import Tensor
from torch.nn import functional


def resize_on_host(pixels: Tensor, resolution: int, block_size: int = 1) -> Tensor:
    """Resize uint8 [images, height, width, 3] on the CPU to [images, resolution, resolution, 3].

    Squares of `block_size` pixels, a power of 2, are averaged first.
    """
    # For uint8 with the channels last, torch has a SIMD version of Pillow's fixed-point algorithm.
    planes = pixels.permute(0, 3, 1, 2)
    for _ in range(block_size.bit_length() - 1):
        # Halving rounds up. Inverting the values for one axis cancels that bias.
        planes = _halve_axis(_halve_axis(planes, 2).bitwise_not_(), 3).bitwise_not_()
    return _interpolate(planes, resolution, resolution).permute(0, 2, 3, 1).contiguous()


def resize_on_device(pixels: Tensor, resolution: int, block_size: int = 1) -> Tensor:
    """Like `resize_on_host`, but in floating point, since CUDA has no kernel for uint8."""
    planes = downscale_by_averaging(pixels.permute(0, 3, 1, 2), block_size)
    planes = planes.to(torch.float32, memory_format=torch.contiguous_format)
    # Pillow rounds and clips after each axis. Clipping only once differs by many levels at sharp edges.
    planes = _round_to_levels(_interpolate(planes, planes.shape[2], resolution))
    planes = _round_to_levels(_interpolate(planes, resolution, resolution))
    return planes.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


def downscale_by_averaging(planes: Tensor, scale: int) -> Tensor:
    """Average blocks of `scale` x `scale` pixels of uint8 [images, 3, height, width], as libjpeg does."""
    if scale == 1:
        return planes
    return _round_to_levels(functional.avg_pool2d(planes.float(), scale, ceil_mode=True)).to(torch.uint8)


def _halve_axis(planes: Tensor, axis: int) -> Tensor:
    """Average pairs of uint8 values along `axis`, several times as fast as a CPU's `avg_pool2d`."""
    if planes.shape[axis] % 2:
        planes = torch.cat([planes, planes.narrow(axis, -1, 1)], axis)
    shape = list(planes.shape)
    shape[axis] //= 2
    return functional.interpolate(planes, shape[2:], mode="bilinear")


def _interpolate(planes: Tensor, height: int, width: int) -> Tensor:
    return functional.interpolate(planes, (height, width), mode="bicubic", antialias=True)


def _round_to_levels(values: Tensor) -> Tensor:
    return values.add_(0.5).floor_().clamp_(0, 255)
