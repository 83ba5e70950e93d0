"""The gate's decisions on constructed evidence."""

import random
import subprocess
import sys

import pytest
from scipy import stats

from sprompts.core.gate_decision import ClassCounts, ValidationRow
from sprompts.gate.checks import evaluate_gate, is_significantly_above_chance
from sprompts.gate.evidence import GateEvidence, OverlappingSession
from sprompts.gate.statistics import compute_fisher_p_value

RELIABLE_HISTORY = dict.fromkeys("abc", ClassCounts(correct=48, total=50))
CHANCE_HISTORY = dict.fromkeys("ab", ClassCounts(correct=5, total=10))


def make_rows(**counts):
    """Each keyword spells the true, candidate and active labels: `aab=3` is 3 rows with labels a, a and b."""
    return [ValidationRow(0, *labels) for labels, count in counts.items() for _ in range(count)]


def get_rejection_reason(rows, parent_history=None, overlapping_sessions=()):
    return evaluate_gate(GateEvidence(7, rows, parent_history or {}, overlapping_sessions)).reason


def sample_rows(generator, classes, rows_per_class, candidate_accuracy, active_accuracy=None):
    def sample_prediction(label, accuracy):
        if generator.random() < accuracy:
            return label
        return generator.choice([name for name in classes if name != label])

    return [
        ValidationRow(
            sample_index=0,
            label=label,
            candidate_label=sample_prediction(label, candidate_accuracy),
            active_label=active_accuracy and sample_prediction(label, active_accuracy),
        )
        for label in classes * rows_per_class
    ]


@pytest.mark.parametrize(
    ("rows", "parent_history", "expected_reason"),
    [
        (make_rows(aa=990, ba=10), {}, "no better than chance: balanced accuracy 50%"),
        (make_rows(aa=198, ba=2), {}, "recall 0% for 'b'"),
        (make_rows(aa=164, ab=34, bb=1, ba=1), {}, "no better than chance"),
        (make_rows(aa=184, ab=14, bb=1, ba=1), {}, "no better than chance"),
        (make_rows(aaa=35, aba=15, bbb=35, bab=15), {}, "clearly worse than the active sessions: balanced"),
        (
            make_rows(aaa=50, bbb=50, ccc=50, ddd=50, eee=50, fff=20, faf=30, ggg=50),
            {},
            "40% against 100% for 'f'",
        ),
        (make_rows(aab=5, bba=5, ccc=5), RELIABLE_HISTORY, "classifies 5 of 5 images with that label as 'b'"),
        (make_rows(aab=9, bbc=9, cca=9), RELIABLE_HISTORY, "contradict"),
        (make_rows(aaa=20, aab=20, ccc=20), RELIABLE_HISTORY, "classifies 20 of 40"),
    ],
)
def test_bad_session_is_rejected_with_metrics_in_the_reason(rows, parent_history, expected_reason):
    assert expected_reason in get_rejection_reason(rows, parent_history)


@pytest.mark.parametrize(
    ("rows", "parent_history"),
    [
        pytest.param(make_rows(aa=985, ab=5, bb=8, ba=2), {}, id="rare class is detected"),
        pytest.param(
            make_rows(aa=197, ab=1, bb=1, ba=1), {}, id="one of two rare images, few false positives"
        ),
        pytest.param(make_rows(aa=3, ab=2, bb=2, ba=3), {}, id="too few images to test"),
        pytest.param(make_rows(aab=30, bbb=30), RELIABLE_HISTORY, id="new variant of a known class"),
        pytest.param(make_rows(dda=30), RELIABLE_HISTORY, id="new class"),
        pytest.param(make_rows(aab=9, bba=9), CHANCE_HISTORY, id="parent at chance level"),
        pytest.param(make_rows(abb=1, bbb=9), RELIABLE_HISTORY, id="one wrong label"),
        pytest.param(make_rows(aaa=40, aba=60, bba=100), {}, id="active sessions predict one class"),
    ],
)
def test_good_session_passes(rows, parent_history):
    assert get_rejection_reason(rows, parent_history) is None


def test_false_rejection_and_false_acceptance_rates_are_low():
    generator = random.Random(0)
    false_rejection_count = 0
    false_acceptance_count = 0
    for _ in range(300):
        classes = "abcdefg"[: generator.randint(2, 7)]
        rows_per_class = generator.choice([1, 3, 5, 10, 40])
        accuracy = generator.uniform(0.8, 1)
        history = {
            label: ClassCounts(sum(generator.random() < accuracy for _ in range(20)), 20) for label in classes
        }
        accurate_rows = sample_rows(generator, classes, rows_per_class, accuracy, accuracy)
        random_rows = sample_rows(generator, classes, 40, 1 / len(classes))
        false_rejection_count += get_rejection_reason(accurate_rows, history) is not None
        false_acceptance_count += get_rejection_reason(random_rows) is None
    assert false_rejection_count <= 3
    assert false_acceptance_count <= 3


def test_overlap_is_rejected_only_if_predictions_would_change():
    def get_overlap_reason(overlap_fraction, missing_classes, session_rows):
        session = OverlappingSession(
            "day", overlap_fraction, missing_classes, 2, RELIABLE_HISTORY, session_rows
        )
        return get_rejection_reason(make_rows(aa=20, bb=20), overlapping_sessions=[session])

    assert get_overlap_reason(0.9, [], make_rows(aaa=3, bbb=3)) is None
    assert get_overlap_reason(0.12, ["c", "d"], []) is None
    assert "lacks that domain's class 'c' and 1 more" in get_overlap_reason(0.5, ["c", "d"], [])
    conflict_reason = get_overlap_reason(0.5, [], make_rows(aab=9, bba=9))
    assert "50% of the requests of 'day', and its labels contradict" in conflict_reason


def test_small_or_single_class_sample_is_not_significant():
    assert not is_significantly_above_chance(make_rows(aa=4, ab=1, bb=4, ba=1))
    assert not is_significantly_above_chance(make_rows(aa=45))
    assert not is_significantly_above_chance(make_rows(aa=44, bb=1))
    assert is_significantly_above_chance(make_rows(aa=17, ab=1, bb=16, ba=2))


def test_manual_activation_holds_only_sessions_that_pass():
    assert evaluate_gate(GateEvidence(2, make_rows(aa=9, bb=9), {}), manual=True).outcome == "held"
    assert evaluate_gate(GateEvidence(2, make_rows(aa=9, ba=9), {}), manual=True).outcome == "rejected"


def test_fisher_p_value_matches_scipy():
    generator = random.Random(0)
    for _ in range(50):
        successes, failures, baseline_successes, baseline_failures = (
            generator.randint(0, 40) for _ in range(4)
        )
        table = [[successes, failures], [baseline_successes, baseline_failures]]
        p_value = compute_fisher_p_value(
            successes, successes + failures, baseline_successes, baseline_successes + baseline_failures
        )
        assert p_value == pytest.approx(stats.fisher_exact(table, "less").pvalue)


def test_importing_the_gate_does_not_import_torch():
    script = "import sys, sprompts.gate.checks, sprompts.gate.collection; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
