"""Complete evaluations on a tiny backbone."""

import hashlib
import json
import os
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from sprompts.backbones.vit import Vit
from sprompts.core.options import Options
from sprompts.evaluation.cache import fingerprints
from sprompts.evaluation.cache.workspace import Workspace
from sprompts.evaluation.comparison import compare_methods
from sprompts.evaluation.datasets.loader import load_dataset
from sprompts.evaluation.evaluation_set import EvaluationSet
from sprompts.evaluation.method_specs import ROUTING_RULES, parse_method_specs
from sprompts.evaluation.runners.session_trainer import SessionTrainer
from sprompts.evaluation.speed import timing
from sprompts.model import Model

ALL_ROUTING_RULES = [*ROUTING_RULES, "centroids=1", "centroids=5", "neighbours=1", "neighbours=3"]


class SimulatedInterruptError(Exception):
    pass


def write_dataset(root, samples_by_split):
    for split, samples in samples_by_split.items():
        for index, sample in enumerate(samples):
            directory = root / split / sample.label
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{index}.png").write_bytes(sample.image)
    return load_dataset(root)


def clear_timings(metrics):
    sessions = [replace(session, learn_seconds=0) for session in metrics.sessions]
    return replace(metrics, learn_seconds=0, images_per_second=0, sessions=sessions)


@pytest.fixture
def dataset(tmp_path, make_samples):
    """Three learned domains and an unseen one. `d2` has swapped labels, so it loses a majority vote."""
    samples_by_split = {"far/test": make_samples(3, 2)}
    for domain_index, (name, classes) in enumerate({"d0": "ab", "d1": "ab", "d2": "ba"}.items()):
        samples_by_split[f"{name}/train"] = make_samples(domain_index, 6, classes)
        samples_by_split[f"{name}/test"] = make_samples(domain_index, 4, classes, seed=1)
    return write_dataset(tmp_path / "set", samples_by_split)


@pytest.fixture
def options(tiny_clip):
    return Options(backbone=tiny_clip, device="cpu", precision="fp32", epochs=1, augment=False)


@pytest.fixture
def run_comparison(tmp_path, options, monkeypatch):
    monkeypatch.setattr(timing, "ESTIMATE_BATCH_COUNT", 1)

    def run_methods(dataset, *methods, workspace_name="work", include_embeddings=False, keep=False, **kwargs):
        specs = parse_method_specs(methods, options)
        with Workspace(tmp_path / workspace_name, keep=keep) as workspace:
            comparison = compare_methods(
                dataset, specs, workspace, include_embeddings=include_embeddings, **kwargs
            )
        assert not comparison.failures
        return comparison.results

    return run_methods


@pytest.fixture
def list_trained_domains(run_comparison):
    """Runs `s-iprompts` in a persistent workspace, and returns the domains that missed the cache."""

    def run_and_list_domains(dataset, **kwargs):
        stages = set()
        run_comparison(
            dataset, "s-iprompts", keep=True, progress=lambda stage, _: stages.add(stage), **kwargs
        )
        return sorted(stage.split()[-1] for stage in stages if "learning" in stage)

    return run_and_list_domains


def test_images_routed_to_later_session_count_as_forgetting(tmp_path, run_comparison, make_samples):
    samples_by_split = {
        "a/train": make_samples(0),
        "a/test": make_samples(0, 5, seed=1) + make_samples(1, 3, seed=1),
        "b/train": make_samples(1, classes=("x", "y")),
        "b/test": make_samples(1, 2, ("X", "Y"), seed=2),
    }
    dataset = write_dataset(tmp_path / "set", samples_by_split)
    [metrics] = run_comparison(dataset, "one-pass", include_embeddings=True)
    first, second = metrics.domains
    assert (second.accuracy, second.routing_accuracy) == (1, 1)
    assert first.accuracy == first.routing_accuracy == 10 / 16 < first.accuracy_when_learned
    assert metrics.accuracy_matrix == [[first.accuracy_when_learned, 0], [10 / 16, 1]]
    assert metrics.routing_confusion == [[10 / 16, 6 / 16], [0, 1]]
    assert metrics.forgetting == pytest.approx((first.accuracy_when_learned - 10 / 16) / 2)
    assert Counter(point.domain for point in metrics.embedding) == {"a": 16, "b": 4}


@pytest.mark.parametrize("method", ["one-pass", "s-liprompts"])
def test_accuracy_matrix_matches_model_at_each_step(run_comparison, dataset, options, tmp_path, method):
    [metrics] = run_comparison(dataset, method)
    model = Model(options, method=method)
    steps = zip(dataset.learned, metrics.accuracy_matrix, metrics.sessions, strict=True)
    for domain, matrix_row, session_metrics in steps:
        session = model.learn(domain.name, [(file.path, file.label) for file in domain.train])
        expected_row = [
            np.mean([model.predict(file.path).label == file.label for file in tested_domain.test])
            for tested_domain in (*dataset.learned, *dataset.unseen)
        ]
        assert matrix_row == expected_row
        assert session_metrics.unseen_accuracy == expected_row[-1]
        assert session_metrics.bytes_added == len(session.tensors) + len(session.statistics)
    assert not (tmp_path / "work").exists()


def test_routing_ablations_have_expected_accuracies(run_comparison, dataset):
    [metrics] = run_comparison(dataset, "one-pass", routing_rules=ALL_ROUTING_RULES)
    ablations = {ablation.name: ablation for ablation in metrics.ablations}
    assert list(ablations) == ALL_ROUTING_RULES
    for rule in ("nearest", "mix", "oracle", "centroids=1", "centroids=5", "neighbours=1"):
        assert (ablations[rule].accuracy, ablations[rule].routing_accuracy) == (1, 1)
    assert ablations["mix"].unseen_accuracy == metrics.unseen_accuracy
    assert ablations["oracle"].unseen_accuracy is ablations["vote"].routing_accuracy is None
    assert 0.1 < ablations["random"].routing_accuracy < 0.6
    assert max(ablations["random"].accuracy, ablations["vote"].accuracy) < 0.9


def test_frozen_backbone_encodes_each_image_once_per_prompt(run_comparison, dataset, monkeypatch):
    pass_counts = Counter()
    embed_pixels = Vit.embed_pixels

    def count_and_embed_pixels(self, pixels, prompt=None):
        # Excludes prompt training, and the passes on synthetic pixels that validate a backbone on loading.
        if pixels.dtype == torch.uint8 and not (prompt is not None and prompt.requires_grad):
            prompts = torch.zeros(len(pixels)) if prompt is None else prompt.expand(len(pixels), -1, -1)
            pass_counts.update(
                hashlib.sha256(image.numpy().tobytes() + image_prompt.numpy().tobytes()).digest()
                for image, image_prompt in zip(pixels, prompts, strict=True)
            )
        return embed_pixels(self, pixels, prompt)

    monkeypatch.setattr(Vit, "embed_pixels", count_and_embed_pixels)
    monkeypatch.setattr(timing, "estimate_throughput", lambda *_: 1.0)
    methods = ("zero-shot", "ridge", "l2p", "s-liprompts", "s-iprompts")
    run_comparison(dataset, *methods, routing_rules=ALL_ROUTING_RULES, seed_count=2)
    assert set(pass_counts.values()) == {1}
    pass_counts.clear()
    run_comparison(dataset, "one-pass", routing_rules=ALL_ROUTING_RULES)
    assert set(pass_counts.values()) == {1}


@pytest.mark.parametrize("method", ["ewc", "fixed-language"])
def test_resumed_run_skips_finished_stages_and_equals_uninterrupted_run(
    run_comparison, dataset, tmp_path, method
):
    stages = []

    def interrupt_on_first_visit(stage, fraction):
        if stage not in stages:
            stages.append(stage)
            if stage.endswith(("learning d1", "testing d1", "after d2")):
                raise SimulatedInterruptError
        else:
            assert stage == stages[-1] or stage.endswith("loading")

    for _ in range(2):
        with pytest.raises(SimulatedInterruptError):
            run_comparison(dataset, method, progress=interrupt_on_first_visit)
    [resumed] = run_comparison(dataset, method, progress=interrupt_on_first_visit)
    [uninterrupted] = run_comparison(dataset, method, workspace_name="other")
    assert clear_timings(resumed) == clear_timings(uninterrupted)
    assert not (tmp_path / "work").exists()


def test_cached_sessions_are_reused_until_an_image_changes(list_trained_domains, dataset, tmp_path):
    assert list_trained_domains(dataset) == ["d0", "d1", "d2"]
    reordered = load_dataset(tmp_path / "set", order=["d2", "d0"])
    assert list_trained_domains(reordered, routing_rules=["vote", "centroids=2"]) == []
    path = dataset.learned[1].train[0].path
    original_stat = path.stat()
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert list_trained_domains(dataset) == ["d1"]


def test_source_change_invalidates_cached_sessions(list_trained_domains, dataset, tmp_path, monkeypatch):
    module = tmp_path / "package" / "inference" / "nested" / "module.py"
    module.parent.mkdir(parents=True)
    module.write_text("SCALE = 1")
    monkeypatch.setattr(
        fingerprints, "_get_source_digest", lambda: fingerprints.hash_source_files(tmp_path / "package")
    )
    assert list_trained_domains(dataset) == ["d0", "d1", "d2"]
    assert list_trained_domains(dataset) == []
    module.write_text("SCALE = 2")
    assert list_trained_domains(dataset) == ["d0", "d1", "d2"]


def test_backbone_config_change_invalidates_cached_features(dataset, options, tmp_path):
    backbone_directory = shutil.copytree(options.backbone, tmp_path / "clip")
    specs = parse_method_specs(["ridge"], replace(options, backbone=str(backbone_directory)))

    def compute_embedding():
        with Workspace(tmp_path / "work", keep=True) as workspace:
            return compare_methods(dataset, specs, workspace).results[0].embedding

    original_embedding = compute_embedding()
    assert compute_embedding() == original_embedding
    config_path = backbone_directory / "open_clip_config.json"
    config = json.loads(config_path.read_text()) | {"preprocess_cfg": {"mean": [0, 0, 0]}}
    config_path.write_text(json.dumps(config))
    assert compute_embedding() != original_embedding


def test_finished_run_preserves_other_stages_and_unrelated_files(run_comparison, dataset, tmp_path):
    def interrupt_at_second_domain(stage, fraction):
        if "d1" in stage:
            raise SimulatedInterruptError

    with pytest.raises(SimulatedInterruptError):
        run_comparison(dataset, "one-pass", progress=interrupt_at_second_domain)
    (tmp_path / "work" / "notes.txt").touch()
    expected_paths = set((tmp_path / "work").iterdir())
    run_comparison(dataset, "ridge")
    assert set((tmp_path / "work").iterdir()) == expected_paths


@pytest.mark.parametrize(("method", "heads_are_equal"), [("fixed-language", True), ("s-liprompts", False)])
def test_fixed_language_prompt_gives_all_sessions_the_same_head(
    dataset, options, tmp_path, method, heads_are_equal
):
    [spec] = parse_method_specs([f"{method}:prompt-length=3,context-length=2"], options)
    with Workspace(tmp_path / "work") as workspace:
        trainer = SessionTrainer(spec, workspace.feature_database)
        first = trainer.train_session(dataset.learned[0], None, lambda fraction: None)
        second = trainer.train_session(dataset.learned[1], first, lambda fraction: None)
    snapshot = trainer.model.build_snapshot({0: first.session, 1: second.session})
    first_weights, second_weights = snapshot.weights.values()
    assert torch.equal(first_weights.head.weight, second_weights.head.weight) == heads_are_equal
    assert len(first_weights.prompts) == 3
    assert not torch.equal(first_weights.prompts, second_weights.prompts)
    assert not heads_are_equal or len(second.language_prompt) == 2


def test_unseen_domains_are_scored_if_no_learned_domain_has_test_images(run_comparison, dataset):
    dataset = replace(dataset, learned=[domain._replace(test=[]) for domain in dataset.learned])
    [metrics] = run_comparison(dataset, "one-pass", routing_rules=["oracle", "nearest"])
    assert len(EvaluationSet(dataset).files) == 4
    assert metrics.accuracy == metrics.unseen_accuracy
    assert metrics.forgetting is metrics.routing_accuracy is metrics.misrouted_but_correct is None
    assert [ablation.name for ablation in metrics.ablations] == ["nearest"]


@pytest.mark.gpu
def test_every_method_runs_on_cuda(dataset, options, tmp_path):
    cuda_options = replace(options, device="cuda", precision="auto", augment=True)
    specs = parse_method_specs(["all", "dytox:exemplars=4"], cuda_options)
    with Workspace(tmp_path / "work") as workspace:
        comparison = compare_methods(dataset, specs, workspace, routing_rules=ALL_ROUTING_RULES)
    assert not comparison.failures
    assert comparison.results[0].accuracy == 1
