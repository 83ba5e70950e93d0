"""Loads the model that a registry is bound to."""

import atexit
import gc
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from sprompts.core.options import Options
from sprompts.daemon.models.revision_watcher import RevisionWatcher
from sprompts.daemon.settings import Settings
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.identity import check_identity, get_identity, get_last_identity

if TYPE_CHECKING:
    from sprompts.model import Model


def open_model(settings: Settings, registry: Registry, *, load_sessions: bool = True) -> Model:
    """Load the registry's model, with its active sessions if `load_sessions`. Writes nothing to the registry.

    Raises:
        SpromptsError: `settings` selects a method, backbone or speed other than the registry's.
    """
    recorded_identity = get_identity(registry)
    options = settings.build_options(recorded_identity)
    if recorded_identity:
        # Comparing the method and the speed needs no weights, so a conflict is reported at once and by name.
        check_identity(recorded_identity, recorded_identity.with_options(options))
    elif not options.backbone and (last := get_last_identity(registry)) and last.method == options.method:
        # A registry without sessions accepts any backbone, but a changed default must not replace its own.
        options = replace(options, backbone=last.backbone)
    model = load_model(options)
    check_identity(recorded_identity, model.identity)
    if load_sessions:
        RevisionWatcher(registry, model).refresh()
    return model


def preload_for_training(model: Model) -> None:
    """Load what the first training would, since imports on the learner's thread delay every request."""
    import torch._dynamo  # noqa: F401  # Every torch optimizer imports it.

    for backbone in (model.backbone, model.backbone.thumbnail_backbone):
        if backbone and backbone.text_encoder:
            backbone.text_encoder.tokenize([""])


def load_model(options: Options) -> Model:
    """Construct a `Model`, importing torch only now: it takes seconds, and the ingest role never needs it.

    Its zero-shot encoders load only when a revision without sessions is activated.
    """
    if "torch" not in sys.modules:
        # A quarter of the import time is garbage collection passes over objects that are never freed.
        gc.disable()
        try:
            import sprompts.model  # noqa: F401
        finally:
            gc.freeze()
            gc.enable()
            atexit.register(gc.unfreeze)  # Otherwise triton prints leak warnings at exit.
    from sprompts.model import Model

    return Model(options, defer_zero_shot=True, capture_in_background=True)
