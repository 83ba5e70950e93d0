"""Prints results on stdout.

Names, paths and reasons are user input, so they are never interpreted as markup or terminal escape sequences.
"""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import typer

from sprompts.core.printable import escape_unprintable
from sprompts.errors import SpromptsError

type JsonObject = Mapping[str, Any]


def print_line(line: str = "") -> None:
    print(escape_unprintable(line), flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_result(value: object, message: str, *, as_json: bool) -> None:
    """Print `value` as JSON if `as_json` is true, otherwise `message`."""
    if as_json:
        print_json(value)
    else:
        print_line(message)


def print_records(
    records: Sequence[JsonObject], columns: Sequence[str], *, empty_message: str, as_json: bool = False
) -> None:
    """Print `records` as JSON, or as a table of the keys in `columns`, or `empty_message` if it is empty."""
    if records and not as_json:
        print_table(columns, ([record[column] for column in columns] for record in records))
    else:
        print_result(records, empty_message, as_json=as_json)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print aligned columns. A row is never wrapped or truncated, so that `grep` can match it."""
    from rich.cells import cell_len

    text_rows = [[escape_unprintable(format_cell(value)) for value in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*text_rows, strict=True)]
    for index, row in enumerate(text_rows):
        padded_cells = (
            text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)
        )
        typer.secho(indent + "  ".join(padded_cells).rstrip(), bold=index == 0)


def print_fields(record: JsonObject, indent: str = "") -> None:
    """Print one `name: value` line per key. Nested objects are indented, and lists of objects are tables."""
    for name, value in record.items():
        if isinstance(value, Mapping):
            print_line(f"{indent}{name}:")
            print_fields(value, indent + "  ")
        elif isinstance(value, list) and value and isinstance(value[0], Mapping):
            print_line(f"{indent}{name}:")
            print_table(list(value[0]), (list(row.values()) for row in value), indent + "  ")
        else:
            print_line(f"{indent}{name}: {format_cell(value)}")


def format_cell(value: object) -> str:
    """Return `value` as display text. None and empty lists are shown as `-`."""
    if isinstance(value, list | tuple):
        return ", ".join(map(format_cell, value)) or "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value is None else str(value)


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def confirm_action(question: str, *, assume_yes: bool) -> None:
    """Prompt with `question`, and raise `SpromptsError` unless the user confirms.

    There is no prompt if `assume_yes` is true or stdin is not a terminal.
    """
    if assume_yes or not sys.stdin.isatty():
        return
    print(f"{escape_unprintable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SpromptsError("Nothing was changed.")
