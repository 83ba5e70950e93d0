"""The description of a Kafka topic that consumers and offset stores exchange."""

from typing import NamedTuple


class TopicInfo(NamedTuple):
    """A topic's name, id and partition count. Deleting and recreating the topic changes `id`."""

    name: str
    id: str
    partition_count: int
