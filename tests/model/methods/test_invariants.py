"""Invariants that hold for every method, on every available device."""

import io
import math
from dataclasses import replace

import pytest
import torch
from fixtures.model_accuracy import compute_accuracy, predict_samples
from fixtures.precisions import DEVICES
from PIL import Image
from safetensors.torch import load

from sprompts.core.options import Options
from sprompts.core.session import Sample
from sprompts.errors import InvalidImageError, NoSessionError, SpromptsError
from sprompts.model import METHODS, Model

# A random text encoder gives all names nearly the same vector, so separating them takes many small steps.
METHOD_OPTIONS = {"s-liprompts": {"epochs": 30, "learning_rate": 0.0005}}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=list(METHODS))
def model(request, device, tiny_clip):
    return Model(Options(request.param, tiny_clip, device, **METHOD_OPTIONS.get(request.param, {})))


@pytest.fixture(scope="module")
def sessions(model, make_samples):
    return {index: model.train_session(f"site {index}", make_samples(index, 12)) for index in (1, 2)}


def test_images_are_routed_and_labeled(model, sessions, make_samples):
    model.activate_sessions(sessions, revision=7)
    for session_id in sessions:
        samples = make_samples(session_id, seed=1)
        assert compute_accuracy(model, samples) >= 0.9
        for prediction in predict_samples(model, samples):
            assert prediction.session == session_id
            assert prediction.domain == f"site {session_id}"
            assert prediction.revision == 7
            assert prediction.top[0] == (prediction.label, prediction.confidence)
            assert math.isclose(sum(score for _, score in prediction.top), 1, abs_tol=1e-4)


def test_unseen_domain_is_novel(model, sessions, make_samples):
    model.activate_sessions(sessions)
    assert all(prediction.novel for prediction in predict_samples(model, make_samples(0)))
    assert sum(prediction.novel for prediction in predict_samples(model, make_samples(1, seed=1))) < 8


def test_deactivating_a_session_restores_earlier_predictions(model, sessions, make_samples):
    samples = make_samples(1, seed=1) + make_samples(2, seed=1)
    model.activate_sessions({1: sessions[1]})
    expected = predict_samples(model, samples)
    model.activate_sessions(sessions)
    assert predict_samples(model, samples) != expected
    model.activate_sessions({1: sessions[1]})
    assert predict_samples(model, samples) == expected


def test_snapshot_predicts_without_changing_the_active_sessions(model, sessions, make_samples):
    images = [sample.image for sample in make_samples(1, 2, seed=1) + make_samples(2, 2, seed=1)]
    model.activate_sessions(sessions, revision=2)
    expected = model.predict(images)
    model.activate_sessions({1: sessions[1]}, revision=1)
    snapshot = model.build_snapshot(sessions, revision=2)
    assert snapshot.weights[1] is model.snapshot.weights[1]
    assert model.predict(images, snapshot=snapshot) == expected
    assert {(prediction.session, prediction.revision) for prediction in model.predict(images)} == {(1, 1)}
    with pytest.raises(NoSessionError):
        model.predict(images[0], snapshot=model.build_snapshot({}))


def test_training_does_not_depend_on_the_active_sessions(model, sessions, make_samples):
    model.activate_sessions({2: sessions[2]})
    retrained = model.train_session("site 1", make_samples(1, 12))
    # A GPU sums gradients in a nondeterministic order.
    tolerances = {"atol": 0, "rtol": 0} if model.device.type == "cpu" else {"atol": 1, "rtol": 0.1}
    torch.testing.assert_close(load(retrained.tensors), load(sessions[1].tensors), **tolerances)


def test_prediction_does_not_depend_on_the_rest_of_the_batch(model, sessions, make_samples):
    model.activate_sessions(sessions)
    samples = make_samples(1, 3, seed=2) + make_samples(2, 3, seed=2, resolution=120)
    for sample, batched in zip(samples, predict_samples(model, samples), strict=True):
        (single,) = model.predict([sample.image])
        assert (single.label, single.session) == (batched.label, batched.session)
        assert single.confidence == pytest.approx(batched.confidence, abs=0.03)


def test_explicit_domain_skips_routing_and_errors_affect_only_their_image(model, sessions, make_samples):
    model.activate_sessions(sessions)
    image = make_samples(1)[0].image
    routed, forced, unknown_domain, invalid_image = model.predict(
        [image, image, image, b"junk"], [None, " SITE 2", "moon", None]
    )
    assert (routed.session, forced.session) == (1, 2)
    assert forced.distance > routed.distance
    assert isinstance(unknown_domain, NoSessionError)
    assert "moon" in str(unknown_domain)
    assert isinstance(invalid_image, InvalidImageError)


def test_small_batch_of_one_class_keeps_the_other_classes(model, sessions, make_samples):
    samples = [Sample(sample.image, "A ") for sample in make_samples(1, 4, ["a"], seed=3)]
    child = model.train_session("SITE 1", samples, parent=sessions[1])
    assert child.domain == "site 1"
    assert child.classes == ("a", "b")
    assert child.sample_count == 4
    assert child.details.total_sample_count == 28
    model.activate_sessions({3: child})
    assert compute_accuracy(model, make_samples(1, seed=1)) >= 0.9


def test_later_batch_adds_a_class_without_the_earlier_images(model, sessions, make_samples):
    classes = ("a", "b", "sku_4417")
    samples = [sample for sample in make_samples(1, 12, classes, seed=4) if sample.label == "sku_4417"]
    model.activate_sessions({3: model.train_session("site 1", samples, parent=sessions[1]), 2: sessions[2]})
    assert compute_accuracy(model, make_samples(1, 8, classes, seed=1)) >= 0.9
    predictions = predict_samples(model, make_samples(2, 1) + make_samples(1, 1))
    assert [len(prediction.top) for prediction in predictions] == [2, 2, 3, 3]


def test_session_stores_no_per_image_features(sessions):
    member_counts = [tensor for key, tensor in load(sessions[1].tensors).items() if key.endswith("members")]
    assert member_counts
    assert all(counts.min() >= 5 for counts in member_counts)
    assert len(load(sessions[1].statistics)["spread"]) <= 24 // 5


def test_too_small_batch_is_rejected(model, make_samples):
    with pytest.raises(SpromptsError, match="1 class"):
        model.train_session("site", make_samples(0, 20, ["a"]))


def test_progress_increases_to_one_and_can_cancel_training(model, make_samples):
    fractions = []
    model.train_session("site", make_samples(0, 5), progress=fractions.append)
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    with pytest.raises(ZeroDivisionError):
        model.train_session("site", make_samples(0, 5), progress=lambda fraction: 1 / 0)


def test_corrupt_session_leaves_the_revision_active(model, sessions, make_samples):
    model.activate_sessions(sessions, revision=1)
    with pytest.raises(SpromptsError, match="Session 1 is corrupt"):
        model.activate_sessions({1: replace(sessions[1], tensors=b"broken")}, revision=2)
    assert predict_samples(model, make_samples(2, 1))[0].revision == 1


@pytest.mark.parametrize("image_size", [(1, 1), (1, 20_000), (1920, 1080)])
def test_image_of_any_shape_is_classified(model, sessions, image_size):
    model.activate_sessions(sessions)
    buffer = io.BytesIO()
    Image.new("RGB", image_size, (30, 200, 30)).save(buffer, "PNG")
    assert model.predict([buffer.getvalue()])[0].session == 1


def test_sessions_from_any_device_predict_in_fp32_on_a_cpu(model, sessions, tiny_clip, make_samples):
    cpu_model = Model(Options(model.options.method, tiny_clip, "cpu", "fp32"))
    assert cpu_model.identity == model.identity
    cpu_model.activate_sessions(sessions)
    assert compute_accuracy(cpu_model, make_samples(1, seed=1) + make_samples(2, seed=1)) >= 0.9
