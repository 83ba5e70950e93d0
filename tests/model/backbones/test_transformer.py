"""A transformer block's result for an image is independent of the other images in its batch."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest
import torch
from fixtures.precisions import requires_int8
from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.backbones.loading import load_pretrained_weights
from sprompts.backbones.transformer import TransformerBlock
from sprompts.hardware import cpu_chunks
from sprompts.hardware.device import select_hardware
from sprompts.hardware.openmp import HAS_OPENMP

IMAGE_COUNT = 6
BYTES_PER_IMAGE = 10 * 256 * 4

requires_openmp = pytest.mark.skipif(not HAS_OPENMP, reason="needs OpenMP on Linux")


@pytest.fixture(scope="module", params=["fp32", pytest.param("int8", marks=requires_int8)])
def block(request, tiny_clip):
    tower = load_pretrained_weights(tiny_clip).vision.tower
    return TransformerBlock(tower.blocks[0], tower, select_hardware("cpu", request.param), causal=False)


@pytest.fixture
def chunk_calls(block):
    """The image count, the thread and torch's thread count of each chunk that `block` runs."""
    calls = []

    def record_call(module, inputs, output):
        calls.append((len(output), threading.current_thread(), torch.get_num_threads()))

    with block.qkv.register_forward_hook(record_call):
        yield calls


@pytest.fixture
def two_threads(monkeypatch):
    """Two compute threads, which run even the tiny model's chunks concurrently."""
    monkeypatch.setattr(cpu_chunks, "MIN_CONCURRENT_BYTES", 1)
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_count)


def generate_inputs(prompt_count=IMAGE_COUNT):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(IMAGE_COUNT, 10, 64, generator=generator)
    return x, torch.randn(2, prompt_count, 2, 3, 32, generator=generator)


@pytest.mark.parametrize("prompt_count", [1, IMAGE_COUNT])
@pytest.mark.usefixtures("two_threads")
def test_chunks_change_neither_the_output_nor_the_gradient(block, chunk_calls, monkeypatch, prompt_count):
    x, prompt = generate_inputs(prompt_count)
    prompt.requires_grad_()

    def compute_output_and_gradient():
        output = block(x, prompt, output_token_count=4)
        return output, *torch.autograd.grad(output.square().sum(), prompt)

    expected = compute_output_and_gradient()
    monkeypatch.setattr(cpu_chunks, "MAX_CHUNK_BYTES", 2 * BYTES_PER_IMAGE)
    torch.testing.assert_close(compute_output_and_gradient(), expected)
    assert chunk_calls == [(size, threading.current_thread(), 2) for size in (6, 2, 2, 2)]


@requires_openmp
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
@pytest.mark.usefixtures("two_threads")
def test_concurrent_chunks_equal_single_images(block, chunk_calls, mode):
    x, prompt = generate_inputs()
    with mode():
        actual = block(x, prompt)
        assert [(size, thread_count) for size, _, thread_count in chunk_calls] == [(3, 1), (3, 1)]
        expected = torch.cat([block(x[[index]], prompt[:, [index]]) for index in range(IMAGE_COUNT)])
    torch.testing.assert_close(actual, expected)
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == 2


@requires_openmp
@pytest.mark.usefixtures("two_threads")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_concurrent_chunks_run_in_a_forked_child(block):
    x, _ = generate_inputs()
    expected = block(x)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: torch.testing.assert_close(block(x), expected), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 300), st.integers(1, 2**26), st.integers(1, 64))
def test_chunks_cover_each_image_once_within_the_size_limit(image_count, bytes_per_image, thread_count):
    plan = cpu_chunks.plan_chunks(image_count, bytes_per_image, thread_count)
    chunks = [range(image_count)[chunk] for chunk in plan.chunks]
    assert list(chain(*chunks)) == list(range(image_count))
    for chunk in chunks:
        assert len(chunk) == 1 or 0 < len(chunk) * bytes_per_image <= cpu_chunks.MAX_CHUNK_BYTES
    assert not plan.is_concurrent or len(chunks) >= thread_count
