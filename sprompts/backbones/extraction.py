"""Loads a backbone through its library, and verifies that the encoders compute what the library does."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sprompts.backbones import open_clip_loader, timm_loader
from sprompts.backbones.text_encoder import TextEncoder
from sprompts.backbones.vit import Vit
from sprompts.backbones.weights import TextWeights, TowerWeights, UnsupportedBackboneError, VisionWeights
from sprompts.errors import SpromptsError
from sprompts.hardware.device import CPU_FP32

VERIFIED_BLOCK_COUNT = 2
"""Blocks whose output is compared with the library's. The others have the same structure."""
MAX_RELATIVE_ERROR = 1e-2
VERIFIED_TEXTS = ("a cat.", "a photo of a scratch, 2 mm deep.")
"""They differ in length, so that the comparison covers padding."""
SUPPORTED_FAMILIES = (
    "Supported are DINOv2 (dinov2-small, dinov2-base), CLIP ViTs (ViT-B-16), SigLIP 2 at a fixed resolution "
    "(siglip2-base) and timm's plain ViTs."
)


class ExtractedWeights(NamedTuple):
    """The verified weights of a backbone."""

    vision: VisionWeights
    text: TextWeights | None
    repository: str | None
    """The Hugging Face repository that they were downloaded from, if any."""


def extract_weights(name: str) -> ExtractedWeights:
    """Load an open_clip model, a timm model, or a directory that contains one.

    Both libraries have many variants, some of which the encoders would load and then compute wrongly, so
    each tower's first blocks are compared with the library's.

    Raises:
        SpromptsError: `name` is unknown, loading failed, or the encoders cannot run this variant.
    """
    try:
        if open_clip_loader.is_known_model(name):
            return _extract_from_open_clip(name)
        if timm_loader.is_known_model(name):
            return _extract_from_timm(name)
    except UnsupportedBackboneError as error:
        raise SpromptsError(f"Backbone {name} is not supported: {error}. {SUPPORTED_FAMILIES}") from None
    except (SpromptsError, MemoryError):
        raise
    except Exception as error:  # The libraries raise many types for a failed download or an unknown layout.
        message = str(error).strip()
        cause = message.splitlines()[0] if message else type(error).__name__
        raise SpromptsError(f"Backbone {name} could not be loaded: {cause}") from error
    raise SpromptsError(
        f"Backbone {name!r} is not an open_clip model, a timm model or a directory that contains one. "
        f"{SUPPORTED_FAMILIES}"
    )


def _extract_from_open_clip(name: str) -> ExtractedWeights:
    with _SkipWeightInitialization():
        model, tokenizer = open_clip_loader.create_model(name)
    vision, text = open_clip_loader.extract_weights(model, tokenizer)
    for blocks in open_clip_loader.get_block_lists(model):
        del blocks[VERIFIED_BLOCK_COUNT:]
    _verify_image_tower(vision, model.encode_image, text.image_projection)
    _verify_text_tower(text, model.encode_text)
    return ExtractedWeights(vision, text, open_clip_loader.get_repository(name))


def _extract_from_timm(name: str) -> ExtractedWeights:
    with _SkipWeightInitialization():
        model = timm_loader.create_model(name)
    vision = timm_loader.extract_weights(model)
    del model.blocks[VERIFIED_BLOCK_COUNT:]
    _verify_image_tower(vision, model)
    return ExtractedWeights(vision, None, timm_loader.get_repository(model))


def _verify_image_tower(
    weights: VisionWeights, reference_forward: Callable[[Tensor], Tensor], projection: Tensor | None = None
) -> None:
    """Raise unless `Vit`, followed by `projection`, reproduces `reference_forward` on a random image."""
    preprocessing = weights.preprocessing
    shape = (1, preprocessing.resolution, preprocessing.resolution, 3)
    pixels = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
    actual = Vit(replace(weights, tower=_truncate_tower(weights.tower)), CPU_FP32)(pixels)
    if projection is not None:
        actual = actual @ projection
    normalized = (pixels / 255 - torch.tensor(preprocessing.mean)) / torch.tensor(preprocessing.std)
    expected = reference_forward(normalized.permute(0, 3, 1, 2))
    if not _is_close(actual, expected):
        raise UnsupportedBackboneError("its output differs from that of standard transformer blocks")


def _verify_text_tower(weights: TextWeights, reference_forward: Callable[[Tensor], Tensor]) -> None:
    """Raise unless `TextEncoder` reproduces `reference_forward`, which takes token ids."""
    encoder = TextEncoder(replace(weights, tower=_truncate_tower(weights.tower)), CPU_FP32)
    expected = F.normalize(reference_forward(weights.tokenize(list(VERIFIED_TEXTS))), dim=-1)
    if not _is_close(encoder.encode_texts(VERIFIED_TEXTS), expected):
        raise UnsupportedBackboneError("its text tower's output differs from that of standard blocks")


def _truncate_tower(tower: TowerWeights) -> TowerWeights:
    return replace(tower, blocks=tower.blocks[:VERIFIED_BLOCK_COUNT])


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether the shapes are equal and the relative error is small. NaN is not close to anything."""
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() < MAX_RELATIVE_ERROR * expected.norm())


class _SkipWeightInitialization(TorchFunctionMode):
    """Disables `torch.nn.init`, which takes seconds to draw weights that the checkpoint then overwrites."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return function(*args, **(kwargs or {}))
