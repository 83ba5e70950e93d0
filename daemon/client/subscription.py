"""Iterates over a topic without a consumer group or commits, so every client receives every message."""

import logging
import os
import sys
import time
from collections.abc import Callable, Generator
from itertools import chain
from typing import cast

from sprompts.daemon.client.connection import ClientConnection
from sprompts.daemon.kafka.consumer import TopicConsumer
from sprompts.daemon.kafka.errors import translate_kafka_errors
from sprompts.errors import SpromptsError

logger = logging.getLogger(__name__)


def subscribe_to_topic[Message](
    connection: ClientConnection,
    topic: str,
    parse_message: Callable[[bytes], Message],
    *,
    from_start: bool,
    timeout: float | None,
) -> Generator[Message]:
    """Return a generator of the messages on `topic`. It has a dedicated consumer, closed when it ends.

    The start offsets are fixed by this call, not by the first `next`.

    Args:
        parse_message: Parses a record's value. If it raises `ValueError`, the record is logged and skipped.
        from_start: Start at the oldest retained message instead of at the end of the topic.
        timeout: End after this many seconds without a record. None never ends.
    """

    def generate_messages() -> Generator[Message | None]:
        settings = connection.settings
        process_id = os.getpid()
        with translate_kafka_errors(settings):
            consumer = TopicConsumer(settings)
            try:
                with connection.translate_errors():
                    connection.ensure_topic(topic)
                    consumer.assign_topic(connection.admin, topic, from_start=from_start)
                # The None is consumed below: it marks that the consumer is positioned.
                for message in chain([None], _poll_messages(consumer, parse_message, timeout)):
                    yield message
                    if os.getpid() != process_id:
                        raise SpromptsError(
                            f"This iterator over {topic} was created before a fork; "
                            "call `predictions` or `events` again in the child process."
                        )
            finally:
                # A forked child shares its parent's sockets. At exit, the network thread that `close` waits
                # for has ended.
                if os.getpid() == process_id and not sys.is_finalizing():
                    consumer.close()

    messages = generate_messages()
    next(messages)
    return cast(Generator[Message], messages)


def _poll_messages[Message](
    consumer: TopicConsumer, parse_message: Callable[[bytes], Message], timeout: float | None
) -> Generator[Message]:
    last_record_at = time.monotonic()
    while True:
        records = consumer.poll()
        for record in records:
            try:
                message = parse_message(record.value or b"")
            except ValueError:
                logger.warning(
                    "Skipped %s-%d-%d, which is not a valid daemon message.",
                    record.topic,
                    record.partition,
                    record.offset,
                )
            else:
                yield message
        if records:
            last_record_at = time.monotonic()
        elif timeout is not None and time.monotonic() - last_record_at >= timeout:
            return
