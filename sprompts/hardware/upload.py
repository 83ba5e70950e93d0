"""Copies decoded images to the compute device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload_pixels(images: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stack equally shaped uint8 `images` on `device`. Pinned memory makes a copy to a GPU asynchronous."""
    shape = (len(images), *images[0].shape)
    pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.stack(images, out=pixels.numpy())
    return pixels.to(device, non_blocking=True)
