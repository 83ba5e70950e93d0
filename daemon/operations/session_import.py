"""Imports the sessions of an export file, after checking that the registry's model can load them."""

from pathlib import Path

from sprompts.core.export import read_export
from sprompts.core.identity import describe_mismatch
from sprompts.daemon.models.loader import load_model
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError
from sprompts.storage.registry import Registry
from sprompts.storage.sessions import transfer
from sprompts.storage.sessions.identity import get_identity, has_sessions


def import_sessions(
    settings: Settings,
    registry: Registry,
    path: Path,
    reason: str | None = None,
    *,
    include_deleted: bool = False,
) -> list[transfer.ImportResult]:
    """Import the sessions in the export at `path`, and return one result per session.

    An empty registry adopts the export's method, backbone and speed. `reason` is recorded in the history.
    With `include_deleted`, sessions that the registry has deleted are imported too.
    """
    export = read_export(path)
    registry_identity = get_identity(registry)
    if registry_identity and (mismatch := describe_mismatch(export.identity, registry_identity)):
        message = f"{path} is incompatible with this registry: it was made with {mismatch}."
        with registry.read() as db:
            if not has_sessions(db):
                message += " Stop its daemons and import again, since an empty registry adopts the file's."
        raise SpromptsError(message)
    # Tensor shapes can be validated only against the backbone.
    model = load_model(settings.build_options(registry_identity or export.identity))
    model.import_sessions(export, path)
    return transfer.import_sessions(
        registry,
        export,
        model.identity,
        reason or f"from {path.name}",
        manual=settings.activation == "manual",
        include_deleted=include_deleted,
    )
