"""The random crops that the paper's methods train on."""

import pytest
import torch

from sprompts import Model


@pytest.mark.parametrize(("options", "expected"), [({}, {False}), ({"mirror": True}, {False, True})])
def test_random_crops_are_mirrored_only_on_request(tiny_clip, options, expected):
    transforms = Model(method="s-liprompts", backbone=tiny_clip, device="cpu", **options).method.transforms
    frame = torch.arange(64, dtype=torch.uint8)[None, :, None].expand(64, -1, 3)  # Brighter on the right.
    generator = torch.Generator().manual_seed(0)
    crops = [transforms.sample_random_crop(frame, generator) for _ in range(20)]
    assert {bool(crop[0, 0, 0] > crop[0, -1, 0]) for crop in crops} == expected
