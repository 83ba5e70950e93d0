"""The default backbone, pairs of backbones, and zero-shot predictions without a text tower."""

import gc
import io
import weakref

import numpy as np
import pytest
import torch
from fixtures.frozen_backbone import write_backbone
from fixtures.tiny_backbones import generate_samples
from fixtures.tiny_siglip import write_tiny_siglip
from PIL import Image

from sprompts.backbones import loading
from sprompts.backbones.sources import resolve_backbone_name, split_backbone_name
from sprompts.core import options
from sprompts.errors import SpromptsError
from sprompts.hardware.device import CPU_FP32
from sprompts.inference import zero_shot
from sprompts.model import Model

CLASSES = ["cat", "dog"]
PAIRS = [(sample.image, sample.label) for sample in generate_samples(0)]
IMAGE = PAIRS[0][0]


@pytest.fixture(scope="module")
def image_only_backbone(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("image-only") / "model")


@pytest.fixture(autouse=True)
def _tiny_defaults(image_only_backbone, tiny_clip, monkeypatch):
    monkeypatch.setattr(options, "DEFAULT_BACKBONE", image_only_backbone)
    monkeypatch.setattr(options, "CLIP_B16", tiny_clip)
    monkeypatch.setattr(loading, "CLIP_B16", tiny_clip)


@pytest.fixture
def clip_loads(monkeypatch):
    """A weak reference to each backbone that is loaded for zero-shot predictions."""
    references = []

    def record_load(name, hardware):
        backbone = loading.load_backbone(name, hardware)
        references.append(weakref.ref(backbone))
        return backbone

    monkeypatch.setattr(zero_shot, "load_backbone", record_load)
    return references


def test_each_method_has_its_default(image_only_backbone, tiny_clip):
    assert Model(device="cpu").identity.backbone == image_only_backbone
    assert Model(device="cpu", method="s-liprompts").identity.backbone == tiny_clip


def test_short_name_resolves_to_the_library_name():
    assert resolve_backbone_name(" DINOv2-base") == "vit_base_patch14_reg4_dinov2.lvd142m"


def test_separator_in_a_directory_does_not_split_it(tmp_path):
    directory = tmp_path / "c++"
    directory.mkdir()
    assert split_backbone_name(str(directory)) == [str(directory)]
    assert split_backbone_name(f"{directory}+{directory}") == [str(directory)] * 2
    assert split_backbone_name(f"siglip2-base + {directory}") == ["ViT-B-16-SigLIP2", str(directory)]


def test_pair_has_its_own_digest_and_reuses_its_text_tower(image_only_backbone, tmp_path, clip_loads):
    siglip = write_tiny_siglip(tmp_path)
    name = f"{image_only_backbone}+{siglip}"
    pair = loading.load_backbone(name, CPU_FP32)
    assert (pair.name, pair.has_text_tower, pair.thumbnail_backbone.name) == (name, False, siglip)
    other_names = [image_only_backbone, siglip, f"{siglip}+{image_only_backbone}"]
    assert pair.digest not in [loading.load_backbone(other, CPU_FP32).digest for other in other_names]
    assert Model(backbone=name, device="cpu", classes=CLASSES).predict(IMAGE).label in CLASSES
    assert not clip_loads


@pytest.mark.parametrize(
    ("method", "name", "expected_message"),
    [
        ("one-pass", "{vit}+{clip}", "must have the same width, not 32 and 64"),
        ("one-pass", "{vit}+missing", "In the pair .*'missing' is not an open_clip model"),
        ("one-pass", "{vit}+", "is not an open_clip model"),
        ("one-pass", "{vit}+{vit}+{vit}", "is not an open_clip model"),
        ("s-liprompts", "{clip}+{clip}", "Only one-pass supports the pair"),
    ],
)
def test_invalid_pair_is_rejected(image_only_backbone, tiny_clip, method, name, expected_message):
    with pytest.raises(SpromptsError, match=expected_message):
        Model(method=method, backbone=name.format(vit=image_only_backbone, clip=tiny_clip), device="cpu")


def test_clip_is_loaded_only_while_no_session_is_active(clip_loads, tmp_path):
    model = Model(device="cpu", classes=CLASSES, epochs=0)
    first_prediction = model.predict(IMAGE)
    assert (first_prediction.label in CLASSES, first_prediction.session) == (True, None)
    model.learn("red", PAIRS)
    assert model.predict(IMAGE).domain == "red"
    model.save(tmp_path / "export")
    assert Model.load(tmp_path / "export", device="cpu", classes=CLASSES).is_ready
    gc.collect()
    assert [reference() for reference in clip_loads] == [None]

    model.activate_sessions({})
    assert model.is_ready
    assert model.predict(IMAGE).confidence == pytest.approx(first_prediction.confidence)


def test_zero_shot_prediction_equals_that_of_clip_itself(tiny_clip):
    clip_model = Model(backbone=tiny_clip, device="cpu", precision="fp32", classes=CLASSES)
    classifier = zero_shot.ZeroShotClassifier(Model(device="cpu", precision="fp32").backbone, CLASSES)
    pixels = torch.tensor(np.asarray(Image.open(io.BytesIO(IMAGE)).resize((48, 48))))[None]
    expected = clip_model.predict(pixels[0].numpy()).confidence
    assert float(classifier.compute_probabilities(pixels).max()) == pytest.approx(expected, abs=1e-4)
    # A resolution that is not a multiple of the patch size is resized to the next one.
    assert classifier.compute_probabilities(pixels[:, :46, :46]).shape == (1, 2)


def test_missing_clip_does_not_keep_removed_sessions_active(monkeypatch):
    monkeypatch.setattr(options, "CLIP_B16", "missing")
    model = Model(device="cpu", classes=CLASSES, epochs=0, defer_zero_shot=True)
    model.learn("red", PAIRS)
    with pytest.raises(SpromptsError, match=r"Zero-shot classes need CLIP, because .* has no text tower"):
        model.activate_sessions({})
    assert not model.sessions
    assert not model.is_ready


@pytest.mark.parametrize("is_offline", [False, True])
def test_unavailable_default_is_replaced_by_clip_only_in_offline_mode(tiny_clip, monkeypatch, is_offline):
    monkeypatch.setattr(options, "DEFAULT_BACKBONE", "missing")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
    with pytest.raises(SpromptsError, match="is not an open_clip model"):
        Model(device="cpu", backbone="missing")
    if is_offline:
        assert Model(device="cpu").identity.backbone == tiny_clip
    else:
        with pytest.raises(SpromptsError, match="To use other weights, set `backbone`"):
            Model(device="cpu")


def test_pretrained_weights_are_unavailable_without_the_real_weights_marker():
    with pytest.raises(SpromptsError, match="could not be loaded"):
        Model(backbone="vit_tiny_patch16_224.augreg_in21k_ft_in1k", device="cpu")
