"""The clock and the formatting of stored timestamps, which are Unix seconds."""

import time
from datetime import UTC, datetime

from sqlalchemy import Connection, func, select


def get_database_time(db: Connection) -> float:
    """Return the Unix time of the database's host, on which all daemons of a registry agree."""
    if db.dialect.name == "sqlite":
        return time.time()
    return db.execute(select(func.date_part("epoch", func.clock_timestamp()))).scalar_one()


def format_timestamp(seconds: float) -> str:
    """Format Unix `seconds` as ISO 8601 in UTC, with millisecond precision.

    >>> format_timestamp(1.5)
    '1970-01-01T00:00:01.500Z'
    """
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
