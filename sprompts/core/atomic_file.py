"""Writes a file so that its path holds either the previous content or all of the new content."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sprompts.errors import SpromptsError


@contextmanager
def create_file_atomically(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield the path of an empty file with mode 0600, and move that file to `path` unless the block raises.

    Raises:
        SpromptsError: `path` exists and `overwrite` is false, or it cannot be written.
    """
    try:
        if path.exists() and not path.is_file():
            raise SpromptsError(f"{path} is not a file; name the file to write.")
        if path.exists() and not overwrite:
            raise FileExistsError
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".sprompts-") as temporary_directory:
            temporary_path = Path(temporary_directory, "content")
            temporary_path.touch(0o600)
            yield temporary_path
            _sync_to_disk(temporary_path)
            if not overwrite:
                path.touch(0o600, exist_ok=False)  # Another process may have created it during the block.
            temporary_path.replace(path)
    except FileExistsError:
        raise SpromptsError(f"{path} exists already; choose another name, or ask to overwrite it.") from None
    except OSError as error:
        raise SpromptsError(f"Cannot write {path}: {error.strerror}.") from None


def _sync_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
