"""The image transforms of the S-Prompts paper: a center crop for inference and random crops for training."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.weights import Preprocessing
from sprompts.data.center_crop import crop_center
from sprompts.data.images import decode_image


class CropTransforms:
    """Produces crops of the shape [resolution, resolution, 3].

    Args:
        preprocessing: Specifies the resolution and the center crop.
        mirror: Whether half of the random crops are flipped horizontally.
    """

    def __init__(self, preprocessing: Preprocessing, *, mirror: bool = False) -> None:
        self._mirror = mirror
        self._resolution = preprocessing.resolution
        self._crop_fraction = preprocessing.crop_fraction

    def decode_center_crop(self, image_bytes: bytes) -> np.ndarray:
        """Decode an image file and return its center crop."""
        return crop_center(decode_image(image_bytes, self._resolution), self._resolution, self._crop_fraction)

    def decode_frame_and_center_crop(self, image_bytes: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Return the whole image, downscaled to what `sample_random_crop` needs, and its center crop."""
        image = decode_image(image_bytes, self._resolution)
        max_length = 2 * self._resolution
        frame = image
        if max(image.size) > max_length:
            frame = image.resize((min(image.width, max_length), min(image.height, max_length)))
        return np.asarray(frame), crop_center(image, self._resolution, self._crop_fraction)

    def sample_random_crop(self, frame: Tensor, generator: torch.Generator) -> Tensor:
        """Return a crop of 70 to 100% of each axis of `frame` [height, width, 3]."""
        height_draw, width_draw, top_draw, left_draw, flip_draw = torch.rand(5, generator=generator).tolist()
        frame_height, frame_width, _ = frame.shape
        height = math.ceil(frame_height * (0.7 + 0.3 * height_draw))
        width = math.ceil(frame_width * (0.7 + 0.3 * width_draw))
        top = round(top_draw * (frame_height - height))
        left = round(left_draw * (frame_width - width))
        crop = frame[top : top + height, left : left + width].permute(2, 0, 1)[None].float()
        crop = F.interpolate(crop, self._resolution, mode="bicubic", antialias=True).clamp(0, 255)
        if self._mirror and flip_draw < 0.5:
            crop = crop.flip(-1)
        return crop[0].permute(1, 2, 0)
