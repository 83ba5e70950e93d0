"""The gate's decisions on sessions that were trained on generated images."""

import pytest
from fixtures.generated_scenes import generate_bursts, generate_parts
from fixtures.model_gate import get_rejection_reason, train_with_gate

from sprompts.model import Model

OTHER_COLOR = (60, 60, 60)


@pytest.fixture(scope="module")
def model(tiny_clip):
    return Model(backbone=tiny_clip, device="cpu", precision="fp32", epochs=0)


@pytest.fixture(scope="module")
def good_only_session(model):
    return train_with_gate(model, generate_parts({"ok": 60}), normal="ok")


def swap_labels(samples, first, second):
    return [sample._replace(label={first: second, second: first}[sample.label]) for sample in samples]


@pytest.mark.parametrize("seed", range(3))
def test_bursts_under_meaningless_labels_are_rejected(model, seed):
    session = train_with_gate(model, generate_bursts(40, 5, seed))
    assert "no better than chance" in get_rejection_reason(session)
    assert session.details.validation.accuracy < 0.7


def test_given_groups_decide_the_validation(model):
    samples = generate_bursts(40, 5)
    singletons = [sample._replace(group=str(index)) for index, sample in enumerate(samples)]
    assert model.train_session("line", singletons).details.validation.accuracy > 0.85
    bursts = [sample._replace(group=str(index // 5)) for index, sample in enumerate(samples)]
    assert "in 40 groups" in get_rejection_reason(train_with_gate(model, bursts))


@pytest.mark.parametrize("per_class", [5, 8, 12, 20])
def test_good_small_batch_passes(model, make_samples, per_class):
    assert get_rejection_reason(train_with_gate(model, make_samples(0, per_class))) is None


def test_good_batch_of_bursts_passes(model, make_samples):
    assert get_rejection_reason(train_with_gate(model, make_samples(0, 8) * 5)) is None


def test_meaningless_abnormal_class_is_not_detected_by_its_own_fit(model):
    session = train_with_gate(model, generate_parts({"ok": 60, "also ok": 30}), normal="ok")
    assert "no better than chance" in get_rejection_reason(session)


@pytest.mark.parametrize(
    ("counts", "color"),
    [({"scratch": 3}, None), ({"ok": 30, "scratch": 30}, None), ({"ok": 30}, OTHER_COLOR)],
    ids=["a few defects", "many defects", "a new kind of normal image"],
)
def test_child_of_a_good_only_session_passes(model, good_only_session, counts, color):
    assert get_rejection_reason(good_only_session) is None
    samples = generate_parts(counts, 1, color=color) if color else generate_parts(counts, 1)
    assert get_rejection_reason(train_with_gate(model, samples, parent=good_only_session)) is None


def test_outliers_of_the_parent_count_as_detected(model, good_only_session):
    child = train_with_gate(model, generate_parts({"ok": 20, "scratch": 20}, 1), parent=good_only_session)
    assert child.details.gate.decision.metrics.active_recall["scratch"] >= 0.9


@pytest.mark.parametrize("normal", [None, "scratch"], ids=["inherited", "changed"])
def test_swapped_labels_contradict_a_parent_with_a_normal_class(model, normal):
    parent = train_with_gate(model, generate_parts({"ok": 30, "scratch": 30}), normal="ok")
    samples = swap_labels(generate_parts({"ok": 20, "scratch": 20}, 1), "ok", "scratch")
    assert "contradict" in get_rejection_reason(train_with_gate(model, samples, parent=parent, normal=normal))


def test_one_class_session_may_not_take_the_requests_of_a_classifier(model):
    other_session = train_with_gate(model, generate_parts({"ok": 30, "scratch": 5}), domain="other")
    options = {"normal": "ok", "other_sessions": [other_session]}
    overlapping = train_with_gate(model, generate_parts({"ok": 30}), **options)
    assert "lacks that domain's class 'scratch'" in get_rejection_reason(overlapping)
    separate = train_with_gate(model, generate_parts({"ok": 60}, color=OTHER_COLOR), **options)
    assert get_rejection_reason(separate) is None


def test_classifier_may_not_take_the_requests_of_a_session_with_a_normal_class(model, good_only_session):
    samples = generate_parts({"ok": 60}) + generate_parts({"scratch": 10}, defect_size=16)
    options = {"domain": "other", "other_sessions": [good_only_session]}
    assert "class 'anomaly'" in get_rejection_reason(train_with_gate(model, samples, **options))
    assert get_rejection_reason(train_with_gate(model, samples, normal="ok", **options)) is None
