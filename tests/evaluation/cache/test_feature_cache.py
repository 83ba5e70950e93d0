"""The feature cache wraps the backbone, and runs it only for images that miss."""

import sqlite3
from contextlib import closing

import pytest
import torch

from sprompts.backbones.loading import load_backbone
from sprompts.evaluation.cache.feature_cache import FeatureCache
from sprompts.hardware.device import select_hardware

PIXELS = torch.randint(256, (3, 56, 56, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def backbone(tiny_clip):
    return load_backbone(tiny_clip, select_hardware("cpu", "fp32"))


@pytest.fixture
def cache(backbone):
    with closing(sqlite3.connect(":memory:")) as database:
        yield FeatureCache(database, backbone)


@pytest.fixture
def pass_sizes(backbone):
    """The number of images in each forward pass of the ViT."""
    sizes = []
    with backbone.vit.register_forward_hook(lambda module, inputs, output: sizes.append(len(output))):
        yield sizes


def test_only_missing_images_are_encoded_and_backbone_is_unpatched(backbone, cache, pass_sizes):
    cache.encode_images(PIXELS[1:2])
    features = cache.encode_images(PIXELS)
    assert torch.equal(cache.encode_images(PIXELS), features)
    assert pass_sizes == [1, 2]
    assert torch.allclose(backbone.vit(PIXELS), features, atol=1e-5)
    assert pass_sizes == [1, 2, 3]


def test_disabled_disk_cache_encodes_every_image(cache, pass_sizes):
    cache.encode_images(PIXELS)
    with cache.disable_disk_cache():
        cache.encode_images(PIXELS)
    cache.encode_images(PIXELS)
    assert pass_sizes == [3, 3]


def test_prompted_passes_are_cached_only_inside_memory_cache_block(backbone, cache, pass_sizes):
    prompts = torch.ones(len(PIXELS), 2, backbone.vit.width)
    with cache.enable_memory_cache():
        cache.encode_images(PIXELS, prompts)
        cache.encode_images(PIXELS, prompts)
        assert pass_sizes == [3]
        cache.encode_images(PIXELS, -prompts)
        assert pass_sizes == [3, 3]
    cache.encode_images(PIXELS, prompts)
    assert pass_sizes == [3, 3, 3]
