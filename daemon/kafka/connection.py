"""Creates connected kafka-python clients from the settings."""

import logging
from collections.abc import Callable
from typing import Any

from kafka.errors import KafkaError, KafkaTimeoutError
from kafka.net.selector import NetworkSelector

from sprompts.daemon.kafka.errors import BrokerUnavailableError
from sprompts.daemon.kafka.failover import FailoverNetClient
from sprompts.daemon.kafka.patches import DiagnosingConnectionManager, install_patches
from sprompts.daemon.kafka.security import build_security_options
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError

CONNECT_TIMEOUT_MS = 8_000


def create_client[Client](client_class: Callable[..., Client], settings: Settings, **config: Any) -> Client:
    """Construct a kafka-python consumer, producer or admin client, and wait until it has bootstrapped.

    Args:
        client_class: `KafkaConsumer`, `KafkaProducer` or `KafkaAdminClient`.
        settings: The source of the broker addresses and the security options.
        **config: Further keyword arguments for `client_class`.

    Raises:
        BrokerUnavailableError: No broker responded within `CONNECT_TIMEOUT_MS`.
        SpromptsError: The security settings are invalid, or the brokers rejected them.
    """
    install_patches()
    _silence_library_logger()
    networks: list[tuple[FailoverNetClient, DiagnosingConnectionManager]] = []

    def create_network_client(**options: Any) -> FailoverNetClient:
        selector = NetworkSelector(**options)
        connection_manager = DiagnosingConnectionManager(settings, selector, **options)
        network_client = FailoverNetClient(selector, connection_manager)
        networks.append((network_client, connection_manager))
        return network_client

    try:
        return client_class(
            bootstrap_servers=settings.brokers.split(","),
            client_id="sprompts",
            bootstrap_timeout_ms=CONNECT_TIMEOUT_MS,
            reconnect_backoff_max_ms=2_000,
            kafka_client=create_network_client,
            **build_security_options(settings),
            **config,
        )
    except KafkaError as error:
        # A constructor that fails leaves its network thread running.
        for network_client, connection_manager in networks:
            network_client.close()
            if connection_manager.rejection_message:
                raise SpromptsError(connection_manager.rejection_message) from None
        if isinstance(error, KafkaTimeoutError):
            raise BrokerUnavailableError(
                f"No Kafka broker is reachable at {settings.brokers}; "
                "start one with `sprompts broker`, or set SPROMPTS_BROKERS."
            ) from None
        raise


def _silence_library_logger() -> None:
    """Silence kafka-python's logger unless the application has set its level.

    The library logs every retry as an error. A failure that matters is raised, and is then reported once.
    """
    library_logger = logging.getLogger("kafka")
    if library_logger.level == logging.NOTSET:
        library_logger.setLevel(logging.CRITICAL)
