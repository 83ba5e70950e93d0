"""Frozen linear layers, each with the fastest matrix multiplication for one device and precision.

No weight is trained, so the backward pass is one more multiplication, by the transposed weight.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_PACKING_ROW_COUNT = 256
"""The number of input rows for which oneDNN optimizes the layout of a packed weight."""
_ROUNDING_OFFSET = 2.0**23
"""Adding this to a float32 from 0 to 255 rounds it, and leaves the integer in the low byte of the sum."""


class FrozenLinear(nn.Module):
    """Computes `x @ weight.T + bias` with torch's own kernel, which is the fastest on a GPU.

    Args:
        weight: [outputs, inputs].
        bias: [outputs], or None.
        follows_activation: The input comes from a GELU or SiLU, so it is never far below zero, and the
            layer may overwrite it.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, *, follows_activation: bool = False) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.follows_activation = follows_activation

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class PackedLinear(FrozenLinear):
    """Multiplies through oneDNN, with a copy of the weight that is packed on first use.

    With AVX-512 on AMD, it is twice as fast as torch's fp32 kernel; with AVX2 alone, it is a sixth slower.
    Packed weights cannot be traced, so `torch.compile` and `torch.export` use the floating-point weight.
    """

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().forward(x)
        return _PackedLinearFunction.apply(x, self) if x.requires_grad else self.multiply_packed(x)

    @cached_property
    def transposed(self) -> "PackedLinear":
        """The layer that maps an output gradient to an input gradient."""
        return type(self)(self.weight.T, None)

    @cached_property
    def _packed_weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), _PACKING_ROW_COUNT)

    def multiply_packed(self, x: Tensor) -> Tensor:
        """Return the layer's output without recording it for autograd."""
        return torch.ops.mkldnn._linear_pointwise(x, self._packed_weight, self.bias, "none", [], "")


class Int8Linear(PackedLinear):
    """Multiplies in int8. Each token has its own scale, so no image affects another in its batch."""

    @cached_property
    def _quantized_weight(self) -> tuple[Tensor, Tensor, Tensor]:
        """The packed int8 weight, with the scale and the zero point of each output."""
        scales = self._compute_weight_scales().clamp_min(1e-20)
        integers = (self.weight / scales[:, None]).round_().to(torch.int8).contiguous()
        packed = torch.ops.onednn.qlinear_prepack(integers, [_PACKING_ROW_COUNT, integers.shape[1]])
        return packed, scales, torch.zeros(len(scales), dtype=torch.int64)

    @property
    def _zero_point(self) -> int:
        return 16 if self.follows_activation else 128

    @cached_property
    def _input_offsets(self) -> Tensor:
        """One equal offset per input, because `addcmul` is not vectorized for a scalar."""
        return self.weight.new_full(self.weight.shape[1:], _ROUNDING_OFFSET + self._zero_point)

    def _compute_weight_scales(self) -> Tensor:
        return _compute_row_magnitudes(self.weight) / 127

    def multiply_packed(self, x: Tensor) -> Tensor:
        zero_point = self._zero_point
        positive_scales = x.amax(-1, keepdim=True).div_(255 - zero_point)
        negative_scales = x.amin(-1, keepdim=True).div_(-zero_point)
        scales = torch.maximum(positive_scales, negative_scales).clamp_min_(1e-20)
        in_place = self.follows_activation and not x.requires_grad
        rounded = torch.addcmul(self._input_offsets, x, scales.reciprocal(), out=x if in_place else None)
        # The cast from int32 keeps the low byte and is vectorized; one from float32 is not.
        integers = rounded.view(torch.int32).to(torch.uint8)
        output = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, zero_point, *self._quantized_weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        bias = self.bias
        return output.mul_(scales) if bias is None else torch.addcmul(bias, output, scales, out=output)


class PairedInt8Linear(Int8Linear):
    """An `Int8Linear` for CPUs without VNNI, where oneDNN adds the products of adjacent weights in 16 bits.

    The scales limit the sum of each pair of rounded weights to 128, which an input of 255 cannot overflow.
    """

    def _compute_weight_scales(self) -> Tensor:
        pair_sums = self.weight[:, :-1:2] + self.weight[:, 1::2]
        return torch.maximum(super()._compute_weight_scales(), _compute_row_magnitudes(pair_sums) / 127)


def _compute_row_magnitudes(matrix: Tensor) -> Tensor:
    """Return the largest absolute value in each row, without a copy of `matrix`."""
    return torch.maximum(matrix.amax(1), -matrix.amin(1))


class _PackedLinearFunction(torch.autograd.Function):
    """Differentiates a `PackedLinear` with respect to its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: PackedLinear) -> Tensor:
        ctx.layer = layer
        return layer.multiply_packed(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed.multiply_packed(gradient.contiguous()), None
