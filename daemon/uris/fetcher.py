"""Fetches the image at a message's `uri`, and distinguishes an invalid URI from an unavailable store."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from sprompts.daemon.uris.local_store import LocalStore
from sprompts.daemon.uris.s3_store import S3Store
from sprompts.errors import InvalidUriError, SpromptsError, StoreUnavailableError
from sprompts.protocol.uri import ParsedUri, parse_uri

logger = logging.getLogger(__name__)

READ_TIMEOUT_SECONDS = 30.0
PROBE_TIMEOUT_SECONDS = 5.0
RETRY_DELAYS_SECONDS = (0.2, 1.0, 4.0, 0.0)
"""The delay after each failed attempt to read one file. Its length is the number of attempts."""
OUTAGE_TIMEOUT_SECONDS = 60.0
"""How long after the start of an outage `fetch_with_retry` keeps waiting for the store."""
OUTAGE_RETRY_SECONDS = 2.0
"""The minimum interval between attempts during an outage."""
_OUTAGE_BACKOFF_FACTOR = 4
"""After OUTAGE_TIMEOUT_SECONDS, the interval grows by this multiple of the failed attempt's duration."""


class _Outage(NamedTuple):
    """An outage of the store behind one prefix. Times are values of `time.monotonic`."""

    start_time: float
    next_attempt_time: float
    reason: str


class UriFetcher:
    """Reads the files and S3 objects under `prefixes`, and nothing else. It is thread-safe.

    Args:
        prefixes: The `uri_prefixes` setting. If it is empty, every URI is rejected.
    """

    def __init__(self, prefixes: Sequence[str] = ()) -> None:
        self.prefixes = [_parse_prefix(prefix) for prefix in prefixes]
        self.has_remote_prefix = any(prefix.bucket for prefix in self.prefixes)
        self._local_store = LocalStore([prefix for prefix in self.prefixes if not prefix.bucket])
        self._s3_store = S3Store([prefix for prefix in self.prefixes if prefix.bucket])
        self._outages_by_prefix: dict[ParsedUri | None, _Outage] = {}

    def fetch(self, uri: str) -> bytes:
        """Return the content at `uri`, retrying transient errors while the store itself is reachable.

        Raises:
            StoreUnavailableError: The store is unreachable, so the message should be retried later.
            InvalidUriError: `uri` is malformed, is outside `prefixes`, or names no readable file.
            InvalidImageError: The file exceeds the size limit for images.
        """
        if not self.prefixes:
            raise InvalidUriError("the daemon reads no uri because its uri_prefixes setting is empty")
        parsed_uri = parse_uri(uri)
        store = self._s3_store if parsed_uri.bucket else self._local_store
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                return store.read_bytes(parsed_uri, READ_TIMEOUT_SECONDS)
            except OSError as error:
                reason = _describe_os_error(error)
            # Only a failing store is an outage. One object that always fails must not block its topic.
            self._probe_store(store, parsed_uri)
            time.sleep(delay_seconds)
        raise InvalidUriError(
            f"reading the uri failed {len(RETRY_DELAYS_SECONDS)} times, "
            f"although its store is reachable: {reason}"
        )

    def fetch_with_retry(self, uri: str, stop_event: threading.Event) -> bytes:
        """Like `fetch`, but retry during an outage until OUTAGE_TIMEOUT_SECONDS or until `stop_event` is set.

        Once an outage has lasted OUTAGE_TIMEOUT_SECONDS, URIs under its prefix fail immediately, apart from
        an occasional attempt, so that they do not delay other requests.
        """
        prefix = self._find_prefix(parse_uri(uri)) if self.prefixes else None
        while True:
            outage = self._outages_by_prefix.get(prefix)
            attempt_time = time.monotonic()
            if (
                outage
                and outage.start_time + OUTAGE_TIMEOUT_SECONDS <= attempt_time < outage.next_attempt_time
            ):
                raise StoreUnavailableError(outage.reason)
            try:
                content = self.fetch(uri)
            except StoreUnavailableError as error:
                # If no request has tried the store for a long time, the recorded outage may have ended.
                if outage is None or attempt_time - outage.next_attempt_time > OUTAGE_TIMEOUT_SECONDS:
                    outage = _Outage(
                        start_time=attempt_time, next_attempt_time=attempt_time, reason=str(error)
                    )
                    logger.warning(
                        "%s Requests with a uri there wait up to %g s.", error, OUTAGE_TIMEOUT_SECONDS
                    )
                now = time.monotonic()
                # A store that hangs is tried less often, since each attempt delays the other requests.
                backoff_seconds = OUTAGE_RETRY_SECONDS + _OUTAGE_BACKOFF_FACTOR * (now - attempt_time)
                self._outages_by_prefix[prefix] = outage._replace(next_attempt_time=now + backoff_seconds)
                if now - outage.start_time >= OUTAGE_TIMEOUT_SECONDS or stop_event.wait(OUTAGE_RETRY_SECONDS):
                    raise
            else:
                self._outages_by_prefix.pop(prefix, None)
                return content

    def _find_prefix(self, uri: ParsedUri) -> ParsedUri | None:
        return next((prefix for prefix in self.prefixes if prefix.contains(uri)), None)

    def _probe_store(self, store: LocalStore | S3Store, uri: ParsedUri) -> None:
        """Raise StoreUnavailableError unless `store` can report that a nonexistent file is missing."""
        prefix = self._find_prefix(uri)
        directory_parts = prefix.parts if prefix else uri.parts[:-1]
        probe_uri = uri._replace(parts=(*directory_parts, f"probe-{time.time_ns()}"))
        try:
            store.read_bytes(probe_uri, PROBE_TIMEOUT_SECONDS)
        except InvalidUriError:
            return
        except OSError as error:
            location = prefix or "the directory of a uri"
            raise StoreUnavailableError(f"Cannot reach {location}: {_describe_os_error(error)}.") from None


def _parse_prefix(prefix: str) -> ParsedUri:
    try:
        return parse_uri(prefix)
    except InvalidUriError as error:
        raise SpromptsError(f"The setting uri_prefixes is not valid: {error}.") from None


def _describe_os_error(error: OSError) -> str:
    return "the read timed out" if isinstance(error, TimeoutError) else error.strerror or str(error)
