"""The pass from pixels to top classes is one graph, and reaches the host through one copy."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from fixtures.precisions import DEVICES
from fixtures.random_sessions import create_mixed_sessions, generate_images
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sprompts.backbones.loading import load_backbone
from sprompts.hardware.device import Hardware
from sprompts.inference.passes import BatchPasses
from sprompts.inference.snapshot import RevisionSnapshot
from sprompts.methods.one_pass.method import OnePass
from sprompts.model import Model
from sprompts.routing.router import NOT_FORCED

NAMED_INDICES = [None, None, None, None, 0, 1, 2, 3]


@pytest.fixture(scope="module", params=DEVICES)
def model(request, tiny_clip):
    model = Model(backbone=tiny_clip, device=request.param, precision="fp32")
    model.activate_sessions(create_mixed_sessions(model.method))
    return model


@pytest.fixture(scope="module")
def images(model):
    return [model.prepare_image(generate_images(index % 4, 1)[0]) for index in range(len(NAMED_INDICES))]


def get_pass_arguments(model, images):
    resolution = model.method.resolutions.photo
    flags = [[NOT_FORCED, 0] if index is None else [index, 1] for index in NAMED_INDICES]
    pixels = model.pixel_loader.stack_pixels(images, resolution)
    snapshot = model.snapshot
    return (
        pixels,
        torch.tensor(flags).to(model.device),
        snapshot.routers[resolution],
        snapshot.tables[resolution],
    )


@torch.no_grad()
def test_pass_compiles_as_one_graph_and_equals_the_eager_pass(model, images):
    arguments = get_pass_arguments(model, images)
    table = arguments[-1]
    assert table.prompts is not None
    assert table.patch_centroids is not None
    assert model.snapshot.infos[0].foreign_labels == {"c", "d"}
    expected = model.method.run_pass(*arguments).output
    assert expected[:, 0].tolist() == 2 * [0, 1, 2, 3]

    torch.compiler.reset()
    actual = torch.compile(model.method.run_pass, fullgraph=True, backend="aot_eager")(*arguments).output
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


class TransferCounter(TorchDispatchMode):
    """Counts the operators that involve both the host and `meta`, on which reading a value raises."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        if inputs == {"meta"} and kwargs.get("device") == torch.device("cpu"):
            self.counts["download"] += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if "cpu" in inputs and ("meta" in inputs or kwargs.get("device") == torch.device("meta")):
            self.counts["upload"] += 1
        return operator(*args, **kwargs)


@torch.no_grad()
def test_batch_takes_two_uploads_one_download_and_no_other_synchronization(model, images, tiny_clip):
    meta = torch.device("meta")
    method = OnePass(load_backbone(tiny_clip, Hardware(meta, "fp32", pack_weights=False)), model.options)
    snapshot = RevisionSnapshot.from_sessions(model.sessions, 1, meta, method.get_session_layout())
    with TransferCounter() as counter:
        BatchPasses(method, snapshot, images, NAMED_INDICES).wait_for_rows()
    assert counter.counts == {"upload": 2, "download": 1}


@pytest.mark.gpu
@torch.no_grad()
def test_pass_never_synchronizes_a_gpu(tiny_clip):
    model = Model(backbone=tiny_clip, device="cuda")
    model.activate_sessions(create_mixed_sessions(model.method))
    images = [model.prepare_image(file) for file in generate_images(0, len(NAMED_INDICES))]
    torch.cuda.set_sync_debug_mode("error")
    try:
        passes = BatchPasses(model.method, model.snapshot, images, NAMED_INDICES)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [row[0] for row in passes.wait_for_rows()] == [0, 0, 0, 0, 0, 1, 2, 3]


def test_next_batch_is_launched_before_the_previous_one_is_awaited(model, images, monkeypatch):
    events = []
    run_pass = model.method.run_pass
    wait_for_rows = BatchPasses.wait_for_rows
    monkeypatch.setattr(model, "batch_size", 3)
    monkeypatch.setattr(model.method, "run_pass", lambda *args: events.append("launch") or run_pass(*args))
    monkeypatch.setattr(
        BatchPasses, "wait_for_rows", lambda self: events.append("wait") or wait_for_rows(self)
    )
    assert [prediction.session for prediction in model.predict(images)] == 2 * [0, 1, 2, 3]
    assert events == ["launch", "launch", "wait", "launch", "wait", "wait"]


def test_large_table_gives_the_scores_of_a_small_one(model, images, monkeypatch):
    monkeypatch.setattr("sprompts.inference.session_table.MAX_GATHERED_VALUES", 2**15)
    session = model.sessions[2]
    sessions = {index: replace(session, domain=f"domain {index}") for index in range(150)}
    actual = model.predict(images, "domain 149", snapshot=model.build_snapshot(sessions))
    for prediction, expected in zip(actual, model.predict(images, "domain 2"), strict=True):
        assert dict(prediction.top) == pytest.approx(dict(expected.top), abs=1e-4)


@pytest.mark.gpu
def test_training_runs_on_its_own_stream(tiny_clip, make_samples):
    model = Model(backbone=tiny_clip, device="cuda", epochs=2)
    streams = set()
    session = model.train_session(
        "day", make_samples(0), progress=lambda fraction: streams.add(torch.cuda.current_stream())
    )
    assert streams - {torch.cuda.default_stream()}
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    model.activate_sessions({1: session})
    samples = make_samples(0, seed=1)
    predictions = model.predict([sample.image for sample in samples])
    assert [prediction.label for prediction in predictions] == [sample.label for sample in samples]
