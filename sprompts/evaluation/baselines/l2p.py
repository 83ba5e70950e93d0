"""Learning to prompt (Wang et al. 2022): all domains share one pool of prompts, each with a key.

An image's frozen features are the query that selects the prompts with the most similar keys. A shared head
reads the mean output of the selected prompts' tokens.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from sprompts.evaluation.baselines.base import Baseline, Classifier, ClassifierOutput, apply_linear_head
from sprompts.evaluation.baselines.training_loop import train_parameters
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.training.context import TrainingContext

POOL_SIZE = 20
SELECTED_PROMPT_COUNT = 5
KEY_LOSS_WEIGHT = 0.001
"""The weight of the loss term that increases the similarity between the selected keys and the query."""


class L2p(Baseline):
    default_settings: ClassVar[Mapping[str, float]] = {
        "epochs": 10,
        "head-rate": 3e-3,
        "learning-rate": 0.1,
        "prompt-length": 5,
    }

    def train_domain(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        shapes = {
            "keys": (POOL_SIZE, self.vit.width),
            "prompts": (POOL_SIZE, self.settings["prompt-length"], self.vit.width),
        }
        initial = state or {
            name: torch.empty(shape).uniform_(-1, 1, generator=context.generator)
            for name, shape in shapes.items()
        }
        parameters = {name: context.create_parameter(initial[name]) for name in shapes}
        parameters |= self.create_head_parameters(context, state)
        queries = torch.cat(list(self.compute_frozen_features(context, context.create_stage_reporter(0, 0))))
        labels = context.labels.to(self.device)

        def compute_loss(pixels: Tensor, indices: Tensor) -> Tensor:
            features, similarities = self._encode_with_prompts(pixels, queries[indices], parameters)
            classification_loss = F.cross_entropy(apply_linear_head(features, parameters), labels[indices])
            return classification_loss - KEY_LOSS_WEIGHT * similarities.sum(1).mean()

        return train_parameters(self, context, parameters, compute_loss)

    def create_classifier(self, state: TensorDict, classes: Sequence[str]) -> Classifier:
        def classify_pixels(pixels: Tensor) -> ClassifierOutput:
            queries = self.feature_cache.encode_images(pixels)
            features, _ = self._encode_with_prompts(pixels, queries, state)
            return ClassifierOutput(apply_linear_head(features, state).softmax(-1), features)

        return classify_pixels

    def _encode_with_prompts(
        self, pixels: Tensor, queries: Tensor, state: TensorDict
    ) -> tuple[Tensor, Tensor]:
        """Return the features, and the selected keys' cosine similarities [images, SELECTED_PROMPT_COUNT]."""
        all_similarities = F.normalize(queries) @ F.normalize(state["keys"]).T
        similarities, selected = all_similarities.topk(SELECTED_PROMPT_COUNT)
        prompts = state["prompts"][selected].flatten(1, 2)  # [images, prompt tokens, width]
        vit = self.vit
        *blocks, last_block = vit.blocks
        tokens = vit.embed_pixels(pixels, prompts)
        for block in blocks:
            tokens = block(tokens)
        tokens = last_block(tokens, output_token_count=vit.prefix_length + prompts.shape[1])
        return vit.final_norm(tokens[:, vit.prefix_length :]).float().mean(1), similarities
