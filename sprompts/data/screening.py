"""Filters invalid image files out of a local batch, as the daemon filters invalid messages out of one."""

import logging
from collections.abc import Callable, Sequence

from sprompts.core.progress import FractionCallback
from sprompts.data.decode_pool import DecodePool
from sprompts.data.labeled_files import LabeledFile, read_image_file
from sprompts.errors import InvalidImageError

logger = logging.getLogger(__name__)

MAX_FILES_PER_TASK = 32
MIN_TASKS_PER_THREAD = 8
"""Makes tasks smaller for a short list, so that a few large files are spread over all threads."""


def retry_without_invalid_files[Result](
    files: Sequence[LabeledFile], operation: Callable[[Sequence[LabeledFile]], Result]
) -> Result:
    """Return `operation(files)`. If that fails on an invalid file, run it again with only the valid files.

    The files are validated only after a failure, so a directory of valid images is decoded once.
    """
    try:
        return operation(files)
    except (InvalidImageError, OSError):
        valid_files = filter_valid_files(files)
        if len(valid_files) == len(files):
            raise
    return operation(valid_files)


def filter_valid_files(
    files: Sequence[LabeledFile], progress: FractionCallback | None = None
) -> list[LabeledFile]:
    """Return the files that can be decoded, and log a warning for each other file.

    Raises:
        InvalidImageError: `files` is not empty, and none of them is valid.
    """
    errors = check_files(files, progress)
    if files and all(errors):
        raise InvalidImageError(f"None of the {len(files):,} files is valid, first {errors[0]}")
    for error in filter(None, errors):
        logger.warning("Skipped %s", error)
    return [file for file, error in zip(files, errors, strict=True) if not error]


def check_files(files: Sequence[LabeledFile], progress: FractionCallback | None = None) -> list[str | None]:
    """Return for each file why it cannot be decoded, or None if it can."""
    errors: list[str | None] = []
    with DecodePool(name="screen") as pool:
        chunk_size = min(MAX_FILES_PER_TASK, 1 + len(files) // (MIN_TASKS_PER_THREAD * pool.thread_count))
        for error in pool.map(_check_file, files, chunk_size):
            errors.append(error)
            if progress and (len(errors) % chunk_size == 0 or len(errors) == len(files)):
                progress(len(errors) / len(files))
    return errors


def _check_file(file: LabeledFile) -> str | None:
    """Return why `file` cannot be decoded, or None if it can."""
    from sprompts.data.images import validate_image  # Importing this module must not import Pillow.

    try:
        validate_image(read_image_file(file.path))
    except InvalidImageError as error:
        return f"{file.path}: {error}"
    except OSError as error:
        return f"{file.path}: the file cannot be read: {error.strerror}"
    return None
