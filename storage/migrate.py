"""Upgrades a database to the current schema, exactly once even if several processes start together."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock

from sprompts.errors import SpromptsError
from sprompts.storage.registry import Registry


def migrate_registry(registry: Registry) -> None:
    """Apply all pending migrations in one exclusive transaction."""
    if not registry.is_sqlite:
        _upgrade_schema(registry)
        return
    # These two pragmas persist in the file and cannot be set in a transaction, so they need a file lock.
    with FileLock(f"{registry.engine.url.database}.lock", mode=0o600):
        with registry.read() as db:
            db.exec_driver_sql("PRAGMA auto_vacuum = FULL")
            db.exec_driver_sql("PRAGMA journal_mode = WAL")
        _upgrade_schema(registry)


def create_alembic_config() -> Config:
    """Create the Alembic configuration. Set `attributes["connection"]` before running a command with it."""
    script_directory = Path(__file__).parent / "migrations"
    config = Config()
    # ConfigParser treats % as interpolation.
    config.set_main_option("script_location", str(script_directory).replace("%", "%%"))
    return config


def _upgrade_schema(registry: Registry) -> None:
    config = create_alembic_config()
    with registry.write() as db:
        config.attributes["connection"] = db
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise SpromptsError(
                f"The registry at {registry.location} may be from a newer version of sprompts: {error}."
            ) from None
