"""Copies rows and id sequences between two registries, of either dialect."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

from sqlalchemy import ColumnElement, Connection, LargeBinary, Table, func, insert, select, text

from sprompts.storage.schema import SQLITE_PAGE_PADDING, samples, sessions
from sprompts.storage.sessions.columns import SESSION_COLUMNS

CHUNK_ROWS = 1000
BLOB_CHUNK_ROWS = 8
"""For tables of images or tensors, whose rows may have many megabytes."""

type RowValues = dict[str, Any]
"""A row, by column key."""


def read_rows(db: Connection, table: Table, *conditions: ColumnElement[bool]) -> Iterator[RowValues]:
    """Yield the rows that match `conditions` in order of primary key, with one chunk in memory at a time."""
    columns = SESSION_COLUMNS if table is sessions else table.c
    query = select(*columns).where(*conditions).order_by(*table.primary_key)
    column_keys = [str(column.key) for column in columns]
    with db.execute(query.execution_options(yield_per=_get_chunk_rows(table))) as result:
        for row in result:
            yield dict(zip(column_keys, row, strict=True))


def insert_rows(db: Connection, table: Table, rows: Iterable[RowValues]) -> None:
    """Insert `rows` one chunk at a time. Samples get the padding that the dialect of `db` needs."""
    if table is samples:
        padding = SQLITE_PAGE_PADDING if db.dialect.name == "sqlite" else None
        rows = (row | {"padding": padding if row["image"] else None} for row in rows)
    for chunk in batched(rows, _get_chunk_rows(table), strict=False):
        db.execute(insert(table), list(chunk))


def remove_id(row: RowValues) -> RowValues:
    """Return `row` without its `id`, so that the database assigns one."""
    return {key: value for key, value in row.items() if key != "id"}


def read_last_id(db: Connection, table: Table) -> int:
    """Return the highest id that `table` has used or reserved, or 0."""
    if db.dialect.name == "sqlite":
        query = text("SELECT seq FROM sqlite_sequence WHERE name = :name")
    else:
        query = text("SELECT pg_sequence_last_value(pg_get_serial_sequence(:name, 'id')::regclass)")
    return max(db.scalar(query, {"name": table.name}) or 0, db.scalar(select(func.max(table.c.id))) or 0)


def reserve_ids(db: Connection, table: Table, last_id: int) -> None:
    """Make `table` assign only ids above `last_id`, and above those that it has used."""
    parameters = {"name": table.name, "last_id": max(last_id, read_last_id(db, table))}
    if db.dialect.name == "sqlite":
        db.execute(text("DELETE FROM sqlite_sequence WHERE name = :name"), parameters)
        db.execute(text("INSERT INTO sqlite_sequence (name, seq) VALUES (:name, :last_id)"), parameters)
    elif parameters["last_id"]:
        db.execute(text("SELECT setval(pg_get_serial_sequence(:name, 'id'), :last_id)"), parameters)


def _get_chunk_rows(table: Table) -> int:
    return BLOB_CHUNK_ROWS if any(isinstance(column.type, LargeBinary) for column in table.c) else CHUNK_ROWS
