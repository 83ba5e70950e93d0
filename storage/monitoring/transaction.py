"""The lock that serializes all writers of the monitoring tables."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, update

from sprompts.storage.registry import Registry, enlarge_page_cache
from sprompts.storage.schema import monitor_state


@contextmanager
def open_monitoring_transaction(registry: Registry) -> Iterator[Connection]:
    """Open a write transaction that holds the monitoring lock.

    On PostgreSQL it does not block writers of the registry's other tables.
    """
    with registry.write(exclusive=False) as db, enlarge_page_cache(db):
        lock_monitoring_tables(db)
        yield db


def lock_monitoring_tables(db: Connection) -> None:
    """Lock the only row of `monitor_state` until the transaction ends, with a no-op update."""
    db.execute(update(monitor_state).values(last_prediction_id=monitor_state.c.last_prediction_id))
