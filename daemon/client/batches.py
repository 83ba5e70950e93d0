"""Publishes a training batch and its marker.

All images are validated before the first is sent, because a partly sent batch never completes.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sprompts.core.names import normalize_name
from sprompts.core.progress import ProgressCallback
from sprompts.daemon.client import payloads
from sprompts.daemon.client.connection import ClientConnection
from sprompts.data.images import validate_image
from sprompts.data.labeled_files import LabeledFile
from sprompts.data.screening import filter_valid_files
from sprompts.data.sources import SourceSamples, build_indexed_error
from sprompts.errors import InvalidImageError, SpromptsError
from sprompts.protocol.fields import Headers, encode_headers
from sprompts.protocol.training import Marker, serialize_marker

_PLACEHOLDER_BATCH_NAME = "x" * 32
"""Used in size checks until the content-derived name is known, so it must be at least as long as that."""


class SentBatch(NamedTuple):
    """A batch that the broker has acknowledged."""

    domain: str
    batch: str
    """The batch's name."""
    samples: int
    """The number of distinct samples sent."""
    topic: str
    skipped: int
    """The number of invalid files that were not sent."""

    def to_json(self) -> dict[str, Any]:
        return {
            "domain": self.domain,
            "batch": self.batch,
            "samples": self.samples,
            "topic": self.topic,
            "skipped": self.skipped,
        }


def publish_file_batch(
    connection: ClientConnection,
    files: Sequence[LabeledFile],
    domain: str,
    *,
    fresh: bool = False,
    normal: str | None = None,
    batch: str | None = None,
    build_uri: Callable[[Path], str] | None = None,
    progress: ProgressCallback = lambda stage, fraction: None,
) -> SentBatch:
    """Publish `files` as one named batch, then its marker. Invalid files are skipped with a warning.

    Args:
        fresh: Train the session without inheriting from the domain's active session.
        normal: The normal class, as a normalized name.
        batch: The batch's name. Default: `compute_batch_name` of the valid files.
        build_uri: Maps a file to the URI that is sent instead of its bytes.
    """
    domain = normalize_name(domain)
    topic = connection.topics.train
    max_value_bytes = connection.get_max_value_bytes(topic)
    if not build_uri:
        _check_file_sizes(connection, files, domain, batch or _PLACEHOLDER_BATCH_NAME)
    valid_files = filter_valid_files(files, partial(progress, "Checking"))
    uris = [build_uri(file.path) if build_uri else None for file in valid_files]
    batch = normalize_name(batch) if batch else compute_batch_name(valid_files)
    for sent_count, (file, uri) in enumerate(zip(valid_files, uris, strict=True), 1):
        value = b"" if uri else payloads.read_file_payload(file.path, topic, max_value_bytes)
        headers = _encode_file_headers(file, domain, batch, uri)
        connection.publisher.send(topic, value, _encode_file_key(file), headers)
        progress("Sending", sent_count / len(valid_files))
    sample_count = len({_encode_file_key(file) for file in valid_files})
    publish_marker(
        connection, Marker(domain=domain, count=sample_count, batch=batch, fresh=fresh, normal=normal)
    )
    return SentBatch(
        domain=domain, batch=batch, samples=sample_count, topic=topic, skipped=len(files) - len(valid_files)
    )


def publish_sample_batch(
    connection: ClientConnection,
    samples: SourceSamples,
    domain: str,
    *,
    fresh: bool = False,
    normal: str | None = None,
    batch: str | None = None,
) -> SentBatch:
    """Publish `samples` as one named batch, then its marker. Each sample's id is its index.

    `batch` defaults to a hash of the images and labels. An invalid image raises `InvalidImageError`.
    """
    if not samples:
        raise SpromptsError("There are no images to send.")
    topic = connection.topics.train

    def encode_sample_headers(index: int, batch_name: str) -> Headers:
        return encode_headers(
            domain=domain,
            label=samples.labels[index],
            group=samples.groups[index],
            id=str(index),
            batch=batch_name,
        )

    digest = hashlib.sha256()
    for index in range(len(samples)):
        try:
            image, label, _ = samples[index]
            validate_image(image)
            headers = encode_sample_headers(index, batch or _PLACEHOLDER_BATCH_NAME)
            payloads.check_image_size(image, topic, connection.get_max_value_bytes(topic, headers=headers))
        except InvalidImageError as error:
            raise build_indexed_error(index, error) from None
        digest.update(ascii(label).encode() + hashlib.sha256(image).digest())
    batch = batch or _format_batch_name(digest.hexdigest())
    for index, sample in enumerate(samples):
        connection.publisher.send(topic, sample.image, headers=encode_sample_headers(index, batch))
    publish_marker(
        connection, Marker(domain=domain, count=len(samples), batch=batch, fresh=fresh, normal=normal)
    )
    return SentBatch(domain=domain, batch=batch, samples=len(samples), topic=topic, skipped=0)


def publish_marker(connection: ClientConnection, marker: Marker) -> None:
    """Wait until all earlier messages are acknowledged, then publish `marker` and wait for it too."""
    connection.ensure_topic(connection.topics.train)
    connection.publisher.wait_for_acks()
    connection.publisher.send(connection.topics.train, serialize_marker(marker))
    connection.publisher.wait_for_acks()


def compute_batch_name(files: Sequence[LabeledFile]) -> str:
    """Return a name derived from the ids, labels and contents of `files`, independent of their order.

    Sending the same files again therefore completes an interrupted batch instead of opening another.
    """
    digest = hashlib.sha256()
    for file in sorted(files, key=lambda file: file.id):
        with payloads.translate_read_errors(file.path), file.path.open("rb") as stream:
            content_digest = hashlib.file_digest(stream, "sha256").digest()
        digest.update(ascii((file.id, file.label)).encode() + content_digest)
    return _format_batch_name(digest.hexdigest())


def _format_batch_name(hex_digest: str) -> str:
    return f"send-{hex_digest[:16]}"


def _check_file_sizes(
    connection: ClientConnection, files: Sequence[LabeledFile], domain: str, batch: str
) -> None:
    """Raise `SpromptsError` if the message of any file would exceed the training topic's size limit."""
    topic = connection.topics.train
    for file in files:
        if file.path.is_file():
            headers = _encode_file_headers(file, domain, batch)
            max_value_bytes = connection.get_max_value_bytes(topic, _encode_file_key(file), headers)
            payloads.check_file_size(file.path, file.path.stat().st_size, topic, max_value_bytes)


def _encode_file_headers(file: LabeledFile, domain: str, batch: str, uri: str | None = None) -> Headers:
    return encode_headers(domain=domain, label=file.label, group=file.group, id=file.id, batch=batch, uri=uri)


def _encode_file_key(file: LabeledFile) -> bytes:
    return file.id.encode(errors="backslashreplace")
