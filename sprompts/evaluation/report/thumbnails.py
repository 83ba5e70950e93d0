"""Creates the thumbnails that the report embeds for its galleries."""

import base64
import io
from collections.abc import Collection
from pathlib import Path

from sprompts.data.decode_pool import DecodePool
from sprompts.data.images import decode_image
from sprompts.data.labeled_files import read_image_file
from sprompts.errors import InvalidImageError

THUMBNAIL_SIZE = 144
"""The maximum width and height, in pixels."""
THREAD_COUNT = 4
"""Limits memory use, since each thread may hold a full-size decoded photograph."""


def create_thumbnails(paths: Collection[str]) -> dict[str, str | None]:
    """Return a JPEG data URI for each of `paths`, or None if the file is missing or invalid."""
    with DecodePool(THREAD_COUNT) as pool:
        return dict(zip(paths, pool.map(_create_thumbnail, list(paths)), strict=True))


def _create_thumbnail(path: str) -> str | None:
    try:
        image = decode_image(read_image_file(Path(path)), THUMBNAIL_SIZE)
    except (OSError, InvalidImageError):
        return None
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.info.clear()  # Pillow would copy the file's comment into the report, which users share.
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
