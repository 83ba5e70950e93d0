"""`sprompts evaluate`."""

import math
from pathlib import Path

import pytest

from sprompts.evaluation.baselines.finetune import Finetune
from sprompts.evaluation.method_specs import METHOD_KINDS
from sprompts.model import Model


@pytest.fixture
def run_evaluate(cli, write_class_directory, tiny_clip):
    for domain_index, domain in enumerate(["day", "night", "fog"]):
        write_class_directory(f"set/{domain}/train", domain_index, per_class=5)
        write_class_directory(f"set/{domain}/test", domain_index, per_class=2, seed=1)
    return lambda *flags: cli("evaluate", "set", "--backbone", tiny_clip, "--epochs", 1, *flags)


def test_all_methods_are_compared_and_no_file_remains_in_the_home_directory(run_evaluate):
    flags = ("--order", "Night, day", "--unseen", "fog", "--routing", "vote", "--report", "out.html")
    results = run_evaluate("--method", "all", *flags, "--json").parse_json()
    assert [result["method"] for result in results] == list(METHOD_KINDS)
    report = Path("out.html").read_text()
    for result in results:
        assert result.keys() >= {"accuracy", "pooled_accuracy", "forgetting", "learn_seconds"}
        assert [metrics["domain"] for metrics in result["domains"]] == ["night", "day", "fog"]
        uses_routing = METHOD_KINDS[result["method"]].uses_routing
        assert (result["routing_accuracy"] is not None) == uses_routing
        assert bool(result["ablations"]) == uses_routing
        assert len(result["embedding"]) == 12
        assert result["method"] in report
    assert results[0]["routing_accuracy"] == 1
    assert not [path for path in Path("home").rglob("*") if path.is_file()]


def test_table_shows_the_metrics_and_an_invalid_file_is_reported_and_skipped(run_evaluate):
    [expected] = run_evaluate("--seeds", 2, "--json").parse_json()
    assert len(expected["accuracy_by_seed"]) == 2
    Path("set/fog/test/a/truncated.png").write_bytes(b"\x89PNG")
    result = run_evaluate("--seeds", 2, "--centroids", 1)
    assert result.stdout.splitlines()[1].split()[:2] == ["one-pass", f"{expected['accuracy']:.1%}"]
    assert "centroids=1" in result.stdout
    assert "truncated.png" in result.stderr


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--report absent/out.html", "cannot be written to absent/out.html"),
        ("--report set", "cannot be written to set"),
        ("--routing best", "no routing 'best'"),
        ("--method ridge --routing vote", "None of these methods routes"),
        ("--preset cifar", "no preset 'cifar'"),
        ("--order day,nihgt", "night"),
        ("--seeds 0", "--seeds"),
        ("--method ridge --method zero-shot --backbone vit_tiny_patch16_224", "zero-shot needs a CLIP"),
    ],
)
def test_error_names_its_cause(run_evaluate, flags, expected_error):
    error_line = run_evaluate(*flags.split()).get_error_line()
    assert expected_error in error_line
    assert "Unexpected" not in error_line


def test_unsuitable_backbone_is_reported_before_a_split_is_generated(cli, write_class_directory):
    write_class_directory("set/day", 0, per_class=10)
    result = cli("evaluate", "set", "--method", "zero-shot", "--backbone", "vit_tiny_patch16_224")
    assert "zero-shot needs a CLIP" in result.get_error_line()


def test_failed_method_does_not_affect_the_other_results(run_evaluate, monkeypatch):
    # Inject the divergence: whether a high learning rate overflows depends on the CPU's precision.
    compute_logits = Finetune.compute_logits
    monkeypatch.setattr(Finetune, "compute_logits", lambda *arguments: compute_logits(*arguments) * math.inf)
    result = run_evaluate("--method", "finetune", "--method", "ridge", "--report", "out.html")
    assert "finetune failed: Training diverged" in result.get_error_line()
    assert result.stdout.splitlines()[1].startswith("ridge")
    assert Path("out.html").exists()
    assert "learning" in result.stderr
    assert "learning" not in run_evaluate("--method", "ridge").stderr  # The result is cached.


def test_undersized_domain_is_rejected_before_any_training(run_evaluate, write_class_directory):
    write_class_directory("set/rain/train", 3, per_class=20, classes=("a",))
    result = run_evaluate("--method", "finetune", "--method", "one-pass")
    assert "one-pass cannot learn 'rain': it has 1 class" in result.get_error_line()
    assert "learning" not in result.stderr


def test_generated_split_keeps_found_groups_together_and_finds_them_once(
    cli, write_class_directory, tiny_clip, monkeypatch
):
    sample_counts = []

    def find_groups_of_five(model, samples):
        sample_counts.append(len(samples))
        indices = sorted(range(len(samples)), key=lambda index: samples[index].label)
        return [indices.index(index) // 5 for index in range(len(samples))]

    monkeypatch.setattr(Model, "find_groups", find_groups_of_five)
    write_class_directory("set/day", 0, per_class=15)
    Path("set/day/a/truncated.png").write_bytes(b"\x89PNG")
    flags = ("--backbone", tiny_clip, "--epochs", 0, "--keep", "cache", "--json")
    for method in ("zero-shot", "one-pass"):
        [result] = cli("evaluate", "set", "--method", method, *flags).parse_json()
        assert "31 images of day form 7 group(s)" in result["dataset"]["notes"][0]
        assert result["sessions"][0]["train_images"] == 20
    assert sample_counts == [30]
