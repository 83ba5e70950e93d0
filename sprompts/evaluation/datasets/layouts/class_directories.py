"""The default layout: `<domain>/[{train,test}/]<class>/<image>`."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from sprompts.core.names import get_name_key
from sprompts.data.directories import (
    find_domains,
    find_splits,
    has_images,
    list_entries,
    list_subdirectories,
    parse_split_name,
)
from sprompts.data.labeled_files import DomainFiles, list_domain
from sprompts.data.manifests.reader import find_directory_manifest
from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.layouts.detected_layout import DetectedLayout

_LAYOUT_HINT = "expected ROOT/<domain>/[{train,test}/]<class>/<image>"
_TEST_SPLITS = {"test", "val"}


def detect_layout(root: Path) -> DetectedLayout:
    """Return the domains under `root`. Any directory matches this layout, so it must be tried last.

    Raises:
        SpromptsError: `root` appears to be above or below the dataset's real root.
    """
    domain_directories = find_domains(root)
    _check_root_contains_domains(root, list(domain_directories.values()))
    if len(domain_directories) == 1:
        # Checked now, since otherwise a name in --order would first be reported as an unknown domain.
        _check_domain_contains_classes(*domain_directories.values())
    splits_by_domain = {name: _list_split_names(directory) for name, directory in domain_directories.items()}
    notes = []
    if names := [name for name, splits in splits_by_domain.items() if splits >= _TEST_SPLITS]:
        notes.append(
            f"The validation directory is not used where there is a test directory: {', '.join(names)}."
        )
    if manifest_path := _find_manifest(root):
        notes.append(
            f"{manifest_path} was not read; to use it as a manifest, pass it instead of its directory."
        )
    return DetectedLayout(
        name="folders",
        domain_loaders={name: partial(_load_domain, path) for name, path in domain_directories.items()},
        default_unseen=tuple(
            name for name, splits in splits_by_domain.items() if splits and splits <= _TEST_SPLITS
        ),
        notes=tuple(notes),
    )


def _load_domain(directory: Path) -> DomainFiles:
    _check_domain_contains_classes(directory)
    return list_domain(directory)


def _list_split_names(directory: Path) -> set[str | None]:
    """Return the split name of each subdirectory of `directory`, with None for one that is not a split."""
    return {parse_split_name(child.name) for child in list_subdirectories(directory)}


def _find_manifest(root: Path) -> str | None:
    """Return the path of the first CSV or TSV file in `root`, or None if there is none."""
    paths = (entry.path for entry in list_entries(root) if entry.name.lower().endswith((".csv", ".tsv")))
    return next(paths, None)


def _check_root_contains_domains(root: Path, subdirectories: Sequence[Path]) -> None:
    """Raise SpromptsError if the `subdirectories` of `root` are the splits or classes of a single domain."""
    splits = [parse_split_name(directory.name) for directory in subdirectories]
    is_nested = any(list_subdirectories(directory) for directory in subdirectories)
    has_train_and_test = "train" in splits and not _TEST_SPLITS.isdisjoint(splits)
    has_manifests = any(map(find_directory_manifest, subdirectories))
    if (is_nested or has_manifests) and (all(splits) or has_train_and_test):
        raise SpromptsError(
            f"{root} contains splits, not domains, so pass its parent directory; {_LAYOUT_HINT}"
        )
    unlabeled_directories = [path for path in subdirectories if not find_directory_manifest(path)]
    if not is_nested and any(map(has_images, unlabeled_directories)):
        if manifest_path := _find_manifest(root):
            raise SpromptsError(
                f"{root} has no class directories; if {manifest_path} lists its images, pass that file"
            )
        raise SpromptsError(
            f"{root} contains classes, not domains, so pass a directory above it; {_LAYOUT_HINT}"
        )


def _check_domain_contains_classes(directory: Path) -> None:
    """Raise SpromptsError if `directory` is a whole dataset, whose domains would be learned as classes."""
    if find_splits(directory):
        return
    children = list_subdirectories(directory)
    grandchildren = [grandchild for child in children for grandchild in list_subdirectories(child)]
    if any(parse_split_name(path.name) and list_subdirectories(path) for path in grandchildren):
        raise SpromptsError(
            f"{directory} contains domains, not classes; pass it instead of {directory.parent}"
        )
    # Children that have no images, and have subdirectories of the same name, are probably domains.
    name_counts = Counter(get_name_key(path.name) for path in grandchildren)
    max_name_count = max(name_counts.values(), default=0)
    if max_name_count >= min(2, len(children)) > 0 and not any(map(has_images, children)):
        raise SpromptsError(
            f"{directory} seems to contain domains, not classes; pass it instead of {directory.parent}, "
            f"or, if {children[0].name!r} is a class, move the classes into {directory / 'train'}"
        )
