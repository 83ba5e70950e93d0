"""SigLIP, which has attention pooling instead of a class token, and a bidirectional text tower."""

import pytest
import torch
from fixtures.precisions import PRECISIONS, compute_relative_error
from fixtures.tiny_backbones import generate_samples
from fixtures.tiny_siglip import VOCABULARY, write_tiny_siglip

from sprompts.backbones import open_clip_loader
from sprompts.backbones.loading import load_backbone
from sprompts.errors import SpromptsError
from sprompts.hardware.device import CPU_FP32, select_hardware
from sprompts.model import Model

pytest.importorskip("tokenizers", "1.0", reason="a CUDA image without a network may lack it")


@pytest.fixture(scope="module")
def tiny_siglip(tmp_path_factory):
    return write_tiny_siglip(tmp_path_factory.mktemp("tiny-siglip"))


@pytest.mark.parametrize(("device", "precision", "tolerance"), PRECISIONS)
def test_both_towers_match_open_clip(tiny_siglip, device, precision, tolerance):
    reference, tokenizer = open_clip_loader.create_model(tiny_siglip)
    backbone = load_backbone(tiny_siglip, select_hardware(device, precision))
    config = backbone.vit.preprocessing
    pixels = torch.randint(256, (2, 32, 32, 3), generator=torch.Generator().manual_seed(0))
    normalized = ((pixels / 255 - torch.tensor(config.mean)) / torch.tensor(config.std)).permute(0, 3, 1, 2)
    actual = backbone.text_encoder.project_image_features(backbone.vit(pixels.to(device)))
    assert compute_relative_error(actual, reference.encode_image(normalized, normalize=True)) < tolerance
    texts = ["a cat.", "word " * 200]
    expected = reference.encode_text(tokenizer(texts), normalize=True)
    assert compute_relative_error(backbone.text_encoder.encode_texts(texts), expected) < tolerance


def test_lower_resolution_matches_timm_with_interpolated_positions(tiny_siglip):
    trunk = open_clip_loader.create_model(tiny_siglip)[0].visual.trunk
    trunk.set_input_size((20, 20))
    vit = load_backbone(tiny_siglip, CPU_FP32).vit
    torch.testing.assert_close(vit.get_position_embeddings(5), trunk.pos_embed[0])


def test_tokenizer_canonicalizes_pads_and_keeps_the_end_token(tiny_siglip):
    rows = load_backbone(tiny_siglip, CPU_FP32).text_encoder.tokenize(["A_b!", "c" * 99]).tolist()
    short_tokens, long_tokens = ([VOCABULARY[token_id] for token_id in row] for row in rows)
    assert short_tokens == ["a", " ", "b", "<eos>", *["<pad>"] * 60]
    assert long_tokens == [*["c"] * 63, "<eos>"]


def test_classes_that_differ_only_in_punctuation_are_rejected(tiny_siglip):
    with pytest.raises(SpromptsError, match=r"'c' and 'c\+\+' have the same SigLIP tokens: punctuation"):
        Model(backbone=tiny_siglip, classes=["c", "c++"], device="cpu")


@pytest.mark.parametrize("method", ["one-pass", "s-liprompts"])
def test_model_predicts_zero_shot_and_then_learns(tiny_siglip, method):
    model = Model(backbone=tiny_siglip, method=method, classes=["cat", "dog"], device="cpu", epochs=1)
    queries = generate_samples(0, per_class=2, seed=1) + generate_samples(1, per_class=2, seed=1)
    assert model.predict(queries[0].image).label in ("cat", "dog")
    for index, domain in enumerate(["red", "green"]):
        model.learn(domain, [(sample.image, sample.label) for sample in generate_samples(index, 12)])
    predictions = model.predict([sample.image for sample in queries])
    assert [prediction.domain for prediction in predictions] == ["red"] * 4 + ["green"] * 4
    if method == "one-pass":
        assert [prediction.label for prediction in predictions] == [sample.label for sample in queries]
