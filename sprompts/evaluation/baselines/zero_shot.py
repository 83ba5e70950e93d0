"""Zero-shot CLIP: classifies by the class names, with the 80 prompt templates published for ImageNet."""

import sqlite3
from collections.abc import Sequence

import torch
from torch import Tensor

from sprompts.evaluation.baselines.base import Baseline, Classifier, ClassifierOutput
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.evaluation.method_specs import MethodSpec
from sprompts.training.context import TrainingContext


class ZeroShot(Baseline):
    def __init__(self, spec: MethodSpec, feature_database: sqlite3.Connection) -> None:
        super().__init__(spec, feature_database)
        assert self.backbone.text_encoder is not None
        self._text_encoder = self.backbone.text_encoder

    def train_domain(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        """Encode the names of the new classes. No image is read."""
        from open_clip import OPENAI_IMAGENET_TEMPLATES

        templates = [template("{}") for template in OPENAI_IMAGENET_TEMPLATES]
        embeddings = list(state.get("class_embeddings", ()))
        for name in context.classes[len(embeddings) :]:
            context.report_progress(len(embeddings) / len(context.classes))
            embeddings.extend(self._text_encoder.encode_class_names([name], templates))
        return {"class_embeddings": torch.stack(embeddings)}

    def create_classifier(self, state: TensorDict, classes: Sequence[str]) -> Classifier:
        def classify_pixels(pixels: Tensor) -> ClassifierOutput:
            features = self._text_encoder.project_image_features(self.feature_cache.encode_images(pixels))
            logits = self._text_encoder.logit_scale * features @ state["class_embeddings"].T
            return ClassifierOutput(logits.softmax(-1), features)

        return classify_pixels
