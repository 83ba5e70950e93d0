"""Escaping of user-supplied text for display in a terminal or on a web page."""

import re

# Control characters, line separators, text direction overrides, and the surrogates that represent
# non-UTF-8 bytes in a file name.
_UNSAFE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_unprintable(text: str) -> str:
    """Replace each character that is unsafe to display with its backslash escape sequence."""
    return _UNSAFE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)
