"""Elastic weight consolidation (Kirkpatrick et al. 2017), in its online form: one sum of Fisher diagonals.

Fine-tuning penalizes the change of each weight since the previous domain, scaled by its Fisher information.
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch.nn import functional as F

from sprompts.evaluation.baselines.base import MEMORY_PREFIX
from sprompts.evaluation.baselines.finetune import Finetune
from sprompts.evaluation.baselines.training_loop import train_parameters
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.training.context import TrainingContext

FISHER_IMAGE_COUNT = 50
"""Images per Fisher estimate, or the class count if that is larger. Each needs a separate backward pass."""


class Ewc(Finetune):
    """Stores the Fisher diagonal of each parameter under `MEMORY_PREFIX` + the parameter's name."""

    default_settings: ClassVar[Mapping[str, float]] = {**Finetune.default_settings, "strength": 10.0}

    def train_domain(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        parameters = self.create_parameters(context, state)
        anchored_names = [name for name in parameters if name in state]

        def add_penalty_gradients() -> None:
            """Add the gradient of `strength / 2 * fisher * (weight - anchor) ** 2`."""
            for name in anchored_names:
                weight = parameters[name]
                anchor = state[name]
                assert weight.grad is not None
                anchored = (..., slice(anchor.shape[-1]))  # The head may have more classes than its anchor.
                weight.grad[anchored].addcmul_(
                    state[MEMORY_PREFIX + name], weight[anchored] - anchor, value=self.settings["strength"]
                )

        compute_loss = self.create_cross_entropy_loss(context, parameters)
        trained = train_parameters(self, context, parameters, compute_loss, add_penalty_gradients)
        fisher = self._estimate_fisher(context, parameters)
        for name in anchored_names:
            fisher[name][..., : state[name].shape[-1]] += state[MEMORY_PREFIX + name]
        return trained | {MEMORY_PREFIX + name: diagonal for name, diagonal in fisher.items()}

    @torch.enable_grad()
    def _estimate_fisher(self, context: TrainingContext, parameters: TensorDict) -> TensorDict:
        """Return the empirical Fisher diagonals.

        They are scaled to a mean of 1, so that the effect of `strength` is independent of model confidence.
        """
        image_count = max(FISHER_IMAGE_COUNT, len(context.classes))
        indices = torch.randperm(len(context), generator=context.generator)[:image_count].tolist()
        squared_sums = [torch.zeros_like(parameter) for parameter in parameters.values()]
        batches = self.decode_center_crops(map(context.read_image, indices))
        images = (image for pixels in batches for image in pixels.split(1))
        labels = context.labels[indices].to(self.device).split(1)
        for image, label in zip(images, labels, strict=True):
            context.report_progress(1.0)
            loss = F.cross_entropy(self.compute_logits(image, parameters), label)
            gradients = torch.autograd.grad(loss, list(parameters.values()))
            for squared_sum, gradient in zip(squared_sums, gradients, strict=True):
                squared_sum.addcmul_(gradient, gradient)
        total = sum(float(squared_sum.sum()) for squared_sum in squared_sums)
        mean = max(1e-30, total / sum(map(torch.numel, squared_sums)))
        return {
            name: squared_sum.div_(mean) for name, squared_sum in zip(parameters, squared_sums, strict=True)
        }
