"""The layout of a CSV manifest with the columns path, label, domain and, optionally, split."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from sprompts.core.names import get_name_key
from sprompts.data.directories import parse_split_name
from sprompts.data.labeled_files import DomainFiles, convert_manifest_entry
from sprompts.data.manifests.reader import ManifestEntry, read_manifest
from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.layouts.detected_layout import DetectedLayout

type _EntriesBySplit = dict[str, list[ManifestEntry]]

_NO_SPLIT = ""


def detect_layout(root: Path) -> DetectedLayout | None:
    """Return the domains that the manifest `root` lists, or None if `root` is a directory."""
    if root.is_dir():
        return None
    domains = _group_entries(root)
    for name, splits in domains.items():
        if _NO_SPLIT in splits and len(splits) > 1:
            line_number = splits[_NO_SPLIT][0].line_number
            raise SpromptsError(
                f"{root}, line {line_number}: the split is empty, though other rows of {name!r} have one"
            )
    notes = []
    if names := [name for name, splits in domains.items() if {"test", "val"} <= splits.keys()]:
        notes.append(f"The validation rows are not used where there are test rows: {', '.join(names)}.")
    return DetectedLayout(
        name="manifest",
        domain_loaders={name: partial(_load_domain, root, name, splits) for name, splits in domains.items()},
        default_unseen=tuple(name for name, splits in domains.items() if splits.keys() <= {"test", "val"}),
        notes=tuple(notes),
    )


def _group_entries(manifest_path: Path) -> dict[str, _EntriesBySplit]:
    """Return the manifest's entries by domain, under the first spelling of its name, and then by split."""
    domain_spellings: dict[str, str] = {}
    domains: dict[str, _EntriesBySplit] = defaultdict(lambda: defaultdict(list))
    for entry in read_manifest(manifest_path, with_domains=True):
        split = parse_split_name(entry.split) if entry.split else _NO_SPLIT
        if split is None:
            raise SpromptsError(
                f"{manifest_path}, line {entry.line_number}: "
                f"the split {entry.split!r} is not train, test or val"
            )
        domain_name = domain_spellings.setdefault(get_name_key(entry.domain), entry.domain)
        domains[domain_name][split].append(entry)
    return domains


def _load_domain(manifest_path: Path, name: str, splits: _EntriesBySplit) -> DomainFiles:
    train_entries = splits["train"] or splits[_NO_SPLIT]
    test_entries = splits["test"] or splits["val"]
    train_files = [convert_manifest_entry(entry, manifest_path) for entry in train_entries]
    test_files = [convert_manifest_entry(entry, manifest_path) for entry in test_entries]
    return DomainFiles(name, train_files, test_files)
