"""Converts the rows of a manifest to entries, and rejects those that are incomplete or contradictory."""

from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sprompts.core.names import get_name_key
from sprompts.data.manifests.cells import parse_group_cell, parse_name_cell
from sprompts.data.manifests.columns import ONE_HOT_VALUES, ColumnLayout, find_columns
from sprompts.data.manifests.image_paths import ImageLocator
from sprompts.data.manifests.tables import Row, read_candidate_tables
from sprompts.errors import InvalidNameError, SpromptsError

_DIRECTORY_MANIFEST_NAMES = ("metadata.csv", "metadata.jsonl", "_classes.csv")
"""The files in which Hugging Face and Roboflow label the images of their directory."""
_UNLABELED_CLASS = "Unlabeled"
"""The one-hot column in which Roboflow marks an image that has no class."""


class ManifestEntry(NamedTuple):
    """One row of a manifest. `domain`, `split` and `group` are empty if absent or not requested."""

    line_number: int
    path: Path
    label: str
    domain: str = ""
    split: str = ""
    group: str = ""


def find_directory_manifest(directory: Path) -> Path | None:
    """Return the manifest that labels the images of `directory` by convention, or None."""
    paths = (directory / name for name in _DIRECTORY_MANIFEST_NAMES)
    return next(filter(Path.is_file, paths), None)


def read_manifest(path: Path, with_domains: bool = False) -> list[ManifestEntry]:
    """Return one entry per distinct image. Relative image paths start from the manifest's directory.

    The column `group` is optional. With `with_domains`, the column `domain` is required and `split` is
    optional. Otherwise both are ignored.
    """
    column_names = ("path", "label", "group", *(("domain", "split") if with_domains else ()))
    layout, table = find_columns(read_candidate_tables(path), column_names, path)
    if table.unclosed_quote_line:
        raise SpromptsError(f"{path}, line {table.unclosed_quote_line}: a quote is opened and never closed")
    locator = ImageLocator(path, [row.get_cell(layout.indices["path"]) for row in table.rows])
    parse_cell = cache(parse_name_cell)
    entries_by_path: dict[Path, ManifestEntry] = {}
    for row in table.rows:
        try:
            entry = _parse_entry(row, layout, locator, parse_cell)
            first_entry = entries_by_path.setdefault(entry.path, entry)
            if first_entry is not entry:
                _reject_conflicting_duplicate(first_entry, entry)
        except SpromptsError as error:
            raise SpromptsError(f"{path}, line {row.line_number}: {error}") from error
    entries = list(entries_by_path.values())
    if not entries:
        raise SpromptsError(f"{path} lists no images")
    _reject_mixed_number_formats(path, "label", {entry.label for entry in entries})
    _reject_mixed_number_formats(path, "domain", {entry.domain for entry in entries})
    return entries


def _parse_entry(
    row: Row, layout: ColumnLayout, locator: ImageLocator, parse_cell: Callable[[str], str]
) -> ManifestEntry:
    if len(row.cells) > layout.cell_count:
        raise SpromptsError(f"more than {layout.cell_count} cells; quote a value that contains the separator")
    cells = {column_name: row.get_cell(index) for column_name, index in layout.indices.items()}
    path_text = cells.pop("path")
    image_path = locator.locate_image(path_text)
    if layout.one_hot_classes:
        cells["label"] = _decode_one_hot_label(row, layout, path_text)
    names = {"group": parse_group_cell(cells.pop("group", ""))}
    for column_name, cell in cells.items():
        try:
            names[column_name] = parse_cell(cell)
        except InvalidNameError:
            raise
        except SpromptsError as error:
            raise SpromptsError(f"the {column_name} of {path_text!r} is {error}") from None
        if not names[column_name] and column_name != "split":
            raise SpromptsError(f"{path_text!r} has no {column_name}")
    return ManifestEntry(row.line_number, image_path, **names)


def _decode_one_hot_label(row: Row, layout: ColumnLayout, path_text: str) -> str:
    """Return the heading of the one column in which `row` has 1, or "" if there is none."""
    class_names = []
    for index, class_name in layout.one_hot_classes.items():
        cell = row.get_cell(index)
        if cell not in ONE_HOT_VALUES:
            raise SpromptsError(f"{path_text!r} has {cell[:60]!r} under {class_name!r}, instead of 0 or 1")
        if ONE_HOT_VALUES[cell] and class_name != _UNLABELED_CLASS:
            class_names.append(class_name)
    if len(class_names) > 1:
        raise SpromptsError(
            f"{path_text!r} is labeled both {class_names[0]!r} and {class_names[1]!r}; an image has one class"
        )
    return class_names[0] if class_names else ""


def _reject_conflicting_duplicate(first: ManifestEntry, duplicate: ManifestEntry) -> None:
    comparisons = (
        ("labeled", first.label, duplicate.label),
        ("in", first.domain, duplicate.domain),
        ("in", first.split, duplicate.split),
    )
    for relation, first_value, duplicate_value in comparisons:
        if get_name_key(first_value) != get_name_key(duplicate_value):
            raise SpromptsError(f"{first.path} is {relation} both {first_value!r} and {duplicate_value!r}")


def _reject_mixed_number_formats(path: Path, column_name: str, values: Collection[str]) -> None:
    """Raise if a column has both `7` and `7.0`, which would become two classes or domains."""
    if ambiguous_values := [value for value in values if value.isdecimal() and f"{value}.0" in values]:
        number = min(ambiguous_values)
        raise SpromptsError(f"{path} has both {number} and {number}.0 as {column_name}s; write each one way")
