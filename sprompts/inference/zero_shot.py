"""Classifies images by the names of their classes while no session is active."""

import math
import threading
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from sprompts.backbones.loading import Backbone, load_backbone
from sprompts.core import options
from sprompts.errors import SpromptsError


class ZeroShotClassifier:
    """Scores `classes` with the text tower of `backbone` or of its pair, or else with CLIP ViT-B/16.

    Nothing is loaded until `load_encoders` or `compute_probabilities` is called. Thread-safe.
    """

    def __init__(self, backbone: Backbone, classes: Sequence[str]) -> None:
        self.classes = classes
        self._model_backbone = backbone
        self._loaded_backbone: Backbone | None = None
        self._lock = threading.Lock()

    @property
    def is_loaded(self) -> bool:
        """Whether there are classes, and `compute_probabilities` can score them without loading weights."""
        return self._loaded_backbone is not None

    def set_active(self, is_active: bool) -> None:
        """Load the encoders if `is_active` and there are classes, and otherwise free a separate CLIP."""
        if is_active and self.classes:
            self.load_encoders()
        else:
            self._loaded_backbone = None

    def load_encoders(self) -> Backbone:
        """Return the backbone that scores the classes.

        Raises:
            SpromptsError: CLIP cannot be loaded, or two classes have the same tokens.
        """
        with self._lock:
            backbone = self._loaded_backbone
            if backbone is None:
                backbone = self._select_backbone()
                assert backbone.text_encoder is not None
                backbone.text_encoder.check_distinct_tokens(self.classes)
                self._loaded_backbone = backbone
            return backbone

    def compute_probabilities(self, pixels: Tensor) -> Tensor:
        """Map `pixels` [images, resolution, resolution, 3], at any resolution, to [images, classes]."""
        backbone = self.load_encoders()
        vit = backbone.vit
        text_encoder = backbone.text_encoder
        assert text_encoder is not None
        grid_size = min(math.ceil(pixels.shape[1] / vit.patch_size), vit.reference_grid_size)
        if (resolution := grid_size * vit.patch_size) != pixels.shape[1]:
            planes = pixels.permute(0, 3, 1, 2).float()
            planes = F.interpolate(planes, resolution, mode="bicubic", antialias=True)
            pixels = planes.clamp(0, 255).permute(0, 2, 3, 1)
        image_embeddings = text_encoder.project_image_features(vit(pixels))
        class_embeddings = text_encoder.get_class_embeddings(self.classes)
        return (text_encoder.logit_scale * image_embeddings @ class_embeddings.T).softmax(-1)

    def _select_backbone(self) -> Backbone:
        for backbone in (self._model_backbone, self._model_backbone.thumbnail_backbone):
            if backbone and backbone.has_text_tower:
                return backbone
        try:
            return load_backbone(options.CLIP_B16, self._model_backbone.vit.hardware)
        except SpromptsError as error:
            raise SpromptsError(
                f"Zero-shot classes need CLIP, because {self._model_backbone.name} has no text tower. {error}"
            ) from error
