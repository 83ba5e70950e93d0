"""Builds the image payload of a message: the image's bytes, checked against the size limits, or its URI."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from sprompts.data.images import MAX_BYTES
from sprompts.data.labeled_files import read_image_file
from sprompts.errors import InvalidImageError, InvalidUriError, SpromptsError
from sprompts.protocol.uri import parse_local_path, parse_uri


def check_image_size(image: bytes, topic: str, max_value_bytes: int) -> None:
    """Raise `InvalidImageError` if `image` exceeds `max_value_bytes`, the limit on `topic`."""
    if len(image) > max_value_bytes:
        raise InvalidImageError(
            f"the image has {len(image):,} bytes, and the limit on {topic} is {max_value_bytes:,}"
        )


def check_file_size(path: Path, byte_count: int, topic: str, max_value_bytes: int) -> None:
    """Raise `SpromptsError` if `byte_count` exceeds the limit for any image, or the limit on `topic`."""
    if byte_count > MAX_BYTES:
        raise SpromptsError(f"{path} exceeds the limit of {MAX_BYTES >> 20} MiB for any image; reduce it.")
    if byte_count > max_value_bytes:
        raise SpromptsError(
            f"{path} has {byte_count:,} bytes, and the limit for an image on {topic} is {max_value_bytes:,}; "
            "pass --uris and list its directory in the daemon's uri_prefixes, "
            "or raise the topic's max.message.bytes."
        )


def read_file_payload(path: Path, topic: str, max_value_bytes: int) -> bytes:
    """Return the bytes of the file at `path`. Raises `SpromptsError` if it is unreadable or too large."""
    with translate_read_errors(path):
        image = read_image_file(path)
    check_file_size(path, len(image), topic, max_value_bytes)
    return image


def build_file_uri(path: Path | str) -> str:
    """Return the URI of the file's resolved path. Text that is already a URI is returned unchanged."""
    if isinstance(path, str) and path.lower().startswith(("s3://", "file:/")):
        return path
    with translate_read_errors(Path(path)):
        return Path(path).resolve(strict=True).as_uri()


def build_mirror_uri(path: Path, source_directory: Path, base_uri: str) -> str:
    """Return the URI of `path` under `base_uri`, a mirror of `source_directory` that the daemon can read.

    >>> build_mirror_uri(Path("night/ok/a #1.png"), Path("night"), "s3://plant/2027/")
    's3://plant/2027/ok/a%20%231.png'
    """
    try:
        mirror = parse_uri(base_uri)
    except InvalidUriError as error:
        raise SpromptsError(f"--uri-base is invalid: {error}.") from None
    file = parse_local_path(str(path.absolute()))
    directory = parse_local_path(str(source_directory.absolute()))
    if not directory.contains(file):
        raise SpromptsError(f"{path} is outside {source_directory}, so it has no URI under --uri-base.")
    relative_parts = file.parts[len(directory.parts) :]
    uri_root = f"s3://{mirror.bucket}/" if mirror.bucket else "file:///"
    return uri_root + quote("/".join((*mirror.parts, *relative_parts)), errors="surrogateescape")


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `SpromptsError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise SpromptsError(f"Cannot read {path}: {error.strerror}.") from None
