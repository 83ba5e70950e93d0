"""Every check of the gate counts a group of related images as about one observation."""

import pytest

from sprompts.core.gate_decision import ClassCounts, ValidationRow
from sprompts.gate.checks import check_above_chance, check_label_conflict, check_regression, evaluate_gate
from sprompts.gate.evidence import GateEvidence

HISTORY = dict.fromkeys("ab", ClassCounts(correct=48, total=50))
LABELS = {"a": "a", "b": "b", "x": "anomaly"}


def make_rows(burst_size, **counts):
    """Each keyword spells the true, candidate and active labels of that many rows. `x` is `anomaly`."""
    triples = [labels for labels, count in counts.items() for _ in range(count)]
    return [
        ValidationRow(index, *map(LABELS.get, labels), group=index // burst_size)
        for index, labels in enumerate(triples)
    ]


def check_conflict(rows):
    return check_label_conflict(rows, HISTORY, rows, "the session")


@pytest.mark.parametrize(
    ("check", "counts"),
    [
        pytest.param(check_regression, {"aaa": 80, "aba": 20, "bbb": 80, "bab": 20}, id="overall regression"),
        pytest.param(check_regression, {"aaa": 400, "bbb": 10, "bab": 20}, id="regression of one class"),
        pytest.param(check_conflict, {"aab": 20}, id="label conflict"),
    ],
)
def test_errors_in_a_few_bursts_are_not_significant(check, counts):
    assert check(make_rows(1, **counts))
    assert check(make_rows(20, **counts)) is None
    assert check(make_rows(20, **{labels: 20 * count for labels, count in counts.items()}))


def test_one_detected_burst_does_not_show_that_a_rare_class_is_learned():
    counts = {"aa": 180, "ab": 20, "bb": 4}
    assert check_above_chance(make_rows(1, **counts), 2) is None
    assert "no better than chance" in check_above_chance(make_rows(4, **counts), 2)


def test_rare_class_without_errors_passes_in_few_groups():
    assert check_above_chance(make_rows(30, aa=120, bb=4), 2) is None


def test_accuracy_that_few_bursts_explain_is_rejected():
    counts = {"aa": 60, "ab": 40, "bb": 70, "ba": 30}
    assert check_above_chance(make_rows(1, **counts), 2) is None
    assert "in 20 groups of related ones" in check_above_chance(make_rows(10, **counts), 2)


def test_outliers_of_the_active_session_do_not_contradict_a_label():
    assert check_conflict(make_rows(1, aax=30)) is None
    rows = make_rows(1, aax=30)
    assert "as 'anomaly'" in check_label_conflict(rows, HISTORY | {"anomaly": HISTORY["a"]}, rows, "it")


def test_false_alarms_are_a_regression_only_from_a_parent_with_the_same_normal_class():
    evidence = GateEvidence(1, make_rows(1, aaa=170, axa=30), {}, has_normal_class=True)
    assert evaluate_gate(evidence).outcome == "passed"
    assert "clearly worse" in evaluate_gate(evidence._replace(inherits_normal_class=True)).reason
