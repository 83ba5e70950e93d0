"""Loads a backbone or a pair of them by name, and builds it for a device."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from huggingface_hub import constants as hub_constants

from sprompts.backbones.cached_extraction import CachedExtraction
from sprompts.backbones.smooth_quant import smooth_weights
from sprompts.backbones.sources import PAIR_SEPARATOR, resolve_backbone_name, split_backbone_name
from sprompts.backbones.text_encoder import TextEncoder
from sprompts.backbones.vit import Vit
from sprompts.backbones.weights import TextWeights, VisionWeights
from sprompts.core.options import CLIP_B16, Options
from sprompts.errors import SpromptsError
from sprompts.hardware.device import Hardware

logger = logging.getLogger(__name__)

REFERENCE_RESOLUTIONS = {(14, 518): 224}
"""The main pretraining resolution, by patch size and stored resolution, of models trained on many grids.

DINOv2 is stored at 518 px after a short final phase. It was trained at 224 and 98 px, with interpolated
position embeddings.
"""


@dataclass(frozen=True)
class Backbone:
    """The frozen encoders that all sessions share."""

    name: str
    digest: str
    """The SHA-256 of the ViT's pretrained weights."""
    vit: Vit
    load_text_weights: Callable[[], TextWeights] | None
    thumbnail_backbone: "Backbone | None" = None
    """The second model of a pair. `name` and `digest` then cover both, and the rest is the first's."""

    @property
    def has_text_tower(self) -> bool:
        """Whether `text_encoder` is not None. This does not load it."""
        return self.load_text_weights is not None

    @cached_property
    def text_encoder(self) -> TextEncoder | None:
        """The text tower, if any. It loads on first use, since predicting with sessions never needs it."""
        if self.load_text_weights is None:
            return None
        with torch.inference_mode(False):  # Training may differentiate through it later.
            return TextEncoder(self.load_text_weights(), self.vit.hardware.without_int8())


@dataclass(frozen=True)
class PretrainedWeights:
    """The weights of one model in fp32 on the CPU."""

    extraction: CachedExtraction
    reference_resolution: int
    """The resolution of `vision.preprocessing`."""

    @cached_property
    def vision(self) -> VisionWeights:
        """The image tower."""
        weights = self.extraction.load_vision_weights()
        preprocessing = replace(weights.preprocessing, resolution=self.reference_resolution)
        return replace(weights, preprocessing=preprocessing)

    def build_backbone(self, hardware: Hardware) -> Backbone:
        """Return encoders with these weights on `hardware`. The text encoder never uses int8."""
        extraction = self.extraction
        if hardware.precision == "int8":
            key = f"smoothed-{self.reference_resolution}"
            vision = extraction.load_derived_weights(key, self._smooth_weights)
        else:
            vision = self.vision
        load_text_weights = extraction.load_text_weights if extraction.has_text_tower else None
        return Backbone(extraction.name, extraction.digest, Vit(vision, hardware), load_text_weights)

    def _smooth_weights(self) -> VisionWeights:
        smoothed = smooth_weights(self.vision)
        return replace(smoothed, tower=smoothed.tower.fold_scales())


def load_configured_backbone(options: Options, hardware: Hardware) -> Backbone:
    """Load the backbone that `options` selects.

    A machine in Hugging Face's offline mode cannot download the default backbone. If it has CLIP ViT-B/16
    instead, that is the default. Otherwise a failed download is an error, so that a network outage never
    determines the backbone of a registry.
    """
    if options.method != "one-pass":
        _check_single_model(options.backbone_name)
    try:
        return load_backbone(options.backbone_name, hardware, crop_positions=options.crop_positions)
    except SpromptsError as error:
        if options.backbone or options.method != "one-pass":
            raise
        message = f"{str(error).rstrip('.')}. To use other weights, set `backbone`, such as {CLIP_B16}."
        if not hub_constants.HF_HUB_OFFLINE:
            raise SpromptsError(message) from error
    try:
        backbone = load_backbone(CLIP_B16, hardware)
    except SpromptsError:
        raise SpromptsError(message) from None
    logger.warning(
        "The backbone is %s, because HF_HUB_OFFLINE is set and %s is not cached.",
        backbone.name,
        options.backbone_name,
    )
    return backbone


def load_backbone(name: str, hardware: Hardware, *, crop_positions: bool = False) -> Backbone:
    """Load one model as `load_pretrained_weights` does, or a pair `PHOTOS+THUMBNAILS`, on `hardware`.

    `crop_positions` does not apply to a pair.
    """
    names = split_backbone_name(name)
    if len(names) == 1:
        return load_pretrained_weights(name, crop_positions=crop_positions).build_backbone(hardware)
    try:
        first, second = (load_pretrained_weights(part).build_backbone(hardware) for part in names)
    except SpromptsError as error:
        raise SpromptsError(f"In the pair {name}: {error}") from error
    if first.vit.width != second.vit.width:
        raise SpromptsError(
            f"The backbones of the pair {name} must have the same width, "
            f"not {first.vit.width} and {second.vit.width}."
        )
    return replace(
        first,
        name=f"{first.name}{PAIR_SEPARATOR}{second.name}",
        digest=hashlib.sha256(f"{first.digest}{second.digest}".encode()).hexdigest(),
        thumbnail_backbone=second,
    )


def load_pretrained_weights(name: str, *, crop_positions: bool = False) -> PretrainedWeights:
    """Return the verified weights of an open_clip model, a timm model, or a directory that contains one.

    With `crop_positions`, `REFERENCE_RESOLUTIONS` is ignored. See `Options.crop_positions`.

    Raises:
        SpromptsError: `name` is unknown or a pair, loading failed, or the encoders cannot run this variant.
    """
    _check_single_model(name)
    extraction = CachedExtraction(resolve_backbone_name(name))
    _, resolution = extraction.geometry
    if not crop_positions:
        resolution = REFERENCE_RESOLUTIONS.get(extraction.geometry, resolution)
    return PretrainedWeights(extraction, resolution)


def _check_single_model(name: str) -> None:
    if len(names := split_backbone_name(name)) > 1:
        raise SpromptsError(f"Only one-pass supports the pair {name}; choose {names[0]} or {names[1]}.")
