"""One recipe for a session, with its fitted head and its held-out metrics."""

from typing import NamedTuple

from torch import Tensor

from sprompts.methods.one_pass.sample_encoder import SampleEncoder
from sprompts.training import ridge
from sprompts.training.context import EncodedSamples
from sprompts.training.patch_clustering import PatchClustering

MIN_VALIDATION_COUNT = 10


class Recipe(NamedTuple):
    """How a session turns an image into the features that its heads read."""

    encoder: SampleEncoder
    """Has the resolution and the prompts."""
    patch_clustering: PatchClustering | None
    leading_features: Tensor
    """Of the samples that recipes are compared on. With `patch_clustering`, they include patch features."""


class Candidate(NamedTuple):
    """A head fitted under one recipe."""

    recipe: Recipe
    samples: EncodedSamples
    fit: ridge.RidgeFit

    def get_error_mask(self) -> Tensor:
        """Return whether each valid held-out prediction is wrong."""
        return (self.fit.logits.argmax(1) != self.samples.labels)[self.fit.valid_mask]

    def compute_balanced_error_rate(self) -> float:
        labels = self.samples.labels[self.fit.valid_mask]
        return float((self.get_error_mask() / labels.bincount()[labels]).sum()) / max(1, len(labels.unique()))

    def compute_loss(self, mask: Tensor | None = None) -> float:
        """Return the class-balanced held-out loss of the rows of `mask`, or of all rows."""
        valid_mask = self.fit.valid_mask if mask is None else self.fit.valid_mask & mask
        return float(
            ridge.compute_balanced_loss(self.fit.logits[valid_mask], self.samples.labels[valid_mask])
        )

    def compute_margin(self) -> Tensor | None:
        """Return the mean held-out logit of the true class above the other classes' mean, [1], if any."""
        logits = self.fit.logits[self.fit.valid_mask]
        class_count = logits.shape[1]
        if not len(logits) or class_count < 2:
            return None
        true_logits = logits.gather(1, self.samples.labels[self.fit.valid_mask, None])[:, 0]
        return (true_logits - logits.mean(1)).mean()[None] * class_count / (class_count - 1)
