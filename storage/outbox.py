"""The transactional outbox: an event is written in the transaction that causes it, and published later."""

import time
import uuid
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from sprompts.storage.registry import Registry
from sprompts.storage.schema import events
from sprompts.storage.timestamps import format_timestamp

RETENTION_SECONDS = 30 * 86_400
"""The age at which a published event is deleted."""

type EventBody = dict[str, Any]
"""The JSON object that is published to the events topic."""


def add_event(db: Connection, event_type: str, **fields: Any) -> None:
    """Store an event whose body is `fields`, after a unique `id`, its `type` and the current `time`."""
    now = time.time()
    body = {"id": str(uuid.uuid4()), "type": event_type, "time": format_timestamp(now), **fields}
    db.execute(insert(events).values(time=now, body=body))


def get_unpublished_events(registry: Registry, limit: int = 500) -> dict[int, EventBody]:
    """Return the oldest `limit` unpublished events by row id, oldest first."""
    query = select(events).where(events.c.published.is_(False)).order_by(events.c.id).limit(limit)
    with registry.read() as db:
        return {row.id: row.body for row in db.execute(query)}


def has_event(registry: Registry, event_id: str) -> bool:
    """Return whether the outbox holds the event whose body has this `id`."""
    query = select(events.c.id).where(events.c.body["id"].as_string() == event_id).limit(1)
    with registry.read() as db:
        return db.scalar(query) is not None


def mark_events_published(registry: Registry, row_ids: Collection[int]) -> None:
    """Mark these events as published, and delete published events older than `RETENTION_SECONDS`."""
    with registry.write() as db:
        db.execute(update(events).where(events.c.id.in_(row_ids)).values(published=True))
        db.execute(delete(events).where(events.c.published, events.c.time < time.time() - RETENTION_SECONDS))
