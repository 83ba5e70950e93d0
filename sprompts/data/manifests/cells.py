"""Reads a name from a manifest's cell, and rejects what tools write where there is no single name."""

import ast
import json
import re
import warnings
from typing import Any

from sprompts.core.names import convert_to_name
from sprompts.errors import InvalidNameError, SpromptsError

# As R, pandas, SQL databases, Python and JavaScript write them. In another letter case, each is a name.
_MISSING_VALUES = {
    *("NA", "N/A", "n/a", "<NA>", "#NA", "NaN", "nan", "-NaN", "-nan", "NaT"),
    *("NULL", "null", "\\N", "None", "undefined"),
}
# Such as #SPILL!, #NAME?, #DIV/0! and #N/A, their translations, and LibreOffice's Err:502.
_SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[^\Wa-z]{2,}(/0)?[!?]|#(\w/\w|NV|GETTING_DATA|##+)|Err:\d{3}")
_FORMULA = re.compile(r"=[A-Z][A-Z.]+\(.*\)")


def parse_name_cell(cell: str) -> str:
    """Return the normalized name in `cell`, or "" if it has none. A list of one name is that name.

    >>> parse_name_cell("dog"), parse_name_cell("['dog']"), parse_name_cell("[unknown]")
    ('dog', 'dog', '[unknown]')

    Raises:
        SpromptsError: `cell` is a missing value, a spreadsheet's error or structured data. The message
            continues a sentence such as "the label is".
    """
    value = _parse_literal(cell)
    if isinstance(value, dict) and value.keys() == {"choices"}:  # Label Studio's form.
        value = value["choices"]
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if value is None or value == "":
        return ""
    if isinstance(value, list | dict):
        raise SpromptsError(f"{cell[:60]!r}, a list or an object instead of one name")
    name = convert_to_name(value)
    if name in _MISSING_VALUES:
        other_spelling = name.lower() if name.istitle() and name.isalpha() else name.capitalize()
        raise SpromptsError(
            f"{name!r}, which marks a missing value; remove the row or, if it is a name, "
            f"write it in another letter case, such as {other_spelling!r}"
        )
    if _SPREADSHEET_ERROR.fullmatch(name):
        raise SpromptsError(f"{name}, a spreadsheet's error")
    if _FORMULA.fullmatch(name):
        raise SpromptsError(f"{name[:60]}, a formula instead of its value")
    return name


def parse_group_cell(cell: str) -> str:
    """Return the normalized name in `cell`, or "" if it has no single name, since a group is optional.

    >>> parse_group_cell("7"), parse_group_cell("NA"), parse_group_cell("['a', 'b']")
    ('7', '', '')

    Raises:
        InvalidNameError: The name is too long, or contains an unprintable character.
    """
    try:
        return parse_name_cell(cell)
    except InvalidNameError:
        raise
    except SpromptsError:
        return ""


def _parse_literal(cell: str) -> Any:
    """Return the list or the object that `cell` has in JSON's or Python's syntax, or else `cell`."""
    if not cell.startswith(("[", "{")):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # An invalid escape is a SyntaxWarning.
                value = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return list(value) if isinstance(value, set | tuple) else value
    return cell
