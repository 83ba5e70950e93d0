"""Runs a single-node Apache Kafka on loopback, for `sprompts broker`, the demo and the tests."""

import base64
import contextlib
import logging
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sprompts.daemon.local_broker import java, processes, tool_cache
from sprompts.daemon.local_broker.ports import LOOPBACK_HOST, find_free_port
from sprompts.errors import SpromptsError

logger = logging.getLogger(__name__)

# Kafka 4.3 and 4.4 drop a transaction's markers while a partition has no leader, as is the case after a
# crash (KAFKA-20734). Consumers then read aborted predictions as committed.
KAFKA_VERSION = "4.2.2"
DIRECTORY_NAME = "kafka"
"""The subdirectory of the `home` setting in which `sprompts broker` stores its data."""

_RUNNING_LOCK_FILE = "broker.lock"
"""Locked for the broker's whole lifetime."""
_STARTUP_LOCK_FILE = "starting.lock"
"""Locked until the broker accepts clients or has failed to start."""
_PROPERTIES_FILE = "server.properties"

_MAVEN_ARTIFACTS = (
    "org.slf4j:slf4j-api:2.0.20",
    "org.slf4j:slf4j-simple:2.0.20",
    f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}",
)

_JVM_FLAGS = (
    # The broker shares its CPU cores with a model, so the optimizing compiler and parallel GC are disabled.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Xms128m",
    "-Xmx768m",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss",
)

# A static list of voters is not stored in the data directory, so the controller port may change on restart.
_PROPERTIES_TEMPLATE = """\
node.id=1
process.roles=broker,controller
listeners=PLAINTEXT://{address},CONTROLLER://{controller}
advertised.listeners=PLAINTEXT://{address}
controller.listener.names=CONTROLLER
controller.quorum.voters=1@{controller}
log.dirs=data
num.partitions=6
message.max.bytes=16777216
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
transaction.abort.timed.out.transaction.cleanup.interval.ms=1000
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
group.initial.rebalance.delay.ms=0
log.cleaner.dedupe.buffer.size=8388608
"""


@dataclass(frozen=True)
class LocalBroker:
    """A running broker."""

    address: str
    """The bootstrap address, as `host:port`."""
    process: subprocess.Popen[bytes]
    log_file: Path


@contextlib.contextmanager
def run_local_broker(
    directory: Path, port: int = 0, extra_properties: str = "", *, cluster_id: uuid.UUID | None = None
) -> Iterator[LocalBroker]:
    """Start a broker, yield it once it accepts clients, and stop it when the `with` block exits.

    The first call downloads Kafka into the user's cache, and Java and Maven too if they are missing.

    Args:
        directory: Holds the broker's log and its topics, which persist across restarts.
        port: The port for clients, or 0 for any free port.
        extra_properties: Lines that override the default `server.properties`. They may contain the
            placeholders `{address}` and `{controller}`.
        cluster_id: The id that a new `directory` gets, for brokers that form a cluster. Default: random.

    Raises:
        SpromptsError: Another broker uses `directory`, `port` is in use, or the download or startup failed.
    """
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    with _acquire_running_lock(directory), contextlib.ExitStack() as startup_stack:
        startup_stack.enter_context(FileLock(directory / _STARTUP_LOCK_FILE))
        java_command = [str(java.get_java_executable()), *_JVM_FLAGS, "-cp", f"{_get_jar_directory()}/*"]
        address = f"{LOOPBACK_HOST}:{find_free_port(port)}"
        controller_address = f"{LOOPBACK_HOST}:{find_free_port()}"
        template = _PROPERTIES_TEMPLATE + extra_properties
        properties = template.format(address=address, controller=controller_address)
        (directory / _PROPERTIES_FILE).write_text(properties)
        if not (directory / "data" / "meta.properties").exists():
            _format_storage(java_command, directory, cluster_id or uuid.uuid4())
        log_file = directory / "kafka.log"
        command = [*java_command, "kafka.Kafka", _PROPERTIES_FILE]
        with processes.run_child_process(command, log_file, cwd=directory) as process:
            processes.wait_for_log_line("Kafka", process, log_file, "Kafka Server started")
            startup_stack.close()
            yield LocalBroker(address, process, log_file)


def wait_for_broker_start(directory: Path) -> bool:
    """Block until the broker that uses `directory` accepts clients or has failed to start.

    Returns:
        False, without blocking, if no broker uses `directory`. Otherwise True.
    """
    if not (directory / _RUNNING_LOCK_FILE).exists():
        return False
    with contextlib.suppress(SpromptsError), _acquire_running_lock(directory):
        return False
    logger.info("Waiting for `sprompts broker` to be ready.")
    with FileLock(directory / _STARTUP_LOCK_FILE):
        return True


def _acquire_running_lock(directory: Path) -> contextlib.AbstractContextManager[Any]:
    try:
        return FileLock(directory / _RUNNING_LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise SpromptsError(f"another broker is already running on the data in {directory}") from None


def _format_storage(java_command: Sequence[str], directory: Path, cluster_id: uuid.UUID) -> None:
    """Initialize Kafka's metadata log in `directory`."""
    encoded_id = base64.urlsafe_b64encode(cluster_id.bytes).decode().rstrip("=")
    arguments = ["format", f"--cluster-id={encoded_id}", f"--config={_PROPERTIES_FILE}"]
    command = [*java_command, "kafka.tools.StorageTool", *arguments]
    processes.run_command(f"prepare {directory} for Kafka", command, cwd=directory)


def _get_jar_directory() -> Path:
    return tool_cache.get_cached_directory(f"kafka-{KAFKA_VERSION}", _download_kafka) / "jars"


def _download_kafka(directory: Path) -> None:
    logger.info("Fetching Apache Kafka %s into %s", KAFKA_VERSION, directory)
    java.download_jars("Apache Kafka", _MAVEN_ARTIFACTS, directory)
