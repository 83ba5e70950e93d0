"""Evidence collection with a stub predictor instead of a model."""

import pytest

from sprompts.core.gate_decision import ValidationRow
from sprompts.core.prediction import Prediction
from sprompts.core.session import Sample, Session
from sprompts.core.session_details import SessionDetails
from sprompts.errors import CorruptSessionError, InvalidImageError
from sprompts.gate.checks import evaluate_gate
from sprompts.gate.collection import collect_evidence

SAMPLES = [Sample(label.encode(), label) for label in "ab" * 20]
ACTIVE_SESSION = Session("day", ("A", "B"), 40, SessionDetails(40), b"")
CORRUPT_SESSION = Session("fog", ("A", "B"), 40, SessionDetails(40), b"")


@pytest.fixture(autouse=True)
def _no_overlap(monkeypatch):
    def estimate_overlap(session_id, session):
        if session is CORRUPT_SESSION:
            raise CorruptSessionError(session_id, "injected")
        return 0.0

    monkeypatch.setattr("sprompts.routing.overlap.create_overlap_estimator", lambda session: estimate_overlap)


def collect_with_predictor(candidate_labels, create_predictor):
    rows = [ValidationRow(index, SAMPLES[index].label, label) for index, label in enumerate(candidate_labels)]
    candidate = Session("night", ("a", "b"), 40, SessionDetails(40), b"", validation_rows=rows)
    return collect_evidence(
        candidate,
        SAMPLES,
        parent=None,
        load_active_sessions=lambda: {1: ACTIVE_SESSION, 2: CORRUPT_SESSION},
        create_predictor=create_predictor,
        batch_size=16,
    )


def test_accurate_candidate_needs_no_predictor():
    evidence = collect_with_predictor("ab" * 20, lambda sessions: pytest.fail("a predictor was created"))
    assert evaluate_gate(evidence).outcome == "passed"


def test_inaccurate_candidate_is_compared_with_the_loadable_sessions():
    batch_sizes = []

    def predict(images):
        batch_sizes.append(len(images))
        labels = [image.decode().upper() for image in images[1:]]
        predictions = [Prediction(label, 1.0, (), "day", 1, 0, 0.0, False, 0.0) for label in labels]
        return [InvalidImageError("injected"), *predictions]

    def create_predictor(sessions):
        assert sessions == {1: ACTIVE_SESSION}
        return predict

    evidence = collect_with_predictor("ba" * 20, create_predictor)
    assert batch_sizes == [16, 16, 8]
    expected_labels = [None if index % 16 == 0 else sample.label for index, sample in enumerate(SAMPLES)]
    assert [row.active_label for row in evidence.rows] == expected_labels
