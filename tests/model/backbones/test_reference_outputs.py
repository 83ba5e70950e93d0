"""Compares the forward passes with those of open_clip and timm, on real weights and in every precision."""

import json
from functools import partial

import numpy as np
import open_clip
import pytest
import timm
import torch
from fixtures.precisions import PRECISIONS, compute_relative_error, requires_int8
from fixtures.tiny_backbones import TINY_CLIP
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_sample_images
from torch.nn import functional as F

from sprompts.backbones import open_clip_loader, timm_loader
from sprompts.backbones.loading import load_backbone
from sprompts.errors import SpromptsError
from sprompts.hardware.device import select_hardware

FP32 = select_hardware("cpu", "fp32")
CLIP_MODEL = "ViT-B-32"
TIMM_MODEL = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def load_photos(preprocessing):
    """Return two photographs as uint8 pixels for `Vit`, and normalized for the libraries."""
    size = (preprocessing.resolution, preprocessing.resolution)
    resized = [Image.fromarray(photo).resize(size) for photo in load_sample_images().images]
    pixels = torch.tensor(np.stack(resized))
    normalized = (pixels / 255 - torch.tensor(preprocessing.mean)) / torch.tensor(preprocessing.std)
    return pixels, normalized.permute(0, 3, 1, 2)


def write_timm_model(directory, **model_args):
    """Write a tiny timm ViT with `model_args` into `directory`, and return its backbone name."""
    model_args |= {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", **model_args)
    save_file(model.state_dict(), directory / "model.safetensors")
    data_config = {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3, "classifier": "head"}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": model_args, "pretrained_cfg": data_config}
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def write_clip_model(directory, text_config, vision_config=None):
    """Write a variant of the tiny CLIP model into `directory`, and return its backbone name."""
    config = TINY_CLIP | {
        "text_cfg": TINY_CLIP["text_cfg"] | {"layers": 3} | text_config,
        "vision_cfg": TINY_CLIP["vision_cfg"] | (vision_config or {}),
    }
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(directory)


@pytest.fixture(scope="module", params=["tiny", pytest.param(CLIP_MODEL, marks=pytest.mark.real_weights)])
def clip(request, tiny_clip):
    """A backbone name, with open_clip's model and tokenizer for it."""
    name = tiny_clip if request.param == "tiny" else request.param
    return name, *open_clip_loader.create_model(name)


@pytest.mark.parametrize(("device", "precision", "tolerance"), PRECISIONS)
def test_both_towers_match_open_clip(clip, device, precision, tolerance):
    name, reference, tokenizer = clip
    backbone = load_backbone(name, select_hardware(device, precision))
    pixels, normalized = load_photos(backbone.vit.preprocessing)
    actual = backbone.text_encoder.project_image_features(backbone.vit(pixels.to(device)))
    assert compute_relative_error(actual, reference.encode_image(normalized, normalize=True)) < tolerance
    texts = ["a cat.", "the longer description of a dog, 猫", "word " * 200]
    expected = reference.encode_text(tokenizer(texts), normalize=True)
    assert compute_relative_error(backbone.text_encoder.encode_texts(texts), expected) < tolerance


@pytest.mark.real_weights
@pytest.mark.parametrize(("device", "precision", "tolerance"), PRECISIONS)
def test_vit_matches_timm(device, precision, tolerance):
    vit = load_backbone(TIMM_MODEL, select_hardware(device, precision)).vit
    pixels, normalized = load_photos(vit.preprocessing)
    expected = timm_loader.create_model(TIMM_MODEL)(normalized)
    assert compute_relative_error(vit(pixels.to(device)), expected) < tolerance


def test_context_of_token_embeddings_matches_the_same_text(tiny_clip):
    reference, tokenizer = open_clip_loader.create_model(tiny_clip)
    context = reference.token_embedding(tokenizer(["a photo of"])[0, 1:4])
    actual = load_backbone(tiny_clip, FP32).text_encoder.encode_texts(["cat.", "dog " * 99], context)
    token_ids = tokenizer(["a photo of cat.", "a photo of " + "dog " * 99])
    assert compute_relative_error(actual, reference.encode_text(token_ids, normalize=True)) < 1e-4


@pytest.mark.parametrize(("device", "precision", "tolerance"), PRECISIONS)
def test_prompt_gradient_matches_open_clip(tiny_clip, device, precision, tolerance):
    visual = open_clip_loader.create_model(tiny_clip)[0].visual
    vit = load_backbone(tiny_clip, select_hardware(device, precision)).vit
    pixels, normalized = load_photos(vit.preprocessing)
    prompt = torch.randn(3, vit.width, generator=torch.Generator().manual_seed(0)).requires_grad_()

    def compute_gradient(output):
        return torch.autograd.grad(F.relu(output[:, :20] + 9).sum(), prompt)[0]

    tokens = visual._embeds(normalized)
    tokens = torch.cat([tokens[:, :1], visual.ln_pre(prompt).expand(2, -1, -1), tokens[:, 1:]], dim=1)
    expected = compute_gradient(visual.ln_post(visual.transformer(tokens)[:, 0]))
    actual = compute_gradient(vit(pixels.to(device), prompt.to(device)))
    assert compute_relative_error(actual, expected) < tolerance


def test_register_tokens_and_layer_scale_are_loaded(tmp_path):
    name = write_timm_model(tmp_path, reg_tokens=4, no_embed_class=True, init_values=0.3)
    vit = load_backbone(name, FP32).vit
    pixels, normalized = load_photos(vit.preprocessing)
    assert compute_relative_error(vit(pixels), timm_loader.create_model(name)(normalized)) < 1e-4


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        ({"global_pool": "avg"}, "global_pool='avg'"),
        ({"qk_norm": True}, "normalizes its queries and keys"),
        ({"scale_mlp_norm": True}, "its output differs"),
    ],
)
def test_unsupported_vit_variant_is_rejected(tmp_path, variant, cause):
    with pytest.raises(SpromptsError, match=f"is not supported: .*{cause}.*Supported are DINOv2"):
        load_backbone(write_timm_model(tmp_path, **variant), FP32)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("RN50", "its architecture is ResNet"),
        ("convnext_base", "its architecture is ConvNeXt"),
        ("resnet18", "its architecture is ResNet"),
        ("EVA02-B-16", "rotary position embeddings"),
        ("vit_small_patch16_dinov3", "rotary position embeddings"),
        ("vit_giant_patch14_dinov2", "SwiGLU"),
        ("ViT-B-16-SigLIP2-naflex", "NaFlex"),
        ("coca_ViT-B-32", "captioning model"),
        ("xlm-roberta-base-ViT-B-32", "its text tower is xlm-roberta-base"),
    ],
)
def test_unsupported_architecture_is_rejected_before_a_download(name, cause, monkeypatch):
    for function in ("timm.models._builder.load_pretrained", "open_clip.create_model"):
        monkeypatch.setattr(function, lambda *_, **__: pytest.fail("the weights were requested"))
    with pytest.raises(SpromptsError, match=f"is not supported: .*{cause}.*Supported are DINOv2"):
        load_backbone(name, FP32)


def test_layer_scale_of_both_clip_towers_is_loaded(tmp_path):
    name = write_clip_model(tmp_path, {"ls_init_value": 0.3}, {"ls_init_value": 0.2})
    reference, tokenizer = open_clip_loader.create_model(name)
    backbone = load_backbone(name, FP32)
    texts = ["a dog.", "a drawing of a house."]
    expected = reference.encode_text(tokenizer(texts), normalize=True)
    assert compute_relative_error(backbone.text_encoder.encode_texts(texts), expected) < 1e-4
    pixels, normalized = load_photos(backbone.vit.preprocessing)
    actual = backbone.text_encoder.project_image_features(backbone.vit(pixels))
    assert compute_relative_error(actual, reference.encode_image(normalized, normalize=True)) < 1e-4


@pytest.mark.parametrize(
    ("text_config", "expected_message"),
    [
        ({"pool_type": "last"}, "text tower has pool_type='last'"),
        ({"no_causal_mask": True, "ls_init_value": 1e-4}, "with no_causal_mask=True"),
        ({"proj_type": "none"}, "text tower has no projection"),
        ({"qk_norm": True}, "text tower's output differs"),
        ({"scale_fc": True}, "text tower's output differs"),
    ],
)
def test_unsupported_text_tower_is_rejected(tmp_path, text_config, expected_message):
    with pytest.raises(SpromptsError, match=expected_message):
        load_backbone(write_clip_model(tmp_path, text_config), FP32)


@pytest.mark.parametrize(
    ("name", "expected_message"), [("ViT-B-61", "is not an open_clip"), ("ViT-B-16:opnai", "ViT-B-16:openai")]
)
def test_misspelled_name_raises_instead_of_loading_random_weights(name, expected_message):
    with pytest.raises(SpromptsError, match=expected_message):
        load_backbone(name, FP32)


@pytest.mark.real_weights
def test_alternative_spelling_of_an_openai_model_selects_quick_gelu():
    model, _ = open_clip_loader.create_model("vit-b/32")
    assert type(model.visual.transformer.resblocks[0].mlp.gelu).__name__ == "QuickGELU"


@requires_int8
@pytest.mark.real_weights
@pytest.mark.parametrize("thread_count", [1, 2])
def test_int8_features_do_not_depend_on_the_batch(thread_count, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)
    vit = load_backbone("ViT-B-16", select_hardware("cpu", "int8")).vit
    pixels = load_photos(vit.preprocessing)[0][:, :128, :128].repeat(3, 1, 1, 1)
    assert compute_relative_error(vit(pixels[:1]), vit(pixels)[:1]) < 1e-5
