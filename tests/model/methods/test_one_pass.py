"""Behavior that is specific to the `one-pass` method."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from fixtures.model_accuracy import compute_accuracy, predict_samples
from fixtures.precisions import DEVICES
from fixtures.tiny_backbones import encode_png
from safetensors.torch import load

from sprompts.backbones.split_vit import SplitVit
from sprompts.core.session import Sample
from sprompts.gate.checks import check_above_chance
from sprompts.model import Model


def generate_stripes(count, seed):
    """Return noisy vertical and horizontal stripes of random phase, which are not linearly separable."""
    rng = np.random.default_rng(seed)
    samples = []
    for index in range(count):
        wave = 12 * np.sin(np.arange(32) * rng.uniform(0.9, 2.2) + rng.uniform(0, 7))
        stripes = wave[:, None, None] if index % 2 else wave[None, :, None]
        pixels = rng.uniform(100, 156, 3) + stripes + rng.normal(0, 20, (32, 32, 3))
        samples.append(Sample(encode_png(pixels), str(index % 2)))
    return samples


def compute_session_accuracy(model, session, samples):
    model.activate_sessions({1: session})
    return compute_accuracy(model, samples)


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def model(device, tiny_clip):
    return Model(backbone=tiny_clip, device=device)


@pytest.fixture(scope="module")
def prompted_session(tiny_clip, device):
    """A session with tuned prompts."""
    return Model(backbone=tiny_clip, device=device, epochs=15).train_session(
        "stripes", generate_stripes(240, 0)
    )


def test_prompts_are_more_accurate_than_a_head_alone(model, prompted_session, tiny_clip, device):
    head_only_model = Model(backbone=tiny_clip, device=device, epochs=0)
    head_only_session = head_only_model.train_session("stripes", generate_stripes(240, 0))
    assert "prompts" not in load(head_only_session.tensors)
    test_samples = generate_stripes(200, 1)
    head_only_accuracy = compute_session_accuracy(model, head_only_session, test_samples)
    assert compute_session_accuracy(model, prompted_session, test_samples) > head_only_accuracy + 0.02


def test_small_batch_keeps_parent_prompts_and_large_batch_retunes(model, prompted_session, tiny_clip, device):
    test_samples = generate_stripes(200, 1)
    parent_accuracy = compute_session_accuracy(model, prompted_session, test_samples)
    small_child = model.train_session("stripes", generate_stripes(20, 2), parent=prompted_session)
    assert torch.equal(load(small_child.tensors)["prompts"], load(prompted_session.tensors)["prompts"])
    assert compute_session_accuracy(model, small_child, test_samples) >= parent_accuracy - 0.02
    tuning_model = Model(backbone=tiny_clip, device=device, epochs=15)
    large_child = tuning_model.train_session("stripes", generate_stripes(480, 3), parent=prompted_session)
    assert compute_session_accuracy(model, large_child, test_samples) >= parent_accuracy - 0.02


def test_each_image_of_a_mixed_batch_takes_one_pass(model, prompted_session, make_samples, monkeypatch):
    model.activate_sessions(
        {
            1: prompted_session,
            2: model.train_session("photos", make_samples(2, resolution=120)),
            3: model.train_session("b", make_samples(3)),
        }
    )
    image_counts = Counter()

    def count_images(method_name):
        original = getattr(SplitVit, method_name)

        def run_counted(self, batch, *args):
            image_counts[method_name] += len(batch)
            return original(self, batch, *args)

        monkeypatch.setattr(SplitVit, method_name, run_counted)

    count_images("run_shared_blocks")
    count_images("run_prompted_blocks")
    samples = generate_stripes(2, 1) + make_samples(2, 1, resolution=120) + make_samples(3, 1)
    assert [prediction.session for prediction in predict_samples(model, samples)] == [1, 1, 2, 2, 3, 3]
    assert image_counts == {"run_shared_blocks": 6, "run_prompted_blocks": 6}


def test_image_is_routed_to_its_session_at_any_resolution(model, make_samples):
    large_session = model.train_session("large", make_samples(1, resolution=200))
    small_session = model.train_session("small", make_samples(2))
    assert large_session.details.serving.resolution > small_session.details.serving.resolution
    model.activate_sessions({1: large_session, 2: small_session})
    samples = make_samples(1, 2, seed=1) + make_samples(2, 2, seed=1, resolution=200)
    predictions = predict_samples(model, samples)
    assert [prediction.session for prediction in predictions] == [1] * 4 + [2] * 4
    assert [prediction.label for prediction in predictions] == [sample.label for sample in samples]


def test_image_prepared_for_one_revision_is_valid_for_the_next(model, make_samples):
    model.activate_sessions({2: model.train_session("small", make_samples(2))})
    image = make_samples(1, seed=1)[0].image
    prepared_image = model.prepare_image(image)
    model.activate_sessions({1: model.train_session("large", make_samples(1, resolution=200))})
    assert model.predict([prepared_image]) == model.predict([image])


def test_defect_at_the_edge_of_a_wide_image_is_detected(model):
    def generate_wide_samples(seed):
        rng = np.random.default_rng(seed)
        samples = []
        for index in range(24):
            pixels = rng.normal(120, 3, (108, 192, 3))
            pixels[30:70, 2:30] += 100 * (index % 2)
            samples.append(Sample(encode_png(pixels), "defect" if index % 2 else "ok"))
        return samples

    session = model.train_session("line", generate_wide_samples(0))
    assert compute_session_accuracy(model, session, generate_wide_samples(1)) == 1


def test_rare_class_is_predicted(model, make_samples):
    samples = [
        sample for index, sample in enumerate(make_samples(0, 100)) if sample.label == "a" or index % 25 == 0
    ]
    assert compute_session_accuracy(model, model.train_session("line", samples), make_samples(0, seed=1)) == 1


def test_batch_larger_than_max_fit_rows_is_fully_used(model, make_samples, monkeypatch):
    monkeypatch.setattr("sprompts.training.context.MAX_FIT_ROWS", 20)
    classes = ("a", "b", "c")
    session = model.train_session("line", make_samples(0, 22, classes))
    assert load(session.statistics)["counts"].tolist() == [22, 22, 22]
    assert compute_session_accuracy(model, session, make_samples(0, 8, classes, seed=1)) == 1


def test_predictions_are_unchanged_while_another_thread_trains(model, prompted_session):
    model.activate_sessions({1: prompted_session})
    samples = generate_stripes(8, 1)
    expected = predict_samples(model, samples)
    training_finished = threading.Event()
    comparison_count = 0
    with ThreadPoolExecutor(1) as executor:
        training = executor.submit(model.train_session, "more", generate_stripes(160, 5))
        training.add_done_callback(lambda _: training_finished.set())
        while not training_finished.wait(0.001):
            assert predict_samples(model, samples) == expected
            comparison_count += 1
    assert training.result().sample_count == 160
    assert comparison_count > 0


def test_zero_shot_prediction_has_no_session(tiny_clip, device, make_samples):
    model = Model(backbone=tiny_clip, device=device, classes=("cat", "Dog", "CAT "))
    (prediction,) = model.predict([make_samples(0)[0].image])
    assert (prediction.session, prediction.domain) == (None, None)
    assert {label for label, _ in prediction.top} == {"cat", "Dog"}


def test_overlapping_sessions_combine_logits_by_class_name(model, make_samples):
    samples = make_samples(0)
    swapped_samples = [Sample(image, {"a": "B", "b": "A"}[label]) for image, label, _ in samples]
    renamed_samples = [Sample(image, f"not {label}") for image, label, _ in samples]
    test_image = make_samples(0, seed=1)[0].image

    def predict_confidence(second_samples, domain=None):
        model.activate_sessions(
            {1: model.train_session("first", samples), 2: model.train_session("second", second_samples)}
        )
        return model.predict([test_image], [domain])[0].confidence

    single_session_confidence = predict_confidence(swapped_samples, "first")
    assert single_session_confidence > 0.8
    assert predict_confidence(swapped_samples) == pytest.approx(0.5, abs=0.1)
    assert predict_confidence(samples[::-1]) == pytest.approx(single_session_confidence, abs=0.05)
    assert predict_confidence(renamed_samples) == pytest.approx(single_session_confidence)


def test_tuned_prompts_are_validated_only_on_held_out_images(prompted_session):
    rows = prompted_session.validation_rows
    held_out_groups = {row.group for row in rows if row.candidate_label is not None}
    trained_groups = {row.group for row in rows if row.candidate_label is None}
    assert not held_out_groups & trained_groups
    assert 36 <= sum(row.group in held_out_groups for row in rows) <= 120
    assert check_above_chance(rows, 2) is None
