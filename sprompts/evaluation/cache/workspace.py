"""Stores each finished stage of an evaluation on disk, under a fingerprint of its inputs."""

import contextlib
import logging
import os
import sqlite3
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from sprompts.errors import SpromptsError
from sprompts.evaluation.cache.fingerprints import compute_fingerprint

logger = logging.getLogger(__name__)

type TensorDict = dict[str, Tensor]

FEATURE_DATABASE_NAME = "frozen-features.db"
STAGE_SUFFIX = ".stage"
TEMPORARY_SUFFIX = ".stage-draft"


class Workspace:
    """A directory of cached stages, which several evaluations may use concurrently.

    When the `with` block ends without an exception, the stages that it used are deleted, unless `keep` is
    set. The feature database and the directory are deleted with the last stage.
    """

    def __init__(self, directory: Path, *, keep: bool = False) -> None:
        self.directory = directory
        self._keep = keep
        self._used_paths: set[Path] = set()
        self._has_logged_resume = False
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.feature_database = sqlite3.connect(directory / FEATURE_DATABASE_NAME, timeout=60)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self.feature_database.close()
        if self._keep:
            return
        if exception_type is None:
            for path in self._used_paths:
                path.unlink(missing_ok=True)
        if any(self.directory.glob(f"*{STAGE_SUFFIX}")):
            logger.info(
                "An unfinished evaluation can resume from %s; delete that directory to discard it.",
                self.directory,
            )
            return
        for pattern in (f"{FEATURE_DATABASE_NAME}*", f"*{TEMPORARY_SUFFIX}"):
            for path in list(self.directory.glob(pattern)):
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.directory.rmdir()

    def load_or_compute(self, key: Sequence[object], compute: Callable[[], TensorDict]) -> TensorDict:
        """Return the stage stored under `key`, as CPU tensors. On a miss, call `compute` and store it."""
        path = self._get_stage_path(key)
        try:
            tensors = load_file(path)
        except (FileNotFoundError, SafetensorError):  # A power loss can leave a truncated file.
            tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in compute().items()}
            self._write_atomically(path, tensors)
        else:
            if path not in self._used_paths and not self._has_logged_resume:
                logger.info("Resuming from the cached stages in %s", self.directory)
                self._has_logged_resume = True
        self._used_paths.add(path)
        return tensors

    def delete_stage(self, key: Sequence[object]) -> None:
        """Delete the stage stored under `key`, if there is one."""
        self._get_stage_path(key).unlink(missing_ok=True)

    def _get_stage_path(self, key: Sequence[object]) -> Path:
        return self.directory / f"{compute_fingerprint(*key)}{STAGE_SUFFIX}"

    def _write_atomically(self, path: Path, tensors: TensorDict) -> None:
        temporary_path = self.directory / f"{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"
        try:
            # A concurrent evaluation may have removed the directory while it held no stage.
            self.directory.mkdir(mode=0o700, exist_ok=True)
            save_file(tensors, temporary_path)
            os.replace(temporary_path, path)
        except SafetensorError as error:
            raise SpromptsError(f"Cannot write to {self.directory}: {error}") from error
        finally:
            temporary_path.unlink(missing_ok=True)
