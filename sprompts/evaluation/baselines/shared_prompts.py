"""S-liPrompts without sessions: one image prompt and one language prompt, which every domain trains further.

It uses the training code of `s-liprompts`, so that sharing the prompts is the only difference.
"""

import sqlite3
from collections.abc import Sequence

import torch
from torch import Tensor

from sprompts.evaluation.baselines.base import Baseline, Classifier, ClassifierOutput
from sprompts.evaluation.cache.workspace import TensorDict
from sprompts.evaluation.method_specs import MethodSpec
from sprompts.evaluation.two_pass_settings import build_two_pass_config, resolve_two_pass_settings
from sprompts.methods.two_pass.method import TrainableClassifier
from sprompts.methods.two_pass.s_liprompts import SLiPrompts
from sprompts.training.context import TrainingContext


class SharedPrompts(Baseline):
    def __init__(self, spec: MethodSpec, feature_database: sqlite3.Connection) -> None:
        super().__init__(spec, feature_database)
        self._method = SLiPrompts(self.backbone, spec.options, config=build_two_pass_config(spec))
        self.settings = resolve_two_pass_settings(spec)

    @torch.enable_grad()
    def train_domain(self, context: TrainingContext, state: TensorDict) -> TensorDict:
        method = self._method
        if state:
            image_prompt = context.create_parameter(state["image_prompt"])
            language_prompt = context.create_parameter(state["language_prompt"])
        else:
            image_prompt = method.create_prompt(context)
            language_prompt = method.create_language_prompt(context)
        classifier = TrainableClassifier(
            [language_prompt], lambda: method.build_head(context.classes, language_prompt)
        )
        with method.decode_samples(context) as decoded:
            method.train_prompt(context, decoded, image_prompt, classifier)
        return {"image_prompt": image_prompt.detach(), "language_prompt": language_prompt.detach()}

    def create_classifier(self, state: TensorDict, classes: Sequence[str]) -> Classifier:
        head = self._method.build_head(classes, state["language_prompt"])

        def classify_pixels(pixels: Tensor) -> ClassifierOutput:
            # No other method or step has this prompt, so the feature cache could never hit.
            features = self._method.project_features(self.vit(pixels, state["image_prompt"]))
            return ClassifierOutput(head(features).softmax(-1), features)

        return classify_pixels
