"""Splits a CSV or JSON Lines file into rows of text cells."""

import csv
import io
import json
from pathlib import Path
from typing import NamedTuple

from sprompts.core.names import format_scalar
from sprompts.errors import SpromptsError

_DELIMITERS = ",;\t|"
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_JSON_LINES_RULE = "each line must be one JSON object"
_UNSUPPORTED_SUFFIXES = (".json", ".parquet", ".xlsx", ".xls", ".ods")
# Appended as the last line. If it is not parsed as a separate row, the file has an unterminated quote.
_END_SENTINEL = "\ud800"


class Row(NamedTuple):
    line_number: int
    cells: list[str]

    def get_cell(self, index: int) -> str:
        """Return the cell at `index`, which is empty if the row is shorter."""
        return self.cells[index] if index < len(self.cells) else ""


class Table(NamedTuple):
    """The non-empty rows of a file, including any title and header."""

    rows: list[Row]
    unclosed_quote_line: int | None = None
    """The line of a row that extends to the end of the file, because a quote in it is never closed."""


def read_candidate_tables(path: Path) -> list[Table]:
    """Return the file as one table for each delimiter. JSON Lines gives one, with its keys as the header."""
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise SpromptsError(f"{path} is a {path.suffix} file; export the manifest as CSV or JSON Lines")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() in _JSON_LINES_SUFFIXES:
            return [_parse_json_lines(text, path)]
        return [_parse_csv(text, delimiter) for delimiter in _DELIMITERS]
    except UnicodeDecodeError:
        raise SpromptsError(f"{path} is not UTF-8 text; save the manifest as CSV UTF-8") from None
    except csv.Error as error:
        raise SpromptsError(f"{path} is not a CSV manifest: {error}") from error


def _parse_csv(text: str, delimiter: str) -> Table:
    """Return the table, with stripped cells and without trailing empty cells."""
    reader = csv.reader(io.StringIO(f"{text}\n{_END_SENTINEL}"), delimiter=delimiter, skipinitialspace=True)
    rows = []
    line_number = 1
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(line_number, cells))
        line_number = reader.line_num + 1
    if rows[-1].cells == [_END_SENTINEL]:
        return Table(rows[:-1])
    return Table(rows, unclosed_quote_line=rows[-1].line_number)


def _parse_json_lines(text: str, path: Path) -> Table:
    keys: dict[str, None] = {}
    rows = []
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)  # Unlike orjson, it reads the NaN that `json.dumps` writes.
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise SpromptsError(
                f"{path}, line {line_number}: invalid JSON ({cause}); {_JSON_LINES_RULE}"
            ) from None
        if not isinstance(record, dict):
            raise SpromptsError(f"{path}, line {line_number}: {_JSON_LINES_RULE}")
        keys |= dict.fromkeys(record)
        rows.append(Row(line_number, [_format_json_value(record.get(key)) for key in keys]))
    return Table([Row(0, list(keys)), *rows] if keys else [])


def _format_json_value(value: object) -> str:
    if value is None:
        return ""
    return format_scalar(value).strip() if isinstance(value, str | int | float) else json.dumps(value)
