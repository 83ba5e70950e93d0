"""The public Python client. It uses only the documented Kafka messages: no registry and no torch."""

import math
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, Self

import orjson

from sprompts.core.names import convert_to_name, format_scalar, unwrap_scalar
from sprompts.daemon.client.batches import SentBatch, publish_file_batch, publish_marker, publish_sample_batch
from sprompts.daemon.client.connection import ClientConnection
from sprompts.daemon.client.payloads import check_image_size
from sprompts.daemon.client.predictions import WaitReasonCallback, request_predictions
from sprompts.daemon.client.subscription import subscribe_to_topic
from sprompts.daemon.messages import Answer, Event, Failure, read_event, read_prediction
from sprompts.daemon.settings import Settings
from sprompts.daemon.settings_file import load_settings
from sprompts.data.labeled_files import list_labeled_files
from sprompts.data.sources import (
    PATH_TYPES,
    FilePath,
    ImageSource,
    Label,
    LabeledImages,
    SourceSamples,
    convert_to_group,
    is_single_image,
    read_image_source,
)
from sprompts.errors import InvalidMessageError, SpromptsError
from sprompts.protocol.fields import MAX_ID_LENGTH, Headers, MessageId, encode_headers
from sprompts.protocol.training import Marker, parse_training_message, serialize_marker


class Client:
    """Sends training images, prediction requests and feedback to a daemon through Kafka.

    It connects on first use, stays connected until `close`, and is not thread-safe. A method that sends
    returns after the broker has acknowledged its messages.

    Args:
        settings: The complete settings. Cannot be combined with `overrides`.
        get_wait_reason: Called while `ask` or `ask_many` receives no response. The sentence that it returns
            is logged, and appended to the timeout error.
        **overrides: Settings such as `brokers` and `topic_prefix`. The others are read from the environment
            and `sprompts.toml`.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        /,
        *,
        get_wait_reason: WaitReasonCallback | None = None,
        **overrides: Any,
    ) -> None:
        if settings and overrides:
            raise TypeError("Pass either a Settings object or settings as keyword arguments, not both.")
        self._connection = ClientConnection(settings or load_settings(**overrides))
        self._topics = self._connection.topics
        self._get_wait_reason = get_wait_reason

    def send(
        self,
        domain: Label,
        images: FilePath | LabeledImages,
        *,
        fresh: bool = False,
        batch: str | None = None,
        normal: Label | None = None,
    ) -> SentBatch:
        """Publish `images` as one training batch, followed by its marker.

        Args:
            images: A class directory, a CSV manifest, `(image, label)` pairs or `(image, label, group)`
                triples.
            fresh: Train the session without inheriting from the domain's active session.
            batch: The batch's name. Default: a hash of the images and labels.
            normal: The normal class, which may be the only one. Default: that of the active session.
        """
        marker = _build_marker(domain, count=None, batch=batch, fresh=fresh, normal=normal)
        with self._connection.translate_errors():
            if isinstance(images, PATH_TYPES):
                files = list_labeled_files(Path(images))
                return publish_file_batch(
                    self._connection,
                    files,
                    marker.domain,
                    fresh=marker.fresh,
                    normal=marker.normal,
                    batch=marker.batch,
                )
            samples = SourceSamples(images)
            return publish_sample_batch(
                self._connection,
                samples,
                marker.domain,
                fresh=marker.fresh,
                normal=marker.normal,
                batch=marker.batch,
            )

    def send_sample(
        self,
        domain: Label,
        image: ImageSource,
        label: Label,
        *,
        id: MessageId | None = None,
        batch: str | None = None,
        group: Label | None = None,
    ) -> None:
        """Add one labeled image to an open batch. A later sample with the same `id` replaces it.

        Samples with the same `group` stay on one side of every validation split.
        """
        headers = encode_headers(
            domain=convert_to_name(domain),
            label=convert_to_name(label),
            group=convert_to_group(group),
            batch=_convert_optional_name(batch),
            id=None if id is None else _format_id(id),
        )
        self._publish_and_wait(self._topics.train, image, headers)

    def complete(
        self,
        domain: Label,
        *,
        count: int | None = None,
        batch: str | None = None,
        fresh: bool = False,
        normal: Label | None = None,
    ) -> None:
        """Publish a batch's marker. With `count`, the daemon first waits for that many distinct samples."""
        marker = _build_marker(domain, count=count, batch=batch, fresh=fresh, normal=normal)
        with self._connection.translate_errors():
            publish_marker(self._connection, marker)

    def request(self, image: ImageSource, id: MessageId, *, domain: Label | None = None) -> None:
        """Request a prediction without waiting for it. `predictions` yields the response with this `id`."""
        headers = encode_headers(id=_format_id(id), domain=_convert_optional_name(domain))
        self._publish_and_wait(self._topics.requests, image, headers)

    def ask(
        self,
        image: ImageSource,
        *,
        id: MessageId | None = None,
        domain: Label | None = None,
        timeout: float = 60,
    ) -> Answer:
        """Return the prediction for `image`. `id` defaults to a unique id; `domain` skips routing.

        Raises:
            SpromptsError: The request failed, or no response arrived within `timeout` seconds.
        """
        request_id = None if id is None else _format_id(id)
        [response] = self._request_predictions([(image, request_id)], domain, timeout)
        if isinstance(response, Failure):
            raise SpromptsError(response.error)
        return response

    def ask_many(
        self, images: Iterable[ImageSource], *, domain: Label | None = None, timeout: float = 60
    ) -> list[Answer | Failure]:
        """Return an `Answer` or a `Failure` for each image, in order.

        Raises:
            SpromptsError: No new response arrived within `timeout` seconds.
        """
        if is_single_image(images):
            raise TypeError("`ask_many` takes a list of images; use `ask` for a single image.")
        return self._request_predictions(((image, None) for image in images), domain, timeout)

    def feedback(self, id: MessageId, label: Label) -> None:
        """Publish the true `label` of the request `id`. It updates live metrics and is never trained on."""
        request_id = _format_id(id)
        value = orjson.dumps({"id": request_id, "label": convert_to_name(label)})
        self._publish_and_wait(self._topics.feedback, value, key=request_id.encode())

    def predictions(
        self, *, from_start: bool = False, timeout: float | None = None
    ) -> Generator[Answer | Failure]:
        """Iterate over the responses to all clients, until none arrives for `timeout` seconds.

        It starts at this call, or at the oldest retained message if `from_start` is true.
        """
        return subscribe_to_topic(
            self._connection,
            self._topics.predictions,
            read_prediction,
            from_start=from_start,
            timeout=timeout,
        )

    def events(self, *, from_start: bool = False, timeout: float | None = None) -> Generator[Event]:
        """Iterate over the daemon's events, until none arrives for `timeout` seconds.

        It starts at this call, or at the oldest retained message if `from_start` is true.
        """
        return subscribe_to_topic(
            self._connection, self._topics.events, read_event, from_start=from_start, timeout=timeout
        )

    def close(self) -> None:
        """Close the Kafka connections."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request_predictions(
        self, requests: Iterable[tuple[ImageSource, str | None]], domain: Label | None, timeout: float
    ) -> list[Answer | Failure]:
        """Return the responses to `requests`, which are pairs of an image and an optional request id."""
        domain_name = _convert_optional_name(domain)

        def publish_request(request: tuple[ImageSource, str | None], correlation_id: str) -> None:
            image, request_id = request
            headers = encode_headers(id=request_id or correlation_id, domain=domain_name)
            # The caller's id need not be unique, so the message key identifies the response in that case.
            key = correlation_id.encode() if request_id else None
            self._publish_message(self._topics.requests, image, headers, key)

        with self._connection.translate_errors():
            responses = request_predictions(
                self._connection,
                requests,
                publish_request,
                timeout=timeout,
                get_wait_reason=self._get_wait_reason,
            )
            return list(responses)

    def _publish_and_wait(
        self, topic: str, source: ImageSource, headers: Headers = (), key: bytes | None = None
    ) -> None:
        with self._connection.translate_errors():
            self._publish_message(topic, source, headers, key)
            self._connection.publisher.wait_for_acks()

    def _publish_message(self, topic: str, source: ImageSource, headers: Headers, key: bytes | None) -> None:
        value = read_image_source(source)
        check_image_size(value, topic, self._connection.get_max_value_bytes(topic, key, headers))
        self._connection.publisher.send(topic, value, key, headers)


def _build_marker(
    domain: Label, *, count: int | None, batch: str | None, fresh: bool, normal: Label | None
) -> Marker:
    """Convert the arguments to a marker. Raises `SpromptsError` if the daemon would reject it."""
    marker = Marker(
        domain=convert_to_name(domain),
        count=unwrap_scalar(count),
        batch=_convert_optional_name(batch),
        fresh=unwrap_scalar(fresh),
        normal=_convert_optional_name(normal),
    )
    parse_training_message(serialize_marker(marker))
    return marker


def _convert_optional_name(value: Label | None) -> str | None:
    return None if value is None else convert_to_name(value)


def _format_id(message_id: MessageId) -> str:
    """Return `message_id` as text for a header. The daemon matches a numeric id with its decimal text."""
    scalar = unwrap_scalar(message_id)
    text = scalar.decode(errors="backslashreplace") if isinstance(scalar, bytes) else format_scalar(scalar)
    # pandas represents a missing value as NaN.
    is_missing = scalar is None or (isinstance(scalar, float) and math.isnan(scalar))
    if is_missing or not 0 < len(text) <= MAX_ID_LENGTH:
        raise InvalidMessageError(f"An id must be a number, or text of 1 to {MAX_ID_LENGTH:,} characters.")
    return text.encode(errors="backslashreplace").decode()
