"""Decides the configuration of the daemon's topics."""

from collections.abc import Mapping
from typing import Any

from sprompts.protocol.topics import MAX_MESSAGE_BYTES

# Kafka deletes whole segments, so a message outlives `retention.ms` by up to `segment.ms`.
SEGMENTS_PER_RETENTION = 24
MIN_SEGMENT_MS = 600_000


def build_topic_configs(retention_hours: int) -> dict[str, str]:
    """Return the configuration of a new topic.

    >>> build_topic_configs(24)["segment.ms"], build_topic_configs(1)["segment.ms"]
    ('3600000', '600000')
    """
    retention_ms = retention_hours * 3_600_000
    return {
        "max.message.bytes": str(MAX_MESSAGE_BYTES),
        "retention.ms": str(retention_ms),
        "segment.ms": str(_compute_segment_ms(retention_ms)),
    }


def choose_missing_segment_ms(configs: Mapping[str, Mapping[str, Any]]) -> int | None:
    """Return the `segment.ms` to set on an existing topic, or None to leave it unchanged.

    It is set only if the topic has its own size limit and retention, like those that the daemon creates, and
    neither the topic nor the broker has a value for it.

    Args:
        configs: The topic's entries in a DescribeConfigs response, by name. Empty without the permission.
    """
    sources = {name: entry["config_source"] for name, entry in configs.items()}
    if sources.get("segment.ms") != "DEFAULT_CONFIG":
        return None
    if any(sources.get(name) != "DYNAMIC_TOPIC_CONFIG" for name in ("max.message.bytes", "retention.ms")):
        return None
    retention_ms = int(configs["retention.ms"]["value"])
    segment_ms = _compute_segment_ms(retention_ms)
    return segment_ms if retention_ms >= 0 and segment_ms < int(configs["segment.ms"]["value"]) else None


def _compute_segment_ms(retention_ms: int) -> int:
    return max(MIN_SEGMENT_MS, retention_ms // SEGMENTS_PER_RETENTION)
