"""The encoders support what an `nn.Module` offers: buffers, hooks, `torch.compile` and `torch.export`."""

import pytest
import torch
from fixtures.precisions import PRECISIONS, compute_relative_error

from sprompts.backbones.loading import load_pretrained_weights
from sprompts.backbones.split_vit import SplitVit
from sprompts.hardware.device import CPU_FP32, select_hardware


@pytest.fixture(scope="module")
def weights(tiny_clip):
    return load_pretrained_weights(tiny_clip)


def generate_pixels(image_count, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (image_count, 32, 32, 3), dtype=torch.uint8, generator=generator).to(device)


def test_all_weights_are_buffers(weights):
    backbone = weights.build_backbone(CPU_FP32)
    for encoder in (backbone.vit, backbone.text_encoder):
        assert not list(encoder.parameters())
        assert {
            "blocks.0.qkv.weight",
            "final_norm.bias",
            "position_embeddings",
        } <= encoder.state_dict().keys()
        for module in encoder.modules():
            assert not [name for name, value in vars(module).items() if isinstance(value, torch.Tensor)]


def test_forward_hooks_observe_every_block(weights):
    backbone = weights.build_backbone(CPU_FP32)
    called_blocks = []
    for block in (*backbone.vit.blocks, *backbone.text_encoder.blocks):
        block.register_forward_hook(lambda module, inputs, output: called_blocks.append(module))
    split_vit = SplitVit(backbone.vit)
    backbone.vit(generate_pixels(2))
    split_vit.run_prompted_blocks(split_vit.run_shared_blocks(generate_pixels(2)), None)
    backbone.text_encoder.encode_texts(["a cat."])
    assert called_blocks == [*backbone.vit.blocks, *backbone.vit.blocks, *backbone.text_encoder.blocks]


@pytest.mark.parametrize(("device", "precision", "tolerance"), PRECISIONS)
def test_encoders_compile_to_one_graph(weights, device, precision, tolerance):
    torch.compiler.reset()
    backbone = weights.build_backbone(select_hardware(device, precision))
    calls = [
        (backbone.vit, (generate_pixels(2, device), torch.ones(3, backbone.vit.width, device=device))),
        (backbone.text_encoder, (backbone.text_encoder.tokenize(["a cat.", "a small dog."]),)),
    ]
    for encoder, inputs in calls:
        compiled = torch.compile(encoder, fullgraph=True, backend="aot_eager")
        assert compute_relative_error(compiled(*inputs), encoder(*inputs)) < tolerance


@pytest.mark.parametrize(("device", "precision", "tolerance"), PRECISIONS)
def test_encoders_can_be_exported(weights, device, precision, tolerance):
    backbone = weights.build_backbone(select_hardware(device, precision))
    calls = [
        (backbone.vit, generate_pixels(2, device)),
        (backbone.text_encoder, backbone.text_encoder.tokenize(["a cat.", "a small dog."])),
    ]
    for encoder, inputs in calls:
        exported = torch.export.export(encoder, (inputs,)).module()
        assert compute_relative_error(exported(inputs.flip(0)), encoder(inputs.flip(0))) < tolerance


def test_exported_vit_accepts_any_batch_size(weights):
    vit = weights.build_backbone(CPU_FP32).vit
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(vit, (generate_pixels(2),), dynamic_shapes=dynamic_shapes).module()
    torch.testing.assert_close(exported(generate_pixels(5)), vit(generate_pixels(5)))
