"""The features and the resolution that a `one-pass` session selects, and what a child inherits of them."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fixtures.frozen_backbone import create_image, write_backbone
from fixtures.generated_scenes import generate_parts
from fixtures.session_predictions import compute_label_fraction, predict_with_sessions
from safetensors.torch import load, save

from sprompts.backbones.split_vit import SplitVit
from sprompts.core.session import Sample
from sprompts.errors import CorruptSessionError, SpromptsError
from sprompts.methods.one_pass import head_fitter
from sprompts.model import Model

PHOTO_RESOLUTION = 48
DETAIL_RESOLUTION = 72
OTHER_COLOR = (90, 90, 150)


def generate_photos(counts, seed=0, **options):
    """Return images that have the pixels for `DETAIL_RESOLUTION`, and a defect on 0.6% of their area."""
    return generate_parts(counts, seed, **{"size": 100, "defect_size": 8} | options)


TEST_PHOTOS = generate_photos({"ok": 15, "scratch": 15}, 9)


def has_patch_centroids(session):
    return "patches.centroids" in load(session.tensors)


@pytest.fixture(scope="module")
def model(tiny_clip):
    return Model(backbone=tiny_clip, device="cpu", precision="fp32", epochs=0)


@pytest.fixture(scope="module")
def parents(model):
    """A session of `ok` and `scratch` with each kind of recipe."""
    counts = {"ok": 24, "scratch": 24}
    return {
        "pooled": model.train_session("line", generate_photos(counts, defect_size=50)),
        "patches": model.train_session("line", generate_photos(counts)),
        "normal": model.train_session("line", generate_photos({"ok": 24, "scratch": 9}), normal="ok"),
    }


def test_small_cue_selects_patch_features_and_a_higher_resolution(model, parents):
    session = parents["patches"]
    assert has_patch_centroids(session)
    assert session.details.serving.resolution == DETAIL_RESOLUTION
    accuracy = compute_label_fraction(model, [session], TEST_PHOTOS)
    assert accuracy >= 0.9
    assert session.details.validation.accuracy == pytest.approx(accuracy, abs=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_few_images_without_a_cue_do_not_pay_for_a_higher_resolution(model, seed):
    photos = generate_photos({"ok": 12}, seed)
    samples = [Sample(photo.image, "ab"[index % 2]) for index, photo in enumerate(photos)]
    assert model.train_session("line", samples).details.serving.resolution == PHOTO_RESOLUTION


def test_easy_domain_encodes_each_image_once_without_patches(model, make_samples, monkeypatch):
    token_counts = []
    run_prompted_blocks = SplitVit.run_prompted_blocks

    def run_counted(self, tokens, prompts):
        token_counts.extend([tokens.shape[1]] * len(tokens))
        return run_prompted_blocks(self, tokens, prompts)

    monkeypatch.setattr(SplitVit, "run_prompted_blocks", run_counted)
    monkeypatch.delattr(SplitVit, "run_prompted_blocks_with_patches")
    session = model.train_session("line", make_samples(0, 15, resolution=120))
    assert session.details.serving.resolution == PHOTO_RESOLUTION
    assert token_counts == [1 + (PHOTO_RESOLUTION // 4) ** 2] * 30


def test_good_only_session_has_the_highest_resolution_that_its_images_and_speed_allow(parents, tiny_clip):
    assert parents["normal"].details.serving.resolution == DETAIL_RESOLUTION
    fastest_model = Model(backbone=tiny_clip, device="cpu", precision="fp32", epochs=0, speed="fastest")
    for counts, normal in (({"ok": 12}, "ok"), ({"ok": 12, "also ok": 12}, None)):
        session = fastest_model.train_session("line", generate_photos(counts), normal=normal)
        assert session.details.serving.resolution == fastest_model.method.resolutions.photo == 36


def test_mixed_batch_equals_single_predictions_and_survives_an_export(model, parents, make_samples, tmp_path):
    sessions = [
        parents["normal"],
        model.train_session("photos", make_samples(2, resolution=120)),
        model.train_session("thumbnails", make_samples(1)),
    ]
    samples = [
        *generate_photos({"ok": 1, "scratch": 1}, 9),
        *make_samples(2, 1, seed=1, resolution=120),
        *make_samples(1, 1, seed=1),
    ]
    assert len({session.details.serving.resolution for session in sessions}) == 3
    predictions = predict_with_sessions(model, sessions, samples)
    assert [prediction.session for prediction in predictions] == [1, 1, 2, 2, 3, 3]
    assert [prediction.label for prediction in predictions] == [sample.label for sample in samples]
    for sample, prediction in zip(samples, predictions, strict=True):
        [single] = predict_with_sessions(model, sessions, [sample])
        assert dict(single.top) == pytest.approx(dict(prediction.top), abs=1e-3)

    model.activate_sessions(dict(enumerate(sessions, start=1)))
    model.save(tmp_path / "export")
    loaded_model = Model.load(tmp_path / "export", device="cpu", precision="fp32")
    assert predict_with_sessions(loaded_model, loaded_model.sessions.values(), samples) == predictions


def test_backbone_pair_trains_and_serves_each_resolution(tiny_clip, make_samples, tmp_path):
    thumbnail_directory = Path(shutil.copytree(tiny_clip, tmp_path / "thumbnails"))
    path = thumbnail_directory / "open_clip_model.safetensors"
    path.write_bytes(
        save(
            {
                key: tensor.flip(0) if tensor.ndim else tensor
                for key, tensor in load(path.read_bytes()).items()
            }
        )
    )
    model = Model(backbone=f"{tiny_clip}+{thumbnail_directory}", device="cpu", precision="fp32", epochs=0)
    sessions = [
        model.train_session("line", generate_photos({"ok": 20}), normal="ok"),
        model.train_session("thumbnails", make_samples(1)),
    ]
    # The photo session predicts as it does without the pair, so its backbone is the first.
    assert sessions[0].details.serving.resolution == DETAIL_RESOLUTION
    single_model = Model(backbone=tiny_clip, device="cpu", precision="fp32")
    [expected] = predict_with_sessions(single_model, sessions[:1], TEST_PHOTOS[:1])
    [actual] = predict_with_sessions(model, sessions, TEST_PHOTOS[:1])
    assert actual.anomaly_score == pytest.approx(expected.anomaly_score, abs=1e-3)
    assert compute_label_fraction(model, sessions, make_samples(1, 4, seed=1)) == 1


def test_progress_increases_and_a_retry_with_less_memory_selects_the_same_recipe(model, parents, monkeypatch):
    run_with_patches = SplitVit.run_prompted_blocks_with_patches
    fractions = []

    def run_limited(self, tokens, prompts):
        if len(tokens) > 4:
            fractions.clear()
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run_with_patches(self, tokens, prompts)

    monkeypatch.setattr(SplitVit, "run_prompted_blocks_with_patches", run_limited)
    samples = generate_photos({"ok": 24, "scratch": 24})
    session = model.train_session("line", samples, progress=fractions.append)
    assert session.details.serving == parents["patches"].details.serving
    assert session.details.validation == parents["patches"].details.validation
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)


def test_training_is_cancelled_during_a_pass_at_a_higher_resolution(model, monkeypatch):
    resolutions = []
    start_pass = model.method.start_pass

    def record_resolution(pixels):
        resolutions.append(pixels.shape[1])
        return start_pass(pixels)

    def cancel_training(fraction):
        if DETAIL_RESOLUTION in resolutions:
            raise KeyboardInterrupt

    monkeypatch.setattr(model.method, "start_pass", record_resolution)
    with pytest.raises(KeyboardInterrupt):
        model.train_session("line", generate_photos({"ok": 24}), normal="ok", progress=cancel_training)
    assert resolutions.count(DETAIL_RESOLUTION) == 1


def generate_corrupt_tensors(tensors):
    """Yield a key and an invalid value, or None, for each patch, anomaly and shared tensor."""
    for key, tensor in tensors.items():
        if key.startswith(("patches.", "anomaly.", "shared.")):
            replacements = [None, tensor[None], tensor.flatten()[0], tensor.float() * torch.nan]
            # A scatter factor may have any rank.
            for axis in range(key.endswith("spread"), tensor.ndim):
                replacements += [tensor.narrow(axis, 0, 0), torch.cat([tensor, tensor], axis)]
            if key.endswith(("counts", "members", "rest")):
                replacements.append(-1 - tensor)
            if key.endswith(("counts", "means", "spread", "rest")):
                replacements.append(1e30 + tensor.float())
            yield from ((key, replacement) for replacement in replacements)
    yield "shared.counts", torch.zeros(2)


def test_corrupt_patch_anomaly_or_shared_tensor_is_refused(model, parents):
    session = parents["normal"]
    tensors = load(session.tensors)
    assert {"patches", "anomaly", "shared"} <= {key.split(".")[0] for key in tensors}
    for key, replacement in generate_corrupt_tensors(tensors):
        corrupt_tensors = {other: tensor for other, tensor in tensors.items() if other != key}
        if replacement is not None:
            corrupt_tensors[key] = replacement.clone()
        with pytest.raises(CorruptSessionError, match="Session 1 is corrupt"):
            model.build_snapshot({1: replace(session, tensors=save(corrupt_tensors))})
    with pytest.raises(CorruptSessionError, match="'absent' is none of its classes"):
        model.build_snapshot({1: replace(session, details=replace(session.details, normal_class="absent"))})


@pytest.mark.parametrize(
    ("counts", "normal"),
    [
        pytest.param({"ok": 1}, None, id="one ok image"),
        pytest.param({"scratch": 1}, None, id="one defect"),
        pytest.param({"dent": 6}, None, id="new class"),
        pytest.param({"ok": 12, "scratch": 12}, None, id="representative"),
        pytest.param({"ok": 10}, "ok", id="normal in a small batch"),
        pytest.param({"ok": 20, "scratch": 5}, "ok", id="normal in a representative batch"),
    ],
)
@pytest.mark.parametrize("kind", ["pooled", "patches", "normal"])
def test_child_keeps_what_its_parent_learned(model, parents, kind, counts, normal):
    parent = parents[kind]
    options = {"defect_size": 50} if kind == "pooled" else {}
    child = model.train_session("line", generate_photos(counts, 1, **options), parent=parent, normal=normal)
    assert child.details.normal_class == (normal or parent.details.normal_class)
    assert load(child.statistics)["counts"].sum() == parent.sample_count + sum(counts.values())
    assert all(row.active_label for row in child.validation_rows)
    samples = generate_photos({"ok": 8, "scratch": 8}, 9, **options)
    assert compute_label_fraction(model, [child], samples[:8]) >= 0.75
    assert compute_label_fraction(model, [child], samples[8:], "scratch", "anomaly") >= 0.75


@pytest.mark.parametrize("normal_count", [0, 4])
def test_new_normal_class_needs_images(model, parents, normal_count):
    samples = generate_photos({"ok": normal_count, "scratch": 2})
    with pytest.raises(SpromptsError, match=f"at least 5 images of that class, and has {normal_count}"):
        model.train_session("line", samples, parent=parents["pooled"], normal="ok")


def test_changed_normal_class_needs_images_of_the_other_classes_and_keeps_them(model, make_samples):
    options = {"parent": model.train_session("line", make_samples(0, 40), normal="a"), "normal": "b"}
    samples = make_samples(0, 30, seed=1)
    with pytest.raises(SpromptsError, match="needs 5 images of 'a' too"):
        model.train_session("line", samples[30:], **options)
    child = model.train_session("line", samples[25:], **options)
    assert child.details.normal_class == "b"
    test_samples = make_samples(0, 20, seed=2)
    assert compute_label_fraction(model, [child], test_samples[:20]) == 1
    assert compute_label_fraction(model, [child], test_samples[20:]) >= 0.7
    assert compute_label_fraction(model, [child], test_samples[20:], "b", "anomaly") == 1


def test_recipe_changes_only_if_the_batch_has_the_parents_kinds_of_image(model, parents):
    counts = {"ok": 24, "scratch": 24}
    parent = model.train_session("line", generate_photos({"ok": 24, "dent": 1}, defect_size=50))
    assert not has_patch_centroids(parent)
    same_kind = model.train_session("line", generate_photos(counts | {"dent": 1}, 1), parent=parent)
    assert has_patch_centroids(same_kind)
    assert compute_label_fraction(model, [same_kind], TEST_PHOTOS) >= 0.85
    other_samples = generate_photos(counts | {"dent": 1}, color=OTHER_COLOR)
    other_kind = model.train_session("line", other_samples, parent=parent)
    assert not has_patch_centroids(other_kind)
    assert other_kind.details.serving.resolution == PHOTO_RESOLUTION


@pytest.mark.parametrize("kind", ["pooled", "patches", "normal"])
def test_child_with_many_classes_reads_fewer_features_and_can_be_imported(
    model, parents, kind, monkeypatch, tmp_path
):
    monkeypatch.setattr(head_fitter, "MAX_HEAD_BYTES", 2 * 64 * 12)
    samples = generate_photos({f"class {index}": 1 for index in range(10)}, color=OTHER_COLOR)
    child = model.train_session("line", samples, parent=parents[kind])
    grandchild = model.train_session("line", samples[:1], parent=child)
    expected_width = 64 if kind == "pooled" else parents[kind].details.serving.head.width
    assert grandchild.details.serving.head.width == expected_width
    model.activate_sessions({1: grandchild})
    model.save(tmp_path / "export")
    assert len(Model.load(tmp_path / "export", device="cpu").sessions[1].classes) == 12


@pytest.mark.parametrize(("image_count", "normal"), [(1, None), (10, "ok"), (40, None), (40, "ok")])
def test_child_of_a_released_session_keeps_its_classes(image_count, normal, tmp_path):
    path = Path(__file__).parents[2] / "formats" / "export-1.safetensors"
    backbone = write_backbone(tmp_path / "backbone")
    model = Model.load(path, backbone=backbone, device="cpu", precision="fp32", epochs=0)
    for parent in model.sessions.values():
        square_size = 3 if parent.domain == "night" else 10  # As in the parent's batch.
        labels = parent.classes if image_count == 40 else ["ok"]
        samples = [
            Sample(create_image(parent.domain, label, 900 + number, square_size), label)
            for label in labels
            for number in range(image_count)
        ]
        child = model.train_session(parent.domain, samples, parent=parent, normal=normal)
        assert ("prompts" in load(child.tensors)) == ("prompts" in load(parent.tensors))
        test_samples = [
            Sample(create_image(parent.domain, label, -number, square_size), label)
            for label in parent.classes
            for number in range(1, 11)
        ]
        parent_accuracy = compute_label_fraction(model, [parent], test_samples)
        assert compute_label_fraction(model, [child], test_samples) >= parent_accuracy - 0.1
