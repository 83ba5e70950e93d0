"""Reads S3 objects under the allowed prefixes. The standard AWS settings give credentials and endpoint."""

from collections.abc import Sequence
from typing import Any

from sprompts.daemon.uris.local_store import OUTSIDE_PREFIXES_MESSAGE
from sprompts.data import images
from sprompts.errors import InvalidUriError, SpromptsError
from sprompts.protocol.uri import ParsedUri

_READ_CHUNK_BYTES = 2**20

# The S3 error codes with which a working store rejects one object. Every other failure, including invalid
# credentials, is treated as transient.
_PERMANENT_ERROR_REASONS = {
    "NoSuchKey": "there is no such object",
    "NoSuchBucket": "there is no such bucket",
    "AccessDenied": "access is denied, or there is no such object",
    "InvalidObjectState": "the object is archived",
}


class S3Store:
    """Reads objects under `prefixes`. It imports s3fs only if there is a prefix."""

    def __init__(self, prefixes: Sequence[ParsedUri]) -> None:
        self._prefixes = prefixes
        self._file_system = _create_file_system() if prefixes else None

    def read_bytes(self, uri: ParsedUri, timeout_seconds: float) -> bytes:
        """Return the content of the object at `uri`.

        Raises:
            InvalidUriError: The failure is permanent.
            InvalidImageError: The object exceeds the size limit for images.
            OSError: A retry may succeed. This includes TimeoutError.
        """
        if self._file_system is None or not any(prefix.contains(uri) for prefix in self._prefixes):
            raise InvalidUriError(OUTSIDE_PREFIXES_MESSAGE)
        if not uri.parts:
            raise InvalidUriError("the uri names a bucket, not an object")
        from fsspec.asyn import sync

        try:
            return sync(
                self._file_system.loop, _download_object, self._file_system, uri, timeout=timeout_seconds
            )
        except SpromptsError, MemoryError, TimeoutError:
            raise
        except Exception as error:  # The S3 client's exceptions have no common base class.
            response = getattr(error.__cause__, "response", None)
            error_code = response["Error"].get("Code") if isinstance(response, dict) else None
            if error_code in _PERMANENT_ERROR_REASONS:
                reason = _PERMANENT_ERROR_REASONS[error_code]
                raise InvalidUriError(f"the uri cannot be read: {reason}") from None
            # Producers can read this error. The original text is dropped, since it may contain the
            # endpoint's address or an access key id.
            raise OSError(error_code or type(error).__name__) from None


def _create_file_system() -> Any:
    try:
        from s3fs import S3FileSystem
    except ImportError:
        raise SpromptsError("An s3:// prefix in uri_prefixes needs `pip install 'sprompts[s3]'`.") from None
    # UriFetcher decides when to retry, so botocore and s3fs make one attempt each.
    file_system = S3FileSystem(config_kwargs={"retries": {"total_max_attempts": 1}})
    file_system.retries = 1
    return file_system


async def _download_object(file_system: Any, uri: ParsedUri) -> bytes:
    # The object is requested by bucket and key, since fsspec interprets `*`, `::` and `?versionId=` in paths.
    response = await file_system._call_s3("get_object", Bucket=uri.bucket, Key=uri.path)
    content = bytearray()
    try:
        images.check_byte_count(response.get("ContentLength", 0))
        while chunk := await response["Body"].read(_READ_CHUNK_BYTES):
            content += chunk
            images.check_byte_count(len(content))
    finally:
        response["Body"].close()
    return bytes(content)
