"""Translates the settings of a `MethodSpec` for the methods that train with `TwoPass`."""

from sprompts.evaluation.method_specs import METHOD_KINDS, MethodSpec, get_augmentation_settings
from sprompts.evaluation.results import SettingValue
from sprompts.methods.two_pass.method import (
    CONTEXT_LENGTH,
    EPOCHS,
    LEARNING_RATE,
    PROMPT_LENGTH,
    TwoPassConfig,
)


def build_two_pass_config(spec: MethodSpec) -> TwoPassConfig:
    return TwoPassConfig(
        prompt_length=spec.settings.get("prompt-length", PROMPT_LENGTH),
        context_length=spec.settings.get("context-length", CONTEXT_LENGTH),
        train_batch_size=spec.settings.get("batch"),
    )


def resolve_two_pass_settings(spec: MethodSpec) -> dict[str, SettingValue]:
    """Return the settings to report for `spec`, including defaults. `batch` appears only if it was set."""
    defaults = {
        "epochs": EPOCHS,
        "learning-rate": LEARNING_RATE,
        "prompt-length": PROMPT_LENGTH,
        "context-length": CONTEXT_LENGTH,
    }
    values = {**defaults, **spec.settings}
    settings = {name: values[name] for name in METHOD_KINDS[spec.kind].setting_names if name in values}
    return settings | get_augmentation_settings(spec.options)
