"""A backbone as its own library builds it, on which every baseline of `sprompts bench` runs."""

import copy
import math
from typing import Any, Self

import open_clip
import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from sprompts.backbones import open_clip_loader, timm_loader
from sprompts.backbones.weights import Preprocessing
from sprompts.hardware.openmp import release_openmp_threads


class LibraryEncoder(nn.Module):
    """The image tower of timm or open_clip, preceded by its normalization.

    Args:
        backbone_name: The name of one model, not of a pair.
        tower: Maps normalized [images, 3, resolution, resolution] to [images, width]. It is modified.
        preprocessing: The normalization, and the resolution to set.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone_name: str, tower: Any, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.backbone_name = backbone_name
        self.tower = tower
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean)[:, None, None])
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std)[:, None, None])
        self.dtype = torch.float32
        self._set_resolution(preprocessing.resolution)
        self.eval()

    @classmethod
    @release_openmp_threads()
    def load(cls, backbone_name: str, preprocessing: Preprocessing) -> Self:
        """Return the encoder in fp32 on the CPU."""
        if open_clip_loader.is_known_model(backbone_name):
            clip, _ = open_clip_loader.create_model(backbone_name)
            return cls(backbone_name, clip.visual, preprocessing)
        return cls(backbone_name, timm_loader.create_model(backbone_name), preprocessing)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def is_clip(self) -> bool:
        """Whether the tower is open_clip's own ViT, which S-liPrompts needs."""
        return isinstance(self.tower, open_clip.transformer.VisionTransformer)

    @release_openmp_threads()
    def copy_at_resolution(self, resolution: int) -> Self:
        """Return a copy for another `resolution`, with interpolated position embeddings."""
        encoder = copy.deepcopy(self)
        encoder._set_resolution(resolution)
        return encoder

    @release_openmp_threads()
    def copy_to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Return a copy on `device` whose tower computes in `dtype`."""
        encoder = copy.deepcopy(self).to(device)
        encoder.tower.to(dtype)
        encoder.dtype = dtype
        return encoder

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `pixels` [images, resolution, resolution, 3], from 0 to 255, to features [images, width]."""
        return self.tower(self.normalize_pixels(pixels))

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Return the tower's input for the `pixels` of `forward`."""
        planes = pixels.permute(0, 3, 1, 2).contiguous().float()
        return ((planes - self.mean) / self.std).to(self.dtype)

    def _set_resolution(self, resolution: int) -> None:
        self.resolution = resolution
        if not self.is_clip:
            # open_clip wraps some timm models, as `trunk`.
            getattr(self.tower, "trunk", self.tower).set_input_size(resolution)
            return
        grid_size = resolution // self.tower.patch_size[0]
        embeddings = self.tower.positional_embedding
        if grid_size != math.isqrt(len(embeddings) - 1):
            embeddings.data = resample_abs_pos_embed(embeddings[None], [grid_size, grid_size])[0]
