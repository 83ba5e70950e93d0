"""Switching to captured and compiled passes, and back after a failure. A CPU simulates the graphs."""

import gc
import logging
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from fixtures.precisions import DEVICES
from fixtures.random_sessions import create_mixed_sessions, create_session, generate_images
from fixtures.simulated_cuda_graphs import simulate_cuda_graphs
from fixtures.tiny_backbones import TINY_CLIP, write_tiny_clip

from sprompts.evaluation.speed.warm_up import warm_up_fast_paths
from sprompts.inference.graphs import block_compiler, pass_graphs
from sprompts.inference.graphs.block_compiler import BlockKernels, run_block
from sprompts.inference.graphs.pass_graphs import PassGraphs
from sprompts.methods.one_pass.method import OnePass
from sprompts.model import Model

REPOSITORY = Path(__file__).resolve().parents[3]
PASSES_BEFORE_CAPTURE = 2


@pytest.fixture(scope="module", params=DEVICES)
def base_model(request, tiny_clip, tmp_path_factory):
    """A pair whose blocks differ in their activation and their `eps`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TINY_CLIP, "quick_gelu", False)
        patch.setitem(TINY_CLIP["vision_cfg"], "norm_kwargs", {"eps": 1e-6})
        pair = f"{tiny_clip}+{write_tiny_clip(tmp_path_factory.mktemp('thumbnails'))}"
    return Model(backbone=pair, device=request.param, precision="fp32", batch_size=8)


@pytest.fixture(scope="module")
def mixed_sessions(base_model):
    return create_mixed_sessions(base_model.method)


@pytest.fixture
def model(base_model, mixed_sessions, monkeypatch):
    """A model with `mixed_sessions` and no graph yet, which compiles only after `enable_compiling`."""
    if base_model.device.type == "cpu":
        simulate_cuda_graphs(monkeypatch)
    monkeypatch.setattr(pass_graphs, "PASSES_BEFORE_CAPTURE", PASSES_BEFORE_CAPTURE)
    monkeypatch.setattr(pass_graphs, "PASSES_BEFORE_COMPILING", -1)
    base_model.activate_sessions(mixed_sessions)
    reset_graphs(base_model, capture_in_background=True)
    yield base_model
    base_model.pass_graphs.wait_until_idle()


@pytest.fixture(scope="module")
def images(base_model):
    """Two photos of each domain, interleaved."""
    files = [generate_images(index, 2) for index in range(4)]
    return [base_model.prepare_image(file) for pair in zip(*files, strict=True) for file in pair]


def reset_graphs(model, **options):
    create_encoder = partial(OnePass, options=model.options)
    model.pass_graphs = PassGraphs(model.method, create_encoder, model.batch_size, **options)
    model.pass_graphs.activate_snapshot(model.snapshot)


def enable_compiling(monkeypatch, compile_blocks, kernel=None):
    """Start `compile_blocks` at the first pass. With a `kernel`, that replaces the loaded result."""
    monkeypatch.setattr(pass_graphs, "PASSES_BEFORE_COMPILING", 1)
    monkeypatch.setattr(pass_graphs, "compile_in_child", compile_blocks)
    if kernel:
        monkeypatch.setattr(pass_graphs, "load_kernels", lambda response: 2 * [BlockKernels(kernel, kernel)])


def warm_up(model, images):
    for _ in range(1 + PASSES_BEFORE_CAPTURE):
        model.predict(images)
        model.pass_graphs.wait_until_idle()


def predict_eagerly(model, images, domains=None):
    return model.predict(images, domains, snapshot=model.build_snapshot(model.sessions))


def assert_close_predictions(actual, expected):
    for prediction, other in zip(actual, expected, strict=True):
        assert (prediction.session, prediction.label) == (other.session, other.label)
        assert dict(prediction.top) == pytest.approx(dict(other.top), abs=2e-3)
        for name in ("distance", "novelty", "anomaly_score"):
            assert (getattr(prediction, name) or 0) == pytest.approx(getattr(other, name) or 0, 2e-3, 2e-3)


def assert_served_by_graphs(model, images, domains=None):
    expected = predict_eagerly(model, images, domains)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OnePass, "run_pass", None)
        assert_close_predictions(model.predict(images, domains), expected)


def list_warnings(caplog):
    records = [record for record in caplog.records if record.name == pass_graphs.__name__]
    return [record.getMessage() for record in records if record.levelno >= logging.WARNING]


def list_compiled_flags(model):
    return [graph.is_compiled for graph in model.pass_graphs.graphs.values()]


def test_one_graph_serves_any_mix_of_sessions_in_its_bucket(model, images):
    warm_up(model, images)
    assert_served_by_graphs(model, images)
    assert_served_by_graphs(model, images[:2:-1], ["domain 1", None, "domain 3", None, "domain 0"])
    assert list_compiled_flags(model) == [False]


def test_other_snapshots_and_rare_shapes_are_not_captured(model, images):
    snapshot = model.build_snapshot(model.sessions)
    for _ in range(PASSES_BEFORE_CAPTURE):
        model.predict(images, snapshot=snapshot)
    model.predict(images)
    model.pass_graphs.wait_until_idle()
    assert not model.pass_graphs.graphs


def test_new_revision_releases_the_old_tensors_without_a_garbage_collection(model, images, mixed_sessions):
    warm_up(model, images)
    references = [weakref.ref(table.prompts) for table in model.snapshot.tables.values()]
    references += [weakref.ref(graph.replay) for graph in model.pass_graphs.graphs.values()]
    gc.disable()
    try:
        model.activate_sessions({2: mixed_sessions[2]})
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert {prediction.session for prediction in model.predict(images)} == {2}


def test_blocks_compile_once_for_all_revisions(model, images, monkeypatch, caplog):
    backend = "inductor" if model.device.type == "cuda" else "aot_eager"
    if backend == "aot_eager" and torch.__version__ < "2.16":
        pytest.skip("this torch cannot serialize aot_eager, and a simulated graph omits inductor's kernels")
    compile_blocks = Mock(wraps=partial(block_compiler.compile_in_child, backend=backend))
    enable_compiling(monkeypatch, compile_blocks)
    monkeypatch.setattr(torch, "compile", None)
    thumbnail, _, (detail, *_) = model.method.resolutions
    revisions = [
        model.sessions,
        {1: create_session(model.method, 1, "xy")},
        {
            0: create_session(model.method, 0, "abc", resolution=thumbnail, prompts=True),
            1: create_session(model.method, 1, "ab", resolution=detail, patches=True),
        },
    ]
    for sessions, batch in zip(revisions, (images, images[:1], images[:2]), strict=True):
        model.activate_sessions(sessions)
        warm_up(model, batch)
        assert not list_warnings(caplog)
        assert set(list_compiled_flags(model)) == {True}
        assert_served_by_graphs(model, batch)
    assert len(model.pass_graphs.graphs) == 3
    compile_blocks.assert_called_once()


def test_requests_wait_for_neither_the_compiler_nor_a_capture(model, images, monkeypatch):
    may_capture = threading.Event()
    may_compile = threading.Event()
    capture_graph = pass_graphs.capture_graph
    monkeypatch.setattr(
        pass_graphs, "capture_graph", lambda *args: may_capture.wait() and capture_graph(*args)
    )
    enable_compiling(monkeypatch, lambda blocks: may_compile.wait(), run_block)
    try:
        for _ in range(PASSES_BEFORE_CAPTURE + 1):
            assert_close_predictions(model.predict(images), predict_eagerly(model, images))
        may_capture.set()
        pass_graphs.get_capture_thread().wait_until_idle()
        assert list_compiled_flags(model) == [False]
        assert_served_by_graphs(model, images)
    finally:
        may_capture.set()
        may_compile.set()
    warm_up(model, images)
    assert list_compiled_flags(model) == [True]


def test_by_default_no_capture_outlasts_the_call_that_started_it(model, images, monkeypatch):
    reset_graphs(model, capture_in_background=False)
    for _ in range(PASSES_BEFORE_CAPTURE):
        model.predict(images)
    assert list_compiled_flags(model) == [False]

    may_load = threading.Event()
    pass_graphs.get_capture_thread().submit_job(may_load.wait)
    try:
        for _ in range(PASSES_BEFORE_CAPTURE):
            model.predict(images[:1])
    finally:
        may_load.set()
    model.pass_graphs.wait_until_idle()
    assert list_compiled_flags(model) == [False]


def test_warm_up_leaves_compiled_graphs_for_one_image_and_a_full_batch(model, monkeypatch):
    enable_compiling(monkeypatch, Mock(), run_block)
    monkeypatch.setattr(pass_graphs, "PASSES_BEFORE_COMPILING", -1)
    warm_up_fast_paths(model, generate_images(0, 1))
    assert [shape.bucket_size for shape in model.pass_graphs.graphs] == [2, 8]
    assert list_compiled_flags(model) == [True, True]


@pytest.mark.parametrize(
    ("compile_blocks", "kernel", "cause"),
    [
        (Mock(side_effect=RuntimeError("no Triton")), None, "no Triton"),
        (Mock(return_value=b"truncated"), None, "UnpicklingError"),
        (Mock(), Mock(side_effect=RuntimeError("a guard failed")), "a guard failed"),
        (Mock(), lambda block, x, prompt: run_block(block, x, None), "relative error"),
        (Mock(), lambda block, x, prompt: x * torch.nan, "relative error of nan"),
    ],
)
def test_compiler_failure_is_logged_once_and_leaves_the_graphs(
    model, images, monkeypatch, caplog, compile_blocks, kernel, cause
):
    enable_compiling(monkeypatch, compile_blocks, kernel)
    warm_up(model, images)
    warm_up(model, images[:1])
    assert list_compiled_flags(model) == [False, False]
    assert_served_by_graphs(model, images)
    (warning,) = list_warnings(caplog)
    assert cause in warning


@pytest.mark.parametrize(
    ("capture_graph", "cause"),
    [
        (Mock(side_effect=RuntimeError("capture failed")), "capture failed"),
        (lambda function, inputs: Mock(return_value=function(*inputs)), "does not reproduce"),
    ],
)
def test_capture_failure_is_logged_once_and_leaves_the_eager_pass(
    model, images, monkeypatch, caplog, capture_graph, cause
):
    monkeypatch.setattr(pass_graphs, "capture_graph", capture_graph)
    for _ in range(2):
        model.activate_sessions(model.sessions)
        warm_up(model, images)
        assert_close_predictions(model.predict(images), predict_eagerly(model, images))
    (warning,) = list_warnings(caplog)
    assert cause in warning


def test_capture_is_retried_at_the_next_revision_after_memory_ran_out(model, images, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pass_graphs, "capture_graph", Mock(side_effect=torch.OutOfMemoryError))
        warm_up(model, images)
    assert not model.pass_graphs.graphs
    model.activate_sessions(model.sessions)
    warm_up(model, images)
    assert_served_by_graphs(model, images)


def test_failed_replay_is_repeated_eagerly(model, images, monkeypatch, caplog):
    warm_up(model, images)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", Mock(side_effect=RuntimeError("launch failed")))
    for _ in range(2):
        assert_close_predictions(model.predict(images), predict_eagerly(model, images))
    (warning,) = list_warnings(caplog)
    assert "launch failed" in warning


def test_threads_share_the_graphs(model, images):
    batches = [images[start : start + 2] for start in range(0, len(images), 2)]
    expected = [predict_eagerly(model, batch) for batch in batches]
    warm_up(model, batches[0])
    with ThreadPoolExecutor(len(batches)) as executor:
        for index, predictions in enumerate(executor.map(model.predict, 5 * batches)):
            assert_close_predictions(predictions, expected[index % len(batches)])
    assert len(model.pass_graphs.graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["one-pass", "s-liprompts", "s-iprompts"])
def test_gpu_captures_and_serves_in_bf16_while_it_trains(
    tiny_clip, make_samples, method, monkeypatch, caplog
):
    monkeypatch.setattr(pass_graphs, "PASSES_BEFORE_COMPILING", 1 if method == "one-pass" else -1)
    model = Model(backbone=tiny_clip, device="cuda", method=method, epochs=4, capture_in_background=True)
    for index in range(2):
        model.learn(f"domain {index}", make_samples(index))
    files = [sample.image for index in range(2) for sample in make_samples(index, 2)]
    expected = predict_eagerly(model, files)
    with ThreadPoolExecutor(1) as executor:
        for revision in range(3):
            training = executor.submit(model.train_session, "other", make_samples(2, 32))
            model.activate_sessions(model.sessions, revision)
            while not (training.done() and (model.pass_graphs.graphs or list_warnings(caplog))):
                for prediction, other in zip(model.predict(files), expected, strict=True):
                    assert prediction.session == other.session
                    assert prediction.confidence == pytest.approx(other.confidence, abs=0.1)
            training.result()
    for _ in range(pass_graphs.PASSES_BEFORE_CAPTURE):
        warm_up(model, files)
    assert not list_warnings(caplog)
    assert list_compiled_flags(model) == [method == "one-pass"]


def write_interpreter(directory, command):
    path = directory / "python"
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o700)
    return str(path)


def test_error_names_the_cause_from_the_child(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", write_interpreter(tmp_path, "echo no C compiler >&2; exit 3"))
    with pytest.raises(RuntimeError, match="code 3: no C compiler"):
        block_compiler.compile_in_child([])


def test_exit_kills_the_compiler_instead_of_waiting_for_it(tmp_path):
    fifo = tmp_path / "fifo"
    # The child holds the FIFO open while it lives, and would write to it again after 200 seconds.
    code = "import time; print(1, flush=True); time.sleep(200); print(2)"
    interpreter = write_interpreter(tmp_path, f"exec {sys.executable} -c '{code}' > {fifo}")
    script = (
        "import sys, threading\n"
        "from sprompts.inference.graphs.block_compiler import compile_in_child\n"
        f"sys.executable = {interpreter!r}\n"
        "threading.Thread(target=compile_in_child, args=([],), daemon=True).start()\n"
        "sys.stdin.read()\n"
    )
    os.mkfifo(fifo)
    with (
        subprocess.Popen([sys.executable, "-c", script], cwd=REPOSITORY, stdin=subprocess.PIPE) as parent,
        fifo.open() as file,
    ):
        assert file.readline() == "1\n"
        parent.stdin.close()
        assert file.read() == ""
    assert parent.returncode == 0
