"""`--normal` on `learn` and `evaluate`, with a real model."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def model_flags(tiny_clip):
    return ["--backbone", tiny_clip, "--device", "cpu", "--epochs", 0]


def write_outlier(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)


def test_one_class_is_learned_with_normal_and_inherited(cli, write_class_directory, model_flags):
    write_class_directory("good", 0, per_class=30, classes=("ok",))
    command = ("learn", "good", "--domain", "line", *model_flags)
    assert "--normal" in cli(*command).get_error_line()
    assert "'fine', which is no class" in cli(*command, "--normal", "fine").get_error_line()
    assert cli(*command, "--normal", " OK", "--json").parse_json()["normal"] == "ok"
    write_class_directory("more", 0, per_class=12, classes=("ok",), seed=1)
    assert "Session 2 is active" in cli("learn", "more", "--domain", "line").stdout
    assert "\nnormal: ok\n" in cli("sessions", "show", 2).stdout

    write_outlier("outlier.png")
    prediction = cli("predict", "outlier.png", "--json").parse_json()
    assert prediction["label"] == "anomaly"
    assert prediction["anomaly_score"] > 1
    assert f"anomaly score {prediction['anomaly_score']:.2f}" in cli("predict", "outlier.png").stdout


def test_evaluate_counts_anomaly_as_correct_under_every_routing(cli, write_class_directory, model_flags):
    write_class_directory("set/line/train", 0, per_class=30, classes=("ok",))
    write_outlier("set/line/test/dent/0.png")
    [result] = cli(
        "evaluate", "set", "--normal", "ok", "--routing", "all", "--json", *model_flags
    ).parse_json()
    assert [metrics["accuracy"] for metrics in (result, *result["ablations"])] == [1] * 6


def test_evaluate_trains_other_methods_without_the_normal_class(cli, write_class_directory, tiny_clip):
    write_class_directory("set/line/train", 0, per_class=5)
    write_class_directory("set/line/test", 0, per_class=1, seed=1)
    flags = ("--backbone", tiny_clip, "--normal", "a", "--method", "s-iprompts:epochs=1", "--json")
    assert len(cli("evaluate", "set", *flags).parse_json()) == 1
