"""Creates topics and queries their metadata and offsets."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import ConfigResource, OffsetSpec
from kafka.errors import (
    InvalidConfigurationError,
    KafkaError,
    LeaderNotAvailableError,
    NoError,
    PolicyViolationError,
    RetriableError,
    TopicAlreadyExistsError,
    UnknownTopicOrPartitionError,
    for_code,
)
from kafka.structs import OffsetAndMetadata

from sprompts.daemon.kafka import connection
from sprompts.daemon.kafka.errors import translate_kafka_errors
from sprompts.daemon.kafka.patches import clear_cached_nodes
from sprompts.daemon.kafka.topic_configs import build_topic_configs, choose_missing_segment_ms
from sprompts.daemon.settings import Settings
from sprompts.protocol.topic_info import TopicInfo
from sprompts.protocol.topics import MAX_MESSAGE_BYTES, Topics

logger = logging.getLogger(__name__)

PARTITION_COUNT = 6
# By default, a cluster replaces a failed leader after 9 s, or after about 13 s if it was also the controller.
FAILOVER_TIMEOUT_SECONDS = 20
# One broker may report a new topic shortly before the others do.
UNKNOWN_TOPIC_TIMEOUT_SECONDS = 2
RETRY_INTERVAL_SECONDS = 0.1
# After this many consecutive failures of a request that any broker can serve, all are considered unavailable.
MAX_METADATA_ATTEMPTS = 10
NO_LEADER = -1


class TopicAdmin:
    """A connected Kafka admin client. Its requests are retried while the cluster replaces a failed broker.

    Attributes:
        topics: The names of the daemon's topics under `settings.topic_prefix`.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = connection.create_client(KafkaAdminClient, settings, request_timeout_ms=15_000)
        self.topics = Topics.from_prefix(settings.topic_prefix)

    def close(self) -> None:
        self._client.close()

    def ensure_topics(self, topics: Sequence[str]) -> None:
        """Create those of `topics` that are missing. An existing topic keeps its configuration."""
        descriptions = self._describe_topics(topics)
        missing_topics = [description["name"] for description in descriptions if description["error_code"]]
        for topic in missing_topics:
            with suppress(TopicAlreadyExistsError):
                self._call_with_retry(partial(self._create_topic, topic))
        self._client.wait_for_topics(missing_topics)

    def limit_segment_age(self, topic: str) -> None:
        """Set `segment.ms` on an existing `topic` that lacks it, or log a warning if the cluster refuses."""
        segment_ms = choose_missing_segment_ms(self._describe_configs(topic))
        if segment_ms is None:
            return
        resource = ConfigResource("topic", topic, {"segment.ms": str(segment_ms)})
        try:
            results = self._client.alter_configs([resource], raise_on_unknown=False, incremental=True)
            result = results["topic"][topic]
        except KafkaError as error:
            result = str(error)
        if result != "OK":
            logger.warning(
                "Cannot set segment.ms=%d on %s, so messages may outlive its retention by a week: %s",
                segment_ms,
                topic,
                result,
            )

    def get_topic_info(self, topic: str) -> TopicInfo:
        """Return the current id and partition count of `topic`. Raises a `KafkaError` if it is missing."""
        description = self._call_with_retry(partial(self._describe_topic, topic))
        return TopicInfo(topic, str(description.get("topic_id")), len(description["partitions"]))

    def get_beginning_offsets(self, topic_info: TopicInfo) -> list[int]:
        """Return the offset of each partition's oldest retained message."""
        return self._list_offsets(topic_info, OffsetSpec.EARLIEST)

    def get_end_offsets(self, topic_info: TopicInfo) -> list[int]:
        """Return the offset after each partition's last message, including those of open transactions."""
        return self._list_offsets(topic_info, OffsetSpec.LATEST)

    def get_available_end_offsets(self, topic_info: TopicInfo) -> dict[int, int]:
        """Like `get_end_offsets`, but by partition, and omit those without a leader instead of raising."""
        return self._call_with_retry(partial(self._list_available_offsets, topic_info, OffsetSpec.LATEST))

    def get_available_beginning_offsets(self, topic_info: TopicInfo) -> dict[int, int]:
        """Like `get_beginning_offsets`, but by partition, and omit those without a leader."""
        return self._call_with_retry(partial(self._list_available_offsets, topic_info, OffsetSpec.EARLIEST))

    def get_end_offset_sums(self, topics: Sequence[str]) -> dict[str, int]:
        """Map each of `topics` to the sum of its available end offsets, with the requests of one topic."""

        def list_offset_sums() -> dict[str, int]:
            offset_specs = {
                TopicPartition(description["name"], partition["partition_index"]): OffsetSpec.LATEST
                for description in self._describe_topics(topics)
                for partition in description["partitions"]
                if partition["leader_id"] != NO_LEADER
            }
            sums: Counter[str] = Counter()
            for partition, result in self._client.list_partition_offsets(offset_specs).items():
                sums[partition.topic] += result.offset
            return dict(sums)

        return self._call_with_retry(list_offset_sums)

    def get_offsets_after(self, topic_info: TopicInfo, timestamp_ms: int) -> list[int]:
        """Return each partition's first offset with a timestamp above `timestamp_ms`, or its end offset."""
        # Read first, so that a message which arrives between the two requests is not skipped.
        end_offsets = self.get_end_offsets(topic_info)
        offsets = self._list_offsets(topic_info, timestamp_ms + 1)
        return [end if offset < 0 else offset for offset, end in zip(offsets, end_offsets, strict=True)]

    def list_groups(self, prefix: str) -> dict[str, bool]:
        """Map the id of each consumer group that starts with `prefix` to whether the group has members."""
        return {
            group["group_id"]: group.get("group_state") not in (None, "", "Empty", "Dead")
            for group in self._call_with_retry(self._client.list_groups)
            if group["group_id"].startswith(prefix)
        }

    def get_group_commits(self, group_id: str) -> dict[TopicPartition, OffsetAndMetadata]:
        """Return the group's committed offsets on all topics."""
        return dict(self._call_with_retry(partial(self._client.list_group_offsets, group_id))[group_id])

    def set_group_commits(self, group_id: str, commits: Mapping[TopicPartition, OffsetAndMetadata]) -> None:
        """Commit offsets for a group that has no members."""

        def alter_offsets() -> None:
            for partition, error_class in self._client.alter_group_offsets(group_id, commits).items():
                if error_class is not NoError:
                    raise error_class(f"committing {partition.topic} for the group {group_id}")

        self._call_with_retry(alter_offsets)

    def get_committed_offsets(self, topic_info: TopicInfo, group_id: str) -> dict[int, int]:
        """Map each partition to the group's next offset, omitting commits from before a topic recreation."""
        return {
            topic_partition.partition: commit.offset
            for topic_partition, commit in self.get_group_commits(group_id).items()
            if topic_partition.topic == topic_info.name and is_current_commit(commit, topic_info)
        }

    def get_max_message_bytes(self, topic: str) -> int:
        """Return the topic's `max.message.bytes`, or `MAX_MESSAGE_BYTES` if it cannot be read."""
        entry = self._describe_configs(topic).get("max.message.bytes")
        return int(entry["value"]) if entry else MAX_MESSAGE_BYTES

    def _list_offsets(self, topic_info: TopicInfo, offset_spec: OffsetSpec | int) -> list[int]:
        def list_all_offsets() -> list[int]:
            offsets = self._list_available_offsets(topic_info, offset_spec)
            partitions = range(topic_info.partition_count)
            if missing := [partition for partition in partitions if partition not in offsets]:
                raise LeaderNotAvailableError(f"the partitions {missing} of {topic_info.name} have no leader")
            return [offsets[partition] for partition in partitions]

        return self._call_with_retry(list_all_offsets)

    def _list_available_offsets(self, topic_info: TopicInfo, offset_spec: OffsetSpec | int) -> dict[int, int]:
        offset_specs = {
            TopicPartition(topic_info.name, partition["partition_index"]): offset_spec
            for partition in self._describe_topic(topic_info.name)["partitions"]
            if partition["leader_id"] != NO_LEADER
            and partition["partition_index"] < topic_info.partition_count
        }
        results = self._client.list_partition_offsets(offset_specs)
        return {partition.partition: result.offset for partition, result in sorted(results.items())}

    def _create_topic(self, topic: str) -> None:
        configs = build_topic_configs(self._settings.retention_hours)
        new_topics = {topic: {"num_partitions": PARTITION_COUNT, "configs": configs}}
        try:
            self._client.create_topics(new_topics)
        except InvalidConfigurationError, PolicyViolationError:
            # Managed clusters restrict this setting. `limit_segment_age` reports that it is missing.
            del configs["segment.ms"]
            self._client.create_topics(new_topics)

    def _describe_configs(self, topic: str) -> dict[str, dict[str, Any]]:
        """Return the topic's configuration by name. It is empty without the DescribeConfigs permission."""
        describe = partial(
            self._client.describe_configs, [ConfigResource("topic", topic)], config_filter="all"
        )
        return dict(self._call_with_retry(describe)["topic"][topic])

    def _describe_topic(self, topic: str) -> dict[str, Any]:
        [description] = self._describe_topics([topic])
        if description["error_code"]:
            raise for_code(description["error_code"])(topic)
        return description

    def _describe_topics(self, topics: Sequence[str]) -> list[dict[str, Any]]:
        deadline = time.monotonic() + FAILOVER_TIMEOUT_SECONDS
        for _ in range(MAX_METADATA_ATTEMPTS - 1):
            try:
                return list(self._client.describe_topics(list(topics)))
            except RetriableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(RETRY_INTERVAL_SECONDS)
        return list(self._client.describe_topics(list(topics)))

    def _call_with_retry[Result](self, send_request: Callable[[], Result]) -> Result:
        """Repeat `send_request` for up to `FAILOVER_TIMEOUT_SECONDS`, while any broker is available."""
        start_time = time.monotonic()
        while True:
            try:
                return send_request()
            except RetriableError as error:
                is_topic_unknown = isinstance(error, UnknownTopicOrPartitionError)
                timeout = UNKNOWN_TOPIC_TIMEOUT_SECONDS if is_topic_unknown else FAILOVER_TIMEOUT_SECONDS
                if time.monotonic() - start_time > timeout:
                    raise
            self._describe_topics([])
            clear_cached_nodes(self._client)
            time.sleep(RETRY_INTERVAL_SECONDS)


@contextmanager
def open_topic_admin(settings: Settings) -> Iterator[TopicAdmin]:
    """Yield a `TopicAdmin`, and re-raise any `KafkaError` from the block as a `SpromptsError`."""
    with translate_kafka_errors(settings), closing(TopicAdmin(settings)) as admin:
        yield admin


def list_topic_partitions(topic_info: TopicInfo) -> list[TopicPartition]:
    return [TopicPartition(topic_info.name, partition) for partition in range(topic_info.partition_count)]


def is_current_commit(commit: OffsetAndMetadata, topic_info: TopicInfo) -> bool:
    """Return False if `commit` was made for an earlier topic of the same name.

    The daemon's commit metadata is the topic id, optionally followed by `|` and an annotation. An operator's
    offset reset stores none.
    """
    return not commit.metadata or commit.metadata.partition("|")[0] == topic_info.id
