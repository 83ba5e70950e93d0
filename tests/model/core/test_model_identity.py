"""The stored form of a model identity, and the comparison of two identities."""

from dataclasses import replace

import pytest

from sprompts.core.identity import ModelIdentity, describe_mismatch
from sprompts.core.options import Options

ONE_PASS_JSON = {
    "method": "one-pass",
    "backbone": "a",
    "weights": "0",
    "preprocessing": "p",
    "speed": "exact",
}
TWO_PASS_JSON = {"method": "s-liprompts", "backbone": "a", "weights": "0", "preprocessing": "p"}


@pytest.mark.parametrize("stored", [ONE_PASS_JSON, TWO_PASS_JSON])
def test_round_trip_preserves_the_stored_json(stored):
    assert ModelIdentity.from_json(stored).to_json() == stored


@pytest.mark.parametrize("stored", [{"method": "one-pass", "backbone": "a"}, {**ONE_PASS_JSON, "speed": 3}])
def test_missing_or_non_text_value_raises_value_error(stored):
    with pytest.raises(ValueError, match="missing or is not text"):
        ModelIdentity.from_json(stored)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"backbone": "b"}, None),
        ({"method": "s-iprompts", "weights_digest": "1"}, "the method one-pass, not s-iprompts"),
        ({"backbone": "b", "weights_digest": "1"}, "the backbone a, and the weights of b differ"),
        ({"speed": "fastest", "preprocessing": "q"}, "the speed exact, not fastest"),
        ({"preprocessing": "q"}, "the preprocessing p, not q"),
    ],
)
def test_first_difference_is_described(changes, expected):
    recorded = ModelIdentity.from_json(ONE_PASS_JSON)
    assert describe_mismatch(recorded, replace(recorded, **changes)) == expected


def test_speed_option_is_ignored_for_an_identity_without_speed():
    recorded = ModelIdentity.from_json(TWO_PASS_JSON)
    assert recorded.with_options(Options(method="s-liprompts", speed="fastest")) == recorded
    assert recorded.get_option_values() == {"method": "s-liprompts", "backbone": "a", "crop_positions": True}
