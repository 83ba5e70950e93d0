"""Sessions with a normal class."""

from statistics import fmean

import pytest
from fixtures.generated_scenes import generate_parts
from fixtures.session_predictions import compute_label_fraction, predict_with_sessions

from sprompts.errors import SpromptsError
from sprompts.model import Model

NORMAL_SAMPLES = generate_parts({"ok": 200}, 9)
SCRATCHES = generate_parts({"scratch": 20}, 9)
STAINS = generate_parts({"stain": 20}, 9)


@pytest.fixture(scope="module")
def model(tiny_clip):
    return Model(backbone=tiny_clip, device="cpu", precision="fp32", epochs=0)


@pytest.fixture(scope="module")
def good_only_session(model):
    return model.train_session("line", generate_parts({"ok": 100}), normal="OK")


def compute_false_alarm_rate(model, session):
    predictions = predict_with_sessions(model, [session], NORMAL_SAMPLES)
    return fmean(prediction.anomaly_score > 1 for prediction in predictions)


@pytest.mark.parametrize("defect_counts", [{}, {"scratch": 3}, {"scratch": 30}, {"also ok": 30}], ids=str)
def test_about_one_new_normal_image_in_twenty_scores_above_one(model, defect_counts):
    sessions = [
        model.train_session("line", generate_parts({"ok": 100} | defect_counts, seed), normal="ok")
        for seed in range(2)
    ]
    assert 0.01 <= fmean(compute_false_alarm_rate(model, session) for session in sessions) <= 0.1


def test_label_is_anomaly_exactly_where_the_score_is_above_one(model, good_only_session):
    assert good_only_session.details.normal_class == "ok"
    predictions = predict_with_sessions(model, [good_only_session], SCRATCHES + NORMAL_SAMPLES[:60])
    assert [prediction.label for prediction in predictions[:20]] == ["anomaly"] * 20
    for prediction in predictions:
        assert prediction.label == ("anomaly" if prediction.anomaly_score > 1 else "ok")
        assert {label for label, _ in prediction.top} == {"ok", "anomaly"}
        assert sum(score for _, score in prediction.top) == pytest.approx(1, abs=1e-4)


def test_session_without_a_normal_class_has_no_score_beside_one_with(model, good_only_session, make_samples):
    sessions = [good_only_session, model.train_session("other", make_samples(2))]
    first, second = predict_with_sessions(model, sessions, [SCRATCHES[0], make_samples(2, 1, seed=1)[0]])
    assert first.anomaly_score > 1
    assert second.anomaly_score is None
    assert [label for label, _ in second.top] == ["a", "b"]


def test_class_named_anomaly_also_gets_the_outliers(model):
    session = model.train_session("line", generate_parts({"ok": 60, "Anomaly": 10}), normal="ok")
    predictions = predict_with_sessions(model, [session], SCRATCHES + STAINS + NORMAL_SAMPLES[:10])
    assert fmean(prediction.label == "Anomaly" for prediction in predictions[:40]) >= 0.9
    for prediction in predictions:
        assert sorted(label for label, _ in prediction.top) == ["Anomaly", "ok"]
        assert sum(score for _, score in prediction.top) == pytest.approx(1, abs=1e-4)


def test_normal_class_named_anomaly_is_refused(model):
    with pytest.raises(SpromptsError, match="cannot be 'Anomaly', which is the label of its outliers"):
        model.train_session("line", generate_parts({"Anomaly": 20}), normal="anomaly")


@pytest.mark.parametrize("defect_count", [1, 3])
def test_few_defects_are_never_lost(model, good_only_session, defect_count):
    defects = generate_parts({"scratch": defect_count}, 1)
    child = model.train_session("line", defects, parent=good_only_session)
    assert child.details.normal_class == "ok"
    assert compute_label_fraction(model, [child], defects + SCRATCHES + STAINS, "scratch", "anomaly") >= 0.95
    assert compute_label_fraction(model, [child], NORMAL_SAMPLES[:100]) >= 0.88


@pytest.mark.parametrize("first_count", [20, 200], ids=["representative", "small"])
def test_good_only_start_ends_as_accurate_and_as_confident(model, first_count):
    first_batch = generate_parts({"ok": first_count})
    second_batch = generate_parts({"ok": 30, "scratch": 30, "dent": 30}, 1)
    parent = model.train_session("line", first_batch, normal="ok")
    child = model.train_session("line", second_batch, parent=parent)
    direct = model.train_session("line", first_batch + second_batch, normal="ok")
    samples = NORMAL_SAMPLES[:40] + SCRATCHES + generate_parts({"dent": 20}, 9)

    def compute_true_label_score(session):
        pairs = zip(predict_with_sessions(model, [session], samples), samples, strict=True)
        return fmean(dict(prediction.top)[sample.label] for prediction, sample in pairs)

    direct_accuracy = compute_label_fraction(model, [direct], samples)
    assert compute_label_fraction(model, [child], samples) >= max(0.9, direct_accuracy - 0.04)
    assert compute_true_label_score(child) >= compute_true_label_score(direct) - 0.05


def test_new_kind_of_normal_image_is_learned_and_the_first_kind_is_kept(model, good_only_session):
    color = (90, 90, 150)
    new_samples = generate_parts({"ok": 40}, 9, color=color)
    assert compute_label_fraction(model, [good_only_session], new_samples) == 0
    child = model.train_session("line", generate_parts({"ok": 200}, color=color), parent=good_only_session)
    assert compute_label_fraction(model, [child], new_samples) >= 0.85
    assert compute_label_fraction(model, [child], NORMAL_SAMPLES[:40]) >= 0.85
    assert compute_label_fraction(model, [child], SCRATCHES, "anomaly") >= 0.9


def test_rare_normal_class_is_among_the_compared_samples(model, monkeypatch):
    monkeypatch.setattr("sprompts.methods.one_pass.head_fitter.MAX_COMPARED_SAMPLES", 10)
    session = model.train_session("line", generate_parts({"ok": 6, "scratch": 150}), normal="ok")
    assert compute_label_fraction(model, [session], NORMAL_SAMPLES[:40]) >= 0.7
    assert compute_label_fraction(model, [session], SCRATCHES) >= 0.9


def test_identical_normal_images_in_one_group_give_finite_scores(model):
    sample = NORMAL_SAMPLES[0]._replace(group="part")
    session = model.train_session("line", [sample] * 12, normal="ok")
    predictions = predict_with_sessions(model, [session], [sample, SCRATCHES[0]])
    assert [prediction.label for prediction in predictions] == ["ok", "anomaly"]
