"""Lists labeled image files from class directories, manifests and directory trees of domains."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from sprompts.core.names import get_name_key
from sprompts.data import directories
from sprompts.data.lazy_samples import LazySamples
from sprompts.data.manifests.columns import MissingColumnError
from sprompts.data.manifests.reader import ManifestEntry, find_directory_manifest, read_manifest
from sprompts.errors import SpromptsError

logger = logging.getLogger(__name__)


class LabeledFile(NamedTuple):
    path: Path
    label: str
    id: str
    """The path relative to the directory or manifest. It is unique there, and unchanged if that is moved."""
    group: str | None = None
    """Files with the same group stay on one side of every split."""


class DomainFiles(NamedTuple):
    name: str
    train: list[LabeledFile]
    test: list[LabeledFile]


class FileSamples(LazySamples[LabeledFile]):
    """Samples whose files are read on access, so that a large directory is never loaded into memory."""

    def _read_image(self, index: int) -> bytes:
        return read_image_file(self.items[index].path)


def read_image_file(path: Path) -> bytes:
    """Read at most `MAX_BYTES + 1` bytes, which suffices to reject an oversized file such as a video."""
    from sprompts.data.images import MAX_BYTES  # Listing files must not import Pillow.

    with path.open("rb") as file:
        # `read(n)` allocates n bytes even for a small file, so the limit is passed only if the file is
        # larger or has no known size, like a pipe.
        return file.read(-1 if 0 < path.stat().st_size <= MAX_BYTES else MAX_BYTES + 1)


def list_labeled_files(path: Path) -> list[LabeledFile]:
    """List the images in `path/<class>/`, or in the manifest at or in `path`, with one spelling a class."""
    if not path.exists():
        raise SpromptsError(f"{path} does not exist")
    files = _list_directory(path) if path.is_dir() else _list_manifest(path)
    return unify_label_spellings(files, {})


def convert_manifest_entry(entry: ManifestEntry, manifest_path: Path) -> LabeledFile:
    """Return the entry's file. Its id is relative to the manifest's directory if the file is inside that."""
    base_directory = manifest_path.parent
    is_inside = entry.path.is_relative_to(base_directory)
    id_path = entry.path.relative_to(base_directory) if is_inside else entry.path
    return LabeledFile(entry.path, entry.label, _convert_path_to_id(id_path), entry.group or None)


def unify_label_spellings(files: list[LabeledFile], spellings: dict[str, str]) -> list[LabeledFile]:
    """Replace each label with the first spelling of its class.

    `spellings` maps name keys to first spellings. It is updated, so that several calls can share it.
    """
    labels = dict.fromkeys(file.label for file in files)
    first_spellings = {label: spellings.setdefault(get_name_key(label), label) for label in labels}
    return [
        file
        if first_spellings[file.label] == file.label
        else file._replace(label=first_spellings[file.label])
        for file in files
    ]


def list_domain_files(root: Path) -> list[DomainFiles]:
    """List the domains in `root/<domain>/{train,test}/<class>/`, sorted by name. Each needs both splits."""
    domains = [list_domain(directory) for directory in directories.find_domains(root).values()]
    for domain in domains:
        if not (domain.train and domain.test):
            missing_split = "test" if domain.train else "train"
            raise SpromptsError(
                f"{root / domain.name} needs one {missing_split} directory, "
                f"as in ROOT/<domain>/{missing_split}/<class>/<image>"
            )
    return domains


def list_domain(directory: Path) -> DomainFiles:
    """List one domain. If it has no split directories, all its images are training images."""
    splits = directories.find_splits(directory) or {"train": directory}
    train_directory = splits.get("train")
    test_directory = splits.get("test") or splits.get("val")
    return DomainFiles(
        name=directories.get_directory_name(directory),
        train=list_labeled_files(train_directory) if train_directory else [],
        test=list_labeled_files(test_directory) if test_directory else [],
    )


def _list_manifest(path: Path) -> list[LabeledFile]:
    return [convert_manifest_entry(entry, path) for entry in read_manifest(path)]


def _list_directory(root: Path) -> list[LabeledFile]:
    """List the class directories of `root`, unless a manifest in it labels the images differently."""
    _reject_split_directories(root)
    manifest_path = find_directory_manifest(root)
    if manifest_path is None:
        return _list_class_directories(root)
    try:
        files = _list_manifest(manifest_path)
    except MissingColumnError:
        if len(directories.list_subdirectories(root)) < 2:
            raise
        return _list_class_directories(root)  # The file has captions or other metadata.
    if not _has_one_directory_per_label(files):
        return files
    groups_by_id = {file.id: file.group for file in files}
    return [file._replace(group=groups_by_id.get(file.id)) for file in _list_class_directories(root)]


def _has_one_directory_per_label(files: list[LabeledFile]) -> bool:
    """Return whether labels and top-level directories correspond, as `cat/` and `dog/` do to 0 and 1."""
    if not all("/" in file.id[1:] and file.id[0] not in "./" for file in files):
        return False
    pairs = {(file.id.partition("/")[0], get_name_key(file.label)) for file in files}
    return len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs}) > 1


def _list_class_directories(root: Path) -> list[LabeledFile]:
    files = []
    skipped_paths = [
        entry.path for entry in directories.list_entries(root) if not directories.is_directory(entry)
    ]
    for class_directory in directories.list_subdirectories(root):
        label = directories.get_directory_name(class_directory)
        class_files = directories.walk_files(
            class_directory, class_directory.name, ancestors=(root.resolve(),)
        )
        for entry, path, relative_path in class_files:
            if directories.is_image_file(entry):
                files.append(LabeledFile(path, label, _convert_path_to_id(relative_path)))
            else:
                skipped_paths.append(entry.path)
    if not files:
        raise SpromptsError(
            f"{root} has no images in class directories; expected <class>/<image> in it, or a manifest's path"
        )
    if skipped_paths:
        logger.warning(
            "Skipped %d file(s) that are not <class>/<image>, such as %s",
            len(skipped_paths),
            skipped_paths[0],
        )
    return files


def _reject_split_directories(root: Path) -> None:
    """Raise if `root` is one or two levels too high, which would make classes of its splits or domains."""
    for parent in (root, *directories.list_subdirectories(root)):
        train_directory = directories.find_training_split(parent)
        # In `cat/{train,test}/<image>`, the class is still `cat`.
        if train_directory and (parent == root or _has_labels(train_directory)):
            raise SpromptsError(
                f"{root} contains splits, not classes; give a directory such as {train_directory}, "
                f"or list the images in a manifest if {train_directory.name!r} is a class"
            )


def _has_labels(directory: Path) -> bool:
    return bool(directories.list_subdirectories(directory) or find_directory_manifest(directory))


def _convert_path_to_id(path: str | Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
