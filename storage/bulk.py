"""Statements that transfer many rows in one driver call, as a single JSON array.

sqlite3 releases the GIL once per row, and while the predictor is busy it may wait 5 ms to reacquire it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import orjson
from sqlalchemy import (
    JSON,
    Column,
    ColumnElement,
    Connection,
    Select,
    Table,
    Text,
    cast,
    func,
    literal,
    literal_column,
    select,
    true,
)
from sqlalchemy.dialects import postgresql, sqlite


def fetch_rows(db: Connection, query: Select[Any]) -> list[list[Any]]:
    """Return the rows of `query` as lists, in no particular order."""
    subquery = query.subquery()
    if db.dialect.name == "sqlite":
        columns = [func.json(column) if isinstance(column.type, JSON) else column for column in subquery.c]
        json_rows = func.json_group_array(func.json_array(*columns), type_=JSON)
    else:
        json_rows = func.json_agg(func.json_build_array(*subquery.c), type_=JSON)
    return db.scalar(select(json_rows)) or []


def build_in_clause(db: Connection, column: Column[int], values: Collection[int]) -> ColumnElement[bool]:
    """Build `column IN values` with one bound parameter, whatever the number of `values`."""
    json_values = literal(orjson.dumps(list(values)).decode(), Text)
    if db.dialect.name == "sqlite":
        return column.in_(select(func.json_each(json_values).table_valued("value").c.value))
    elements = func.json_array_elements_text(cast(json_values, JSON)).table_valued("value")
    return column.in_(select(cast(elements.c.value, column.type)))


def upsert_rows(
    db: Connection,
    table: Table,
    columns: Sequence[str],
    rows: Sequence[Sequence[Any]],
    *,
    conflict_columns: Sequence[str],
    merge: Mapping[str, Callable[[Any, Any], Any]] | None = None,
) -> None:
    """Insert `rows` into `table`, and update those that already exist.

    Args:
        columns: The key of the column for each value of a row.
        conflict_columns: The keys of the unique columns that identify a row.
        merge: By column key, a function from the stored and the new value to the SQL expression to store.
            Other columns are overwritten.
    """
    if not rows:
        return
    json_rows = literal(orjson.dumps(rows, default=tuple).decode(), Text)
    statement: sqlite.Insert | postgresql.Insert
    values: list[ColumnElement[Any]]
    if db.dialect.name == "sqlite":
        statement = sqlite.insert(table)
        row = func.json_each(json_rows).table_valued("value").c.value
        values = [func.json_extract(row, f"$[{index}]") for index in range(len(columns))]
    else:
        statement = postgresql.insert(table)
        row = func.jsonb_array_elements(cast(json_rows, postgresql.JSONB)).table_valued("value").c.value
        values = [
            cast(row.op("->>")(literal_column(str(index))), table.c[key].type)
            for index, key in enumerate(columns)
        ]
    # Without a WHERE clause, SQLite parses the ON of ON CONFLICT as a join condition.
    statement = statement.from_select(columns, select(*values).where(true()))
    updates: dict[str, Any] = {key: statement.excluded[key] for key in columns if key not in conflict_columns}
    for key, merge_values in (merge or {}).items():
        updates[key] = merge_values(table.c[key], updates[key])
    # SQLAlchemy would render strings in `index_elements` verbatim, without mapping keys to SQL names.
    index_elements = [table.c[key] for key in conflict_columns]
    db.execute(statement.on_conflict_do_update(index_elements=index_elements, set_=updates))
