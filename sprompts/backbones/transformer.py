"""The frozen transformer layers that the image and text towers share."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sprompts.backbones.weights import Affine, BlockWeights, TowerWeights
from sprompts.hardware.cpu_chunks import ChunkPlan, get_chunk_thread_count, plan_chunks, run_chunks
from sprompts.hardware.device import Hardware


class FrozenLayerNorm(nn.Module):
    """A layer norm whose weight and bias are buffers."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weights: Affine, eps: float, hardware: Hardware) -> None:
        super().__init__()
        self.register_buffer("weight", hardware.cast_tensor(weights.weight))
        self.register_buffer("bias", hardware.cast_tensor(weights.bias))
        self.normalized_shape = tuple(weights.weight.shape)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class TransformerBlock(nn.Module):
    """One frozen pre-norm transformer block."""

    activation: Callable[[Tensor], Tensor]
    activation_in_place: Callable[[Tensor], Tensor]

    def __init__(
        self, weights: BlockWeights, tower: TowerWeights, hardware: Hardware, *, causal: bool
    ) -> None:
        super().__init__()
        self.head_count = tower.head_count
        self.causal = causal
        self.attention_dtype = hardware.attention_dtype
        # The CPU's fused attention gains nothing from bf16, where two plain products are twice as fast.
        self.uses_fused_attention = hardware.is_cuda or causal or self.attention_dtype == torch.float32

        if not tower.has_folded_scales:
            weights = weights.fold_scales(tower.head_count, tower.activation)
        if tower.activation == "quick_gelu":
            self.activation = torch.ops.aten.silu
            self.activation_in_place = torch.ops.aten.silu_
        else:
            approximation = "tanh" if tower.activation == "gelu_tanh" else "none"
            self.activation = partial(torch.ops.aten.gelu, approximate=approximation)
            self.activation_in_place = partial(torch.ops.aten.gelu_, approximate=approximation)

        self.attention_norm = FrozenLayerNorm(weights.attention_norm, tower.eps, hardware)
        self.qkv = hardware.create_linear(*weights.qkv)
        self.attention_output = hardware.create_linear(*weights.attention_output)
        self.mlp_norm = FrozenLayerNorm(weights.mlp_norm, tower.eps, hardware)
        self.mlp_up = hardware.create_linear(*weights.mlp_up)
        self.mlp_down = hardware.create_linear(*weights.mlp_down, follows_activation=True)

    def forward(
        self, x: Tensor, prompt: Tensor | None = None, output_token_count: int | None = None
    ) -> Tensor:
        """Run the block.

        Args:
            x: [images, tokens, width].
            prompt: Extra keys and values, [2, images or 1, heads, length, head width]. They have a separate
                softmax, so a prompt whose values are zero does not change the output.
            output_token_count: If given, only this many leading tokens are computed and returned.
        """
        plan = None if torch.compiler.is_compiling() or not x.is_cpu else self._plan_chunks(x, prompt)
        if plan is None or len(plan.chunks) <= 1:
            return self.apply_mlp(self.apply_attention(x, prompt, output_token_count))
        output = x.new_empty(x[:, :output_token_count].shape)
        prompts = None if prompt is None else prompt.expand(-1, len(x), -1, -1, -1)

        def run_chunk(images: slice) -> None:
            chunk_prompts = None if prompts is None else prompts[:, images]
            output[images] = self.apply_mlp(
                self.apply_attention(x[images], chunk_prompts, output_token_count)
            )

        run_chunks(run_chunk, plan)
        return output

    def apply_attention(
        self, x: Tensor, prompt: Tensor | None = None, output_token_count: int | None = None
    ) -> Tensor:
        """Return `x` plus its self-attention. The arguments are those of `forward`."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        if not self.uses_fused_attention:
            qkv = qkv.to(self.attention_dtype, memory_format=torch.contiguous_format, copy=True)
        queries, keys, values = qkv.unbind()  # each [images, heads, tokens, head width]
        if output_token_count is not None:
            queries = queries[:, :, :output_token_count]
            x = x[:, :output_token_count]
        attention = self._compute_attention(queries, keys, values)
        if prompt is not None:
            prompt = prompt.to(queries.dtype).expand(-1, queries.shape[0], -1, -1, -1)
            attention = attention + self._compute_attention(queries, *prompt.unbind())
        attention = attention.transpose(1, 2).flatten(2)  # [images, tokens, width]
        return x + self.attention_output(attention.to(x.dtype))

    def apply_mlp(self, x: Tensor) -> Tensor:
        """Return `x` plus the output of the MLP."""
        hidden = self.mlp_up(self.mlp_norm(x))
        # A copy of the widest tensor evicts data from the CPU cache, but autograd needs the original.
        activation = self.activation if hidden.requires_grad else self.activation_in_place
        return x + self.mlp_down(activation(hidden))

    def _plan_chunks(self, x: Tensor, prompt: Tensor | None) -> ChunkPlan:
        image_count, token_count, _ = x.shape
        bytes_per_image = token_count * len(self.mlp_up.weight) * x.element_size()
        requires_grad = x.requires_grad or (prompt is not None and prompt.requires_grad)
        thread_count = get_chunk_thread_count(needs_gradient=requires_grad and torch.is_grad_enabled())
        return plan_chunks(image_count, bytes_per_image, thread_count)

    def _compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.uses_fused_attention:
            return F.scaled_dot_product_attention(queries, keys, values, is_causal=self.causal, scale=1.0)
        return (queries @ keys.mT).softmax(-1) @ values


class Tower(nn.Module):
    """The transformer blocks and the final norm of an encoder.

    All weights are buffers. A tower selects its kernels for `hardware` and may cache packed copies of its
    weights, so for another device or other weights, build a new one instead of calling `to` or
    `load_state_dict`.
    """

    def __init__(self, weights: TowerWeights, hardware: Hardware, *, causal: bool = False) -> None:
        super().__init__()
        self.hardware = hardware
        self.head_count = weights.head_count
        self.blocks = nn.ModuleList(
            TransformerBlock(block, weights, hardware, causal=causal) for block in weights.blocks
        )
        self.final_norm = FrozenLayerNorm(weights.final_norm, weights.eps, hardware)
