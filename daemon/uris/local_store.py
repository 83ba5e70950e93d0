"""Reads local files under the allowed prefixes. It uses system calls, since fsspec follows any symlink."""

import errno
import os
import stat
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from sprompts.data import images
from sprompts.errors import InvalidUriError
from sprompts.protocol.uri import ParsedUri, parse_local_path

OUTSIDE_PREFIXES_MESSAGE = "the uri is not under any of the daemon's uri_prefixes"

# A read from an unresponsive network mount cannot be interrupted. Each read therefore runs on its own daemon
# thread, which is abandoned on timeout, and this semaphore limits the number of such threads.
_READ_THREAD_SLOTS = threading.BoundedSemaphore(64)
_PERMANENT_ERRNOS = {errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO}
_DIRECTORY_OPEN_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE_OPEN_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class LocalStore:
    """Reads regular files whose real paths are under one of `prefixes`."""

    def __init__(self, prefixes: Sequence[ParsedUri]) -> None:
        self._prefixes = prefixes

    def read_bytes(self, uri: ParsedUri, timeout_seconds: float) -> bytes:
        """Return the content of the file at `uri`.

        Raises:
            InvalidUriError: The failure is permanent.
            InvalidImageError: The file exceeds the size limit for images.
            OSError: A retry may succeed. This includes TimeoutError.
        """
        if not _READ_THREAD_SLOTS.acquire(timeout=timeout_seconds):
            raise TimeoutError
        future: Future[bytes] = Future()

        def read_into_future() -> None:
            try:
                future.set_result(self._read_allowed_file(uri))
            except Exception as error:
                future.set_exception(error)
            finally:
                _READ_THREAD_SLOTS.release()

        threading.Thread(target=read_into_future, name="uri", daemon=True).start()
        return future.result(timeout_seconds)

    def _read_allowed_file(self, uri: ParsedUri) -> bytes:
        # A prefix may itself be a symlink. A URI may then use either the prefix or its real path.
        real_prefixes = {prefix: _resolve_symlinks(prefix) for prefix in self._prefixes}
        matching_prefixes = [
            real_prefix
            for prefix, real_prefix in real_prefixes.items()
            if prefix.contains(uri) or real_prefix.contains(uri)
        ]
        # The URI's text is checked before its symlinks are resolved, so that the result reveals nothing
        # about the files outside the prefixes.
        if not matching_prefixes:
            raise InvalidUriError(OUTSIDE_PREFIXES_MESSAGE)
        real_uri = _resolve_symlinks(uri)
        if not any(real_prefix.contains(real_uri) for real_prefix in real_prefixes.values()):
            raise InvalidUriError(OUTSIDE_PREFIXES_MESSAGE)
        try:
            return _read_regular_file(real_uri)
        except OSError as error:
            if error.errno not in _PERMANENT_ERRNOS:
                raise
            # A missing prefix is probably an unmounted file system, which is an outage.
            if not any(os.path.exists(prefix.path) for prefix in matching_prefixes):
                raise OSError(errno.ENODEV, f"the directory {matching_prefixes[0]} does not exist") from None
            raise InvalidUriError(f"the uri's file cannot be read: {error.strerror}") from None


def _resolve_symlinks(uri: ParsedUri) -> ParsedUri:
    return parse_local_path(os.path.realpath(uri.path))


def _read_regular_file(real_uri: ParsedUri) -> bytes:
    """Read `real_uri` without following symlinks, so that one created after the prefix check is an error."""
    directory_descriptor = os.open("/", os.O_RDONLY)
    try:
        for directory_name in real_uri.parts[:-1]:
            parent_descriptor = directory_descriptor
            directory_descriptor = os.open(directory_name, _DIRECTORY_OPEN_FLAGS, dir_fd=parent_descriptor)
            os.close(parent_descriptor)
        file_name = real_uri.parts[-1] if real_uri.parts else "."
        # Checked before opening too, since opening a device file can have side effects.
        _check_file_status(os.stat(file_name, dir_fd=directory_descriptor, follow_symlinks=False))
        file_descriptor = os.open(file_name, _FILE_OPEN_FLAGS, dir_fd=directory_descriptor)
    finally:
        os.close(directory_descriptor)
    with open(file_descriptor, "rb") as file:
        file_status = os.fstat(file_descriptor)
        _check_file_status(file_status)
        content = file.read(file_status.st_size + 1)
    if len(content) != file_status.st_size:
        raise OSError(errno.EAGAIN, "the file is still being written")
    return content


def _check_file_status(file_status: os.stat_result) -> None:
    """Raise unless `file_status` describes a regular file within the size limit for images."""
    if not stat.S_ISREG(file_status.st_mode):
        raise InvalidUriError("the uri names something other than a regular file")
    images.check_byte_count(file_status.st_size)
