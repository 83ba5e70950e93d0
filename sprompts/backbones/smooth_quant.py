"""Prepares weights for int8 with SmoothQuant (Xiao et al. 2023).

A few output channels of each layer norm are much larger than the others, and would take up a token's int8
range. Dividing those channels in the norm and multiplying them in the next layer computes the same function
with a third of the rounding error.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.transformer import TransformerBlock
from sprompts.backbones.vit import Vit
from sprompts.backbones.weights import Affine, VisionWeights
from sprompts.hardware.device import CPU_FP32

CALIBRATION_IMAGE_COUNT = 4
CALIBRATION_GRID_SIZE = 7
_NOISE_OCTAVES = ((2, "bicubic"), (5, "nearest"), (14, "bicubic"), (40, "bicubic"))
"""The grid size and the interpolation mode of each noise component of a calibration image."""


def smooth_weights(weights: VisionWeights) -> VisionWeights:
    """Return equivalent weights whose layer norms have no outlier channels."""
    return _apply_smoothing_factors(weights, _compute_smoothing_factors(weights))


def _compute_smoothing_factors(weights: VisionWeights) -> Tensor:
    """Return the divisors of each block's attention norm and MLP norm, [blocks, 2, width]."""
    vit = Vit(weights, CPU_FP32)
    resolution = vit.patch_size * min(vit.grid_size, CALIBRATION_GRID_SIZE)
    x = vit.embed_pixels(_generate_calibration_images(resolution))
    factors = []
    for block, original in zip(vit.blocks, weights.tower.blocks, strict=True):
        assert isinstance(block, TransformerBlock)
        factors.append(_compute_channel_factors(block.attention_norm(x), original.qkv))
        x = block.apply_attention(x)
        factors.append(_compute_channel_factors(block.mlp_norm(x), original.mlp_up))
        x = block.apply_mlp(x)
    return torch.stack(factors).unflatten(0, (-1, 2))


def _apply_smoothing_factors(weights: VisionWeights, factors: Tensor) -> VisionWeights:
    """Return `weights`, smoothed with the `factors` of `_compute_smoothing_factors`."""
    smoothed_blocks = []
    for block, (attention_factors, mlp_factors) in zip(weights.tower.blocks, factors, strict=True):
        attention_norm, qkv = _rescale_channels(block.attention_norm, block.qkv, attention_factors)
        mlp_norm, mlp_up = _rescale_channels(block.mlp_norm, block.mlp_up, mlp_factors)
        smoothed_blocks.append(
            block._replace(attention_norm=attention_norm, qkv=qkv, mlp_norm=mlp_norm, mlp_up=mlp_up)
        )
    return replace(weights, tower=replace(weights.tower, blocks=smoothed_blocks))


def _compute_channel_factors(norm_output: Tensor, linear: Affine) -> Tensor:
    """Return the factors that split each channel's magnitude evenly between a norm and `linear` after it."""
    activation_maxima = norm_output.abs().amax((0, 1)).clamp_min(1e-3)
    weight_maxima = linear.weight.abs().amax(0).clamp_min(1e-5)
    return (activation_maxima / weight_maxima).sqrt()


def _rescale_channels(norm: Affine, linear: Affine, factors: Tensor) -> tuple[Affine, Affine]:
    return Affine(norm.weight / factors, norm.bias / factors), Affine(linear.weight * factors, linear.bias)


def _generate_calibration_images(resolution: int) -> Tensor:
    """Return multi-scale noise. The outlier channels depend on the weights, so no photograph is needed."""
    generator = torch.Generator().manual_seed(0)
    octaves = []
    for grid_size, mode in _NOISE_OCTAVES:
        noise = torch.randn(CALIBRATION_IMAGE_COUNT, 3, grid_size, grid_size, generator=generator)
        octaves.append(F.interpolate(noise, size=(resolution, resolution), mode=mode))
    return (128 + 35 * torch.stack(octaves).sum(0)).clamp(0, 255).permute(0, 2, 3, 1)
