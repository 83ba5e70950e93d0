"""The frozen vision transformer (ViT)."""

import math
import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.attention_pool import AttentionPool
from sprompts.backbones.transformer import FrozenLayerNorm, Tower
from sprompts.backbones.weights import VisionWeights
from sprompts.hardware.device import Hardware

type ImageEncoder = Callable[[Tensor, Tensor | None], Tensor]
"""A function with the signature of `Vit.forward`: a `Vit`, or a compiled or caching wrapper of one."""


class Vit(Tower):
    """A frozen ViT for square images of whole patches, at any resolution."""

    prefix_tokens: Tensor
    position_embeddings: Tensor
    interpolation_source: Tensor
    pixel_scale: Tensor
    pixel_offset: Tensor

    def __init__(self, weights: VisionWeights, hardware: Hardware) -> None:
        super().__init__(weights.tower, hardware)
        self.preprocessing = weights.preprocessing
        self.width, _, self.patch_size, _ = weights.patch_embedding.weight.shape
        self.grid_size = math.isqrt(len(weights.position_embeddings))
        """The number of stored position embeddings along each axis."""
        self.reference_grid_size = weights.preprocessing.resolution // self.patch_size
        """The number of patches along each axis in most of the pretraining. Resolutions derive from it."""
        is_siglip = weights.attention_pool is not None
        self.interpolates_positions = is_siglip or self.reference_grid_size != self.grid_size
        """Whether the position embeddings are interpolated, instead of cropped, below `grid_size` too.

        DINOv2 was trained that way. With cropped ones, SigLIP 2 loses half of its zero-shot accuracy.
        """
        self.prefix_length = len(weights.prefix_tokens)
        """The number of class and register tokens, which precede the patch tokens."""
        pool_weights = weights.attention_pool
        self.attention_pool = AttentionPool(pool_weights, weights.tower, hardware) if pool_weights else None
        self.output_token_count = None if pool_weights else 1
        """The number of leading tokens of the last block that `pool_output` reads. None means all."""

        patch_weight = weights.patch_embedding.weight.permute(0, 2, 3, 1).flatten(1)
        self.patch_embedding = hardware.without_int8().create_linear(
            patch_weight, weights.patch_embedding.bias
        )
        self.input_norm = (
            FrozenLayerNorm(weights.input_norm, weights.tower.eps, hardware) if weights.input_norm else None
        )
        self.register_buffer("prefix_tokens", hardware.cast_tensor(weights.prefix_tokens))
        positions = hardware.cast_tensor(weights.position_embeddings)
        self.register_buffer("position_embeddings", positions.unflatten(0, (self.grid_size, self.grid_size)))
        # Interpolating in fp32 on the CPU gives the same embeddings for every device and precision.
        source = weights.position_embeddings.T.unflatten(1, (self.grid_size, self.grid_size))[None]
        self.register_buffer("interpolation_source", source, persistent=False)

        std = torch.tensor(self.preprocessing.std, device=hardware.device).repeat(self.patch_size**2)
        mean = torch.tensor(self.preprocessing.mean, device=hardware.device).repeat(self.patch_size**2)
        self.register_buffer("pixel_scale", 1 / (255 * std))
        self.register_buffer("pixel_offset", -mean / std)

    def forward(self, pixels: Tensor, prompt: Tensor | None = None) -> Tensor:
        """Return the image features, [images, width]. The arguments are those of `embed_pixels`."""
        x = self.embed_pixels(pixels, prompt)
        *leading_blocks, last_block = self.blocks
        for block in leading_blocks:
            x = block(x)
        return self.pool_output(last_block(x, output_token_count=self.output_token_count))

    def pool_output(self, tokens: Tensor) -> Tensor:
        """Map the last block's `tokens` [images, tokens, width] to the image features, [images, width]."""
        if self.attention_pool is None:
            return self.final_norm(tokens[:, 0]).float()
        return self.attention_pool(self.final_norm(tokens)).float()

    def get_class_token(self, tokens: Tensor) -> Tensor:
        """Return the class token of any block's `tokens` [images, tokens, width], as [images, width].

        Without a class token, it is each channel's maximum, which complements the mean patch.
        """
        return tokens[:, 0] if self.attention_pool is None else tokens.amax(1)

    def embed_pixels(self, pixels: Tensor, prompt: Tensor | None = None) -> Tensor:
        """Return the input tokens of the first block, [images, tokens, width].

        Args:
            pixels: [images, resolution, resolution, 3], with values from 0 to 255.
            prompt: Tokens to insert before the patch tokens, [length, width] or [images, length, width].
        """
        image_count = pixels.shape[0]
        grid_size = pixels.shape[1] // self.patch_size
        patches = pixels.reshape(image_count, grid_size, self.patch_size, grid_size, -1).transpose(2, 3)
        patches = patches.reshape(image_count, grid_size * grid_size, -1)  # [images, patches, patch values]
        token_groups = [
            self.prefix_tokens.expand(image_count, -1, -1),
            self._project_patches(patches) + self.get_position_embeddings(grid_size),
        ]
        if prompt is not None:
            token_groups.insert(1, prompt.to(self.hardware.dtype).expand(image_count, -1, -1))
        x = torch.cat(token_groups, dim=1)
        return x if self.input_norm is None else self.input_norm(x)

    def get_position_embeddings(self, grid_size: int) -> Tensor:
        """Return the position embeddings of `grid_size` by `grid_size` patches, [patches, width].

        An interpolated result is kept as a buffer. Call this before compiling or capturing a graph for
        `grid_size`, so that the graph reads the buffer instead of interpolating.
        """
        grid_size = operator.index(grid_size)  # Makes a compiler specialize on a symbolic size.
        if grid_size == self.grid_size or (grid_size < self.grid_size and not self.interpolates_positions):
            return self._crop_position_embeddings(grid_size)
        buffer_name = f"position_embeddings_{grid_size}"
        embeddings: Tensor | None = getattr(self, buffer_name, None)
        if embeddings is None:
            resized = F.interpolate(self.interpolation_source, grid_size, mode="bicubic", antialias=True)
            embeddings = self.hardware.cast_tensor(resized[0].flatten(1).T.contiguous())
            if not torch.compiler.is_compiling():
                self.register_buffer(buffer_name, embeddings, persistent=False)
        return embeddings

    def _project_patches(self, patches: Tensor) -> Tensor:
        if self.hardware.precision != "int8":
            return self.patch_embedding(self._normalize_patches(patches))
        # The summation order depends on the batch size, and int8 would amplify a change in the last bit.
        # Normalizing one image at a time also keeps its floating-point copy in the CPU's cache.
        return torch.stack([self.patch_embedding(self._normalize_patches(image)) for image in patches])

    def _normalize_patches(self, patches: Tensor) -> Tensor:
        return torch.addcmul(self.pixel_offset, patches.float(), self.pixel_scale).to(self.hardware.dtype)

    def _crop_position_embeddings(self, grid_size: int) -> Tensor:
        """Return the central `grid_size` by `grid_size` position embeddings, [patches, width].

        For CLIP, interpolation would change the offsets between adjacent patches that it was trained with.
        """
        start = (self.grid_size - grid_size + 1) // 2
        end = start + grid_size
        return self.position_embeddings[start:end, start:end].flatten(0, 1)
