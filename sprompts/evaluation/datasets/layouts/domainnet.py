"""The published layout of DomainNet: `<domain>/<class>/<image>`, listed in `<domain>_{train,test}.txt`."""

import os
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sprompts.core.names import normalize_name
from sprompts.data.directories import list_entries
from sprompts.data.labeled_files import DomainFiles, LabeledFile
from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.layouts.detected_layout import DetectedLayout

_LIST_NAME_PATTERN = re.compile(r"(?P<domain>.+)_(?:train|test)\.txt")
# A line is `<domain>/<class>/<image> <class number>`.
_LIST_LINE_PATTERN = re.compile(r"(?P<directory>[^/]+/[^/]+)/(?P<file_name>[^/]*[^/\s])\s+\d+")
_MAX_FIRST_LINE_LENGTH = 4096


class _ClassDirectory(NamedTuple):
    path: Path
    label: str
    file_names: set[str]


def detect_layout(root: Path) -> DetectedLayout | None:
    """Return the domains under `root`, or None if it does not have this layout."""
    name_matches = [
        match for entry in list_entries(root) if (match := _LIST_NAME_PATTERN.fullmatch(entry.name))
    ]
    # Other datasets have list files with the same names and a different line format.
    if not any(_LIST_LINE_PATTERN.fullmatch(_read_first_line(root / match.string)) for match in name_matches):
        return None
    domains = [match["domain"] for match in name_matches]
    domain_loaders = {normalize_name(domain): partial(_load_domain, root, domain) for domain in domains}
    return DetectedLayout("domainnet", domain_loaders, has_published_splits=True)


def _read_first_line(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(_MAX_FIRST_LINE_LENGTH).strip()


def _load_domain(root: Path, domain: str) -> DomainFiles:
    train_files = _read_list_file(root / f"{domain}_train.txt")
    test_files = _read_list_file(root / f"{domain}_test.txt")
    if shared_ids := train_files.keys() & test_files.keys():
        raise SpromptsError(f"{min(shared_ids)} is in both {domain}_train.txt and {domain}_test.txt")
    return DomainFiles(normalize_name(domain), list(train_files.values()), list(test_files.values()))


def _read_list_file(list_path: Path) -> dict[str, LabeledFile]:
    """Return the images that `list_path` lists, by their path relative to the dataset root."""
    if not list_path.is_file():
        raise SpromptsError(
            f"{list_path} is missing; each domain of DomainNet has a train list and a test list"
        )
    files: dict[str, LabeledFile] = {}
    class_directories: dict[str, _ClassDirectory] = {}
    lines = list_path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    for line_number, line in enumerate(map(str.strip, lines), start=1):
        if not line:
            continue
        line_match = _LIST_LINE_PATTERN.fullmatch(line)
        if not line_match:
            raise SpromptsError(
                f"{list_path}, line {line_number}: expected <domain>/<class>/<image> <number>"
            )
        relative_directory, file_name = line_match.groups()
        if relative_directory not in class_directories:
            class_directories[relative_directory] = _scan_class_directory(
                list_path.parent / relative_directory
            )
        class_directory = class_directories[relative_directory]
        image_path = class_directory.path / file_name
        if file_name not in class_directory.file_names:
            raise SpromptsError(f"{list_path}, line {line_number}: there is no file {str(image_path)!r}")
        file_id = f"{relative_directory}/{file_name}"
        files[file_id] = LabeledFile(image_path, class_directory.label, file_id)
    if not files:
        raise SpromptsError(f"{list_path} lists no images")
    return files


def _scan_class_directory(directory: Path) -> _ClassDirectory:
    # The label is the directory's name. The class numbers are not used, since some lists lack classes.
    label = normalize_name(directory.name.replace("_", " "))
    file_names = set(os.listdir(directory)) if os.path.isdir(directory) else set()
    return _ClassDirectory(directory, label, file_names)
