"""Keeps the timeouts of open batches, which are stored as Unix times, valid when the system clock is set."""

import time

from sqlalchemy import case, update

from sprompts.storage.batches.records import OPEN_STATUSES
from sprompts.storage.registry import Registry
from sprompts.storage.schema import batches, topic_offsets


def rebase_timeouts(registry: Registry, topic_name: str, step_seconds: float) -> None:
    """Adapt the stored times to a clock that was just set forward by `step_seconds`, or back if negative.

    No timeout expires early, even if several processes report the same step, and none is delayed by more than
    its own length. With 0, only the times that lie in the future are corrected.
    """
    now = time.time()
    is_open = batches.c.status.in_(OPEN_STATUSES)
    shift_seconds = max(step_seconds, 0)
    values = {
        column: case((column + shift_seconds > now, now), else_=column + shift_seconds)
        for column in (batches.c.created_at, batches.c.last_message_at)
    }
    restart_interval = update(topic_offsets).where(topic_offsets.c.topic == topic_name)
    if not step_seconds:
        restart_interval = restart_interval.where(topic_offsets.c.caught_up_until > now)
    with registry.write() as db:
        db.execute(update(batches).where(is_open).values(values))
        db.execute(restart_interval.values(caught_up_since=None, caught_up_until=None))
