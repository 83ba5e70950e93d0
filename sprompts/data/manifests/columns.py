"""Finds a manifest's header, and the columns that contain the path, label, group, domain and split."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sprompts.core.names import get_name_key
from sprompts.data.directories import has_image_suffix
from sprompts.data.manifests.image_paths import find_file
from sprompts.data.manifests.tables import Row, Table
from sprompts.errors import SpromptsError

# The accepted headings of each column, in order of priority. Case, spaces and punctuation are ignored.
_PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "image", "img"),
    *("imagefilename", "imagename", "imgname"),
)
_ID_HEADINGS = ("imageid", "imgid", "id")
_COLUMN_HEADINGS = {
    "path": (*_PATH_HEADINGS, *_ID_HEADINGS),
    "label": ("label", "labels", "classname", "class", "category", "choice", "target"),
    "group": ("group", "groups", "groupid", "groupname"),
    "domain": ("domain", "domains", "domainname"),
    "split": ("split", "splits", "subset", "partition"),
}
_OPTIONAL_COLUMNS = ("group", "split")
_LABEL_STUDIO_REQUIRED_HEADINGS = {"annotationid", "annotator"}
_LABEL_STUDIO_METADATA_HEADINGS = {
    *_LABEL_STUDIO_REQUIRED_HEADINGS,
    *("id", "createdat", "updatedat", "leadtime", "agreement", "history"),
}
_ROBOFLOW_FILE_NAME = "_classes.csv"
ONE_HOT_VALUES = {"0": False, "0.0": False, "1": True, "1.0": True}
_MAX_HEADER_SEARCH_ROWS = 50
_MAX_LISTED_HEADINGS = 12


class MissingColumnError(SpromptsError):
    """A table lacks a required column, so it may not be a manifest at all."""


class ColumnLayout(NamedTuple):
    indices: dict[str, int]
    """The cell index of each recognized column. It has no "label" if the labels are one-hot."""
    one_hot_classes: dict[int, str]
    """The class of each one-hot column, by cell index."""
    cell_count: int


def find_columns(
    tables: Sequence[Table], column_names: Sequence[str], path: Path
) -> tuple[ColumnLayout, Table]:
    """Return the layout and the data rows of the first of `tables` that has a header.

    Without a header, it is the first table whose first row is an existing file and a label.

    Args:
        tables: The manifest at `path`, split by each delimiter.
        column_names: The columns to find. All but "group" and "split" are required.

    Raises:
        MissingColumnError: No table has the required columns.
    """
    for table in tables:
        for index, header in enumerate(table.rows[:_MAX_HEADER_SEARCH_ROWS]):
            if _find_heading(_normalize_headings(header), _COLUMN_HEADINGS["path"]) is None:
                continue
            # Concatenated manifests repeat the header.
            rows = [row for row in table.rows[index:] if row.cells != header.cells]
            layout = _parse_header(header, rows, column_names, path)
            if not _list_missing_columns(layout, column_names):
                return layout, table._replace(rows=rows)
    if "domain" not in column_names:
        for table in tables:
            cells = table.rows[0].cells if table.rows else []
            if len(cells) == 2 and find_file(cells[0], path.parent):
                return ColumnLayout({"path": 0, "label": 1}, {}, cell_count=2), table
    raise _build_missing_column_error(tables, column_names, path)


def _normalize_headings(header: Row) -> list[str]:
    return [re.sub(r"[\W_]", "", get_name_key(cell)) for cell in header.cells]


def _find_heading(headings: Sequence[str], accepted_headings: Sequence[str]) -> int | None:
    """Return the index in `headings` of the first of `accepted_headings` that it contains."""
    return next((headings.index(heading) for heading in accepted_headings if heading in headings), None)


def _parse_header(header: Row, rows: Sequence[Row], column_names: Sequence[str], path: Path) -> ColumnLayout:
    """Return the columns that `header` has. The data `rows` show whether labels are one-hot."""
    headings = _normalize_headings(header)
    if _LABEL_STUDIO_REQUIRED_HEADINGS.issubset(headings):
        headings = _rename_label_studio_headings(headings)
    indices = _match_headings(headings)
    if path.name == _ROBOFLOW_FILE_NAME and _is_one_hot(rows, range(1, len(headings))):
        indices = _match_headings(headings[:1])  # The other headings are classes, even one such as `label`.
    other_indices = [i for i, cell in enumerate(header.cells) if cell and i not in indices.values()]
    if (
        "label" not in indices
        and "group" in indices
        and _is_one_hot_class(rows, indices["group"], other_indices)
    ):
        other_indices.append(indices.pop("group"))
    has_id_column = "path" in indices and headings[indices["path"]] in _ID_HEADINGS
    if has_id_column and _has_file_names(rows, other_indices):
        del indices["path"]  # The id numbers the rows, and a column with an unknown heading has the paths.
    is_one_hot = "label" not in indices and len(other_indices) > 1 and _is_one_hot(rows, other_indices)
    layout = ColumnLayout(
        indices={name: index for name, index in indices.items() if name in column_names},
        one_hot_classes={index: header.cells[index] for index in other_indices} if is_one_hot else {},
        cell_count=len(headings),
    )
    if not _list_missing_columns(layout, column_names):
        for index in layout.indices.values():
            if headings.count(headings[index]) > 1:
                raise SpromptsError(f"{path} has two columns named {headings[index]!r}; keep one")
    return layout


def _match_headings(headings: Sequence[str]) -> dict[str, int]:
    """Return the index of each column whose heading is among `headings`."""
    indices = {name: _find_heading(headings, accepted) for name, accepted in _COLUMN_HEADINGS.items()}
    return {name: index for name, index in indices.items() if index is not None}


def _rename_label_studio_headings(headings: Sequence[str]) -> list[str]:
    """Return `headings` with Label Studio's own columns blank, and the annotation's column as the label.

    That column is named after the project's control, which is `choice` by default. The others are task data.
    """
    headings = ["" if heading in _LABEL_STUDIO_METADATA_HEADINGS else heading for heading in headings]
    if "choice" in headings:
        return [h if h == "choice" or h not in _COLUMN_HEADINGS["label"] else "" for h in headings]
    indices = _match_headings(headings)
    unknown_indices = [i for i, heading in enumerate(headings) if heading and i not in indices.values()]
    if not unknown_indices and "group" in indices:
        unknown_indices = [indices["group"]]
    if "label" not in indices and len(unknown_indices) == 1:
        headings[unknown_indices[0]] = "label"
    return headings


def _is_one_hot(rows: Sequence[Row], indices: Sequence[int]) -> bool:
    """Return whether the first row has 0 or 1 in each of the columns `indices`."""
    return bool(rows and indices) and all(rows[0].get_cell(index) in ONE_HOT_VALUES for index in indices)


def _is_one_hot_class(rows: Sequence[Row], index: int, class_indices: Sequence[int]) -> bool:
    """Return whether the column `index` is 0 in each row, or 1 where none of `class_indices` is 1."""
    for row in rows:
        value = ONE_HOT_VALUES.get(row.get_cell(index))
        if value is None or (value and any(ONE_HOT_VALUES.get(row.get_cell(i)) for i in class_indices)):
            return False
    return True


def _has_file_names(rows: Sequence[Row], indices: Sequence[int]) -> bool:
    """Return whether the first row has the name of an image file in one of the columns `indices`."""
    return bool(rows) and any(has_image_suffix(rows[0].get_cell(index)) for index in indices)


def _list_missing_columns(layout: ColumnLayout, column_names: Sequence[str]) -> list[str]:
    optional_names = (*_OPTIONAL_COLUMNS, "label") if layout.one_hot_classes else _OPTIONAL_COLUMNS
    return [name for name in column_names if name not in layout.indices and name not in optional_names]


def _build_missing_column_error(
    tables: Sequence[Table], column_names: Sequence[str], path: Path
) -> MissingColumnError:
    """Return an error that names the columns that the likeliest header lacks."""
    required_names = [name for name in column_names if name not in _OPTIONAL_COLUMNS]
    candidates = []
    for table in tables:
        for index, header in enumerate(table.rows[:_MAX_HEADER_SEARCH_ROWS]):
            layout = _parse_header(header, table.rows[index + 1 : index + 2], column_names, path)
            candidates.append((_list_missing_columns(layout, column_names), header.cells))
    missing_names, cells = min(candidates, key=lambda pair: len(pair[0]), default=(required_names, []))
    *leading_names, last_name = map(repr, required_names)
    message = f"{path} needs a header row with the columns {', '.join(leading_names)} and {last_name}"
    if 0 < len(missing_names) < len(required_names):
        found_headings = ", ".join(repr(cell[:40]) for cell in cells[:_MAX_LISTED_HEADINGS])
        message += f"; it has no {' and no '.join(map(repr, missing_names))} column among {found_headings}"
    return MissingColumnError(message)
