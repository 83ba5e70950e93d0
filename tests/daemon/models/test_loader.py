"""A registry keeps its backbone when the default changes."""

import pytest
from fixtures.frozen_backbone import write_backbone

from sprompts.core import options
from sprompts.daemon.models.loader import open_model
from sprompts.daemon.operations.session_import import import_sessions
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.model import Model
from sprompts.storage.heartbeats import Heartbeat, delete_heartbeat, write_heartbeat
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.identity import bind_identity


@pytest.fixture
def default_backbone(tmp_path, monkeypatch):
    name = write_backbone(tmp_path / "default")
    monkeypatch.setattr(options, "DEFAULT_BACKBONE", name)
    return name


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path / "home", device="cpu")


def test_registry_without_sessions_keeps_its_last_backbone(settings, default_backbone, tiny_clip):
    with Registry(settings.get_registry_url()) as registry:
        assert open_model(settings, registry).identity.backbone == default_backbone
        with registry.write() as db:
            bind_identity(db, Model(backbone=tiny_clip, device="cpu").identity)
        assert open_model(settings, registry).identity.backbone == tiny_clip
        explicit_settings = settings.model_copy(update={"backbone": default_backbone})
        assert open_model(explicit_settings, registry).identity.backbone == default_backbone


@pytest.mark.usefixtures("default_backbone")
def test_empty_registry_adopts_the_backbone_of_an_export(settings, tiny_clip, make_samples, tmp_path):
    model = Model(backbone=tiny_clip, device="cpu", epochs=0)
    model.learn("red", [(sample.image, sample.label) for sample in make_samples(0)])
    model.save(tmp_path / "export")
    with Registry(settings.get_registry_url()) as registry:
        default_identity = open_model(settings, registry).identity
        with registry.write() as db:
            bind_identity(db, default_identity)
        write_heartbeat(registry, "daemon", Heartbeat(roles=["predict"]))
        with pytest.raises(SpromptsError, match="Stop its daemons and import again"):
            import_sessions(settings, registry, tmp_path / "export")
        delete_heartbeat(registry, "daemon")
        import_sessions(settings, registry, tmp_path / "export")
        assert open_model(settings, registry).identity == model.identity


def test_registry_with_sessions_never_loads_clip_for_its_classes(
    settings, default_backbone, make_samples, tmp_path, monkeypatch
):
    model = Model(backbone=default_backbone, device="cpu", epochs=0)
    model.learn("red", [(sample.image, sample.label) for sample in make_samples(0)])
    model.save(tmp_path / "export")
    monkeypatch.setattr(options, "CLIP_B16", "missing")
    settings = settings.model_copy(update={"classes": ("cat", "dog")})
    with Registry(settings.get_registry_url()) as registry:
        import_sessions(settings, registry, tmp_path / "export")
        assert open_model(settings, registry).is_ready
