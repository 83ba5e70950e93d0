import operator

from sqlalchemy import select

from sprompts.storage.bulk import build_in_clause, fetch_rows, upsert_rows
from sprompts.storage.schema import COUNT_COLUMNS, traffic


def test_bulk_statements_map_column_keys_to_sql_names(registry):
    primary_key = ("bucket_seconds", "bucket_start", "session_id")
    first_rows = [(60, 0, 1, 10, 1, 0, 0), (60, 0, 2, 20, 2, 0, 0)]
    second_rows = [(60, 0, 1, 5, 7, 0, 0), (60, 0, 3, 30, 3, 0, 0)]
    with registry.write() as db:
        for rows in (first_rows, second_rows):
            upsert_rows(
                db,
                traffic,
                (*primary_key, *COUNT_COLUMNS),
                rows,
                conflict_columns=primary_key,
                merge={"prediction_count": operator.add},
            )
        query = select(*traffic.c["session_id", "prediction_count", "novel_count"])
        stored_rows = fetch_rows(db, query.where(build_in_clause(db, traffic.c.session_id, [1, 2])))
    assert sorted(stored_rows) == [[1, 15, 7], [2, 20, 2]]
