"""Reads the normal classes of sessions, which decide whether the label `anomaly` is correct."""

from collections.abc import Collection
from contextlib import suppress

import orjson
from sqlalchemy import Connection, Text, cast, select

from sprompts.storage.schema import sessions


def load_normal_classes(db: Connection, session_ids: Collection[int]) -> dict[int, str]:
    """Return the normal class of each of `session_ids` that has one."""
    if not session_ids:
        return {}
    # Parsed here, because one session with corrupt details must not stop the monitor.
    query = select(sessions.c.id, cast(sessions.c.details, Text)).where(sessions.c.id.in_(session_ids))
    normal_classes = {}
    for session_id, details in db.execute(query):
        with suppress(orjson.JSONDecodeError):
            match orjson.loads(details):
                case {"normal": str(normal_class)}:
                    normal_classes[session_id] = normal_class
    return normal_classes
