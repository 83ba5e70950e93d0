"""Fine-tunes the whole backbone and one head on each domain in turn, with no defense against forgetting."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from sprompts.evaluation.baselines.base import Baseline, Classifier, ClassifierOutput, apply_linear_head
from sprompts.evaluation.baselines.trainable_vit import build_vit, create_vit_parameters
from sprompts.evaluation.baselines.training_loop import LossFunction, train_parameters
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.training.context import TrainingContext


class Finetune(Baseline):
    default_settings: ClassVar[Mapping[str, float]] = {"epochs": 10, "head-rate": 1e-3, "learning-rate": 1e-5}

    def train_domain(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        parameters = self.create_parameters(context, state)
        return train_parameters(
            self, context, parameters, self.create_cross_entropy_loss(context, parameters)
        )

    def create_classifier(self, state: TensorDict, classes: Sequence[str]) -> Classifier:
        vit = build_vit(self.pretrained_weights, state, self.hardware)

        def classify_pixels(pixels: Tensor) -> ClassifierOutput:
            features = vit(pixels)
            return ClassifierOutput(apply_linear_head(features, state).softmax(-1), features)

        return classify_pixels

    def create_parameters(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        """Return trainable copies of the backbone and the head."""
        vit_parameters = create_vit_parameters(self.pretrained_weights, context, state)
        return vit_parameters | self.create_head_parameters(context, state)

    def compute_logits(self, pixels: Tensor, parameters: TensorDict) -> Tensor:
        vit = build_vit(self.pretrained_weights, parameters, self.hardware)
        return apply_linear_head(vit(pixels), parameters)

    def create_cross_entropy_loss(self, context: TrainingContext, parameters: TensorDict) -> LossFunction:
        labels = context.labels.to(self.device)
        return lambda pixels, indices: F.cross_entropy(
            self.compute_logits(pixels, parameters), labels[indices]
        )
