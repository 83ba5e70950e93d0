"""The optimized runtimes that `sprompts bench` compares with."""

import importlib.util
import io
import sys
from functools import partial

import pytest
import timm
import torch
from fixtures.precisions import DEVICES, compute_relative_error
from PIL import Image

from sprompts.backbones.weights import Preprocessing
from sprompts.evaluation.speed.library_encoder import LibraryEncoder
from sprompts.evaluation.speed.peers import selection
from sprompts.evaluation.speed.peers.compiled_encoder import CompiledEncoder
from sprompts.evaluation.speed.peers.runtime import StreamConfig, StreamPredictor, decode_to_squares

RESOLUTION = 32


def require_packages(*names):
    return pytest.mark.skipif(not all(map(importlib.util.find_spec, names)), reason="needs the bench extra")


requires_onnx_runtime = require_packages("onnx", "onnxruntime")
requires_openvino = require_packages("onnx", "onnxruntime", "openvino", "nncf")


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    tower = timm.models.VisionTransformer(
        img_size=64, patch_size=8, embed_dim=32, depth=1, num_heads=2, num_classes=0, global_pool="avg"
    )
    return LibraryEncoder(
        "tiny", tower.requires_grad_(False), Preprocessing(RESOLUTION, (0.5,) * 3, (0.5,) * 3)
    )


@pytest.fixture(scope="module")
def files(make_samples):
    return [sample.image for index in range(4) for sample in make_samples(index, per_class=1)]


@pytest.fixture
def factory(files, tmp_path):
    def get_cached_directory(name, populate):
        directory = tmp_path / name
        if not directory.exists():
            directory.mkdir()
            populate(directory)
        return directory

    return selection.PeerFactory(torch.device("cpu"), "digest", files, files[::-1], get_cached_directory)


def hide_packages(monkeypatch, *names):
    for name in names:
        monkeypatch.setitem(sys.modules, name, None)


def ignore_progress(stage, fraction):
    pass


def encode_plainly(encoder, files):
    return encoder(torch.from_numpy(decode_to_squares(files, encoder.resolution)))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(selection.ONNX_RUNTIME, marks=requires_onnx_runtime),
        pytest.param(selection.OPENVINO, marks=requires_openvino),
    ],
)
def test_int8_peer_is_close_to_fp32_and_exported_once(factory, encoder, files, monkeypatch, capfd, name):
    peer = factory.create_peer(name, encoder)
    error = compute_relative_error(peer.predictor.predict(files[:7]), encode_plainly(encoder, files[:7]))
    assert 1e-4 < error < 0.1
    assert capfd.readouterr().out == ""  # `bench --json` owns stdout.
    monkeypatch.delattr(selection, "export_onnx_model")
    assert factory.create_peer(name, encoder).similarity > 0.99


@requires_onnx_runtime
@pytest.mark.parametrize("factor", [-1, float("nan")])
def test_peer_with_wrong_features_is_not_timed(factory, encoder, monkeypatch, factor):
    hide_packages(monkeypatch, "nncf")
    original_call = StreamPredictor.__call__
    monkeypatch.setattr(StreamPredictor, "__call__", lambda self, files: factor * original_call(self, files))
    peer_set = factory.create_peers(encoder, 16, ignore_progress)
    assert not peer_set.peers
    assert peer_set.notes[0].startswith("ONNX Runtime int8 was not timed, because the cosine similarity")


def test_missing_packages_give_one_line_of_advice(factory, encoder, monkeypatch):
    hide_packages(monkeypatch, "onnx")
    peer_set = factory.create_peers(encoder, 16, ignore_progress)
    assert not peer_set.peers
    [note] = peer_set.notes
    assert "ONNX Runtime int8 and OpenVINO int8" in note
    assert "pip install 'sprompts[bench]'" in note


@pytest.mark.parametrize("config", [StreamConfig(2, 2, 3), StreamConfig(2, 1, 8)])
def test_streams_return_one_row_per_file_in_order(encoder, files, config):
    def run_batch(pixels):
        assert len(pixels) == config.batch_size
        return encoder(torch.from_numpy(pixels)).numpy()

    actual = StreamPredictor(run_batch, config, RESOLUTION)(files[:7])
    torch.testing.assert_close(actual, encode_plainly(encoder, files[:7]))


@require_packages("torchcodec")
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_encoder_accepts_mixed_formats_and_sizes(encoder, files, device):
    mixed_files = list(files[:7])
    for index, size in [(0, (64, 48)), (1, (40, 90)), (3, (64, 48)), (6, (50, 50))]:
        file = io.BytesIO()
        Image.open(io.BytesIO(files[index])).resize(size).save(file, "JPEG", quality=95)
        mixed_files[index] = file.getvalue()
    compile_module = partial(torch.compile, fullgraph=True, backend="eager")
    predict = CompiledEncoder(encoder.copy_to(torch.device(device), torch.float32), 4, 2, compile_module)
    assert compute_relative_error(predict(mixed_files), encode_plainly(encoder, mixed_files)) < 0.05
