"""Parses the `uri` field of a message, and matches it against prefixes. No file or network is accessed."""

import posixpath
import re
from typing import NamedTuple, Self
from urllib.parse import unquote

from sprompts.errors import InvalidUriError

MAX_URI_LENGTH = 4096
MAX_KEY_BYTES = 1024
"""S3's limit on the length of an object key."""

_URI_PATTERN = re.compile(
    r"(?:file:(?://(?:localhost)?)?|s3://(?P<bucket>[\w.-]{1,255}))(?P<path>/(?!/).*)?",
    re.IGNORECASE | re.ASCII,
)
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f]")


class ParsedUri(NamedTuple):
    """A normalized local path or S3 object key."""

    bucket: str | None
    """None for a local path."""
    parts: tuple[str, ...]
    """The path segments. None of them is empty, `.` or `..`."""

    @property
    def path(self) -> str:
        """The object key, or the absolute local path."""
        relative_path = "/".join(self.parts)
        return relative_path if self.bucket else f"/{relative_path}"

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.path}" if self.bucket else self.path

    def contains(self, other: Self) -> bool:
        """Return whether this URI is a prefix of `other`, comparing whole path segments.

        >>> prefix = parse_uri("/in")
        >>> [prefix.contains(parse_uri(uri)) for uri in ("/in/a", "/inner/a", "file:///in/%2e%2e/a")]
        [True, False, False]
        """
        return self.bucket == other.bucket and other.parts[: len(self.parts)] == self.parts


def parse_uri(uri: str) -> ParsedUri:
    """Parse an absolute path, a `file:` URI or an `s3://` URI.

    Raises:
        InvalidUriError: `uri` is malformed. The message omits it, since it may contain credentials.
    """
    if len(uri) > MAX_URI_LENGTH:
        raise InvalidUriError(f"the uri has {len(uri):,} characters; the limit is {MAX_URI_LENGTH:,}")
    bucket, path = (None, uri) if uri.startswith("/") else _split_bucket_and_path(uri)
    if _CONTROL_CHARACTER_PATTERN.search(path):
        raise InvalidUriError("the uri contains a control character")
    # In S3, `a//b` and `a/b` are different objects, so normalizing such a key could read the wrong one.
    if bucket and ("//" in path or len(path[1:].encode(errors="replace")) > MAX_KEY_BYTES):
        raise InvalidUriError(f"the uri's key has an empty segment, or over {MAX_KEY_BYTES:,} bytes")
    return ParsedUri(bucket, parse_local_path(path).parts)


def parse_local_path(path: str) -> ParsedUri:
    """Normalize an absolute path lexically, without percent-decoding it or resolving symbolic links."""
    return ParsedUri(None, tuple(part for part in posixpath.normpath(path).split("/") if part))


def _split_bucket_and_path(uri: str) -> tuple[str | None, str]:
    match = _URI_PATTERN.fullmatch(uri)
    if not match or not (match["bucket"] or match["path"]):
        raise InvalidUriError("a uri is written file:///directory/file, /directory/file or s3://bucket/key")
    if "?" in uri or "#" in uri:
        raise InvalidUriError(
            "a uri cannot have a query or a fragment; in a name, write ? as %3F and # as %23"
        )
    # A local file name may be any bytes, but an S3 key must be UTF-8.
    error_handler = "strict" if match["bucket"] else "surrogateescape"
    try:
        return match["bucket"], unquote(match["path"] or "/", errors=error_handler)
    except UnicodeDecodeError:
        raise InvalidUriError("the uri's key is not UTF-8") from None
