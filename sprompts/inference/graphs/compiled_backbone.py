"""A view of a backbone whose blocks run compiled. No session or revision is part of what is compiled."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from sprompts.backbones.loading import Backbone
from sprompts.backbones.transformer import TransformerBlock
from sprompts.inference.graphs.block_compiler import BlockKernels

MAX_RELATIVE_ERRORS = {torch.float32: 1e-3, torch.bfloat16: 2e-2}
"""Of a block's output, averaged over the tokens. Fused kernels round less often than eager ones."""


class CompiledBlock(nn.Module):
    """Runs `block` with `kernels`, and compares them with `block` on the first input of each shape."""

    def __init__(self, block: TransformerBlock, kernels: BlockKernels) -> None:
        super().__init__()
        self._block = block
        self._kernels = kernels
        self._checked_shapes: set[tuple[torch.Size, torch.Size | None]] = set()

    def forward(
        self, x: Tensor, prompt: Tensor | None = None, output_token_count: int | None = None
    ) -> Tensor:
        """See `TransformerBlock.forward`. Raises `ArithmeticError` if the comparison fails."""
        if output_token_count is not None:  # Little is left to fuse.
            return self._block(x, prompt, output_token_count)
        x = x.contiguous()
        if prompt is None:
            output = self._kernels.without_prompt(self._block, x, None)
        else:
            prompt = prompt.to(x.dtype).expand(-1, len(x), -1, -1, -1).contiguous()
            output = self._kernels.with_prompt(self._block, x, prompt)
        shapes = (x.shape, None if prompt is None else prompt.shape)
        if shapes not in self._checked_shapes:
            expected = self._block(x, prompt).float()
            error = float(((output - expected).norm(dim=-1) / expected.norm(dim=-1)).mean())
            if not error <= MAX_RELATIVE_ERRORS[x.dtype]:
                raise ArithmeticError(f"a compiled block has a relative error of {error:.2g}")
            self._checked_shapes.add(shapes)
        return output


def list_first_blocks(backbone: Backbone) -> list[TransformerBlock]:
    """Return the first block of each ViT of `backbone`, which has the shapes of all its other blocks."""
    backbones = filter(None, (backbone, backbone.thumbnail_backbone))
    return [cast(TransformerBlock, part.vit.blocks[0]) for part in backbones]


def build_compiled_backbone(backbone: Backbone, kernels: Sequence[BlockKernels]) -> Backbone:
    """Return a backbone that shares all weights. `kernels` has the order of `list_first_blocks`."""
    vit = copy.copy(backbone.vit)
    vit._modules = dict(vit._modules)
    vit.blocks = nn.ModuleList(
        CompiledBlock(cast(TransformerBlock, block), kernels[0]) for block in vit.blocks
    )
    thumbnail_backbone = backbone.thumbnail_backbone
    if thumbnail_backbone:
        thumbnail_backbone = build_compiled_backbone(thumbnail_backbone, kernels[1:])
    return replace(backbone, vit=vit, thumbnail_backbone=thumbnail_backbone)
