"""Lists the images, classes, splits and domains in a directory, ignoring hidden and system files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from sprompts.core.names import get_name_key, normalize_name
from sprompts.errors import InvalidNameError, SpromptsError

_IMAGE_SUFFIXES = {
    *("", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".heic", ".heif", ".hif"),
}
_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "$recycle.bin"}
_SPLITS_BY_ALIAS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "evaluation"), "val"),
}
_SPLIT_ALIAS = f"(?P<alias>{'|'.join(_SPLITS_BY_ALIAS)})"
_SPLIT_NAME = re.compile(rf"{_SPLIT_ALIAS}(?:[-_. ]?(?:set|data|dataset|split|images|imgs))?")
_SPLIT_KEYWORD = re.compile(rf"(?<![a-z]){_SPLIT_ALIAS}(?![a-z])")


def list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` sorted by name, without hidden and system files."""
    with os.scandir(directory) as all_entries:
        entries = [
            entry for entry in all_entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_NAMES
        ]
    return sorted(entries, key=lambda entry: entry.name)


def list_subdirectories(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in list_entries(directory) if is_directory(entry)]


def is_directory(entry: os.DirEntry[str]) -> bool:
    # `entry.is_dir` needs no system call, but raises for a symbolic link that points to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def is_image_file(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a regular file or a broken link, and has an image suffix or no suffix."""
    if os.path.splitext(entry.name)[1].lower() not in _IMAGE_SUFFIXES:
        return False
    # Opening a named pipe would block indefinitely. A broken link is included, so that reading reports it.
    if entry.is_symlink():
        return os.path.isfile(entry) or not os.path.exists(entry)
    return entry.is_file()


def has_image_suffix(file_name: str) -> bool:
    suffix = os.path.splitext(file_name)[1]
    return bool(suffix) and suffix.lower() in _IMAGE_SUFFIXES


def has_images(directory: Path) -> bool:
    """Return whether `directory` directly contains an image file."""
    return any(map(is_image_file, list_entries(directory)))


def walk_files(
    directory: Path, relative_path: str, ancestors: tuple[Path, ...]
) -> Iterator[tuple[os.DirEntry[str], Path, str]]:
    """Yield `(entry, path, relative path)` for each file under `directory`, following symbolic links.

    Args:
        directory: The directory to search recursively.
        relative_path: The prefix of the yielded relative paths, which stands for `directory`.
        ancestors: The resolved paths of the enclosing directories. A link to one of them is not followed.
    """
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:
        return
    for entry in list_entries(directory):
        entry_path = directory / entry.name
        entry_relative_path = f"{relative_path}/{entry.name}"
        if is_directory(entry):
            yield from walk_files(entry_path, entry_relative_path, (*ancestors, resolved_directory))
        else:
            yield entry, entry_path, entry_relative_path


def get_directory_name(directory: Path) -> str:
    """Return the name of `directory` as a normalized class or domain name."""
    try:
        return normalize_name(directory.name)
    except InvalidNameError as error:
        raise InvalidNameError(f"a directory in {directory.parent} must be renamed: {error}") from error


def parse_split_name(name: str) -> str | None:
    """Return "train", "test" or "val" if `name` is a common name of that split, otherwise None.

    >>> parse_split_name("Training_Set"), parse_split_name("test_tube")
    ('train', None)
    """
    match = _SPLIT_NAME.fullmatch(get_name_key(name))
    return _SPLITS_BY_ALIAS[match["alias"]] if match else None


def find_split_keyword(name: str) -> str | None:
    """Return the split that `name` or one of its words stands for, as in `seg_train` and `val2017`."""
    match = _SPLIT_KEYWORD.search(get_name_key(name))
    return _SPLITS_BY_ALIAS[match["alias"]] if match else parse_split_name(name)


def find_training_split(directory: Path) -> Path | None:
    """Return the subdirectory to train on if `directory` contains splits, or None if it may contain classes.

    One subdirectory named `train` or `valid` can be a class, so its siblings and its content decide.
    """
    subdirectories = list_subdirectories(directory)
    # The splits of one dataset have one naming pattern, such as `seg_train` and `seg_test`.
    splits_by_pattern: dict[str, dict[str, Path]] = {}
    for subdirectory in subdirectories:
        if split := find_split_keyword(subdirectory.name):
            is_plain = parse_split_name(subdirectory.name)
            pattern = "" if is_plain else _SPLIT_KEYWORD.sub("*", get_name_key(subdirectory.name))
            splits_by_pattern.setdefault(pattern, {})[split] = subdirectory
    for splits in splits_by_pattern.values():
        if "train" in splits and len(splits) > 1:
            return splits["train"]
    plain_splits = splits_by_pattern.get("", {})
    candidate = plain_splits.get("train") or next(iter(plain_splits.values()), None)
    child_count = len(list_subdirectories(candidate)) if candidate else 0
    if candidate is None or child_count == 0:
        return None
    siblings = [path for path in subdirectories if not parse_split_name(path.name)]
    if not siblings:
        return candidate if "train" in plain_splits or len(plain_splits) > 1 else None
    if "train" not in plain_splits or child_count < 2 or has_images(candidate):
        return None
    # Beside `bus/{day,night}` and `car/{day,night}`, `train/{day,night}` is a class.
    nested_sibling_count = sum(bool(list_subdirectories(path)) for path in siblings)
    return None if nested_sibling_count >= 2 and get_name_key(candidate.name) == "train" else candidate


def find_splits(domain_directory: Path) -> dict[str, Path]:
    """Return a domain's split directories by split name.

    The result is empty if the subdirectories are classes, even if one class is named `train`.
    """
    split_directories = []
    other_directories = []
    for directory in list_subdirectories(domain_directory):
        if split := parse_split_name(directory.name):
            split_directories.append((split, directory))
        else:
            other_directories.append(directory)
    if other_directories and len(split_directories) == 1:
        _, ambiguous_directory = split_directories[0]
        if has_images(ambiguous_directory) or not list_subdirectories(ambiguous_directory):
            return {}
        raise SpromptsError(
            f"{domain_directory} contains {other_directories[0].name!r} beside {ambiguous_directory.name!r}, "
            "so it is unclear whether these are splits or classes; name the splits train and test"
        )
    splits: dict[str, Path] = {}
    for split, directory in split_directories:
        if splits.setdefault(split, directory) != directory:
            raise SpromptsError(f"{splits[split]} and {directory} are the same split; merge them")
    return splits


def find_domains(root: Path) -> dict[str, Path]:
    """Return the subdirectories of `root` by domain name, sorted case-insensitively."""
    if not root.is_dir():
        raise SpromptsError(f"{root} is not a directory")
    directories_by_key: dict[str, Path] = {}
    for directory in list_subdirectories(root):
        first_directory = directories_by_key.setdefault(
            get_name_key(get_directory_name(directory)), directory
        )
        if first_directory != directory:
            raise SpromptsError(
                f"{first_directory.name!r} and {directory.name!r} in {root} are the same domain; merge them"
            )
    if not directories_by_key:
        raise SpromptsError(f"{root} has no domains; expected <domain>/train/<class>/<image> in it")
    return {get_directory_name(directory): directory for _, directory in sorted(directories_by_key.items())}
