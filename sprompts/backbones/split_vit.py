"""A ViT split in half: shared blocks that all sessions use, and blocks that take a session's prompts."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.vit import Vit

FEATURE_VECTOR_COUNT = 6
"""The number of vectors of the ViT's width that `SplitVit.run_prompted_blocks` concatenates."""


class SplitVit:
    """Runs the two halves of `vit` separately, so that an image can be routed between them."""

    def __init__(self, vit: Vit) -> None:
        self.vit = vit
        blocks = list(vit.blocks)
        split_index = len(blocks) // 2
        self._shared_blocks = blocks[:split_index]
        self._prompted_blocks = blocks[split_index:]

    def get_prompt_shape(self, prompt_length: int) -> tuple[int, int, int, int, int]:
        """Return the shape of a session's keys and values: [blocks, 2, heads, length, head width]."""
        head_count = self.vit.head_count
        return (len(self._prompted_blocks), 2, head_count, prompt_length, self.vit.width // head_count)

    def run_shared_blocks(self, pixels: Tensor) -> Tensor:
        """Map `pixels` [images, resolution, resolution, 3] to tokens [images, tokens, width]."""
        x = self.vit.embed_pixels(pixels)
        for block in self._shared_blocks:
            x = block(x)
        return x

    def run_prompted_blocks(self, tokens: Tensor, prompts: Tensor | None) -> Tensor:
        """Map the shared blocks' `tokens` to features [images, FEATURE_VECTOR_COUNT * width].

        Intermediate blocks retain the textures that the last block discards, so they are pooled too. The
        features are, in order: the final class token, the mean patch before the last block, the class token
        and mean patch before the middle prompted block, and the class token and mean patch of `tokens`.

        Args:
            tokens: [images, tokens, width].
            prompts: [images or 1, blocks, 2, heads, length, head width], or None.
        """
        return self._run_prompted_blocks(tokens, prompts)[0]

    def run_prompted_blocks_with_patches(
        self, tokens: Tensor, prompts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `run_prompted_blocks`, and normalized patches [images, 2, patches, width].

        They are those of `tokens` and those before the middle prompted block. Later ones blur small defects.
        """
        features, middle_tokens = self._run_prompted_blocks(tokens, prompts)
        patches = torch.stack([tokens, middle_tokens], dim=1)[:, :, self.vit.prefix_length :]
        return features, F.layer_norm(patches.float(), patches.shape[-1:])

    def _run_prompted_blocks(self, tokens: Tensor, prompts: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the features, and the tokens before the middle prompted block."""
        middle_index = len(self._prompted_blocks) // 2
        last_index = len(self._prompted_blocks) - 1
        pooled_vectors = self._pool_tokens(tokens)
        x = tokens
        middle_tokens = tokens
        for index, block in enumerate(self._prompted_blocks):
            if index == middle_index:
                middle_tokens = x
                pooled_vectors = self._pool_tokens(x) + pooled_vectors
            if index == last_index:
                pooled_vectors = self._pool_tokens(x)[1:] + pooled_vectors
            prompt = None if prompts is None else prompts[:, index].transpose(0, 1)
            output_token_count = self.vit.output_token_count if index == last_index else None
            x = block(x, prompt, output_token_count=output_token_count)
        return torch.cat([self.vit.pool_output(x), *pooled_vectors], dim=-1), middle_tokens

    def get_routing_features(self, tokens: Tensor) -> Tensor:
        """Return the unit-length class token and mean patch of the shared `tokens`, [images, 2 * width]."""
        return torch.cat([F.normalize(vector, dim=-1) for vector in self._pool_tokens(tokens)], dim=-1)

    def get_novelty_features(self, features: Tensor) -> Tensor:
        """Select the part of the prompted blocks' `features` that measures novelty, [images, 2 * width].

        It comes from the middle prompted block, where image styles are furthest apart.
        """
        middle_vectors = features.unflatten(1, (FEATURE_VECTOR_COUNT, -1))[:, 2:4]
        class_token, mean_patch = F.normalize(middle_vectors, dim=-1).unbind(1)
        # At full weight, the variance of the mean patch within one style would mask a low-texture new style.
        return torch.cat([class_token, mean_patch / 2], dim=-1)

    def _pool_tokens(self, tokens: Tensor) -> list[Tensor]:
        """Return the class token and the mean patch token after a layer norm, each [images, width]."""
        normalized = F.layer_norm(tokens, tokens.shape[-1:])
        patches = normalized[:, self.vit.prefix_length :]
        return [self.vit.get_class_token(normalized).float(), patches.mean(1, dtype=torch.float32)]
