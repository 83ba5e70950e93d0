"""The novelty and drift detectors on simulated traffic, and the JSON form of their state."""

import json

import numpy as np
import pytest

from sprompts.monitors.drift import DriftState, advance_drift_state, detect_declines
from sprompts.monitors.novelty import JointNoveltyState, NoveltyDetector, SessionNoveltyState


def simulate_alarms(
    novel_fractions, prediction_count, seed, *, new_domain=(0, 0), onset=0, sample_count=500, burst_length=0
):
    """Return the position of each alarm, counted in predictions from `onset`.

    Args:
        novel_fractions: For each session, the fraction of its own domain's images that are novel.
        new_domain: The new domain's fraction of the traffic from `onset`, and its novel fraction.
        burst_length: The length of a run of novel images that session 0 receives every 501 predictions.
    """
    generator = np.random.default_rng(seed)
    session_ids = generator.integers(len(novel_fractions), size=prediction_count)
    traffic_fraction, new_novel_fraction = new_domain
    is_new_domain = (generator.random(prediction_count) < traffic_fraction) & (
        np.arange(prediction_count) >= onset
    )
    novel_probabilities = np.where(is_new_domain, new_novel_fraction, np.array(novel_fractions)[session_ids])
    is_novel = generator.random(prediction_count) < novel_probabilities
    for start in range(301, prediction_count, 501):
        is_novel[start : start + burst_length] = True
        session_ids[start : start + burst_length] = 0
    detector = create_detector(len(novel_fractions), sample_count)
    predictions = enumerate(zip(session_ids.tolist(), is_novel.tolist(), strict=True), 1)
    return [
        position - onset
        for position, (session_id, novel) in predictions
        if detector.update(session_id, novel)
    ]


def create_detector(session_count, sample_count):
    return NoveltyDetector(
        {session_id: SessionNoveltyState.create(sample_count) for session_id in range(session_count)}
    )


def sample_outcomes(seed, *accuracies):
    """Return 1,000 outcomes at each accuracy in turn."""
    return (np.random.default_rng(seed).random(1000 * len(accuracies)) < np.repeat(accuracies, 1000)).tolist()


@pytest.mark.parametrize(
    ("novel_fractions", "sample_count"),
    [([0.02], 500), ([0.15], 500), ([0.18], 20), ([0.02, 0.08, 0.15], 20)],
)
@pytest.mark.parametrize("burst_length", [0, 10])
def test_stationary_traffic_raises_no_novelty_alarm(novel_fractions, sample_count, burst_length):
    for seed in range(3):
        assert not simulate_alarms(
            novel_fractions, 10_000, seed, sample_count=sample_count, burst_length=burst_length
        )


@pytest.mark.parametrize(
    ("new_domain", "onset", "max_delay"),
    [((1, 0.4), 0, 200), ((1, 0.4), 1000, 200), ((0.5, 0.55), 1000, 200), ((0.25, 0.7), 1000, 400)],
)
def test_new_domain_spread_over_sessions_raises_one_alarm(new_domain, onset, max_delay):
    for seed in range(5):
        [delay] = simulate_alarms([0.03, 0.05, 0.08], 4000, seed, new_domain=new_domain, onset=onset)
        assert 0 < delay < max_delay


def test_new_domain_at_one_of_many_sessions_is_detected():
    detector = create_detector(session_count=100, sample_count=500)
    alarms = [
        detector.update(session_id, novel=session_id == 7 and step % 2 == 0)
        for step in range(100)
        for session_id in range(100)
    ]
    assert [alarm.session_id for alarm in alarms if alarm] == [7]


def test_novelty_states_map_to_their_stored_keys():
    cusum_json = {"score": 1.5, "count": 2, "novel": 1, "expected": 0.25}
    session_json = {
        **cusum_json,
        "alarmed": True,
        "share": 0.5,
        "learned": 0.1,
        "usual": 0.2,
        "weight": 40,
        "doubted": 32,
        "doubted_novel": 9,
        "suppressed_revision": 3,
    }
    joint_json = {**cusum_json, "quiet": 7, "revision": 4}
    session_state = SessionNoveltyState(1.5, 2, 1, 0.25, True, 0.5, 0.1, 0.2, 40, 32, 9, 3)
    joint_state = JointNoveltyState(1.5, 2, 1, 0.25, suppression_countdown=7, suppression_revision=4)
    assert session_state.to_json() == session_json
    assert SessionNoveltyState.from_json(session_json) == session_state
    assert joint_state.to_json() == joint_json
    assert JointNoveltyState.from_json(joint_json) == joint_state
    assert JointNoveltyState.from_json(None) == JointNoveltyState()


@pytest.mark.parametrize("accuracies", [[0.5] * 10, [0.9] * 10, [0.99] * 10, [0.5, 0.7, 0.95]])
def test_constant_or_rising_accuracy_is_not_drift(accuracies):
    for seed in range(5):
        assert not detect_declines(sample_outcomes(seed, *accuracies)).new_declines


@pytest.mark.parametrize(("high", "low"), [(0.95, 0.5), (0.95, 0.8), (0.7, 0.45)])
def test_each_decline_is_detected_once(high, low):
    for seed in range(5):
        result = detect_declines(sample_outcomes(seed, high, low, low, high, high, low))
        assert len(result.new_declines) == 2
        assert result.active_decline
        assert result.new_declines[0].previous_accuracy == pytest.approx(high, abs=0.05)


def test_further_decline_is_detected_while_the_first_one_lasts():
    for seed in range(5):
        result = detect_declines(sample_outcomes(seed, 0.98, 0.85, 0.85, 0.1, 0.1, 0.85))
        assert [decline.previous_accuracy for decline in result.new_declines] == pytest.approx(
            [0.98, 0.85], abs=0.05
        )
        assert result.active_decline.previous_accuracy == result.new_declines[0].previous_accuracy


def test_stored_drift_state_prevents_a_repeated_event():
    outcomes = [((1000 + index, index), index < 300) for index in range(600)]
    state, [decline] = advance_drift_state(DriftState.from_json(None), outcomes)
    assert decline.to_event_fields() == {"before": 1.0, "accuracy": 0.0, "judged": 20}
    stored = json.loads(json.dumps(state.to_json()))
    assert stored == {"since": [1300, 300], "decline": [1.0, 0.0, 20]}
    assert advance_drift_state(DriftState.from_json(stored), outcomes) == (state, [])
