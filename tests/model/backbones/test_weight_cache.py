"""The weight cache changes how fast a backbone loads, and never what it computes."""

import gc
import os
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from fixtures.precisions import requires_int8
from safetensors.torch import load_file, save_file

from sprompts.backbones import extraction, loading, weight_cache
from sprompts.backbones.loading import load_backbone
from sprompts.backbones.weight_cache import WeightCache
from sprompts.errors import SpromptsError
from sprompts.hardware.device import CPU_FP32, select_hardware

PIXELS = torch.randint(256, (2, 56, 56, 3), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def name(tiny_clip, tmp_path):
    """A backbone that is not cached yet."""
    return str(shutil.copytree(tiny_clip, tmp_path / "model"))


@pytest.fixture
def extractions(monkeypatch):
    """A weak reference to the text tower of each load through the library."""
    references = []
    extract_weights = extraction.extract_weights

    def record_extraction(name):
        weights = extract_weights(name)
        references.append(weakref.ref(weights.text))
        return weights

    monkeypatch.setattr(extraction, "extract_weights", record_extraction)
    return references


def compute_outputs(name, hardware=CPU_FP32):
    backbone = load_backbone(name, hardware)
    return backbone.vit(PIXELS), backbone.text_encoder.encode_texts(["a cat."])


def change_weights(name):
    """Change one tensor, and keep the file's size and mtime."""
    path = Path(name) / "open_clip_model.safetensors"
    stat = path.stat()
    state = {key: tensor.clone() for key, tensor in load_file(path).items()}
    state["visual.ln_post.bias"] += 1
    save_file(state, path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_hit_has_the_same_digest_and_outputs(name, extractions):
    extracted = load_backbone(name, CPU_FP32)
    cached = load_backbone(name, CPU_FP32)
    assert (cached.digest, cached.vit.preprocessing) == (extracted.digest, extracted.vit.preprocessing)
    torch.testing.assert_close(cached.vit(PIXELS), extracted.vit(PIXELS))
    assert cached.text_encoder.encode_texts(["a cat."]).shape == (1, 32)
    assert len(extractions) == 1


@requires_int8
def test_smoothing_is_calibrated_once_for_the_same_weights(name, monkeypatch):
    hardware = select_hardware("cpu", "int8")
    expected = compute_outputs(name, hardware)
    monkeypatch.setattr(loading, "smooth_weights", lambda weights: 1 / 0)
    torch.testing.assert_close(compute_outputs(name, hardware), expected)
    change_weights(name)
    with pytest.raises(ZeroDivisionError):
        load_backbone(name, hardware)


@requires_int8
def test_first_load_retains_no_copy_of_the_weights_that_it_cached(name, monkeypatch):
    references = []
    write_value = WeightCache.write_value

    def record_write(cache, key, value):
        if key != "origin":
            references.append(weakref.ref(value["weights"].tower.blocks[0].qkv.weight.untyped_storage()))
        return write_value(cache, key, value)

    monkeypatch.setattr(WeightCache, "write_value", record_write)
    backbone = load_backbone(name, select_hardware("cpu", "int8"))
    gc.collect()
    assert [reference() is None for reference in references] == [True, True, True]
    assert backbone.vit(PIXELS).isfinite().all()


def test_unused_text_tower_is_not_in_memory(name, extractions):
    backbone = load_backbone(name, CPU_FP32)
    gc.collect()
    assert backbone.has_text_tower
    assert extractions[0]() is None


def test_hit_imports_no_model_library(name):
    load_backbone(name, select_hardware("cpu"))
    script = (
        "import sys; from sprompts.model import Model; Model(backbone=sys.argv[1], device='cpu');"
        "print(*sys.modules.keys() & {'timm', 'open_clip', 'torchvision', 'torch._dynamo'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, name], text=True).split() == []


def test_changed_source_is_loaded_again(name):
    first = load_backbone(name, CPU_FP32)
    change_weights(name)
    second = load_backbone(name, CPU_FP32)
    assert second.digest != first.digest
    torch.testing.assert_close(second.vit(PIXELS), first.vit(PIXELS) + 1)
    assert len(list(WeightCache(name).directory.glob("vision.*"))) == 1
    with pytest.raises(SpromptsError, match="have changed since they were loaded"):
        _ = first.text_encoder


def test_other_library_version_is_a_miss(name, extractions, monkeypatch):
    load_backbone(name, CPU_FP32)
    monkeypatch.setattr(weight_cache, "version", lambda library: "0.0")
    monkeypatch.setattr(weight_cache, "_fingerprint_code", weight_cache._fingerprint_code.__wrapped__)
    load_backbone(name, CPU_FP32)
    assert len(extractions) == 2


@pytest.mark.parametrize("key", ["vision", "text"])
@pytest.mark.parametrize(
    "corrupt",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:-100], id="truncated"),
        pytest.param(lambda data: data[:-1] + bytes([data[-1] ^ 64]), id="flipped-bit"),
        pytest.param(lambda data: data[:99_999] + bytes([data[99_999] ^ 1]) + data[100_000:], id="early-bit"),
        pytest.param(lambda data: data.replace(b"quick_gelu", b"quick_gelv"), id="metadata"),
    ],
)
def test_corrupt_file_is_replaced(name, extractions, key, corrupt):
    expected = compute_outputs(name)
    [path] = WeightCache(name).directory.glob(f"{key}.*")
    path.write_bytes(corrupt(path.read_bytes()))
    for _ in range(2):
        torch.testing.assert_close(compute_outputs(name), expected)
    assert len(extractions) == 2


@pytest.mark.parametrize("fault", ["unwritable", "nearly-full", "write-error"])
def test_backbone_loads_if_the_cache_cannot_be_written(name, tiny_clip, tmp_path, monkeypatch, fault):
    expected = compute_outputs(tiny_clip)

    def fail_write(arrays, path, metadata):
        path.write_bytes(b"partial")
        raise OSError("No space left on device")

    if fault == "unwritable":
        (tmp_path / "file").touch()
        monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "file"))
    elif fault == "nearly-full":
        monkeypatch.setattr(weight_cache, "MIN_FREE_BYTES", 2**62)
    else:
        monkeypatch.setattr(weight_cache, "save_file", fail_write)
    torch.testing.assert_close(compute_outputs(name), expected)
    assert not list(WeightCache(name).directory.glob("*"))


def test_concurrent_readers_and_writers_see_only_whole_values(name):
    def write_and_read(number):
        cache = WeightCache(name)
        assert cache.write_value("key", torch.full((50_000,), number))
        return cache.read_value("key")

    with ThreadPoolExecutor(4) as executor:
        values = [value for value in executor.map(write_and_read, range(40)) if value is not None]
    assert values
    assert all(len(value) == 50_000 and len(value.unique()) == 1 for value in values)


def test_write_removes_only_abandoned_temporary_files(name):
    cache = WeightCache(name)
    for directory_name in ("writing-abandoned", "writing-active"):
        (cache.directory / directory_name).mkdir(parents=True)
    os.utime(cache.directory / "writing-abandoned", (0, 0))
    cache.write_value("key", torch.ones(1))
    assert [path.name for path in cache.directory.glob("writing-*")] == ["writing-active"]
