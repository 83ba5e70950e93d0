"""The Kafka exceptions that other packages catch, and their translation into user-facing errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from kafka.errors import CommitFailedError, KafkaError, KafkaTimeoutError

from sprompts.daemon.kafka.security import describe_security_error
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError

__all__ = ["BrokerUnavailableError", "CommitFailedError", "KafkaError", "translate_kafka_errors"]


class BrokerUnavailableError(SpromptsError):
    """No bootstrap broker responded. A broker that rejects the connection raises `SpromptsError` instead."""


@contextmanager
def translate_kafka_errors(settings: Settings) -> Iterator[None]:
    """Re-raise any `KafkaError` from the block as a `SpromptsError` that names the brokers and the cause."""
    try:
        yield
    except KafkaError as error:
        # A broker discovered through metadata can reject a client that the bootstrap broker accepted.
        if security_message := describe_security_error(settings, error):
            raise SpromptsError(security_message) from None
        if isinstance(error, KafkaTimeoutError):  # Its own message is often just "None".
            raise SpromptsError(f"A request to Kafka at {settings.brokers} timed out.") from error
        raise SpromptsError(f"Kafka at {settings.brokers} failed: {str(error).rstrip('.')}.") from error
