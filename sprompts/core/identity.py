"""The identity of a model. A session is valid only for a model with the identity that trained it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from sprompts.core.options import Options

INTERPOLATED_POSITIONS_SUFFIX = ", interpolated positions"
"""Ends the `preprocessing` of a model whose position embeddings are interpolated at every resolution."""


@dataclass(frozen=True)
class ModelIdentity:
    """Everything that determines the features that a model's sessions are trained on."""

    method: str
    backbone: str
    """The name or path that loads the backbone. It is not compared, since a backbone has several names."""
    weights_digest: str
    preprocessing: str | None = None
    """A description of how images are resized or cropped."""
    speed: str | None = None
    """None for methods whose features do not depend on the `speed` option."""

    def get_option_values(self) -> dict[str, Any]:
        """Return the `Options` keywords that create a model with this identity."""
        values: dict[str, Any] = {"method": self.method, "backbone": self.backbone}
        if self.speed is not None:
            values["speed"] = self.speed
        if self.preprocessing is not None:
            values["crop_positions"] = not self.preprocessing.endswith(INTERPOLATED_POSITIONS_SUFFIX)
        return values

    def with_options(self, options: Options) -> Self:
        """Return a copy with the method and speed of `options`, for a comparison before weights load."""
        return replace(self, method=options.method, speed=None if self.speed is None else options.speed)

    def to_json(self) -> dict[str, str]:
        data = {
            "method": self.method,
            "backbone": self.backbone,
            "weights": self.weights_digest,
            "preprocessing": self.preprocessing,
            "speed": self.speed,
        }
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Parse a stored identity. Raises ValueError if a required key is missing or a value is not text."""
        for key in ("method", "backbone", "weights", *data):
            if not isinstance(data.get(key), str):
                raise ValueError(f"the model identity's {key!r} is missing or is not text")
        return cls(
            method=data["method"],
            backbone=data["backbone"],
            weights_digest=data["weights"],
            preprocessing=data.get("preprocessing"),
            speed=data.get("speed"),
        )


def describe_mismatch(recorded: ModelIdentity, offered: ModelIdentity) -> str | None:
    """Describe the first difference, as a phrase that follows "was made with". Return None if there is none.

    A field that is None in `offered` is not compared.

    >>> recorded = ModelIdentity("one-pass", "ViT-B-16", "0", preprocessing="a", speed="exact")
    >>> describe_mismatch(recorded, replace(recorded, preprocessing="b", speed="fastest"))
    'the speed exact, not fastest'
    """
    if recorded.method != offered.method:
        return f"the method {recorded.method}, not {offered.method}"
    if recorded.weights_digest != offered.weights_digest:
        return f"the backbone {recorded.backbone}, and the weights of {offered.backbone} differ"
    if offered.speed not in (None, recorded.speed):
        return f"the speed {recorded.speed}, not {offered.speed}"
    # The preprocessing is derived from the other fields, so it is reported last.
    if offered.preprocessing not in (None, recorded.preprocessing):
        return f"the preprocessing {recorded.preprocessing}, not {offered.preprocessing}"
    return None
