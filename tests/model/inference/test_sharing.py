"""What the active sessions learn from each other when a revision is built."""

import numpy as np
import pytest
import torch
from fixtures.session_predictions import compute_label_fraction, predict_with_sessions
from fixtures.tiny_backbones import encode_png

from sprompts.core.session import Sample
from sprompts.core.session_details import HeadConfig
from sprompts.inference.class_statistics import ClassStatistics
from sprompts.inference.session_weights import SessionWeights, SharedKnowledge
from sprompts.inference.sharing import SharingMember, build_shared_heads
from sprompts.model import Model
from sprompts.training.ridge import fit_head

DOMAIN_COLORS = {"day": (160, 110, 110), "night": (110, 110, 160), "fog": (110, 160, 110)}
CLASS_OFFSETS = {"a": (60, -60, 0), "b": (-60, 60, 0), "c": (0, -60, 60), "d": (0, 60, -60)}


def generate_samples(domain, labels, count=15, seed=0):
    """Return images whose upper part identifies the domain, and whose lower quarter the class."""
    rng = np.random.default_rng([seed, *DOMAIN_COLORS[domain]])
    samples = []
    for label in labels:
        for _ in range(count):
            pixels = rng.normal(128, 10, (32, 32, 3))
            pixels[:20] += np.subtract(DOMAIN_COLORS[domain], 128) * 3 + rng.normal(0, 20, 3)
            pixels[24:] += CLASS_OFFSETS[label] + rng.normal(0, 10, 3)
            samples.append(Sample(encode_png(pixels), label))
    return samples


@pytest.fixture(scope="module")
def model(tiny_clip):
    return Model(backbone=tiny_clip, device="cpu", precision="fp32", epochs=0)


@pytest.fixture(scope="module")
def day_session(model):
    return model.train_session("day", generate_samples("day", "ab"))


def test_class_of_another_domain_is_predicted_only_when_routed(model, day_session):
    sessions = [day_session, model.train_session("night", generate_samples("night", "abc"))]
    samples = generate_samples("day", "abc", 10, seed=1)
    predictions = predict_with_sessions(model, sessions, samples)
    assert [(prediction.domain, prediction.label) for prediction in predictions] == [
        ("day", sample.label) for sample in samples
    ]
    named_predictions = predict_with_sessions(model, sessions, samples, "day")
    expected_predictions = predict_with_sessions(model, [day_session], samples, "day")
    for named, expected in zip(named_predictions, expected_predictions, strict=True):
        assert dict(named.top) == pytest.approx(dict(expected.top), abs=1e-4)


def test_removing_a_domain_restores_the_predictions_exactly(model, day_session):
    images = [sample.image for sample in generate_samples("day", "abc", 3, seed=1)]
    model.activate_sessions({1: day_session})
    expected = model.predict(images)
    model.activate_sessions(
        {1: day_session, 2: model.train_session("night", generate_samples("night", "abc"))}
    )
    assert model.predict(images) != expected
    model.activate_sessions({1: day_session})
    assert model.predict(images) == expected


def test_domain_without_a_common_class_changes_nothing(model, day_session):
    sessions = [day_session, model.train_session("night", generate_samples("night", "cd"))]
    samples = generate_samples("day", "abc", 3, seed=1)
    expected_predictions = predict_with_sessions(model, [day_session], samples)
    for actual, expected in zip(
        predict_with_sessions(model, sessions, samples), expected_predictions, strict=True
    ):
        assert dict(actual.top) == pytest.approx(dict(expected.top), abs=1e-4)


@pytest.mark.parametrize("names", ["bac", "cab", "cba", "bca"])
def test_domains_that_use_the_names_for_other_things_do_no_harm(model, day_session, names):
    renamed = dict(zip("abc", names, strict=True))
    sessions = [day_session]
    test_samples = generate_samples("day", "ab", 10, seed=1)
    for domain in ("night", "fog"):
        samples = [
            sample._replace(label=renamed[sample.label]) for sample in generate_samples(domain, "abc", 25)
        ]
        sessions.append(
            model.train_session(domain, [sample for index, sample in enumerate(samples) if index % 25 > 4])
        )
        test_samples += [sample for index, sample in enumerate(samples) if index % 25 <= 4]
    assert compute_label_fraction(model, sessions, test_samples) == 1


def test_domain_with_a_rare_class_does_not_change_the_scores_of_another(model):
    day_session = model.train_session("day", generate_samples("day", "abc"))
    samples = generate_samples("night", "ab") + generate_samples("night", "c", 2)
    images = [sample.image for sample in generate_samples("day", "abc", 2, seed=1)]
    model.activate_sessions({1: day_session, 2: model.train_session("night", samples)})
    expected = [prediction.confidence for prediction in model.predict(images, "day")]
    assert [prediction.confidence for prediction in model.predict(images)] == pytest.approx(expected)


def test_degenerate_statistics_stay_finite_and_do_no_harm(model, day_session):
    night_image = generate_samples("night", "a", 1)[0].image
    singletons = [
        sample._replace(label=label)
        for sample, label in zip(generate_samples("fog", "abcd", 3), "aefbghcijdkl", strict=True)
    ]
    degenerate_sessions = [
        model.train_session("identical", [Sample(night_image, label) for label in "abx" * 4]),
        model.train_session("singletons", singletons),
        model.train_session("one class", generate_samples("night", "a"), normal="a"),
        model.train_session("one image", [Sample(night_image, "a")] * 10, normal="a"),
    ]
    day_samples = generate_samples("day", "ab", 5, seed=1)
    other_samples = generate_samples("night", "ab", 2, seed=1) + generate_samples("fog", "ab", 2, seed=1)
    for sessions in [[session] for session in degenerate_sessions] + [degenerate_sessions]:
        assert compute_label_fraction(model, [day_session, *sessions], day_samples) == 1
        predict_with_sessions(model, [day_session, *sessions], day_samples + other_samples)
    predict_with_sessions(model, degenerate_sessions[2:], other_samples)
    predict_with_sessions(model, degenerate_sessions[::3], other_samples)


def test_one_class_session_keeps_its_normal_images_and_flags_the_others(model, day_session):
    sessions = [day_session, model.train_session("night", generate_samples("night", "a", 40), normal="a")]
    assert compute_label_fraction(model, sessions, generate_samples("night", "a", 40, seed=1)) >= 0.85
    predictions = predict_with_sessions(model, sessions, generate_samples("night", "b", 5, seed=1))
    for prediction in predictions:
        assert prediction.domain == "night"
        assert prediction.label in ("b", "anomaly")
        assert prediction.anomaly_score > 1
        assert sum(score for _, score in prediction.top) == pytest.approx(1, abs=0.01)


def generate_features(domain_index, class_indices, seed=0):
    """Return 30 rows of each class, which are the sum of a class mean, a larger domain offset and noise."""
    centers = torch.randn(30, 64, generator=torch.Generator().manual_seed(99))
    means = (centers[class_indices] + 3 * centers[-1 - domain_index]).repeat_interleave(30, 0)
    return means + torch.randn(means.shape, generator=torch.Generator().manual_seed(2 * seed + domain_index))


def build_member(domain_index, class_indices):
    features = generate_features(domain_index, class_indices)
    labels = torch.arange(len(features)) // 30
    statistics = ClassStatistics.create_empty(len(class_indices), 64, features.device)
    head, config, *_ = fit_head(features, labels, statistics, [HeadConfig(64)])
    shared = SharedKnowledge(statistics.add_samples(features, labels), torch.tensor([4.0]))
    weights = SessionWeights(
        resolution=32,
        prompts=None,
        head=head._replace(weight=head.weight.float()),
        head_config=config,
        routing_centroids={},
        shared=shared,
    )
    return SharingMember(weights, [str(index) for index in class_indices])


@pytest.mark.parametrize("class_count", [2, 12])
def test_one_common_class_is_enough_to_transfer_the_others(class_count):
    class_indices = list(range(2 * class_count - 1))
    members = {
        1: build_member(0, class_indices[:class_count]),
        2: build_member(1, class_indices[class_count - 1 :]),
    }
    heads = build_shared_heads(members)[1]
    columns = torch.tensor([*class_indices[:class_count], *map(int, heads.foreign_keys)])
    predictions = columns[heads.foreign_head(generate_features(0, class_indices, seed=1)).argmax(1)]
    is_correct = predictions == torch.arange(len(predictions)) // 30
    assert is_correct[: 30 * class_count].float().mean() >= 0.97
    assert is_correct[30 * class_count :].float().mean() >= 0.95
