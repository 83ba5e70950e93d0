"""Finds the image file that a manifest's cell refers to: by its path, its id or its Label Studio URL."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from sprompts.core.names import get_name_key
from sprompts.data import directories
from sprompts.errors import SpromptsError

MAX_SEARCH_DEPTH = 3
"""The levels of directories below the manifest's in which an image is searched for."""

# Label Studio stores an upload under its name, prefixed with 8 random hex digits.
_UPLOAD_URL = re.compile(
    r"(?:https?://[^/]+)?/data/upload/(?:\d+/)?(?P<stored>(?:[0-9a-f]{8}-)?(?P<original>.+))"
)
_STORAGE_URL = re.compile(
    r"(?:(?:https?://[^/]+)?/data/local-files/?\?d=|[a-z][a-z0-9-]+://[^/]*/)(?P<path>[^?]+).*"
)

type _PathKey = tuple[str, ...]


def find_file(path_text: str, base_directory: Path) -> Path | None:
    """Return the existing file at `path_text`, allowing for Windows separators and macOS's Unicode NFD."""
    posix_text = path_text.replace("\\", "/")
    spellings = (
        path_text,
        posix_text,
        unicodedata.normalize("NFC", posix_text),
        unicodedata.normalize("NFD", posix_text),
    )
    candidate_paths = (base_directory / spelling for spelling in spellings)
    return next(filter(os.path.isfile, candidate_paths), None)


class ImageLocator:
    """Resolves the path cells of one manifest.

    A cell may omit the extension. It may omit leading directories only if all cells do, so that a missing
    file is never replaced by a thumbnail or a mask of the same name.

    Args:
        manifest_path: The manifest, whose directory relative paths start from.
        path_texts: All of its path cells.
    """

    def __init__(self, manifest_path: Path, path_texts: Sequence[str]) -> None:
        self._directory = manifest_path.parent
        self._split = directories.find_split_keyword(manifest_path.stem)
        self._path_texts = path_texts

    def locate_image(self, path_text: str) -> Path:
        """Return the file that `path_text` refers to. Raises `SpromptsError` unless there is exactly one."""
        if path := find_file(path_text, self._directory):
            return path
        paths = self._search_paths(path_text)
        if not paths:
            raise SpromptsError(
                f"there is no file {path_text!r} (relative paths start from {self._directory.absolute()})"
            )
        if len(paths) > 1:
            raise SpromptsError(
                f"{path_text!r} may be {paths[0]} or {paths[1]}; give the file's path with its extension, "
                "or move the manifest into the directory of its images"
            )
        return paths[0]

    def _search_paths(self, path_text: str) -> list[Path]:
        if upload := _UPLOAD_URL.fullmatch(path_text):
            stored_key = _build_key(unquote(upload["stored"]))
            original_key = _build_key(unquote(upload["original"]))
            return self._find_by_suffix(stored_key) or self._paths_by_upload_name.get(original_key, [])
        if url := _STORAGE_URL.fullmatch(path_text):
            # The manifest's directory may be above or below the root of the storage.
            key = _build_key(unquote(url["path"]))
            matches = (self._find_by_path(key[start:]) for start in range(len(key)))
            return self._find_by_suffix(key) or next(filter(None, matches), [])
        key = _build_key(path_text)
        return self._find_by_suffix(key) if self._omits_directories else self._find_by_path(key)

    def _find_by_path(self, key: _PathKey) -> list[Path]:
        """Return the images whose whole relative path is `key`."""
        return self._paths_by_key.get(("/", *key), [])

    def _find_by_suffix(self, key: _PathKey) -> list[Path]:
        """Return the images whose relative path ends with `key`."""
        return self._paths_by_key.get(key, [])

    @cached_property
    def _omits_directories(self) -> bool:
        return not any(
            self._find_by_path(_build_key(text)) or find_file(text, self._directory)
            for text in self._path_texts
        )

    @cached_property
    def _image_paths(self) -> list[Path]:
        """The relative paths of the images under the manifest's directory."""
        return list(self._walk_images(Path(), MAX_SEARCH_DEPTH))

    @cached_property
    def _paths_by_key(self) -> dict[_PathKey, list[Path]]:
        """The images by each suffix of ("/", *parts), with and without the extension."""
        paths_by_key = defaultdict(list)
        for relative_path in self._image_paths:
            path = self._directory / relative_path
            *parents, name = _build_key(str(relative_path))
            for key in {("/", *parents, name), ("/", *parents, os.path.splitext(name)[0])}:
                for start in range(len(key)):
                    paths_by_key[key[start:]].append(path)
        return paths_by_key

    @cached_property
    def _paths_by_upload_name(self) -> dict[_PathKey, list[Path]]:
        """The images by the name that Django's `get_valid_filename` gives them in an upload."""
        paths_by_name = defaultdict(list)
        for relative_path in self._image_paths:
            upload_name = re.sub(r"[^-\w.]", "", get_name_key(relative_path.name).replace(" ", "_"))
            paths_by_name[_build_key(upload_name)].append(self._directory / relative_path)
        return paths_by_name

    def _walk_images(self, relative_directory: Path, remaining_depth: int) -> Iterator[Path]:
        try:
            entries = directories.list_entries(self._directory / relative_directory)
        except PermissionError:
            return
        for entry in entries:
            if not directories.is_directory(entry):
                if directories.is_image_file(entry):
                    yield relative_directory / entry.name
            elif remaining_depth and not self._is_other_split(entry.name):
                yield from self._walk_images(relative_directory / entry.name, remaining_depth - 1)

    def _is_other_split(self, directory_name: str) -> bool:
        """Return whether the directory is the test split of a training manifest. Their ids often overlap."""
        return self._split == "train" and directories.find_split_keyword(directory_name) == "test"


def _build_key(path_text: str) -> _PathKey:
    """Return the parts of a path, ignoring letter case as Windows and macOS do."""
    return tuple(part for part in re.split(r"[/\\]", get_name_key(path_text)) if part not in ("", "."))
