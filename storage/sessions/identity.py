"""Binds a registry to the identity of one model, because sessions are invalid for any other model."""

from sqlalchemy import Connection, select, update

from sprompts.core.identity import ModelIdentity, describe_mismatch
from sprompts.errors import SpromptsError
from sprompts.storage import schema
from sprompts.storage.heartbeats import list_running_daemons
from sprompts.storage.registry import Registry


def get_identity(registry: Registry) -> ModelIdentity | None:
    """Return the identity that the registry is bound to, or None if it accepts any."""
    with registry.read() as db:
        return read_identity(db)


def get_last_identity(registry: Registry) -> ModelIdentity | None:
    """Return the identity of the last model that used the registry, even if it is not binding."""
    with registry.read() as db:
        return _read_stored_identity(db)


def bind_identity(db: Connection, identity: ModelIdentity) -> None:
    """Bind the registry to `identity`, or raise `SpromptsError` if it is bound to an incompatible one."""
    recorded = read_identity(db)
    if recorded is None:
        db.execute(update(schema.registry).values(identity=identity.to_json()))
    else:
        check_identity(recorded, identity)


def check_identity(recorded: ModelIdentity | None, requested: ModelIdentity) -> None:
    """Raise `SpromptsError` if `requested` is incompatible with the registry's `recorded` identity."""
    if recorded is not None and (mismatch := describe_mismatch(recorded, requested)):
        raise SpromptsError(
            f"This registry was made with {mismatch}; omit that setting, or use a new registry."
        )


def read_identity(db: Connection) -> ModelIdentity | None:
    """Return the stored identity, which is not binding while there is no session and no running daemon."""
    if not has_sessions(db) and not list_running_daemons(db):
        return None
    return _read_stored_identity(db)


def has_sessions(db: Connection) -> bool:
    """Return whether the registry has any session, even a deleted one."""
    return db.scalar(select(schema.sessions.c.id).limit(1)) is not None


def _read_stored_identity(db: Connection) -> ModelIdentity | None:
    stored = db.scalar(select(schema.registry.c.identity))
    return ModelIdentity.from_json(stored) if stored else None
