"""SigLIP's attention pooling, which takes the role of a class token."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sprompts.backbones.transformer import FrozenLayerNorm
from sprompts.backbones.weights import AttentionPoolWeights, TowerWeights
from sprompts.hardware.device import Hardware


class AttentionPool(nn.Module):
    """Attends to all tokens with one learned query, and applies an MLP to the result.

    The query is constant, so it is folded into the key projection, and the value projection follows the
    weighted sum. Neither projection then runs on every token.
    """

    score_weight: Tensor
    value_weight: Tensor
    value_bias: Tensor

    def __init__(self, weights: AttentionPoolWeights, tower: TowerWeights, hardware: Hardware) -> None:
        super().__init__()
        hardware = hardware.without_int8()
        queries = weights.query.unflatten(0, (tower.head_count, -1))  # [heads, head width]
        key_weight, value_weight = weights.key_value.weight.unflatten(0, (2, tower.head_count, -1))
        # The key bias adds the same score to every token, which the softmax ignores.
        score_weight = torch.einsum("hd,hdw->wh", queries, key_weight) * queries.shape[1] ** -0.5
        self.register_buffer("score_weight", hardware.cast_tensor(score_weight))
        self.register_buffer("value_weight", hardware.cast_tensor(value_weight))
        self.register_buffer("value_bias", hardware.cast_tensor(weights.key_value.bias.chunk(2)[1]))
        self.output = hardware.create_linear(*weights.output)
        self.mlp_norm = FrozenLayerNorm(weights.mlp_norm, tower.eps, hardware)
        self.mlp_up = hardware.create_linear(*weights.mlp_up)
        self.mlp_down = hardware.create_linear(*weights.mlp_down)
        self.gelu_approximation = "tanh" if weights.activation == "gelu_tanh" else "none"

    def forward(self, tokens: Tensor) -> Tensor:
        """Map the normalized `tokens` [images, tokens, width] to [images, width]."""
        attention = (tokens @ self.score_weight).softmax(1)  # [images, tokens, heads]
        pooled = attention.mT @ tokens  # [images, heads, width]
        values = torch.einsum("ihw,hdw->ihd", pooled, self.value_weight).flatten(1) + self.value_bias
        x = self.output(values)
        return x + self.mlp_down(F.gelu(self.mlp_up(self.mlp_norm(x)), approximate=self.gelu_approximation))
