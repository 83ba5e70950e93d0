"""The ViT at other resolutions than its stored one, and the stored identities that depend on that."""

import json

import pytest
import timm
import torch
from fixtures.precisions import PRECISIONS, compute_relative_error
from fixtures.tiny_backbones import generate_samples
from safetensors.torch import save_file

from sprompts.backbones.loading import load_backbone
from sprompts.core.options import Options
from sprompts.hardware.device import CPU_FP32, select_hardware
from sprompts.model import Model

ARCHITECTURE = "vit_small_patch14_reg4_dinov2"
MODEL_ARGUMENTS = {"img_size": 518, "embed_dim": 16, "depth": 4, "num_heads": 1, "init_values": 1.0}


@pytest.fixture(scope="module")
def tiny_dinov2(tmp_path_factory):
    """The name of a narrow model with DINOv2's 37 by 37 grid of 14 px patches."""
    directory = tmp_path_factory.mktemp("tiny-dinov2")
    torch.manual_seed(0)
    state = timm.create_model(ARCHITECTURE, **MODEL_ARGUMENTS).state_dict()
    state["pos_embed"].normal_(std=0.5)
    save_file(state, directory / "model.safetensors")
    data_config = {"input_size": [3, 518, 518], "mean": [0.5] * 3, "std": [0.5] * 3, "classifier": "head"}
    config = {"architecture": ARCHITECTURE, "model_args": MODEL_ARGUMENTS, "pretrained_cfg": data_config}
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def generate_pixels(resolution):
    return torch.randint(256, (2, resolution, resolution, 3), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("device", "precision", "tolerance"), PRECISIONS)
def test_dinov2_matches_timm_at_every_grid_size(tiny_dinov2, device, precision, tolerance):
    vit = load_backbone(tiny_dinov2, select_hardware(device, precision)).vit
    assert (vit.reference_grid_size, vit.preprocessing.resolution) == (16, 224)
    reference = timm.create_model(
        f"local-dir:{tiny_dinov2}", pretrained=True, num_classes=0, dynamic_img_size=True
    )
    for grid_size in (1, 8, 37, 38, 8):
        pixels = generate_pixels(14 * grid_size)
        expected = reference.requires_grad_(False)((pixels / 127.5 - 1).permute(0, 3, 1, 2))
        assert compute_relative_error(vit(pixels.to(device)), expected) < tolerance


def test_model_with_one_grid_crops_below_it_and_interpolates_above(tiny_clip):
    vit = load_backbone(tiny_clip, CPU_FP32).vit
    stored = vit.position_embeddings
    assert vit.reference_grid_size == 14
    assert torch.equal(vit.get_position_embeddings(9), stored[3:12, 3:12].flatten(0, 1))
    expected = timm.layers.resample_abs_pos_embed(stored.flatten(0, 1)[None], [20, 20], num_prefix_tokens=0)
    torch.testing.assert_close(vit.get_position_embeddings(20), expected[0])


def test_compiled_graphs_read_the_cached_embeddings(tiny_dinov2):
    torch.compiler.reset()
    vit = load_backbone(tiny_dinov2, CPU_FP32).vit
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(vit.embed_pixels, fullgraph=True, backend=record_graph)
    for grid_size in (3, 4, 5, 3, 4):
        pixels = generate_pixels(14 * grid_size)
        expected = vit.embed_pixels(pixels)
        torch.testing.assert_close(compiled(pixels), expected)
    assert len(graphs) == 3
    assert not any("interpolate" in code for code in graphs)


@pytest.mark.parametrize(
    ("method", "cropped_preprocessing"),
    [("one-pass", "whole frame at 448 px, thumbnails at 294 px"), ("s-iprompts", "centre crop at 518 px")],
)
def test_stored_identity_selects_cropping_or_interpolation(tiny_dinov2, method, cropped_preprocessing):
    options = Options(method=method, backbone=tiny_dinov2, device="cpu")
    cropped = Model(options, crop_positions=True)
    interpolated = Model(options)
    assert cropped.identity.preprocessing == cropped_preprocessing
    assert interpolated.identity.preprocessing != cropped_preprocessing
    stored = cropped.backbone.vit.position_embeddings
    assert torch.equal(cropped.backbone.vit.get_position_embeddings(21), stored[8:29, 8:29].flatten(0, 1))
    for model in (cropped, interpolated):
        assert Model(device="cpu", **model.identity.get_option_values()).identity == model.identity


def test_export_with_cropped_positions_predicts_the_same_and_learns(tiny_dinov2, tmp_path):
    pairs = [(sample.image, sample.label) for sample in generate_samples(0, per_class=5)]
    model = Model(backbone=tiny_dinov2, device="cpu", epochs=0, crop_positions=True)
    model.learn("red", pairs)
    model.save(tmp_path / "export")
    loaded = Model.load(tmp_path / "export", device="cpu", epochs=0)
    assert loaded.predict(pairs[0][0]).confidence == pytest.approx(model.predict(pairs[0][0]).confidence)
    assert loaded.learn("red", pairs).details.total_sample_count == 20
