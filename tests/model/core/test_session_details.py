"""The mapping between typed session details and their stored JSON."""

import json

import pytest

from sprompts.core.gate_decision import ClassCounts, GateDecision, GateMetrics, GateState
from sprompts.core.session_details import HeadConfig, ServingConfig, SessionDetails, ValidationMetrics

SERVING_JSON = {"side": 32, "head": {"width": 192, "penalty": 3.0, "scale": 4.5, "names": 0.25, "named": 2}}
GATE_JSON = {
    "held_out_images": 30,
    "balanced_accuracy": 0.9,
    "balanced_accuracy_in_service": 0.5,
    "recall": {"ok": 0.9},
    "recall_in_service": {"ok": 0.5},
    "takes": {"day": 0.2},
    "record": {"ok": [27, 30]},
    "verdict": "held",
    "reason": "activation is manual",
    "fresh": True,
}
FULL_JSON = {
    **SERVING_JSON,
    "seen": 70,
    "held_out": 0.8,
    "before_prompts": 0.7,
    "seconds": 1.5,
    "gate": GATE_JSON,
}


def test_each_stored_key_maps_to_its_field():
    metrics = GateMetrics(
        held_out_count=30,
        balanced_accuracy=0.9,
        active_balanced_accuracy=0.5,
        recall={"ok": 0.9},
        active_recall={"ok": 0.5},
        overlap_fractions={"day": 0.2},
        class_history={"ok": ClassCounts(correct=27, total=30)},
    )
    head = HeadConfig(width=192, penalty=3.0, scale=4.5, zero_shot_weight=0.25, zero_shot_class_count=2)
    assert SessionDetails.from_json(FULL_JSON) == SessionDetails(
        total_sample_count=70,
        serving=ServingConfig(resolution=32, head=head),
        validation=ValidationMetrics(accuracy=0.8, prompts_tuned=True, accuracy_before_prompts=0.7),
        training_seconds=1.5,
        gate=GateState(GateDecision("held", "activation is manual", metrics), fresh=True),
    )


@pytest.mark.parametrize(
    "stored",
    [
        pytest.param(FULL_JSON, id="all keys"),
        pytest.param({**SERVING_JSON, "seen": 40, "seconds": 0.0}, id="no validation"),
        pytest.param({**SERVING_JSON, "seen": 12, "held_out": None}, id="null accuracy"),
        pytest.param(
            {"seen": 40, "held_out": 1.0, "before_prompts": None}, id="null accuracy before prompts"
        ),
        pytest.param(
            {"seen": 40, "gate": {"verdict": "passed", "reason": None, "fresh": False}}, id="no metrics"
        ),
        pytest.param({"seen": 40, "unknown": [1, 2]}, id="unknown key"),
    ],
)
def test_round_trip_preserves_keys_values_and_order(stored):
    assert json.dumps(SessionDetails.from_json(stored).to_json()) == json.dumps(stored)


@pytest.mark.parametrize(
    "stored",
    [
        None,
        [],
        {},
        {"seen": 1, "side": 32},
        {"seen": 1, "side": 32, "head": 3},
        {"seen": 1, "gate": {}},
        {"seen": 1, "gate": {**GATE_JSON, "record": {"ok": [1]}}},
    ],
)
def test_malformed_details_raise_value_error(stored):
    with pytest.raises(ValueError, match="its details"):
        SessionDetails.from_json(stored)


def test_missing_serving_config_raises_value_error():
    with pytest.raises(ValueError, match="'side' and 'head'"):
        SessionDetails(total_sample_count=40).require_serving()
