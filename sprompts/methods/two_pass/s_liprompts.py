"""S-liPrompts: an image prompt, and a language prompt from which the text encoder builds the classifier."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sprompts.backbones.loading import Backbone
from sprompts.backbones.text_encoder import CONTEXT_PLACEHOLDER, TextEncoder
from sprompts.backbones.vit import ImageEncoder
from sprompts.core.options import Options
from sprompts.errors import SpromptsError
from sprompts.inference.head import Head
from sprompts.methods.two_pass.method import DEFAULT_CONFIG, TrainableClassifier, TwoPass, TwoPassConfig
from sprompts.training.context import TrainingContext


class SLiPrompts(TwoPass):
    """Classifies by the similarity of the image to each prompted class name. It needs a CLIP backbone."""

    text_encoder: TextEncoder

    def __init__(
        self,
        backbone: Backbone,
        options: Options,
        *,
        config: TwoPassConfig = DEFAULT_CONFIG,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        if not backbone.has_text_tower:
            raise SpromptsError(
                f"Method s-liprompts needs a CLIP backbone, and {backbone.name} has no text tower."
            )
        super().__init__(backbone, options, config=config, image_encoder=image_encoder)

    def project_features(self, class_tokens: Tensor) -> Tensor:
        return self.text_encoder.project_image_features(class_tokens)

    def create_classifier(self, context: TrainingContext) -> TrainableClassifier:
        language_prompt = self.create_language_prompt(context)
        return TrainableClassifier(
            [language_prompt], lambda: self.build_head(context.classes, language_prompt)
        )

    def create_language_prompt(self, context: TrainingContext) -> Tensor:
        """Return a random, trainable language prompt, [context length, text width].

        Raises:
            SpromptsError: Two of `context.classes` have the same tokens after a prompt of that length.
        """
        length = self.config.context_length
        self.text_encoder.check_distinct_tokens(context.classes, CONTEXT_PLACEHOLDER * length)
        noise = torch.randn(length, self.text_encoder.width, generator=context.generator)
        return context.create_parameter(0.02 * noise)

    def build_head(self, classes: Sequence[str], language_prompt: Tensor) -> Head:
        """Return the head for `classes`. A session stores it, so inference never runs the text encoder."""
        texts = [f"{name.replace('_', ' ')}." for name in classes]
        class_embeddings = self.text_encoder.encode_texts(texts, language_prompt)
        weight = self.text_encoder.logit_scale * class_embeddings.T
        return Head(weight, torch.zeros(len(classes), device=self.device))
