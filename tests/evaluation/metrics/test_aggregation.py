"""Metrics of synthetic predictions, and their JSON form."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import precision_score

from sprompts.data.labeled_files import DomainFiles, LabeledFile
from sprompts.evaluation.datasets.dataset import Dataset
from sprompts.evaluation.evaluation_set import EvaluationSet
from sprompts.evaluation.metrics.aggregation import compute_metrics
from sprompts.evaluation.run_output import AblationOutput, RunOutput


def create_domain(name, train_labels, test_labels):
    def create_files(labels):
        return [LabeledFile(Path(f"{name}{index}"), label, "") for index, label in enumerate(labels)]

    return DomainFiles(name, create_files(train_labels), create_files(test_labels))


EVALUATION_SET = EvaluationSet(
    Dataset(
        name="",
        layout="",
        learned=[create_domain("x", "ab", "aabb"), create_domain("y", "BC", "bc")],
        unseen=[create_domain("z", "", "ad")],
    )
)


def create_output(*labels_by_step, session_ids=None, ablations=None):
    """Each of `labels_by_step` is a string with the predicted label of each of the 8 test images."""
    return RunOutput(
        backbone="",
        device="",
        settings={},
        predictions=np.stack([EVALUATION_SET.get_class_indices(labels) for labels in labels_by_step]),
        confidences=np.ones(8),
        session_ids=None if session_ids is None else np.array(session_ids),
        features=np.eye(8),
        ablations=ablations or {},
        images_per_second=5.0,
        learn_seconds=[1.0, 2.0],
        parameter_counts=[10, 15],
        byte_counts=[40, 60],
    )


def compare_routed_with_best(include_embeddings):
    vote = AblationOutput(EVALUATION_SET.get_class_indices("aabbbbaa"), None)
    routed = create_output(
        "aabbbbaa", "abbbbbab", session_ids=[0, 0, 0, 1, 1, 1, 0, 1], ablations={"vote": vote}
    )
    outputs = {"routed": [routed], "best": [create_output("aabbbbaa", "aabbbcaa")]}
    return compute_metrics(EVALUATION_SET, outputs, include_embeddings=include_embeddings)


def test_metrics_match_worked_example():
    metrics, best = compare_routed_with_best(include_embeddings=False)
    assert metrics.accuracy_matrix == [[1, 0.5, 0.5], [0.75, 0.5, 0.5]]
    assert (metrics.accuracy, metrics.accuracy_min, metrics.accuracy_max) == (0.625, 0.5, 0.75)
    assert (metrics.pooled_accuracy, metrics.routing_accuracy) == (4 / 6, 5 / 6)
    assert (metrics.forgetting, metrics.unseen_accuracy, metrics.learn_seconds) == (0.125, 0.5, 3)
    assert [domain.precision for domain in metrics.domains] == pytest.approx([5 / 6, 0.25, 0.5])
    assert metrics.routing_confusion == [[0.75, 0.25], [0, 1], [0.5, 0.5]]
    assert metrics.calibration_error == pytest.approx(2 / 6)
    sessions = metrics.sessions
    assert [(session.parameters_added, session.bytes_added) for session in sessions] == [(10, 40), (5, 20)]
    assert [session.seen_accuracy for session in sessions] == [1, 0.625]
    misrouted = metrics.misrouted_but_correct.examples
    assert [(example.path, example.routed_domain) for example in misrouted] == [("x3", "y")]
    misclassified = metrics.routed_but_incorrect.examples
    assert [(example.path, example.label, example.predicted_label) for example in misclassified] == [
        ("x1", "a", "b"),
        ("y1", "C", "b"),
    ]
    assert (metrics.gap_to_best.best_method, metrics.gap_to_best.difference) == ("best", 0.375)
    assert best.gap_to_best is best.routing_accuracy is best.routing_confusion is None


def test_json_has_the_published_keys():
    results = compare_routed_with_best(include_embeddings=True)
    routed, best = json.loads(json.dumps([metrics.to_json() for metrics in results]))
    assert " ".join(routed) == (
        "method backbone device settings accuracy accuracy_interval accuracy_min accuracy_max "
        "accuracy_by_seed precision precision_min precision_max pooled_accuracy pooled_interval forgetting "
        "unseen_accuracy routing_accuracy calibration_error learn_seconds images_per_second behind_best "
        "domains sessions accuracy_matrix routing_confusion ablations embedding misrouted_but_right "
        "routed_right_but_wrong"
    )
    assert " ".join(routed["domains"][0]) == (
        "domain unseen test_images accuracy accuracy_interval precision accuracy_when_learned "
        "routing_accuracy"
    )
    assert " ".join(routed["sessions"][0]) == (
        "domain train_images learn_seconds parameters_added bytes_added seen_accuracy unseen_accuracy"
    )
    assert (
        " ".join(routed["ablations"][0]) == "name accuracy accuracy_interval routing_accuracy unseen_accuracy"
    )
    assert " ".join(routed["embedding"][0]) == "x y domain label"
    expected_interval = list(results[0].gap_to_best.interval)
    assert routed["behind_best"] == {"method": "best", "gap": 0.375, "interval": expected_interval}
    assert routed["misrouted_but_right"] == {
        "count": 1,
        "examples": [{"path": "x3", "domain": "x", "label": "b", "answer": "b", "routed_to": "y"}],
    }
    assert routed["routed_right_but_wrong"]["count"] == 2
    assert best["behind_best"] is best["misrouted_but_right"] is best["routed_right_but_wrong"] is None


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.text("abc", min_size=8, max_size=8), min_size=1, max_size=3))
def test_seeds_are_averaged_and_precision_matches_scikit_learn(labels_by_seed):
    outputs = [create_output(labels, labels) for labels in labels_by_seed]
    [metrics] = compute_metrics(EVALUATION_SET, {"": outputs}, include_embeddings=False)
    expected_precisions = [
        precision_score([*"aabb"], [*labels[:4]], labels=[*"ab"], average="macro", zero_division=0)
        for labels in labels_by_seed
    ]
    assert metrics.domains[0].precision == pytest.approx(np.mean(expected_precisions))
    assert metrics.accuracy == pytest.approx(np.mean(metrics.accuracy_by_seed))
    lower, upper = metrics.accuracy_interval
    assert 0 <= lower <= metrics.accuracy <= upper <= 1
    assert lower < upper


def test_anomaly_is_correct_for_every_class_but_the_normal_one():
    domain = create_domain("x", "aa", "aaaabbbc")
    evaluation_set = EvaluationSet(Dataset("", "", [domain], [], normal_class="a"))
    predictions = evaluation_set.get_class_indices([*"aaa", "anomaly", "anomaly", "anomaly", "a", "anomaly"])
    output = replace(create_output("a" * 8, session_ids=[0] * 8), predictions=predictions[None])
    [metrics] = compute_metrics(evaluation_set, {"method": [output]}, include_embeddings=False)
    assert (metrics.accuracy, metrics.precision) == (0.75, 0.75)
    examples = metrics.routed_but_incorrect.examples
    assert [(example.label, example.predicted_label) for example in examples] == [
        ("a", "anomaly"),
        ("b", "a"),
    ]
