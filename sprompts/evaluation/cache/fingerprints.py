"""Cache keys that change when an input file or the source code changes."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from sprompts.backbones.sources import split_backbone_name
from sprompts.data.labeled_files import LabeledFile

PACKAGE_ROOT = Path(__file__).parents[2]
"""The directory of the `sprompts` package."""

_EXCLUDED_PACKAGES = ("cli", "daemon", "storage", "evaluation/report")
"""Packages that no cached stage imports. Everything else is hashed, so a new package needs no entry here."""


def compute_fingerprint(*values: object) -> str:
    """Return 32 hex digits that identify the `repr` of `values` and the current source code."""
    return hashlib.sha256(repr((_get_source_digest(), values)).encode()).hexdigest()[:32]


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Fingerprint files by their metadata. The ctime detects an edit that preserves the size and mtime."""
    metadata = []
    for path in paths:
        stat = path.stat()
        metadata.append((os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return compute_fingerprint(*metadata)


def fingerprint_labeled_files(files: Sequence[LabeledFile]) -> str:
    """Fingerprint `files` with their labels and groups."""
    annotations = [(file.label, file.group) for file in files]
    return compute_fingerprint(annotations, fingerprint_files(file.path for file in files))


def fingerprint_backbone_source(backbone_name: str) -> str:
    """Fingerprint the name of a backbone or a pair, and the files of each that is a directory."""
    names = split_backbone_name(backbone_name)
    paths = [path for name in names if Path(name).is_dir() for path in sorted(Path(name).iterdir())]
    return compute_fingerprint(names, fingerprint_files(paths))


def find_source_files(package_root: Path) -> list[Path]:
    """Return every module under `package_root` that can affect a cached result, in sorted order."""
    excluded = {package_root / name for name in _EXCLUDED_PACKAGES}
    paths = []
    for directory, subdirectories, file_names in package_root.walk(follow_symlinks=True):
        subdirectories[:] = [name for name in subdirectories if directory / name not in excluded]
        paths += [directory / name for name in file_names if name.endswith(".py")]
    return sorted(paths)


def hash_source_files(package_root: Path) -> str:
    """Return the SHA-256 of the relative paths and the contents of `find_source_files(package_root)`."""
    digest = hashlib.sha256()
    for path in find_source_files(package_root):
        digest.update(bytes(path.relative_to(package_root)))
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


@cache
def _get_source_digest() -> str:
    return hash_source_files(PACKAGE_ROOT)
