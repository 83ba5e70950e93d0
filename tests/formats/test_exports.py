"""Exports written by released versions still load. If a test fails, fix the code, not the stored files."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from fixtures.frozen_backbone import CLASS_COLORS, create_image, create_query_images, write_backbone

from sprompts import Model, SpromptsError
from sprompts.core import export
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.operations.session_import import import_sessions
from sprompts.daemon.settings import Settings
from sprompts.storage.registry import Registry

EXPORT_PATHS = sorted(Path(__file__).parent.glob("*.safetensors"))


def test_current_export_version_has_a_stored_file():
    assert f"export-{export.VERSION}" in [path.stem for path in EXPORT_PATHS]


@pytest.mark.parametrize("path", EXPORT_PATHS, ids=lambda path: path.stem)
def test_stored_export_supports_import_prediction_and_training(path, tmp_path):
    options = {"backbone": write_backbone(tmp_path / "backbone"), "device": "cpu", "precision": "fp32"}
    settings = Settings(home=tmp_path, **options)
    with Registry(settings.get_registry_url()) as registry:
        import_sessions(settings, registry, path)
        predictions = open_model(settings, registry).predict(create_query_images())
    expected = json.loads(path.with_suffix(".json").read_text())
    for prediction, (domain, novelty, scores) in zip(predictions, expected, strict=True):
        assert prediction.domain == domain
        assert prediction.novelty == pytest.approx(novelty, rel=0.01)
        assert dict(prediction.top) == pytest.approx(scores, abs=0.01)

    model = Model.load(path, **options, epochs=0)
    assert any(b'"prompts"' in session.tensors for session in model.sessions.values())
    # The new batch has no image of the class "3", so only the stored statistics can preserve that class.
    new_samples = [
        (create_image("day", label, number), label)
        for label in ("ok", "Défaut")
        for number in range(900, 910)
    ]
    assert len(model.learn("day", new_samples).ancestors) == 2
    assert [model.predict(create_image("day", label, -1)).label for label in CLASS_COLORS] == [*CLASS_COLORS]


def test_export_whose_normal_class_is_no_class_is_rejected(tmp_path):
    stored = export.read_export(Path(__file__).with_name("export-1.safetensors"))
    session = next(iter(stored.sessions.values()))
    session = replace(session, details=replace(session.details, normal_class="absent"))
    export.write_export(tmp_path / "export", stored._replace(sessions={1: session}))
    with pytest.raises(SpromptsError, match=r"normal class of .* is none of its classes"):
        export.read_export(tmp_path / "export")
