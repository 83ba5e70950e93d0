"""A client's Kafka connections: one admin client, one producer and one consumer of predictions."""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from sprompts.daemon.kafka.admin import TopicAdmin
from sprompts.daemon.kafka.consumer import TopicConsumer
from sprompts.daemon.kafka.errors import BrokerUnavailableError, KafkaError, translate_kafka_errors
from sprompts.daemon.kafka.publisher import Publisher, estimate_message_bytes
from sprompts.daemon.settings import Settings
from sprompts.protocol.fields import Headers
from sprompts.protocol.topics import Topics

IDLE_SEEK_SECONDS = 1
"""After this idle time, the consumer seeks to the end: that is faster than reading others' predictions."""

_connections: weakref.WeakSet[ClientConnection] = weakref.WeakSet()


class ClientConnection:
    """Opens each connection on first use and reuses it until `close` or a fork. Not thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.topics = Topics.from_prefix(settings.topic_prefix)
        self._exit_stack = ExitStack()
        self._admin: TopicAdmin | None = None
        self._publisher: Publisher | None = None
        self._prediction_consumer: TopicConsumer | None = None
        self._max_message_bytes: dict[str, int] = {}
        self._last_consumed_at: float | None = None
        _connections.add(self)

    @property
    def admin(self) -> TopicAdmin:
        if self._admin is None:
            self._admin = self._exit_stack.enter_context(closing(self._connect_admin()))
        return self._admin

    @property
    def publisher(self) -> Publisher:
        if self._publisher is None:
            self._publisher = self._exit_stack.enter_context(closing(Publisher(self.settings)))
        return self._publisher

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert a `KafkaError` to `SpromptsError`, and disconnect so that the next call reconnects."""
        with translate_kafka_errors(self.settings):
            try:
                yield
            except KafkaError:
                self.close()
                raise

    def ensure_topic(self, topic: str) -> None:
        """Create `topic` if it is missing, and cache its message size limit."""
        if topic not in self._max_message_bytes:
            self.admin.ensure_topics([topic])
            self._max_message_bytes[topic] = self.admin.get_max_message_bytes(topic)

    def get_max_value_bytes(self, topic: str, key: bytes | None = None, headers: Headers = ()) -> int:
        """Return the size limit for the value of a message with `key` and `headers`. Creates `topic`."""
        self.ensure_topic(topic)
        return self._max_message_bytes[topic] - estimate_message_bytes(0, key, headers)

    @contextmanager
    def consume_predictions(self) -> Iterator[TopicConsumer]:
        """Yield a consumer that receives the response to every request sent inside the block."""
        if self._prediction_consumer is None:
            self.ensure_topic(self.topics.predictions)
            self._prediction_consumer = self._exit_stack.enter_context(closing(TopicConsumer(self.settings)))
        if self._last_consumed_at is None or time.monotonic() - self._last_consumed_at > IDLE_SEEK_SECONDS:
            self._prediction_consumer.assign_topic(self.admin, self.topics.predictions)
        yield self._prediction_consumer
        self._last_consumed_at = time.monotonic()

    def close(self) -> None:
        """Close all connections. A later call opens new ones."""
        self.detach_connections().close()

    def detach_connections(self) -> ExitStack:
        """Stop using the open connections, and return the stack that closes them."""
        self._admin = None
        self._publisher = None
        self._prediction_consumer = None
        self._max_message_bytes = {}
        self._last_consumed_at = None
        return self._exit_stack.pop_all()

    def _connect_admin(self) -> TopicAdmin:
        """Connect, first waiting for a `sprompts broker` of the same home directory if one is starting."""
        try:
            return TopicAdmin(self.settings)
        except BrokerUnavailableError:
            from sprompts.daemon.local_broker import broker

            # The broker's first start downloads Kafka, and Java if necessary, which can take minutes.
            if not broker.wait_for_broker_start(self.settings.home / broker.DIRECTORY_NAME):
                raise
        return TopicAdmin(self.settings)


def _detach_inherited_connections() -> None:
    """A forked child lacks the connections' network threads, and closing them would affect its parent."""
    for connection in _connections:
        connection.detach_connections()


os.register_at_fork(after_in_child=_detach_inherited_connections)
