"""Parsing of `--method` values."""

import pytest

from sprompts.core.options import CLIP_B16, IMAGENET_B16, Options
from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.presets import PRESETS
from sprompts.evaluation.method_specs import METHOD_KINDS, get_augmentation_settings, parse_method_specs


def test_inline_settings_override_options_which_override_preset():
    texts = ["one-pass", "S_LiPrompts", "s-iprompts: epochs=3, Batch=8", "ewc", "ridge", "ridge"]
    one_pass, s_liprompts, s_iprompts, ewc, ridge = parse_method_specs(texts, Options(), PRESETS["cddb-hard"])
    assert one_pass.options.epochs is ewc.options.learning_rate is None
    assert s_liprompts.settings == {"epochs": 50, "learning-rate": 0.01, "batch": 128}
    assert s_iprompts.name == "s-iprompts:epochs=3,batch=8"
    assert (s_iprompts.options.epochs, s_iprompts.settings["batch"]) == (3, 8)
    assert (ewc.options.backbone, ridge.options.backbone) == (IMAGENET_B16, CLIP_B16)

    specs = parse_method_specs(["all"], Options(epochs=2, backbone="ViT-B-32"), PRESETS["cddb-hard"])
    assert {(spec.options.backbone, spec.settings.get("epochs", 2)) for spec in specs} == {("ViT-B-32", 2)}
    assert [spec.name for spec in specs] == list(METHOD_KINDS)


def test_only_one_pass_gets_both_backbones_of_a_pair():
    pair = f"{IMAGENET_B16}+{CLIP_B16}"
    specs = parse_method_specs(["one-pass", "ridge", "zero-shot"], Options(backbone=pair))
    assert [spec.options.backbone for spec in specs] == [pair, IMAGENET_B16, CLIP_B16]
    assert parse_method_specs(["one-pass"], Options())[0].options.backbone_name == Options().backbone_name


@pytest.mark.parametrize(
    ("mirror", "preset", "expected"),
    [(None, None, False), (None, "core50", True), (False, "core50", False), (True, None, True)],
)
def test_images_are_mirrored_only_on_request_or_under_a_preset(mirror, preset, expected):
    specs = parse_method_specs(["s-liprompts", "ewc"], Options(mirror=mirror), PRESETS.get(preset))
    assert [get_augmentation_settings(spec.options)["mirror"] for spec in specs] == [expected] * 2


@pytest.mark.parametrize(
    ("texts", "expected_error"),
    [
        (["ridge:epochs=2"], "no setting 'epochs'; it has none"),
        (["l2p:epochs=1.5"], "an integer"),
        (["l2p:epochs=0"], "at least one epoch"),
        (["ewc:strength=nan"], "a number from 0"),
        (["ewc:strength"], "a number from 0"),
        (["one-pass:speed=slow"], "one of exact"),
        (["s-iprompts", "finetune"], "No single learning rate suits s-iprompts and finetune"),
        (["ewc", "l2p"], "No single learning rate suits ewc and l2p"),
        (["dytox:batch=2"], "at least 4"),
    ],
)
def test_invalid_spec_raises_error_with_cause(texts, expected_error):
    with pytest.raises(SpromptsError, match=expected_error):
        parse_method_specs(texts, Options(learning_rate=0.01))
