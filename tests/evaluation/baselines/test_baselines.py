"""The defining property of each baseline. The second domain swaps the first's labels to cause forgetting."""

import io
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge as ReferenceRidge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from torch.nn import functional as F

from sprompts.backbones import open_clip_loader
from sprompts.core.options import Options
from sprompts.core.session import Sample
from sprompts.evaluation.baselines import dytox, ewc, exemplars, l2p, ridge
from sprompts.evaluation.baselines.base import MEMORY_PREFIX
from sprompts.evaluation.baselines.trainable_vit import build_vit, create_vit_parameters
from sprompts.evaluation.method_specs import parse_method_specs
from sprompts.evaluation.runners.baseline_runner import BASELINES
from sprompts.training.context import TrainingContext

CLASSES = ("a", "b")
DYTOX_SPEC = "dytox:epochs=12,batch=8,learning-rate=1e-3"


@pytest.fixture(scope="module")
def create_baseline(tiny_clip):
    with closing(sqlite3.connect(":memory:")) as feature_database:

        def create_from_spec(spec_text, augment=False):
            options = Options(backbone=tiny_clip, device="cpu", precision="fp32", augment=augment)
            [spec] = parse_method_specs([spec_text], options)
            baseline = BASELINES[spec.kind](spec, feature_database)
            baseline.settings["head-rate"] = 0.005  # Above the default, because these runs have few steps.
            return baseline

        yield create_from_spec


@pytest.fixture(scope="module")
def first_domain(make_samples):
    return make_samples(0)


@pytest.fixture(scope="module")
def second_domain(make_samples):
    return make_samples(1, classes=("b", "a"))


@pytest.fixture(scope="module")
def finetuned_state(create_baseline, first_domain):
    """The state after `first_domain`. It includes Fisher diagonals, which only `ewc` reads."""
    return train_on_samples(create_baseline("ewc:epochs=12,learning-rate=1e-3"), first_domain, {})


@pytest.fixture(scope="module")
def dytox_state(create_baseline, first_domain):
    """The state after `first_domain`, with one task token and 8 exemplars."""
    return train_on_samples(create_baseline(f"{DYTOX_SPEC},exemplars=8"), first_domain, {})


def get_labels(samples, classes=CLASSES):
    return torch.tensor([classes.index(sample.label) for sample in samples])


def create_context(samples, classes=CLASSES, batch_size_divisor=1):
    return TrainingContext(
        read_image=lambda index: samples[index].image,
        labels=get_labels(samples, classes),
        classes=classes,
        group_names=[sample.group for sample in samples],
        device=torch.device("cpu"),
        generator=torch.Generator().manual_seed(0),
        report_progress=lambda fraction: None,
        batch_size_divisor=batch_size_divisor,
    )


def train_on_samples(baseline, samples, state, **context_options):
    return baseline.train_domain(create_context(samples, **context_options), state)


def decode_pixels(baseline, samples):
    return torch.cat(list(baseline.decode_center_crops(sample.image for sample in samples)))


def compute_scores(baseline, state, samples, classes=CLASSES):
    return baseline.create_classifier(state, classes)(decode_pixels(baseline, samples)).scores


def compute_accuracy(baseline, state, samples):
    predictions = compute_scores(baseline, state, samples).argmax(1)
    return float((predictions == get_labels(samples)).float().mean())


def drop_memory(state):
    return {name: tensor for name, tensor in state.items() if not name.startswith(MEMORY_PREFIX)}


@pytest.mark.parametrize("kind", BASELINES)
def test_later_domain_adds_classes_without_modifying_previous_state(
    create_baseline, first_domain, make_samples, kind
):
    baseline = create_baseline(kind if kind in ("zero-shot", "ridge") else f"{kind}:epochs=1", augment=True)
    previous_state = train_on_samples(baseline, first_domain[::2], {})
    expected_state = {name: tensor.clone() for name, tensor in previous_state.items()}
    classes = (*CLASSES, "c")
    samples = make_samples(1, 3, ("c", "b"))
    state = train_on_samples(baseline, samples, previous_state, classes=classes)
    scores = compute_scores(baseline, state, samples, classes)
    assert scores.shape == (6, 3)
    assert ((scores >= 0) & (scores <= 1)).all()
    assert all(torch.equal(previous_state[name], expected_state[name]) for name in expected_state)


def test_trainable_vit_keeps_all_tensors_on_its_device(create_baseline, first_domain):
    """Like a GPU, the `meta` device rejects operations that include CPU tensors."""
    baseline = create_baseline("finetune")
    meta = torch.device("meta")
    context = replace(create_context(first_domain), device=meta)
    parameters = create_vit_parameters(baseline.pretrained_weights, context, {})
    vit = build_vit(baseline.pretrained_weights, parameters, replace(baseline.hardware, device=meta))
    vit(decode_pixels(baseline, first_domain).to(meta)).sum().backward()
    assert all(parameter.grad.is_meta for parameter in parameters.values())


def test_micro_batch_size_does_not_change_training_result(create_baseline, first_domain):
    baseline = create_baseline("l2p:epochs=2")
    full_state = train_on_samples(baseline, first_domain, {}, batch_size_divisor=1)
    reduced_state = train_on_samples(baseline, first_domain, {}, batch_size_divisor=4)
    expected = compute_scores(baseline, full_state, first_domain)
    assert torch.allclose(expected, compute_scores(baseline, reduced_state, first_domain), atol=1e-3)


def test_zero_shot_matches_open_clip_and_reads_no_training_image(create_baseline, tiny_clip, first_domain):
    baseline = create_baseline("zero-shot")
    state = train_on_samples(baseline, [Sample(b"", sample.label) for sample in first_domain], {})
    clip, tokenizer = open_clip_loader.create_model(tiny_clip)
    class_embeddings = open_clip.build_zero_shot_classifier(
        clip, tokenizer, CLASSES, open_clip.OPENAI_IMAGENET_TEMPLATES
    )
    config = baseline.vit.preprocessing
    pixels = decode_pixels(baseline, first_domain)
    images = (pixels / 255 - torch.tensor(config.mean)) / torch.tensor(config.std)
    features = clip.encode_image(images.permute(0, 3, 1, 2), normalize=True)
    expected = (clip.logit_scale.exp() * features @ class_embeddings).softmax(-1)
    assert torch.allclose(compute_scores(baseline, state, first_domain), expected, atol=1e-4)


def test_ridge_equals_joint_training_with_best_penalty(create_baseline, first_domain, second_domain):
    baseline = create_baseline("ridge")
    state = train_on_samples(baseline, second_domain, train_on_samples(baseline, first_domain, {}))
    samples = first_domain + second_domain
    features = baseline.vit(decode_pixels(baseline, samples)).double().numpy()
    targets = F.one_hot(get_labels(samples)).numpy()
    folds = [
        fold
        for domain in (first_domain, second_domain)
        for fold in ridge.assign_folds(get_labels(domain).tolist(), ())
    ]

    def compute_cross_validation_error(penalty):
        reference = ReferenceRidge(penalty, solver="svd")
        return (
            (cross_val_predict(reference, features, targets, cv=PredefinedSplit(folds)) - targets) ** 2
        ).sum()

    best_penalty = min(ridge.PENALTIES.numpy() * features.var(0).mean(), key=compute_cross_validation_error)
    expected = ReferenceRidge(best_penalty, solver="svd").fit(features, targets).predict(features)
    scores = features @ state["head.weight"].numpy() + state["head.bias"].numpy()
    assert np.allclose(scores, expected, atol=1e-2)


def test_ridge_memorizes_meaningless_labels_only_without_groups(create_baseline, make_samples):
    baseline = create_baseline("ridge")
    images = [sample.image for sample in make_samples(0, 20, ("a",))]
    samples = [Sample(image, CLASSES[index % 2], str(index)) for index, image in enumerate(images)] * 3
    grouped_state = train_on_samples(baseline, samples, {})
    ungrouped_state = train_on_samples(
        baseline, [sample._replace(group=None) for sample in sorted(samples)], {}
    )
    assert grouped_state["head.weight"].norm() < ungrouped_state["head.weight"].norm() / 10


def test_finetune_updates_every_backbone_tensor_and_forgets(create_baseline, first_domain, second_domain):
    baseline = create_baseline("finetune:epochs=20,learning-rate=2e-4")
    first_state = train_on_samples(baseline, first_domain, {})
    pretrained = create_vit_parameters(baseline.pretrained_weights, create_context(first_domain), {})
    assert not any(torch.equal(first_state[name], pretrained[name]) for name in pretrained)
    second_state = train_on_samples(baseline, second_domain, first_state)
    assert compute_accuracy(baseline, first_state, first_domain) == 1
    assert compute_accuracy(baseline, second_state, second_domain) == 1
    assert compute_accuracy(baseline, second_state, first_domain) < 0.8


def test_ewc_constrains_only_weights_with_high_fisher_information(
    create_baseline, finetuned_state, second_domain
):
    names = list(drop_memory(finetuned_state))

    def compute_weight_changes(strength):
        baseline = create_baseline(f"ewc:epochs=8,learning-rate=1e-3,strength={strength}")
        state = train_on_samples(baseline, second_domain, finetuned_state)
        return torch.cat([(state[name] - finetuned_state[name]).abs().flatten() for name in names])

    fisher_order = torch.cat([finetuned_state[MEMORY_PREFIX + name].flatten() for name in names]).argsort()
    decile_size = len(fisher_order) // 10
    top_decile = fisher_order[-decile_size:]
    bottom_decile = fisher_order[:decile_size]
    unconstrained = compute_weight_changes(0)
    constrained = compute_weight_changes(1000)
    assert constrained[top_decile].mean() < unconstrained[top_decile].mean() / 3
    assert constrained[bottom_decile].mean() > unconstrained[bottom_decile].mean() / 2


def test_ewc_accumulates_per_image_squared_gradients_over_domains(
    create_baseline, finetuned_state, second_domain
):
    baseline = create_baseline("ewc:epochs=1")
    state = train_on_samples(baseline, second_domain, finetuned_state)
    assert len(second_domain) <= ewc.FISHER_IMAGE_COUNT
    output = baseline.create_classifier(state, CLASSES)(decode_pixels(baseline, second_domain))
    errors = output.scores - F.one_hot(get_labels(second_domain))
    expected = output.features.square().T @ errors.square()
    added = state[f"{MEMORY_PREFIX}head.weight"] - finetuned_state[f"{MEMORY_PREFIX}head.weight"]
    assert torch.allclose(added / added.sum(), expected / expected.sum(), atol=1e-5)


def test_lwf_keeps_scores_close_to_previous_model(create_baseline, finetuned_state, second_domain):
    def compute_score_change(strength):
        baseline = create_baseline(f"lwf:epochs=12,learning-rate=1e-3,strength={strength}")
        state = train_on_samples(baseline, second_domain, finetuned_state)
        previous_scores = compute_scores(baseline, finetuned_state, second_domain)
        return (compute_scores(baseline, state, second_domain) - previous_scores).abs().mean()

    assert compute_score_change(30) < compute_score_change(0) / 3


def test_l2p_trains_and_reads_only_selected_prompts_and_moves_their_keys(create_baseline, first_domain):
    baseline = create_baseline("l2p:epochs=3")
    samples = first_domain[:1] * 2
    before = train_on_samples(baseline, first_domain, {})
    before["keys"] = torch.randn(before["keys"].shape, generator=torch.Generator().manual_seed(0))
    after = train_on_samples(baseline, samples, before)
    query = baseline.vit(decode_pixels(baseline, samples))[:1]
    similarities_before = F.cosine_similarity(query, before["keys"])
    selected = similarities_before.topk(l2p.SELECTED_PROMPT_COUNT).indices.sort().values
    changed = (after["prompts"] != before["prompts"]).flatten(1).any(1).nonzero()[:, 0]
    assert torch.equal(changed, selected)
    assert (F.cosine_similarity(query, after["keys"]) > similarities_before)[selected].all()

    scores = compute_scores(baseline, after, samples)
    only_selected = torch.zeros_like(after["prompts"]).index_copy(0, selected, after["prompts"][selected])
    assert torch.equal(compute_scores(baseline, after | {"prompts": only_selected}, samples), scores)
    assert not torch.equal(compute_scores(baseline, after | {"prompts": -after["prompts"]}, samples), scores)


def test_dytox_adds_token_and_head_and_freezes_earlier_ones(create_baseline, dytox_state, second_domain):
    baseline = create_baseline(DYTOX_SPEC)
    before = drop_memory(dytox_state)
    after = train_on_samples(baseline, second_domain, before)
    assert after.keys() - before.keys() == {"token.1", "mean.1", "std.1", "head.1.weight", "head.1.bias"}
    assert all(torch.equal(after[name], before[name]) for name in ("token.0", "head.0.weight", "head.0.bias"))

    vit = build_vit(baseline.pretrained_weights, after, baseline.hardware)
    embeddings = dytox.compute_task_embeddings(vit, decode_pixels(baseline, second_domain), after)
    first_embedding, second_embedding = embeddings
    logits = dytox.compute_task_logits(embeddings, after)
    assert not torch.allclose(first_embedding, second_embedding, atol=0.01)
    assert torch.equal(logits[:, 2:].argmax(1), get_labels(second_domain))


def test_dytox_loss_weights_match_paper(create_baseline, dytox_state, second_domain, monkeypatch):
    baseline = create_baseline("dytox")
    pixels = decode_pixels(baseline, second_domain)
    losses = []

    def record_initial_loss(baseline, context, parameters, compute_loss):
        losses.append(compute_loss(pixels, torch.arange(len(pixels))).item())
        return {}

    monkeypatch.setattr(dytox, "train_parameters", record_initial_loss)
    train_on_samples(baseline, second_domain, dytox_state)
    teacher_scores = compute_scores(baseline, dytox_state, second_domain)
    scores = torch.cat([teacher_scores, torch.full_like(teacher_scores, 1 / 3)], dim=1)
    classification_loss = F.binary_cross_entropy(scores, F.one_hot(get_labels(second_domain) + 2).float())
    distillation_loss = F.binary_cross_entropy(teacher_scores, teacher_scores)
    expected = float(classification_loss + distillation_loss) / 2 + 0.1 * np.log(3)
    assert losses == [pytest.approx(expected, abs=1e-4)]


def test_dytox_exemplars_prevent_forgetting(create_baseline, dytox_state, first_domain, second_domain):
    baseline = create_baseline(f"{DYTOX_SPEC},exemplars=8")
    domains = (first_domain, second_domain)
    with_replay = train_on_samples(baseline, second_domain, dytox_state)
    assert [compute_accuracy(baseline, with_replay, samples) for samples in domains] == [1, 1]
    assert with_replay[exemplars.LABELS_KEY].bincount().tolist() == [2, 2, 2, 2]
    without_replay = train_on_samples(baseline, second_domain, drop_memory(dytox_state))
    assert sum(compute_accuracy(baseline, without_replay, samples) for samples in domains) < 2


def test_exemplars_are_original_files_balanced_over_classes(first_domain):
    imbalanced_samples = first_domain[:10]
    state = exemplars.select_exemplars(create_context(imbalanced_samples), 5)
    context = exemplars.append_exemplars(create_context(first_domain[:1]), state)
    selected = [
        Sample(context.read_image(index), CLASSES[context.labels[index]]) for index in range(1, len(context))
    ]
    assert sorted(sample.label for sample in selected) == ["a", "a", "a", "b", "b"]
    assert set(selected) < set(imbalanced_samples)
    assert Image.open(io.BytesIO(selected[0].image)).size == (32, 32)


def test_shared_prompts_continue_from_previous_state(create_baseline, first_domain, second_domain):
    before = train_on_samples(create_baseline("shared-prompts:epochs=2"), first_domain, {})
    baseline = create_baseline("shared-prompts:epochs=1,learning-rate=1e-5")
    continued = train_on_samples(baseline, second_domain, before)
    restarted = train_on_samples(baseline, second_domain, {})
    for name in ("image_prompt", "language_prompt"):
        assert 0 < (continued[name] - before[name]).norm() < (restarted[name] - before[name]).norm() / 10
