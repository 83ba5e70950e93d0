"""The options of a `Model`. This module imports no torch, so that settings load quickly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from sprompts.errors import SpromptsError

MethodName = Literal["one-pass", "s-liprompts", "s-iprompts"]
Precision = Literal["auto", "fp32", "bf16", "int8"]
Speed = Literal["exact", "balanced", "fastest"]

CLIP_B16 = "ViT-B-16"
IMAGENET_B16 = "vit_base_patch16_224.augreg2_in21k_ft_in1k"
DEFAULT_BACKBONE = f"dinov2-base+{CLIP_B16}"
"""The backbone of `one-pass` for a new registry or model."""


@dataclass(frozen=True)
class Options:
    """How a model trains and where it runs. The field names are the keywords of `Model`."""

    method: MethodName = "one-pass"
    backbone: str | None = None
    """A short name (`dinov2-base`), an open_clip or timm name, a directory, or a pair `PHOTOS+THUMBNAILS`."""
    device: str = "auto"
    precision: Precision = "auto"
    speed: Speed = "balanced"
    epochs: int | None = None
    """None selects the method's default."""
    learning_rate: float | None = None
    """None selects the method's default."""
    augment: bool = True
    """Whether `s-liprompts` and `s-iprompts` train on random crops, as the paper does."""
    mirror: bool | None = None
    """Whether half of the random crops are mirrored, which changes the label of digits, text or a left part.

    None means false, except under a preset of `evaluate`, which follows the paper.
    """
    classes: tuple[str, ...] = ()
    """Class names for zero-shot predictions, which are served while no session is active."""
    scratch: Path | None = None
    """The directory for the anonymous temporary files of training data that does not fit in memory."""
    batch_size: int | None = None
    """Images per forward pass of the backbone. None selects the device's default."""
    seed: int = 0
    crop_positions: bool = False
    """Whether DINOv2 runs relative to its stored grid, with cropped position embeddings, as CLIP does.

    That is slower and less accurate. It is set from a stored identity whose sessions were trained that way.
    """

    def __post_init__(self) -> None:
        _validate_choice("method", self.method, get_args(MethodName))
        _validate_choice("precision", self.precision, get_args(Precision))
        _validate_choice("speed", self.speed, get_args(Speed))
        if isinstance(self.classes, str):
            raise SpromptsError("The classes must be a list of names, not one string.")

    @property
    def backbone_name(self) -> str:
        """`backbone` as text, or the method's default backbone if it is not set."""
        defaults = {"one-pass": DEFAULT_BACKBONE, "s-liprompts": CLIP_B16, "s-iprompts": IMAGENET_B16}
        return str(self.backbone or "") or defaults[self.method]


def _validate_choice(option_name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise SpromptsError(f"The {option_name} must be one of {', '.join(choices)}, not {value!r}.")
