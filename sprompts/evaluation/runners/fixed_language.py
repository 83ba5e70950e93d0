"""S-liPrompts with one language prompt for all domains: the first trains it, and later ones freeze it."""

from torch import Tensor

from sprompts.methods.two_pass.method import TrainableClassifier
from sprompts.methods.two_pass.s_liprompts import SLiPrompts
from sprompts.training.context import TrainingContext


class FixedLanguage(SLiPrompts):
    language_prompt: Tensor | None = None
    """Before training, set this to the first domain's detached prompt, or to None for the first domain."""

    def create_classifier(self, context: TrainingContext) -> TrainableClassifier:
        # A prompt that still requires a gradient remains from an attempt that ran out of memory.
        if self.language_prompt is None or self.language_prompt.requires_grad:
            language_prompt = self.create_language_prompt(context)
            self.language_prompt = language_prompt
            return TrainableClassifier(
                [language_prompt], lambda: self.build_head(context.classes, language_prompt)
            )
        head = self.build_head(context.classes, self.language_prompt.to(self.device))
        return TrainableClassifier([], lambda: head)
