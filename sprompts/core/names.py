"""Validation, normalization and comparison of class, domain and batch names."""

import re
import unicodedata
from collections.abc import Iterable
from enum import Enum
from typing import Any

from sprompts.errors import InvalidNameError

MAX_NAME_LENGTH = 500
"""In characters. Enough for a class that is described in a sentence or two."""

# Control characters would reach terminals and logs, and lone surrogates cannot be encoded as UTF-8.
_UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# Pasted text often contains byte order marks and zero-width spaces, which `str.strip` keeps.
_DELETE_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\ufeff\u200b"))


def normalize_name(text: str) -> str:
    """Return the spelling of `text` that is displayed and stored: trimmed, and in Unicode NFC.

    >>> normalize_name("  Night shift ")
    'Night shift'

    Raises:
        InvalidNameError: The name is empty, is too long, or contains an unprintable character.
    """
    name = _trim_name(text)
    # Normalization takes quadratic time in a run of combining marks, and composes at most four
    # characters into one, so a longer name can be rejected without it.
    if len(name) <= 4 * MAX_NAME_LENGTH:
        name = unicodedata.normalize("NFC", name)
    if not name:
        raise InvalidNameError("a name cannot be empty")
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidNameError(
            f"the name {name[:30]!r}... has {len(name):,} characters; the limit is {MAX_NAME_LENGTH}"
        )
    if match := _UNPRINTABLE_PATTERN.search(name):
        raise InvalidNameError(
            f"the name {name[:60]!r} contains the unprintable character U+{ord(match[0]):04X}"
        )
    return name


def get_name_key(text: str) -> str:
    """Return a key that is equal for all spellings of a name: Unicode's canonical caseless form, trimmed.

    Compatibility forms keep different keys, because `m2` and `m²` may be two classes.

    >>> get_name_key(" STRASSE") == get_name_key("Straße")
    True
    """
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", _trim_name(text)).casefold())


def deduplicate_names(spellings: Iterable[str]) -> tuple[str, ...]:
    """Return the first spelling of each distinct name, normalized and in order of first occurrence."""
    names_by_key: dict[str, str] = {}
    for spelling in dict.fromkeys(spellings):
        names_by_key.setdefault(get_name_key(spelling), normalize_name(spelling))
    return tuple(names_by_key.values())


def format_scalar(value: str | int | float) -> str:
    """Convert a name or an id to text. 3 and 3.0 are the same JSON number, so they give the same text.

    >>> format_scalar(3.0), format_scalar(2.5), format_scalar("007")
    ('3', '2.5', '007')
    """
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def unwrap_scalar(value: Any) -> Any:
    """Return the Python value of an enum member or of a NumPy or torch scalar, and any other `value` as is.

    >>> import numpy
    >>> unwrap_scalar(numpy.int64(3)), unwrap_scalar(Enum("Kind", {"DOG": "dog"}, type=str).DOG)
    (3, 'dog')
    """
    if isinstance(value, Enum):
        value = value.value
    return value.item() if getattr(value, "shape", None) == () else value


def convert_to_name(value: Any) -> str:
    """Convert text, a number, an enum member, or an array or tensor of one element to a normalized name.

    >>> import numpy
    >>> convert_to_name(numpy.float32(3)), convert_to_name(" ok")
    ('3', 'ok')

    Raises:
        InvalidNameError: `value` has another type, is NaN, or is not a valid name.
    """
    scalar = value.item() if getattr(value, "shape", None) == (1,) else unwrap_scalar(value)
    # pandas represents a missing value as NaN, which is not equal to itself.
    if not isinstance(scalar, str | int | float) or scalar != scalar:
        raise InvalidNameError(f"a name must be text or a number, not {str(scalar)[:60]}")
    return normalize_name(format_scalar(scalar))


def _trim_name(text: str) -> str:
    return text.translate(_DELETE_INVISIBLE_CHARACTERS).strip()
