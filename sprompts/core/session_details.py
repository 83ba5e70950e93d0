"""A session's metadata, and its mapping to the `details` JSON object of the registry and of exports."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sprompts.core.gate_decision import GateDecision, GateState

_KNOWN_KEYS = frozenset({"side", "head", "seen", "held_out", "before_prompts", "seconds", "gate", "normal"})


@dataclass(frozen=True)
class HeadConfig:
    """The hyperparameters of a ridge regression head."""

    width: int
    """The number of leading features that the head reads."""
    penalty: float = 0.3
    """The strength of the ridge regularization."""
    scale: float = 8.0
    """The factor that converts regression scores to logits."""
    zero_shot_weight: float = 0.0
    """The weight of the zero-shot scores of the class names."""
    zero_shot_class_count: int | None = None
    """The class count when `zero_shot_weight` was selected, or None if it was selected with all classes."""
    rarity_weight: float = 0.0
    """Divided by the square root of a class's image count, this is added to the class's score."""
    skipped_width: int = 0
    """The number of leading features, within `width`, that the regression ignores."""

    def to_json(self) -> dict[str, Any]:
        return {
            "width": self.width,
            "penalty": self.penalty,
            "scale": self.scale,
            "names": self.zero_shot_weight,
            "named": self.zero_shot_class_count,
            **({"rarity": self.rarity_weight} if self.rarity_weight else {}),
            **({"skipped": self.skipped_width} if self.skipped_width else {}),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            width=data["width"],
            penalty=data["penalty"],
            scale=data["scale"],
            zero_shot_weight=data["names"],
            zero_shot_class_count=data["named"],
            rarity_weight=data.get("rarity", 0.0),
            skipped_width=data.get("skipped", 0),
        )


@dataclass(frozen=True)
class ServingConfig:
    """What is needed, besides the tensors, to load a session."""

    resolution: int
    """The width and height of the session's input images, in pixels."""
    head: HeadConfig


@dataclass(frozen=True)
class ValidationMetrics:
    """Accuracies measured during training. Each is None if there were too few held-out images."""

    accuracy: float | None
    prompts_tuned: bool = False
    """Whether new prompts were trained and kept."""
    accuracy_before_prompts: float | None = None
    """The accuracy without the new prompts. It is stored only if `prompts_tuned` is true."""


@dataclass(frozen=True)
class SessionDetails:
    """The metadata of a session. A part that is None has no key in the JSON object.

    >>> SessionDetails(total_sample_count=40).to_json()
    {'seen': 40}
    """

    total_sample_count: int
    """The number of images that the session and all its ancestors were trained on."""
    serving: ServingConfig | None = None
    validation: ValidationMetrics | None = None
    """None for methods that measure no held-out accuracy."""
    training_seconds: float | None = None
    normal_class: str | None = None
    """The class that `anomaly_score` is measured from, or None."""
    gate: GateState | None = None
    """None if the gate has not evaluated the session."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """JSON keys that this version does not interpret. They are written back unchanged."""

    def require_serving(self) -> ServingConfig:
        """Return `serving`, or raise ValueError if it is None."""
        if self.serving is None:
            raise ValueError("its details lack the keys 'side' and 'head'")
        return self.serving

    def with_gate_decision(self, decision: GateDecision, *, fresh: bool) -> Self:
        """Return a copy that records `decision`, and whether training ignored the active session."""
        return replace(self, gate=GateState(decision, fresh))

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {}
        if self.serving is not None:
            data["side"] = self.serving.resolution
            data["head"] = self.serving.head.to_json()
        data["seen"] = self.total_sample_count
        if self.validation is not None:
            data["held_out"] = self.validation.accuracy
            if self.validation.prompts_tuned:
                data["before_prompts"] = self.validation.accuracy_before_prompts
        if self.training_seconds is not None:
            data["seconds"] = self.training_seconds
        if self.normal_class is not None:
            data["normal"] = self.normal_class
        if self.gate is not None:
            data["gate"] = self.gate.to_json()
        data.update(self.extra)
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Parse a stored `details` object.

        Raises:
            ValueError: A required key is missing, or `data` has the wrong structure.
        """
        try:
            return cls(
                total_sample_count=data["seen"],
                serving=_parse_serving_config(data),
                validation=_parse_validation_metrics(data),
                training_seconds=data.get("seconds"),
                normal_class=data.get("normal"),
                gate=GateState.from_json(data["gate"]) if "gate" in data else None,
                extra={key: value for key, value in data.items() if key not in _KNOWN_KEYS},
            )
        except KeyError as error:
            raise ValueError(f"its details lack the key {error}") from None
        except (TypeError, AttributeError) as error:
            raise ValueError(f"its details are malformed ({error})") from None


def _parse_serving_config(data: Mapping[str, Any]) -> ServingConfig | None:
    if "side" not in data and "head" not in data:
        return None
    return ServingConfig(resolution=data["side"], head=HeadConfig.from_json(data["head"]))


def _parse_validation_metrics(data: Mapping[str, Any]) -> ValidationMetrics | None:
    if "held_out" not in data:
        return None
    return ValidationMetrics(
        accuracy=data["held_out"],
        prompts_tuned="before_prompts" in data,
        accuracy_before_prompts=data.get("before_prompts"),
    )
