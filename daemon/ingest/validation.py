"""Parses training records, fetches the images that they reference, and checks that each image decodes."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from sprompts.daemon.kafka.records import Record
from sprompts.daemon.uris.fetcher import UriFetcher
from sprompts.data.decode_pool import DecodePool
from sprompts.data.images import validate_image
from sprompts.errors import InvalidImageError, InvalidMessageError, InvalidUriError
from sprompts.protocol.training import InvalidSample, TrainingMessage, TrainingSample, parse_training_message

MAX_CHUNK_RECORDS = 1000
# The size of a poll is bounded, but the size of the images that its URIs reference is not.
MAX_CHUNK_BYTES = 64 << 20
MAX_CHUNK_SECONDS = 2
# Fetching from a remote store is I/O-bound, so this does not depend on the number of cores.
FETCH_THREAD_COUNT = 8


class ValidatedRecord(NamedTuple):
    record: Record
    message: TrainingMessage | None
    """None if the record cannot be attributed to a batch."""
    error: str | None
    """The reason for the record's dead letter, or None if the record is valid."""
    unreadable_label: str | None = None
    """The label of a sample whose URI could not be read."""


def validate_in_chunks(
    records: Sequence[Record], uri_fetcher: UriFetcher, executor: Executor | None = None
) -> Iterator[list[ValidatedRecord]]:
    """Validate `records`, and iterate over them in order, in chunks that each suit one SQL transaction.

    `executor` starts at once on the images that the records contain. URIs are fetched during the iteration.

    Raises:
        StoreUnavailableError: From the iterator, if an object store is down. The records not yet yielded
            must be read again.
    """
    parsed_records = executor.map(_parse_record, records) if executor else map(_parse_record, records)
    return _split_into_chunks(_fetch_images(parsed_records, uri_fetcher))


def _split_into_chunks(validated_records: Iterable[ValidatedRecord]) -> Iterator[list[ValidatedRecord]]:
    chunk: list[ValidatedRecord] = []
    byte_count = 0
    start_time = time.monotonic()
    for validated in validated_records:
        chunk.append(validated)
        if isinstance(validated.message, TrainingSample):
            byte_count += len(validated.message.image)
        if (
            len(chunk) >= MAX_CHUNK_RECORDS
            or byte_count >= MAX_CHUNK_BYTES
            or time.monotonic() - start_time >= MAX_CHUNK_SECONDS
        ):
            yield chunk
            chunk = []
            byte_count = 0
            start_time = time.monotonic()
    if chunk:
        yield chunk


def _parse_record(record: Record) -> ValidatedRecord:
    """Parse `record`, and validate its image unless that is behind a URI."""
    try:
        message = parse_training_message(record.value, record.headers)
    except InvalidMessageError as error:
        return ValidatedRecord(record, None, str(error))
    if isinstance(message, TrainingSample) and message.uri is None:
        return _validate_sample(record, message)
    return ValidatedRecord(record, message, message.reason if isinstance(message, InvalidSample) else None)


def _fetch_images(
    parsed_records: Iterable[ValidatedRecord], uri_fetcher: UriFetcher
) -> Iterator[ValidatedRecord]:
    fetch_image = partial(_fetch_image, uri_fetcher)
    if uri_fetcher.has_remote_prefix:
        with DecodePool(FETCH_THREAD_COUNT, name="fetch") as pool:
            yield from pool.map_bounded(fetch_image, parsed_records)
    else:
        yield from map(fetch_image, parsed_records)


def _fetch_image(uri_fetcher: UriFetcher, parsed: ValidatedRecord) -> ValidatedRecord:
    sample = parsed.message
    if not isinstance(sample, TrainingSample) or sample.uri is None:
        return parsed
    try:
        image = uri_fetcher.fetch(sample.uri)
    except (InvalidImageError, InvalidUriError) as error:
        return _refuse_sample(parsed.record, sample, error)
    return _validate_sample(parsed.record, replace(sample, image=image, uri=None))


def _validate_sample(record: Record, sample: TrainingSample) -> ValidatedRecord:
    try:
        validate_image(sample.image)  # One undecodable image would otherwise fail its whole batch.
    except InvalidImageError as error:
        return _refuse_sample(record, sample, error)
    return ValidatedRecord(record, sample, None)


def _refuse_sample(
    record: Record, sample: TrainingSample, error: InvalidImageError | InvalidUriError
) -> ValidatedRecord:
    refused_sample = InvalidSample(sample.domain, str(error), sample.id, sample.batch)
    unreadable_label = sample.label if isinstance(error, InvalidUriError) else None
    return ValidatedRecord(record, refused_sample, str(error), unreadable_label)
