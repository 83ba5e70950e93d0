"""Sends and classifies image files on a connection that lasts for one call, for the CLI and the demo."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from sprompts.core.names import convert_to_name
from sprompts.core.progress import ProgressCallback
from sprompts.daemon.client.batches import SentBatch, publish_file_batch
from sprompts.daemon.client.connection import ClientConnection
from sprompts.daemon.client.payloads import build_file_uri, read_file_payload
from sprompts.daemon.client.predictions import WaitReasonCallback, request_predictions
from sprompts.daemon.messages import Answer, Failure
from sprompts.daemon.settings import Settings
from sprompts.data.labeled_files import LabeledFile
from sprompts.protocol.fields import encode_headers


def send_files(
    settings: Settings,
    files: Sequence[LabeledFile],
    domain: str,
    *,
    fresh: bool = False,
    normal: str | None = None,
    batch: str | None = None,
    build_uri: Callable[[Path], str] | None = None,
    progress: ProgressCallback = lambda stage, fraction: None,
) -> SentBatch:
    """Connect, publish `files` as one batch, and disconnect. See `publish_file_batch` for the arguments."""
    with closing(ClientConnection(settings)) as connection, connection.translate_errors():
        return publish_file_batch(
            connection,
            files,
            domain,
            fresh=fresh,
            normal=normal,
            batch=batch,
            build_uri=build_uri,
            progress=progress,
        )


def classify_files(
    settings: Settings,
    paths: Sequence[Path | str],
    *,
    domain: str | None = None,
    timeout: float = 60,
    use_uris: bool = False,
    get_wait_reason: WaitReasonCallback | None = None,
) -> Iterator[Answer | Failure]:
    """Yield the daemon's response for each path, in order, with the path as its `id`.

    Args:
        domain: Skip routing and use this domain's session.
        timeout: The maximum number of seconds without a new response.
        use_uris: Send each file's URI instead of its bytes.
        get_wait_reason: Says why the daemon is not responding.
    """
    domain = None if domain is None else convert_to_name(domain)
    connection = ClientConnection(settings)
    topic = connection.topics.requests

    def publish_request(path: Path | str, correlation_id: str) -> None:
        uri = build_file_uri(path) if use_uris else None
        headers = encode_headers(id=correlation_id, domain=domain, uri=uri)
        max_value_bytes = connection.get_max_value_bytes(topic, headers=headers)
        value = b"" if use_uris else read_file_payload(Path(path), topic, max_value_bytes)
        connection.publisher.send(topic, value, headers=headers)

    with closing(connection), connection.translate_errors():
        responses = request_predictions(
            connection, paths, publish_request, timeout=timeout, get_wait_reason=get_wait_reason
        )
        for response, path in zip(responses, paths, strict=True):
            yield response.model_copy(update={"id": str(path)})
