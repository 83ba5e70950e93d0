"""The columns of `sessions` for queries. One row with corrupt JSON must not fail a query on all rows."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import JSON, Dialect, TypeDecorator, exists, type_coerce
from sqlalchemy.sql.elements import KeyedColumnElement

from sprompts.storage.schema import sessions, tensors


class _LenientJson(TypeDecorator[Any]):
    """JSON that is read as an empty `value_type` if it is invalid or has another type."""

    impl = JSON
    cache_ok = True

    def __init__(self, value_type: type) -> None:
        super().__init__()
        self.value_type = value_type

    def result_processor(self, dialect: Dialect, coltype: Any) -> Callable[[Any], Any]:
        parse_json = super().result_processor(dialect, coltype)  # None if the driver parses JSON.

        def parse_value(stored: Any) -> Any:
            try:
                value = parse_json(stored) if parse_json else stored
            except ValueError:
                value = None
            return value if isinstance(value, self.value_type) else self.value_type()

        return parse_value


CLASSES_COLUMN = type_coerce(sessions.c.classes, _LenientJson(list)).label("classes")
DETAILS_COLUMN = type_coerce(sessions.c.details, _LenientJson(dict)).label("details")

IS_PRUNED_COLUMN = (
    sessions.c.status.not_in(("active", "deleted"))
    & ~exists().where(tensors.c.session_id == sessions.c.id).correlate(sessions)
).label("is_pruned")

SESSION_COLUMNS: tuple[KeyedColumnElement[Any], ...] = (
    *(column for column in sessions.c if column.key not in ("classes", "details")),
    CLASSES_COLUMN,
    DETAILS_COLUMN,
)
"""All columns of the table."""
