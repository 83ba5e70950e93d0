"""Reconstructs how far the topics have been handled, when a prefix has no record or Kafka has expired it."""

from contextlib import closing, suppress

import orjson

from sprompts.daemon.kafka.admin import TopicAdmin
from sprompts.daemon.kafka.consumer import TopicConsumer
from sprompts.daemon.kafka.prefix_state import PrefixState
from sprompts.daemon.settings import Settings
from sprompts.protocol.log_position import LogPosition
from sprompts.storage.outbox import has_event
from sprompts.storage.registry import Registry


def recover_handled_positions(
    settings: Settings, registry: Registry, admin: TopicAdmin, state: PrefixState
) -> None:
    """Record a position for each topic that has none, if there is evidence that a registry has read it.

    The evidence is the commits of each registry's own consumer groups. Once those have expired too, it is
    the latest event: a batch's events are later than its messages, and so are retained for longer.
    """
    group_ids = state.list_registry_groups()
    foreign_event_time_ms = _find_foreign_event_time(settings, registry, admin)
    for topic in (admin.topics.train, admin.topics.predictions, admin.topics.feedback):
        topic_info = admin.get_topic_info(topic)
        if state.get_handled_positions(topic_info):
            continue
        offsets: dict[int, int] = {}
        for group_id in group_ids:
            for partition, offset in admin.get_committed_offsets(topic_info, group_id).items():
                offsets[partition] = max(offset, offsets.get(partition, 0))
        if not offsets and foreign_event_time_ms is not None:
            offsets = dict(enumerate(admin.get_offsets_after(topic_info, foreign_event_time_ms)))
        if offsets:
            positions = {partition: LogPosition(offset) for partition, offset in offsets.items()}
            state.set_handled_positions(topic_info, positions)


def _find_foreign_event_time(settings: Settings, registry: Registry, admin: TopicAdmin) -> int | None:
    """Return the timestamp of the latest published event, or None if there is none or `registry` has it."""
    topic_info = admin.get_topic_info(admin.topics.events)
    end_offsets = admin.get_available_end_offsets(topic_info)
    last_positions = [(partition, offset - 1) for partition, offset in end_offsets.items() if offset]
    if not last_positions:
        return None
    with closing(TopicConsumer(settings)) as consumer:
        records = list(consumer.scan_topic(admin, topic_info.name, last_positions))
    for record in sorted(records, key=lambda record: record.timestamp, reverse=True):
        with suppress(orjson.JSONDecodeError, TypeError, KeyError):  # The record is not an event.
            event_id = str(orjson.loads(record.value)["id"])
            return None if has_event(registry, event_id) else int(record.timestamp)
    return None
