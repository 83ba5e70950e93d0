"""S-iPrompts: an image prompt and a linear head."""

import torch
from torch import Tensor

from sprompts.inference.head import Head
from sprompts.methods.two_pass.method import TrainableClassifier, TwoPass
from sprompts.training.context import TrainingContext


class SIPrompts(TwoPass):
    """Trains a linear head on the ViT's class token."""

    def project_features(self, class_tokens: Tensor) -> Tensor:
        return class_tokens

    def create_classifier(self, context: TrainingContext) -> TrainableClassifier:
        weight = context.create_parameter(torch.zeros(self.vit.width, len(context.classes)))
        bias = context.create_parameter(torch.zeros(len(context.classes)))
        return TrainableClassifier([weight, bias], lambda: Head(weight, bias))
