"""One cheap query that tells the threads of a daemon whether the registry has work for them."""

from typing import Any, NamedTuple

from sqlalchemy import Connection, exists, false, func, select
from sqlalchemy.exc import SQLAlchemyError

from sprompts.storage.registry import Registry
from sprompts.storage.schema import batches, events, history, session_metrics, topic_offsets


class PendingWork(NamedTuple):
    revision: int
    train_offset_sum: int
    """The sum of the training topic's stored offsets, which changes whenever a message is stored."""
    has_unpublished_events: bool
    has_complete_batches: bool
    """Some batch waits for a learner, or has a lease that may expire."""
    has_stale_metrics: bool


class PendingWorkReader:
    """Reads `PendingWork` on a connection of its own. Not thread-safe.

    It calls the driver directly: a pool checkout and SQLAlchemy's execution cost five times the query.
    """

    def __init__(self, registry: Registry, train_topic: str) -> None:
        self._engine = registry.engine
        self._db: Connection | None = None
        self._cursor: Any = None
        query = select(
            select(func.coalesce(func.max(history.c.revision), 0)).scalar_subquery(),
            select(func.coalesce(func.sum(topic_offsets.c.next_offset), 0))
            .where(topic_offsets.c.topic == train_topic)
            .scalar_subquery(),
            exists().where(events.c.published == false()),
            exists().where(batches.c.status.in_(("complete", "learning"))),
            exists().where(session_metrics.c.stale_since.is_not(None)),
        )
        self._sql = str(query.compile(self._engine, compile_kwargs={"literal_binds": True}))

    def read_pending_work(self) -> PendingWork | None:
        """Return None if the database fails. The next call then reconnects."""
        try:
            if self._db is None:
                self._db = self._engine.connect()
                self._db.execution_options(isolation_level="AUTOCOMMIT").detach()
                self._cursor = self._db.connection.cursor()
            [(revision, offset_sum, *flags)] = self._cursor.execute(self._sql).fetchall()
        except SQLAlchemyError, self._engine.dialect.loaded_dbapi.Error:
            self.close()
            return None
        return PendingWork(revision, int(offset_sum), *map(bool, flags))

    def close(self) -> None:
        if self._db is not None:
            self._db.invalidate()  # Unlike `close` alone, this attempts no rollback on a broken connection.
            self._db.close()
            self._db = None
