"""The linear classifier of a session."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Head(NamedTuple):
    """A linear classifier on the first `width` features. It ignores any further features."""

    weight: Tensor  # [width, classes]
    bias: Tensor  # [classes]

    def __call__(self, features: Tensor) -> Tensor:
        """Return the logits [images, classes] for `features` [images, at least width]."""
        return torch.addmm(self.bias, features[:, : len(self.weight)], self.weight.float())

    def pad_weight(self, width: int) -> Tensor:
        """Return the weight for `width` features, with zeros for those that the head ignores."""
        return F.pad(self.weight, (0, 0, 0, width - len(self.weight)))
