"""The published layout of CDDB: `<domain>/{train,val}/[<subclass>/]{0_real,1_fake}/<image>`."""

from functools import partial
from pathlib import Path

from sprompts.data.directories import find_domains, list_subdirectories, parse_split_name
from sprompts.data.labeled_files import DomainFiles, LabeledFile, list_domain
from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.layouts.detected_layout import DetectedLayout

_LABELS_BY_DIRECTORY = {"0_real": "real", "1_fake": "fake"}


def detect_layout(root: Path) -> DetectedLayout | None:
    """Return the domains under `root`, or None if it does not have this layout."""
    directories = list_subdirectories(root)
    # A root that contains splits is a single domain. The class_directories layout reports that error.
    if any(parse_split_name(directory.name) for directory in directories):
        return None
    if not any(map(_is_cddb_domain, directories)):
        return None
    domain_loaders = {
        name: partial(_load_domain, directory) for name, directory in find_domains(root).items()
    }
    return DetectedLayout("cddb", domain_loaders, has_published_splits=True)


def _is_cddb_domain(directory: Path) -> bool:
    """Return whether the first split of `directory`, or its first subclass, has the two label directories."""
    split_directories = [child for child in list_subdirectories(directory) if parse_split_name(child.name)]
    split_directory = split_directories[0] if split_directories else directory
    return any(map(_has_label_directories, [split_directory, *list_subdirectories(split_directory)[:1]]))


def _has_label_directories(directory: Path) -> bool:
    return {child.name for child in list_subdirectories(directory)} == _LABELS_BY_DIRECTORY.keys()


def _load_domain(directory: Path) -> DomainFiles:
    domain = list_domain(directory)
    train_files = [_relabel_file(file) for file in domain.train]
    test_files = [_relabel_file(file) for file in domain.test]
    return DomainFiles(domain.name, train_files, test_files)


def _relabel_file(file: LabeledFile) -> LabeledFile:
    """Return `file` labeled "real" or "fake", by the first or second directory of its relative path."""
    for directory_name in file.id.split("/")[:2]:
        if directory_name in _LABELS_BY_DIRECTORY:
            return LabeledFile(file.path, _LABELS_BY_DIRECTORY[directory_name], file.id)
    raise SpromptsError(f"{file.path} is in neither 0_real nor 1_fake, as an image of CDDB must be")
