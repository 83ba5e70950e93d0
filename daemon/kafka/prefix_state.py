"""What Kafka itself records about a topic prefix: its owner, and how far any registry has handled each topic.

Both are commits of the group `PREFIX.registry`, which has no members. That needs no further topic or right.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import orjson
from kafka import TopicPartition
from kafka.structs import OffsetAndMetadata

from sprompts.daemon.kafka.admin import TopicAdmin, is_current_commit
from sprompts.protocol.log_position import UNKNOWN_EPOCH, LogPosition
from sprompts.protocol.topic_info import TopicInfo


@dataclass(frozen=True, kw_only=True)
class PrefixOwner:
    """The registry that a prefix belongs to, as one of its daemons last reported it."""

    registry_uuid: str
    inode: int | None
    """Of a SQLite registry. It distinguishes a copy of the file, which has the same UUID."""
    description: str
    """The registry's location and the daemon's host, for error messages."""
    renewal_id: str = ""
    """Changes at every renewal, so that liveness is observed without comparing clocks."""
    is_released: bool = False
    """Whether the daemon has stopped. Other daemons of the registry may still run."""
    superseded_uuids: tuple[str, ...] = ()
    """The earlier owners, latest last."""

    def is_same_registry(self, other: Self) -> bool:
        return (self.registry_uuid, self.inode) == (other.registry_uuid, other.inode)

    def serialize(self) -> str:
        fields = {
            "registry": self.registry_uuid,
            "inode": self.inode,
            "description": self.description,
            "renewal": self.renewal_id,
            "released": self.is_released,
            "superseded": self.superseded_uuids,
        }
        return orjson.dumps(fields).decode()

    @classmethod
    def deserialize(cls, text: str) -> Self:
        fields = orjson.loads(text)
        return cls(
            registry_uuid=fields["registry"],
            inode=fields["inode"],
            description=fields["description"],
            renewal_id=fields["renewal"],
            is_released=fields["released"],
            superseded_uuids=tuple(fields["superseded"]),
        )


class PrefixState:
    """Reads and writes the state of `prefix` through `admin`. Every write waits for the broker."""

    def __init__(self, admin: TopicAdmin, prefix: str) -> None:
        self._admin = admin
        self._prefix = prefix
        self._group_id = f"{prefix}.registry"
        # No registry consumes the events topic, so its commit is free to hold the owner.
        self._owner_partition = TopicPartition(admin.topics.events, 0)

    def get_owner(self) -> PrefixOwner | None:
        """Return None if there is no commit, or an operator's offset reset has erased its metadata."""
        commit = self._admin.get_group_commits(self._group_id).get(self._owner_partition)
        return PrefixOwner.deserialize(commit.metadata) if commit and commit.metadata else None

    def set_owner(self, owner: PrefixOwner) -> None:
        commit = OffsetAndMetadata(0, owner.serialize(), UNKNOWN_EPOCH)
        self._admin.set_group_commits(self._group_id, {self._owner_partition: commit})

    def get_handled_positions(self, topic_info: TopicInfo) -> dict[int, LogPosition]:
        """Return, by partition, the position below which a registry has stored or skipped every message."""
        return {
            topic_partition.partition: LogPosition(commit.offset, commit.leader_epoch)
            for topic_partition, commit in self._admin.get_group_commits(self._group_id).items()
            if topic_partition.topic == topic_info.name and is_current_commit(commit, topic_info)
        }

    def set_handled_positions(self, topic_info: TopicInfo, positions: Mapping[int, LogPosition]) -> None:
        commits = {
            TopicPartition(topic_info.name, partition): OffsetAndMetadata(offset, topic_info.id, leader_epoch)
            for partition, (offset, leader_epoch) in positions.items()
        }
        self._admin.set_group_commits(self._group_id, commits)

    def renew_handled_positions(self) -> None:
        """Commit the positions again, since Kafka expires each one after `offsets.retention.minutes`."""
        commits = self._admin.get_group_commits(self._group_id)
        commits.pop(self._owner_partition, None)
        self._admin.set_group_commits(self._group_id, commits)

    def list_registry_groups(self) -> dict[str, bool]:
        """Map the ingest and monitor groups of every registry on the prefix to whether they have members."""
        pattern = re.escape(self._prefix) + r"\.(ingest|monitor\.\w+)\.[0-9a-f-]{32,36}"
        groups = self._admin.list_groups(f"{self._prefix}.")
        return {group_id: is_live for group_id, is_live in groups.items() if re.fullmatch(pattern, group_id)}
