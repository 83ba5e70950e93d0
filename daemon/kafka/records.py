"""The type of a consumed Kafka record, and offset arithmetic on records."""

from collections.abc import Iterable

from kafka.consumer.fetcher import ConsumerRecord as Record

__all__ = ["Record", "get_next_offsets"]


def get_next_offsets(records: Iterable[Record]) -> dict[int, int]:
    """Map each partition to the offset after its last record. `records` must be in offset order."""
    return {record.partition: record.offset + 1 for record in records}
