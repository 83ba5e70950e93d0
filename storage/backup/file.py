"""The backup format: a SQLite registry file, whichever database it was taken from.

Two fields of SQLite's header mark and protect it: `application_id` is `APPLICATION_ID`, and `user_version` is
the CRC-32 of the file while that field is zero. A plain registry file, with both fields zero, is read too.
"""

import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import URL, delete, func, select

from sprompts.core.atomic_file import create_file_atomically
from sprompts.errors import CorruptSessionError, SpromptsError
from sprompts.storage import schema
from sprompts.storage.backup.rows import insert_rows, read_last_id, read_rows, reserve_ids
from sprompts.storage.registry import Registry, StorageError
from sprompts.storage.sessions.queries import load_session
from sprompts.storage.sessions.revisions import read_current_revision, record_action

APPLICATION_ID = b"SPRB"

_SQLITE_MAGIC = b"SQLite format 3\0"
_HEADER_BYTES = 100
_CHECKSUM_FIELD = slice(60, 64)
_APPLICATION_ID_FIELD = slice(68, 72)
_UNSET_FIELD = bytes(4)
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class BackupSummary:
    """What a backup holds."""

    revision: int
    session_count: int
    batch_count: int
    byte_count: int

    def to_json(self) -> dict[str, Any]:
        return {
            "revision": self.revision,
            "sessions": self.session_count,
            "batches": self.batch_count,
            "bytes": self.byte_count,
        }


def write_backup(
    registry: Registry, path: Path, *, overwrite: bool = False, reason: str | None = None
) -> BackupSummary:
    """Write a snapshot of `registry` to `path` atomically, without blocking the registry's writers."""
    _check_not_in_use(registry, path)
    with create_file_atomically(path, overwrite=overwrite) as temporary_path:
        with Registry(_build_url(temporary_path)) as backup:
            _copy_snapshot(registry, backup)
            with backup.read() as db:
                revision = read_current_revision(db).number
                session_count = db.execute(select(func.count(schema.sessions.c.id))).scalar_one()
                batch_count = db.execute(select(func.count(schema.batches.c.id))).scalar_one()
            # SQLite checkpoints on closing too, but does not report a failure such as a full disk.
            backup.truncate_wal()
        _write_header_field(temporary_path, _APPLICATION_ID_FIELD, APPLICATION_ID)
        _write_header_field(temporary_path, _CHECKSUM_FIELD, _compute_checksum(temporary_path))
    with registry.write() as db:
        record_action(db, "backup", None, reason or f"to {path.name}")
    return BackupSummary(revision, session_count, batch_count, byte_count=path.stat().st_size)


@contextmanager
def open_backup(path: Path, target: Registry, scratch_directory: Path) -> Iterator[Registry]:
    """Yield a verified copy of the backup at `path`, migrated to the current schema.

    Args:
        target: The registry to restore into, which `path` must not be.
        scratch_directory: Holds the copy during the block.
    """
    if not path.is_file():
        raise SpromptsError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    _check_not_in_use(target, path)
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    application_id = header[_APPLICATION_ID_FIELD]
    if not header.startswith(_SQLITE_MAGIC) or application_id not in (APPLICATION_ID, _UNSET_FIELD):
        raise SpromptsError(f"{path} is not a backup of a sprompts registry.")
    has_checksum = application_id == APPLICATION_ID
    with tempfile.TemporaryDirectory(dir=scratch_directory, prefix="restore-") as directory:
        copy_path = shutil.copyfile(path, Path(directory, "backup.db"))
        if has_checksum and _compute_checksum(copy_path) != header[_CHECKSUM_FIELD]:
            raise SpromptsError(f"{path} is damaged: its contents have changed since it was written.")
        if not has_checksum and Path(f"{path}-wal").exists():  # It holds the registry's latest commits.
            shutil.copyfile(f"{path}-wal", f"{copy_path}-wal")
        with _open_copy(copy_path, path) as backup:
            if not has_checksum:
                _verify_plain_registry(backup, path)
            yield backup


def _copy_snapshot(registry: Registry, backup: Registry) -> None:
    with registry.read_snapshot() as source, backup.write() as db:
        for table in schema.metadata.sorted_tables:
            db.execute(delete(table))  # The migrations insert the row of each single-row table.
            if table is not schema.heartbeats:
                insert_rows(db, table, read_rows(source, table))
        for table in (schema.sessions, schema.batches):
            reserve_ids(db, table, read_last_id(source, table))


def _open_copy(copy_path: Path, path: Path) -> Registry:
    try:
        return Registry(_build_url(copy_path), create=False)
    except SpromptsError as error:
        cause = str(error).replace(f"sqlite:///{copy_path}", str(path))
        raise SpromptsError(
            f"{path} is damaged, or is not a backup that this version reads. {cause}"
        ) from None


def _verify_plain_registry(backup: Registry, path: Path) -> None:
    """Check the structure and the sessions' checksums of a file that has no checksum of its own."""
    try:
        with backup.read() as db:
            if db.exec_driver_sql("PRAGMA integrity_check(1)").scalar() != "ok":
                raise SpromptsError(f"{path} is damaged: it fails SQLite's integrity check.")
            for session_id in db.scalars(select(schema.tensors.c.session_id)).all():
                load_session(db, session_id, with_statistics=True)
    except CorruptSessionError as error:
        raise SpromptsError(f"{path} is damaged: its session {error.session_id} is corrupt.") from None
    except StorageError, ValueError:
        raise SpromptsError(f"{path} is damaged: its tables cannot be read.") from None


def _check_not_in_use(registry: Registry, path: Path) -> None:
    if registry.is_sqlite and path.exists():
        database_path = Path(str(registry.engine.url.database)).resolve()
        registry_paths = (Path(f"{database_path}{suffix}") for suffix in ("", "-wal", "-shm"))
        if any(registry_path.exists() and registry_path.samefile(path) for registry_path in registry_paths):
            raise SpromptsError(f"{path} is a file of the registry itself; name another file.")


def _build_url(path: Path) -> str:
    return URL.create("sqlite", database=str(path)).render_as_string()


def _compute_checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        header = bytearray(file.read(_HEADER_BYTES))
        header[_CHECKSUM_FIELD] = _UNSET_FIELD
        checksum = zlib.crc32(header)
        while chunk := file.read(_READ_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum.to_bytes(4)


def _write_header_field(path: Path, field: slice, value: bytes) -> None:
    with path.open("rb+") as file:
        file.seek(field.start)
        file.write(value)
