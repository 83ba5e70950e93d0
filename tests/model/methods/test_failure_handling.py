"""Out-of-memory errors and corrupt sessions, under every method."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load, save

from sprompts.backbones.split_vit import SplitVit
from sprompts.backbones.vit import Vit
from sprompts.core.options import Options
from sprompts.errors import CorruptSessionError, SpromptsError
from sprompts.methods.one_pass.candidate import Candidate
from sprompts.model import METHODS, Model


def raise_torch_cpu_allocation_error():
    torch.empty(1 << 60, dtype=torch.uint8)


def raise_python_memory_error():
    bytes(1 << 60)


def raise_cuda_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def raise_chained_out_of_memory():
    try:
        raise_cuda_out_of_memory()
    finally:
        raise RuntimeError("operation failed due to a previous error during capture")


@pytest.fixture(scope="module", params=list(METHODS))
def model(request, tiny_clip):
    return Model(Options(request.param, tiny_clip, "cpu", "fp32", epochs=1, learning_rate=0.0005))


@pytest.fixture(scope="module")
def session(model, make_samples):
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_tuned_prompts(monkeypatch)
        return model.train_session("day", make_samples(0, 16))


def force_tuned_prompts(monkeypatch):
    """Make `one-pass` select the candidate with tuned prompts."""
    monkeypatch.setattr(
        Candidate, "compute_loss", lambda candidate, mask: float(candidate.recipe.encoder.prompts is None)
    )


def limit_batch_size(monkeypatch, max_batch_size, raise_error):
    """Make the backbone call `raise_error` for a batch of more than `max_batch_size` images."""

    def wrap_method(original):
        def run_limited(self, batch, *args):
            return raise_error() if len(batch) > max_batch_size else original(self, batch, *args)

        return run_limited

    monkeypatch.setattr(Vit, "embed_pixels", wrap_method(Vit.embed_pixels))
    monkeypatch.setattr(SplitVit, "run_prompted_blocks", wrap_method(SplitVit.run_prompted_blocks))


def test_retry_with_batch_size_one_trains_the_same_session(model, session, make_samples, monkeypatch):
    force_tuned_prompts(monkeypatch)
    limit_batch_size(monkeypatch, 1, raise_torch_cpu_allocation_error)
    actual = load(model.train_session("day", make_samples(0, 16)).tensors)
    expected = load(session.tensors)
    assert "prompts" in expected
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.01)


@pytest.mark.parametrize(
    "raise_error",
    [
        raise_torch_cpu_allocation_error,
        raise_python_memory_error,
        raise_cuda_out_of_memory,
        raise_chained_out_of_memory,
    ],
)
def test_out_of_memory_at_batch_size_one_is_reported(model, make_samples, monkeypatch, raise_error):
    limit_batch_size(monkeypatch, 0, raise_error)
    with pytest.raises(SpromptsError, match="out of memory, even with a batch size of 1"):
        model.train_session("day", make_samples(0))


def test_other_runtime_error_is_not_retried(model, make_samples, monkeypatch):
    limit_batch_size(monkeypatch, 1, lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        model.train_session("day", make_samples(0))


def generate_corrupt_sessions(session):
    """Yield copies of `session` that each have one invalid field or tensor."""
    details = session.details
    yield replace(session, tensors=session.tensors[:-9])
    yield replace(session, classes=(*session.classes, "c"))
    yield replace(session, details=replace(details, serving=replace(details.serving, resolution=7)))
    yield replace(session, details=replace(details, serving=None))
    tensors = load(session.tensors)
    for key, tensor in tensors.items():
        replacements = [tensor[None], tensor[:0], tensor.flatten()[0], tensor.float() * torch.nan]
        replacements += [torch.cat([tensor, tensor.narrow(axis, 0, 1)], axis) for axis in range(tensor.ndim)]
        for replacement in replacements:
            yield replace(session, tensors=save(tensors | {key: replacement.clone()}))
        if key != "prompts":  # Prompts are optional.
            yield replace(session, tensors=save({other: tensors[other] for other in tensors if other != key}))


def test_corrupt_session_is_never_activated(model, session, make_samples):
    model.activate_sessions({1: session}, revision=1)
    for corrupt_session in generate_corrupt_sessions(session):
        with pytest.raises(CorruptSessionError, match="Session 2 is corrupt"):
            model.activate_sessions({2: corrupt_session}, revision=2)
    assert model.predict([make_samples(0)[0].image])[0].revision == 1
