"""Learning without forgetting (Li and Hoiem 2017): distills the previous model on the new domain's images."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from sprompts.evaluation.baselines.base import apply_linear_head
from sprompts.evaluation.baselines.finetune import Finetune
from sprompts.evaluation.baselines.trainable_vit import build_vit
from sprompts.evaluation.baselines.training_loop import train_parameters
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.training.context import TrainingContext

TEMPERATURE = 2.0


class Lwf(Finetune):
    default_settings: ClassVar[Mapping[str, float]] = {**Finetune.default_settings, "strength": 1.0}

    def train_domain(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        if not state:
            return super().train_domain(context, state)
        parameters = self.create_parameters(context, state)
        labels = context.labels.to(self.device)
        teacher = build_vit(self.pretrained_weights, state, self.hardware)

        def compute_loss(pixels: Tensor, indices: Tensor) -> Tensor:
            logits = self.compute_logits(pixels, parameters)
            teacher_logits = apply_linear_head(teacher(pixels), state)
            student_logits = logits[:, : teacher_logits.shape[1]]
            soft_targets = (teacher_logits / TEMPERATURE).softmax(-1)
            distillation_loss = F.cross_entropy(student_logits / TEMPERATURE, soft_targets)
            return F.cross_entropy(logits, labels[indices]) + self.settings["strength"] * distillation_loss

        return train_parameters(self, context, parameters, compute_loss)
