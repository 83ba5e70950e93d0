"""Lists dead letters, and replays their original messages."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from sprompts.daemon.kafka.admin import TopicAdmin, open_topic_admin
from sprompts.daemon.kafka.consumer import TopicConsumer
from sprompts.daemon.kafka.publisher import Publisher, estimate_message_bytes
from sprompts.daemon.runtime.skipped_ranges import SkippedRanges
from sprompts.daemon.settings import Settings
from sprompts.errors import InvalidMessageError
from sprompts.protocol.dead_letter import (
    REPLAY_HEADER,
    DeadLetter,
    OriginalMessage,
    get_record_id,
    parse_dead_letter,
)
from sprompts.protocol.fields import encode_headers
from sprompts.protocol.requests import parse_request
from sprompts.protocol.topics import Topics
from sprompts.storage.batches.dead_letters import ReplayState, get_replay_state
from sprompts.storage.offsets import get_replay_states
from sprompts.storage.registry import Registry
from sprompts.storage.timestamps import format_timestamp

logger = logging.getLogger(__name__)

SKIPPED_MESSAGE_ERROR = (
    "This registry skipped the message, and would ignore its replay; run `sprompts serve --replay` first."
)


@dataclass(frozen=True)
class DeadLetterFilter:
    """Selects the dead letters that meet all of its criteria. The default selects every dead letter."""

    topic: str | None = None
    """The source topic, with or without the prefix."""
    kind: str | None = None
    reason: str | None = None
    """A case-insensitive substring of the reason."""
    ids: Collection[str] = ()

    def matches(self, dead_letter: DeadLetter) -> bool:
        return (
            self.topic in (None, dead_letter.topic, dead_letter.topic.rpartition(".")[2])
            and self.kind in (None, dead_letter.kind)
            and (self.reason or "").casefold() in dead_letter.reason.casefold()
            and (not self.ids or dead_letter.id in self.ids)
        )


@dataclass(frozen=True)
class DeadLetterSummary:
    """A dead letter without its payload. `topic`, `partition` and `offset` locate the original message."""

    id: str
    kind: str
    reason: str
    topic: str
    partition: int
    offset: int
    time: str
    """When the dead letter was published, in ISO 8601."""
    has_copy: bool
    """Whether the dead letter contains a copy of the original message."""
    is_settled: bool
    """Whether a replay is unnecessary: the message was stored or discarded, or has a newer dead letter."""

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": self.kind,
            "reason": self.reason,
            "topic": self.topic,
            "partition": self.partition,
            "offset": self.offset,
            "time": self.time,
            "copied": self.has_copy,
            "settled": self.is_settled,
        }


@dataclass(frozen=True)
class ReplayResult:
    """The result of replaying one dead letter. `error` is None if its message was published again."""

    dead_letter: DeadLetterSummary
    error: str | None

    def to_json(self) -> dict[str, Any]:
        return {**self.dead_letter.to_json(), "error": self.error}


@dataclass(frozen=True)
class _DeadLetterEntry:
    """One record of the dead-letter topic."""

    dead_letter: DeadLetter
    """Its `original` is removed, so that a topic of large dead letters fits in memory."""
    position: tuple[int, int]
    """The partition and offset in the dead-letter topic."""
    published_at_ms: int
    has_copy: bool
    is_settled: bool = False
    is_skipped: bool = False
    """Whether it is of a training message that the registry skipped, and so has no record of."""

    def to_summary(self) -> DeadLetterSummary:
        return DeadLetterSummary(
            id=self.dead_letter.id,
            kind=self.dead_letter.kind,
            reason=self.dead_letter.reason,
            topic=self.dead_letter.topic,
            partition=self.dead_letter.partition,
            offset=self.dead_letter.offset,
            time=format_timestamp(max(0, self.published_at_ms) / 1000),
            has_copy=self.has_copy,
            is_settled=self.is_settled,
        )


def list_dead_letters(
    settings: Settings, dead_letter_filter: DeadLetterFilter, *, include_settled: bool = False
) -> list[DeadLetterSummary]:
    """Return the latest dead letter of each matching message, oldest message first."""
    with open_topic_admin(settings) as admin, closing(TopicConsumer(settings)) as consumer:
        entries = _find_entries(settings, admin, consumer, dead_letter_filter)
    return [entry.to_summary() for entry in entries if include_settled or not entry.is_settled]


def replay_dead_letters(settings: Settings, dead_letter_filter: DeadLetterFilter) -> list[ReplayResult]:
    """Publish the original message of each matching, unsettled dead letter to its source topic again."""
    with (
        open_topic_admin(settings) as admin,
        closing(TopicConsumer(settings)) as consumer,
        closing(Publisher(settings)) as publisher,
    ):
        matching_entries = _find_entries(settings, admin, consumer, dead_letter_filter)
        entries = [entry for entry in matching_entries if not entry.is_settled]
        topics = {entry.dead_letter.topic for entry in entries} & set(_list_source_topics(admin.topics))
        max_message_bytes = {topic: admin.get_max_message_bytes(topic) for topic in topics}
        replayable_entries = [
            entry for entry in entries if entry.dead_letter.topic in topics and not entry.is_skipped
        ]
        # An entry keeps this error unless its original message is located below.
        errors: dict[_DeadLetterEntry, str | None] = {
            entry: _describe_missing_original(entry, topics) for entry in entries
        }
        for entry, original in _load_originals(admin, consumer, replayable_entries):
            errors[entry] = _republish_original(
                publisher,
                admin.topics,
                entry.dead_letter,
                original,
                max_message_bytes=max_message_bytes[entry.dead_letter.topic],
            )
        publisher.wait_for_acks()
    return [ReplayResult(entry.to_summary(), error) for entry, error in errors.items()]


def _list_source_topics(topics: Topics) -> tuple[str, ...]:
    """Return the only topics to which a replay may publish."""
    return topics.train, topics.requests, topics.feedback


def _describe_missing_original(entry: _DeadLetterEntry, source_topics: Collection[str]) -> str:
    if entry.is_skipped:
        return SKIPPED_MESSAGE_ERROR
    dead_letter = entry.dead_letter
    if dead_letter.topic in source_topics:
        return f"The message is no longer on {dead_letter.topic}, and the dead letter has no copy."
    return "The message did not come from the training, request or feedback topic."


def _find_entries(
    settings: Settings, admin: TopicAdmin, consumer: TopicConsumer, dead_letter_filter: DeadLetterFilter
) -> list[_DeadLetterEntry]:
    """Return the latest entry of each matching message, with `is_settled` set, oldest message first."""
    latest_entries, replayed_keys = _scan_dead_letter_topic(admin, consumer)
    replay_state, skipped_by_partition = _load_replay_state(settings, admin.topics.train)

    def is_skipped(dead_letter: DeadLetter) -> bool:
        skipped = skipped_by_partition.get(dead_letter.partition, SkippedRanges())
        return dead_letter.topic == admin.topics.train and skipped.is_awaiting_replay(dead_letter.offset)

    def is_settled(dead_letter: DeadLetter) -> bool:
        # The registry tracks the training messages that it has ingested. Any other message is settled
        # once its replay has produced a newer dead letter.
        next_offset = replay_state.next_offsets.get(dead_letter.partition, 0)
        is_passed = dead_letter.topic == admin.topics.train and dead_letter.offset < next_offset
        if is_passed and not is_skipped(dead_letter):
            return dead_letter.id not in replay_state.pending_ids
        return (dead_letter.topic, dead_letter.id) in replayed_keys

    def get_sort_key(entry: _DeadLetterEntry) -> tuple[int, int, int]:
        return entry.dead_letter.timestamp, entry.dead_letter.partition, entry.dead_letter.offset

    entries = [
        replace(entry, is_settled=is_settled(entry.dead_letter), is_skipped=is_skipped(entry.dead_letter))
        for entry in latest_entries
        if dead_letter_filter.matches(entry.dead_letter)
    ]
    return sorted(entries, key=get_sort_key)


def _scan_dead_letter_topic(
    admin: TopicAdmin, consumer: TopicConsumer
) -> tuple[list[_DeadLetterEntry], set[tuple[str, str | None]]]:
    """Return the latest entry of each message, and the (topic, id) of dead letters whose replay failed."""
    topic = admin.topics.dead_letters
    admin.ensure_topics([topic])
    latest_entries: dict[tuple[str, str], _DeadLetterEntry] = {}
    replayed_keys = set()
    invalid_count = 0
    for record in consumer.scan_topic(admin, topic):
        try:
            dead_letter = parse_dead_letter(record.value)
        except InvalidMessageError:
            invalid_count += 1
            continue
        key = (dead_letter.topic, dead_letter.id)
        if key not in latest_entries or latest_entries[key].published_at_ms <= record.timestamp:
            latest_entries[key] = _DeadLetterEntry(
                dead_letter=replace(dead_letter, original=None),
                position=(record.partition, record.offset),
                published_at_ms=record.timestamp,
                has_copy=dead_letter.original is not None,
            )
        replayed_keys.add((dead_letter.topic, dead_letter.replays))
    if invalid_count:
        logger.warning("%d message(s) on %s are not dead letters.", invalid_count, topic)
    return list(latest_entries.values()), replayed_keys


def _load_replay_state(
    settings: Settings, training_topic: str
) -> tuple[ReplayState, dict[int, SkippedRanges]]:
    """Return the state of the training dead letters, and the skipped offsets. Empty without a registry."""
    if not settings.has_registry():
        return ReplayState(next_offsets={}, pending_ids=set()), {}
    with Registry(settings.get_registry_url()) as registry:
        with registry.read() as db:
            states = get_replay_states(db, training_topic)
        skipped = {partition: SkippedRanges.from_json(state) for partition, state in states.items()}
        return get_replay_state(registry, training_topic), skipped


def _load_originals(
    admin: TopicAdmin, consumer: TopicConsumer, entries: Sequence[_DeadLetterEntry]
) -> Iterator[tuple[_DeadLetterEntry, OriginalMessage]]:
    """Yield each original message that is still available: from its copy, or else from its source topic."""
    entries_by_position = {entry.position: entry for entry in entries if entry.has_copy}
    for record in consumer.scan_topic(admin, admin.topics.dead_letters, entries_by_position):
        if original := parse_dead_letter(record.value).original:
            yield entries_by_position[record.partition, record.offset], original
    for topic in _list_source_topics(admin.topics):
        entries_by_id = {
            entry.dead_letter.id: entry
            for entry in entries
            if not entry.has_copy and entry.dead_letter.topic == topic
        }
        positions = {
            (entry.dead_letter.partition, entry.dead_letter.offset) for entry in entries_by_id.values()
        }
        for record in consumer.scan_topic(admin, topic, positions):
            if entry := entries_by_id.get(get_record_id(record)):
                yield entry, OriginalMessage(record.key, record.value, record.headers)


def _republish_original(
    publisher: Publisher,
    topics: Topics,
    dead_letter: DeadLetter,
    original: OriginalMessage,
    *,
    max_message_bytes: int,
) -> str | None:
    """Publish `original` with the replay header. Return an error message if it is too large, else None."""
    headers = [(name, value) for name, value in original.headers if name != REPLAY_HEADER]
    headers.append((REPLAY_HEADER, dead_letter.id.encode()))
    if dead_letter.topic == topics.requests:
        # A request without an id is identified by its position, which the replay changes. Keep the first id.
        positional_id = f"{dead_letter.topic}-{dead_letter.partition}-{dead_letter.offset}"
        if parse_request(original.value, original.headers, positional_id).id == positional_id:
            headers = [(name, value) for name, value in headers if name != "id"]
            headers.extend(encode_headers(id=positional_id))
    value = original.value or b""
    if estimate_message_bytes(len(value), original.key, headers) > max_message_bytes:
        return f"The message is too large to replay; raise max.message.bytes on {dead_letter.topic}."
    publisher.send(dead_letter.topic, value, original.key, headers)
    return None
