"""A backbone's weights in one layout, independent of the library that loaded them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sprompts.backbones.tokenizer import Tokenizer

type Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]

QUICK_GELU_COEFFICIENT = 1.702


class UnsupportedBackboneError(ValueError):
    """A model cannot be expressed in this layout. The message is a clause that names the cause."""


class Affine(NamedTuple):
    """The weight and bias of a linear layer, a convolution or a layer norm."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def from_layer(cls, layer: Any) -> "Affine":
        """Return the weight and bias of a torch `layer`, with a zero bias if it has none."""
        bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
        return cls(layer.weight, bias)

    def scale_outputs(self, factor: Tensor | float) -> "Affine":
        """Return the linear layer whose outputs are multiplied by `factor`, a scalar or [outputs]."""
        row_factors = torch.as_tensor(factor, device=self.bias.device)[..., None]
        return Affine(self.weight * row_factors, self.bias * factor)


class BlockWeights(NamedTuple):
    """The layers of one transformer block. `VisionWeights.compute_digest` depends on their order."""

    attention_norm: Affine
    qkv: Affine
    attention_output: Affine
    mlp_norm: Affine
    mlp_up: Affine
    mlp_down: Affine

    def fold_scales(self, head_count: int, activation: Activation) -> "BlockWeights":
        """Return copies that include the attention scale and QuickGELU's coefficient."""
        width = len(self.attention_output.bias)
        qkv_factors = torch.ones(3 * width, device=self.qkv.weight.device)
        qkv_factors[:width] = (width // head_count) ** -0.5
        folded = self._replace(qkv=self.qkv.scale_outputs(qkv_factors))
        if activation != "quick_gelu":
            return folded
        # x * sigmoid(1.702 x) equals silu(1.702 x) / 1.702, which is one kernel instead of three.
        return folded._replace(
            mlp_up=self.mlp_up.scale_outputs(QUICK_GELU_COEFFICIENT),
            mlp_down=Affine(self.mlp_down.weight / QUICK_GELU_COEFFICIENT, self.mlp_down.bias),
        )


@dataclass(frozen=True)
class TowerWeights:
    """A stack of transformer blocks and the layer norm that follows it."""

    blocks: list[BlockWeights]
    final_norm: Affine
    head_count: int
    eps: float
    """The epsilon of every layer norm."""
    activation: Activation
    has_folded_scales: bool = False
    """Whether `blocks` are results of `BlockWeights.fold_scales`, which a tower uses without copying."""

    def fold_scales(self) -> "TowerWeights":
        """Return the same tower with `has_folded_scales`."""
        blocks = [block.fold_scales(self.head_count, self.activation) for block in self.blocks]
        return replace(self, blocks=blocks, has_folded_scales=True)


@dataclass(frozen=True)
class AttentionPoolWeights:
    """One attention layer with a single learned query, and a residual MLP."""

    query: Tensor  # [width], after the query projection
    key_value: Affine
    output: Affine
    mlp_norm: Affine
    mlp_up: Affine
    mlp_down: Affine
    activation: Activation


@dataclass(frozen=True)
class Preprocessing:
    """The input preprocessing that the backbone was trained with."""

    resolution: int
    """The width and height of the input, in pixels."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    """The fraction of an image's shorter side that the center crop keeps."""


@dataclass(frozen=True)
class VisionWeights:
    """The weights of the image tower."""

    tower: TowerWeights
    patch_embedding: Affine  # weight: [width, 3, patch size, patch size]
    prefix_tokens: Tensor  # [class and register tokens, width], including their position embeddings
    position_embeddings: Tensor  # [patches, width]
    input_norm: Affine | None
    preprocessing: Preprocessing
    attention_pool: AttentionPoolWeights | None = None
    """None if the class token is the output."""

    def compute_digest(self) -> str:
        """Return the SHA-256 that identifies these weights. Registries and exports store it."""
        digest = hashlib.sha256()
        for tensor in self._iterate_hashed_tensors():
            digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()

    def _iterate_hashed_tensors(self) -> Iterator[Tensor]:
        yield from self.patch_embedding
        yield self.prefix_tokens
        yield self.position_embeddings
        yield from self.tower.final_norm
        for block in self.tower.blocks:
            for layer in block:
                yield from layer
        if pool := self.attention_pool:
            yield pool.query
            for layer in (pool.key_value, pool.output, pool.mlp_norm, pool.mlp_up, pool.mlp_down):
                yield from layer


@dataclass(frozen=True)
class TextWeights:
    """The weights of the text tower, and both projections into the joint embedding space."""

    tower: TowerWeights
    token_embeddings: Tensor  # [vocabulary, width]
    position_embeddings: Tensor  # [context length, width]
    text_projection: Affine  # weight: [joint width, width]
    image_projection: Tensor  # [image tower width, joint width]
    logit_scale: float
    tokenize: Tokenizer
    is_causal: bool
    """Whether the output is that of the end token under a causal mask (CLIP), or of the last one (SigLIP)."""
