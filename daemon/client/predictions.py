"""Sends prediction requests, and selects their responses from the shared predictions topic."""

import logging
import time
import uuid
from collections.abc import Callable, Iterable, Iterator

from sprompts.daemon.client.connection import ClientConnection
from sprompts.daemon.kafka.consumer import TopicConsumer
from sprompts.daemon.messages import Answer, Failure, read_prediction, validate_prediction
from sprompts.errors import SpromptsError
from sprompts.protocol.predictions import build_response

logger = logging.getLogger(__name__)

WAIT_REASON_INTERVAL_SECONDS = 3
"""While no response arrives, the wait reason is queried at this interval."""
_DEFAULT_TIMEOUT_HINT = "Is `sprompts serve` running on these brokers and this topic prefix?"

type WaitReasonCallback = Callable[[], str | None]
"""Returns a sentence that says why the daemon is not responding, or None if that is unknown."""


def request_predictions[Item](
    connection: ClientConnection,
    items: Iterable[Item],
    publish_request: Callable[[Item, str], None],
    *,
    timeout: float,
    get_wait_reason: WaitReasonCallback | None = None,
) -> Iterator[Answer | Failure]:
    """Publish one request per item, then yield the responses in the order of `items`.

    Args:
        publish_request: Called with an item and a unique correlation id. It must send that id as the
            message's key, or as the request's `id` if the message has no key. If it raises `SpromptsError`,
            that item's response is a `Failure`.
        timeout: The maximum number of seconds without a new response.
        get_wait_reason: Supplies the cause for "Waiting." log lines and for the timeout error.

    Raises:
        SpromptsError: `timeout` expired.
    """
    correlation_prefix = uuid.uuid4().hex
    correlation_ids = []
    with connection.consume_predictions() as consumer:
        collector = _ResponseCollector(consumer, correlation_prefix, timeout, get_wait_reason)
        # Connect outside the loop, so that an unreachable broker is not reported as one item's failure.
        connection.ensure_topic(connection.topics.requests)
        publisher = connection.publisher
        for index, item in enumerate(items):
            correlation_id = f"{correlation_prefix}-{index}"
            correlation_ids.append(correlation_id)
            try:
                publish_request(item, correlation_id)
            except SpromptsError as error:
                collector.add_failure(correlation_id, error)
        publisher.wait_for_acks()
        for correlation_id in correlation_ids:
            yield collector.wait_for_response(correlation_id)


class _ResponseCollector:
    """Buffers the responses whose key starts with `correlation_prefix`, which arrive in any order."""

    def __init__(
        self,
        consumer: TopicConsumer,
        correlation_prefix: str,
        timeout: float,
        get_wait_reason: WaitReasonCallback | None,
    ) -> None:
        self._consumer = consumer
        self._key_prefix = correlation_prefix.encode()
        self._timeout = timeout
        self._get_wait_reason = get_wait_reason or (lambda: None)
        self._responses: dict[str, Answer | Failure] = {}

    def add_failure(self, correlation_id: str, error: SpromptsError) -> None:
        """Record `error` as the response to a request that was not sent."""
        self._responses[correlation_id] = validate_prediction(build_response(correlation_id, error))

    def wait_for_response(self, correlation_id: str) -> Answer | Failure:
        """Poll until the response arrives, then remove it from the buffer and return it."""
        last_response_at = time.monotonic()
        last_reason_query_at = 0.0
        logged_reason = None
        while correlation_id not in self._responses:
            if self._poll_responses():
                last_response_at = time.monotonic()
            if correlation_id in self._responses:
                break
            if time.monotonic() - last_response_at >= self._timeout:
                cause = self._get_wait_reason() or _DEFAULT_TIMEOUT_HINT
                raise SpromptsError(f"No prediction arrived within timeout={self._timeout:g} s. {cause}")
            if time.monotonic() - max(last_response_at, last_reason_query_at) >= WAIT_REASON_INTERVAL_SECONDS:
                last_reason_query_at = time.monotonic()
                reason = self._get_wait_reason()
                if reason and reason != logged_reason:
                    logger.warning("Waiting. %s", reason)
                    logged_reason = reason
        return self._responses.pop(correlation_id)

    def _poll_responses(self) -> int:
        """Poll once, buffer the responses to this call's requests, and return their count."""
        response_count = 0
        for record in self._consumer.poll():
            if record.key and record.key.startswith(self._key_prefix):
                self._responses[record.key.decode()] = read_prediction(record.value)
                response_count += 1
        return response_count
