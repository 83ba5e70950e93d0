"""The methods that can be compared, and the parser of `NAME[:KEY=VALUE,...]`. Imports no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

from sprompts.core.names import get_name_key
from sprompts.core.options import CLIP_B16, IMAGENET_B16, MethodName, Options, Speed
from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.presets import Preset

_TRAINING_SETTINGS = ("epochs", "learning-rate", "batch")
_HEAD_SETTINGS = (*_TRAINING_SETTINGS, "head-rate")
_LANGUAGE_PROMPT_SETTINGS = (*_TRAINING_SETTINGS, "prompt-length", "context-length")


class MethodKind(NamedTuple):
    """The static properties of a method that can be evaluated."""

    setting_names: tuple[str, ...]
    default_backbone: str | None
    """The backbone that the S-Prompts paper uses for it. None selects the daemon's default."""
    daemon_method: MethodName | None = None
    """The daemon method whose training code it uses, if any."""
    uses_routing: bool = False
    """Whether it trains one session per domain and routes each image to a session."""
    needs_text_tower: bool = False
    supports_normal_class: bool = False


METHOD_KINDS = {
    "one-pass": MethodKind(
        ("epochs", "learning-rate", "speed"), None, "one-pass", uses_routing=True, supports_normal_class=True
    ),
    "s-liprompts": MethodKind(
        _LANGUAGE_PROMPT_SETTINGS, CLIP_B16, "s-liprompts", uses_routing=True, needs_text_tower=True
    ),
    "s-iprompts": MethodKind(
        (*_TRAINING_SETTINGS, "prompt-length"), IMAGENET_B16, "s-iprompts", uses_routing=True
    ),
    "shared-prompts": MethodKind(_LANGUAGE_PROMPT_SETTINGS, CLIP_B16, "s-liprompts", needs_text_tower=True),
    "fixed-language": MethodKind(
        _LANGUAGE_PROMPT_SETTINGS, CLIP_B16, "s-liprompts", uses_routing=True, needs_text_tower=True
    ),
    "zero-shot": MethodKind((), CLIP_B16, needs_text_tower=True),
    "ridge": MethodKind((), CLIP_B16),
    "finetune": MethodKind(_HEAD_SETTINGS, IMAGENET_B16),
    "ewc": MethodKind((*_HEAD_SETTINGS, "strength"), IMAGENET_B16),
    "lwf": MethodKind((*_HEAD_SETTINGS, "strength"), IMAGENET_B16),
    "l2p": MethodKind((*_HEAD_SETTINGS, "prompt-length"), IMAGENET_B16),
    "dytox": MethodKind((*_HEAD_SETTINGS, "exemplars"), IMAGENET_B16),
}
ROUTING_RULES = ("nearest", "mix", "oracle", "random", "vote")
MIN_BATCH_NORM_SIZE = 4
"""The smallest batch from which DyTox computes batch norm statistics."""


class _SettingRange(NamedTuple):
    value_type: type[int] | type[float]
    minimum: float
    maximum: float


_SETTING_RANGES = {
    "epochs": _SettingRange(int, 0, 10_000),
    "learning-rate": _SettingRange(float, 1e-12, 100),
    "head-rate": _SettingRange(float, 1e-12, 100),
    "batch": _SettingRange(int, 1, 65_536),
    "prompt-length": _SettingRange(int, 1, 200),
    "context-length": _SettingRange(int, 1, 64),
    "strength": _SettingRange(float, 0, 1e9),
    "exemplars": _SettingRange(int, 0, 100_000),
}


@dataclass(frozen=True)
class MethodSpec:
    """A method with its settings: one row of a comparison."""

    name: str
    """The kind and its inline settings, such as `dytox:exemplars=100`."""
    kind: str
    """A key of `METHOD_KINDS`."""
    settings: Mapping[str, Any]
    """The settings that override the method's defaults, by their command-line names."""
    options: Options

    def select_normal_class(self, normal_class: str | None) -> str | None:
        """Return a dataset's `normal_class`, or None if this method trains it like any other class."""
        return normal_class if METHOD_KINDS[self.kind].supports_normal_class else None


def parse_method_specs(
    texts: Sequence[str], options: Options, preset: Preset | None = None
) -> list[MethodSpec]:
    """Parse `--method` values, expanding `all` and dropping duplicates.

    Inline settings override `options`, which override the hyperparameters of `preset`.

    >>> [spec] = parse_method_specs(["DyTox:exemplars=100"], Options(epochs=2))
    >>> spec.name, spec.settings
    ('dytox:exemplars=100', {'epochs': 2, 'exemplars': 100})
    """
    specs_by_name = {}
    for text in texts:
        for spec_text in METHOD_KINDS if get_name_key(text) == "all" else [text]:
            spec = _parse_method_spec(spec_text, options, preset)
            specs_by_name[spec.name] = spec
    specs = list(specs_by_name.values())
    if options.learning_rate:
        _check_shared_learning_rate(specs)
    return specs


def parse_routing_rules(
    specs: Sequence[MethodSpec],
    routing_names: Sequence[str],
    centroid_counts: Sequence[int],
    neighbor_counts: Sequence[int],
) -> list[str]:
    """Return the routing ablations of `--routing`, `--centroids` and `--neighbours`, as results name them."""
    requested_names = [get_name_key(name) for name in routing_names]
    for name in requested_names:
        if name not in (*ROUTING_RULES, "all"):
            raise SpromptsError(f"There is no routing {name!r}; choose from {', '.join(ROUTING_RULES)}, all.")
    rules = [name for name in ROUTING_RULES if name in requested_names or "all" in requested_names]
    rules += [f"centroids={count}" for count in sorted(set(centroid_counts))]
    rules += [f"neighbours={count}" for count in sorted(set(neighbor_counts))]
    if rules and not any(METHOD_KINDS[spec.kind].uses_routing for spec in specs):
        raise SpromptsError(
            "None of these methods routes images, so --routing, --centroids and --neighbours do not apply."
        )
    return rules


def get_augmentation_settings(options: Options) -> dict[str, bool]:
    """Return the augmentation that `options` results in, as the settings of a report name it."""
    return {"augment": options.augment, "mirror": options.augment and bool(options.mirror)}


def _check_shared_learning_rate(specs: Sequence[MethodSpec]) -> None:
    """Reject one `--learning-rate` for methods that need rates that are orders of magnitude apart.

    There are three such groups: the daemon's prompts, L2P's prompts and fine-tuned backbones.
    """
    name_by_group = {
        (METHOD_KINDS[spec.kind].daemon_method is None, spec.kind == "l2p"): spec.name
        for spec in specs
        if "learning-rate" in spec.settings and "learning-rate=" not in spec.name
    }
    if len(name_by_group) > 1:
        raise SpromptsError(
            f"No single learning rate suits {' and '.join(name_by_group.values())}; "
            "set it per method, as in finetune:learning-rate=1e-5."
        )


def _parse_method_spec(text: str, options: Options, preset: Preset | None) -> MethodSpec:
    kind_name, _, settings_text = text.lower().replace("_", "-").replace(" ", "").partition(":")
    kind = METHOD_KINDS.get(kind_name)
    if kind is None:
        raise SpromptsError(f"There is no method {kind_name!r}; choose from {', '.join(METHOD_KINDS)}, all.")
    inline_settings = dict(_parse_setting(kind_name, pair) for pair in settings_text.split(",") if pair)
    settings = _merge_settings(kind_name, inline_settings, options, preset)
    if settings.get("epochs") == 0 and kind_name != "one-pass":
        raise SpromptsError(f"Method {kind_name} needs at least one epoch, not epochs=0.")
    if kind_name == "dytox" and settings.get("batch", MIN_BATCH_NORM_SIZE) < MIN_BATCH_NORM_SIZE:
        raise SpromptsError(
            f"Method dytox needs a batch of at least {MIN_BATCH_NORM_SIZE}, not batch={settings['batch']}."
        )
    method_options = replace(
        options,
        method=kind.daemon_method or options.method,
        backbone=_select_backbone(kind, options.backbone),
        speed=settings.get("speed", options.speed),
        epochs=settings.get("epochs"),
        learning_rate=settings.get("learning-rate"),
        mirror=preset.mirror if preset and options.mirror is None else options.mirror,
        classes=(),
    )
    suffix = ",".join(f"{key}={inline_settings[key]}" for key in kind.setting_names if key in inline_settings)
    name = f"{kind_name}:{suffix}" if suffix else kind_name
    return MethodSpec(name=name, kind=kind_name, settings=settings, options=method_options)


def _select_backbone(kind: MethodKind, backbone: str | None) -> str | None:
    """Return a method's backbone. Of a pair, each method but `one-pass` gets the first that it can run."""
    if not backbone or kind.daemon_method == "one-pass":
        return backbone or kind.default_backbone
    from sprompts.backbones.sources import split_backbone_name

    names = split_backbone_name(backbone)
    if len(names) == 1:
        return backbone
    if kind.needs_text_tower:
        from sprompts.backbones.open_clip_loader import is_known_model

        return next(filter(is_known_model, names), names[0])
    return names[0]


def _merge_settings(
    kind_name: str, inline_settings: Mapping[str, Any], options: Options, preset: Preset | None
) -> dict[str, Any]:
    """Return the value with the highest precedence for each setting that the method accepts."""
    kind = METHOD_KINDS[kind_name]
    merged: dict[str, Any] = {}
    # A preset holds the paper's hyperparameters, and `one-pass` is not in the paper.
    if preset and kind_name != "one-pass":
        merged["epochs"] = preset.epochs
        merged["batch"] = preset.batch_size
        merged["learning-rate"] = preset.learning_rate if kind.daemon_method else None
    from_options = {"epochs": options.epochs, "learning-rate": options.learning_rate, "speed": options.speed}
    merged |= {key: value for key, value in from_options.items() if value is not None}
    merged |= inline_settings
    return {key: merged[key] for key in kind.setting_names if merged.get(key) is not None}


def _parse_setting(kind_name: str, pair: str) -> tuple[str, str | float]:
    """Parse and validate one `KEY=VALUE`."""
    key, _, text = pair.partition("=")
    setting_names = METHOD_KINDS[kind_name].setting_names
    if key not in setting_names:
        raise SpromptsError(
            f"Method {kind_name} has no setting {key!r}; it has {', '.join(setting_names) or 'none'}."
        )
    if key == "speed":
        if text not in get_args(Speed):
            raise SpromptsError(f"The speed must be one of {', '.join(get_args(Speed))}, not {text!r}.")
        return key, text
    value_type, minimum, maximum = _SETTING_RANGES[key]
    try:
        value = value_type(text)
    except ValueError:
        value = math.nan
    if not minimum <= value <= maximum:
        type_name = "an integer" if value_type is int else "a number"
        raise SpromptsError(
            f"The {key} of {kind_name} must be {type_name} from {minimum:g} to {maximum:g}, not {text!r}."
        )
    return key, value
