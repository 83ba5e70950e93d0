"""The database connection and its transactions.

Throughout `storage`, a function that takes a `Registry` opens its own transaction, and a function that takes
a connection `db` runs in the caller's.
"""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import orjson
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, inspect, make_url, select, text
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from sprompts.errors import SpromptsError
from sprompts.storage import schema

WRITE_LOCK_ID = int.from_bytes(b"sprompts")
"""The PostgreSQL advisory lock that serializes exclusive transactions."""

BUSY_TIMEOUT_SECONDS = 30
"""How long a SQLite connection waits for a lock."""

IDLE_TRANSACTION_TIMEOUT_SECONDS = 30
"""PostgreSQL ends a write transaction that is idle for this long, so a frozen process releases its locks."""

_DEFAULT_PAGE_CACHE_KIB = 2000
_LARGE_PAGE_CACHE_KIB = 64 << 10
_CHECKPOINT_TIMEOUT_MS = 1000
_CHECKPOINT_REQUEST_KEY = "checkpoint_requested"
_JSON_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS


class StorageError(SpromptsError):
    """The database is unreachable or rejected a statement. A retry may succeed."""


class Registry:
    """A SQLite or PostgreSQL database, created or migrated when it is opened. Thread-safe.

    Args:
        url: A SQLAlchemy database URL.
        migrate: If false, raise `SpromptsError` instead of creating or migrating the database.
        create: If false, raise `SpromptsError` if the database holds no registry of any version.

    Attributes:
        uuid: The id that the registry was given when it was created.
        location: `url` without its password, for display.
    """

    def __init__(self, url: str, *, migrate: bool = True, create: bool = True) -> None:
        self._url = _parse_url(url)
        backend = self._url.get_backend_name()
        self.is_sqlite = backend == "sqlite"
        # The query string may contain a password too.
        self.location = self._url.set(query={}, drivername=backend).render_as_string()
        self._tls_advice: str | None = None
        if self.is_sqlite:
            self.engine = _create_sqlite_engine(self._url, create_file=migrate and create)
        else:
            with self._translate_errors():
                self.engine, self._tls_advice = _create_postgresql_engine(self._url)
        try:
            self._ensure_current_schema(migrate=migrate, create=create)
            with self.read() as db:
                self.uuid: str = db.execute(select(schema.registry.c.uuid)).scalar_one()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Yield a connection that never blocks on a writer. Each statement sees the latest commit."""
        with self._translate_errors(), self.engine.connect() as db:
            yield db

    @contextmanager
    def read_snapshot(self) -> Iterator[Connection]:
        """Yield a connection whose statements all see the same commit. It does not block writers."""
        with self.read() as db:
            if self.is_sqlite:
                db.exec_driver_sql("BEGIN")
            else:
                db.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            yield db

    @contextmanager
    def write(self, *, exclusive: bool = True) -> Iterator[Connection]:
        """Yield a connection in a transaction, which commits unless the block raises.

        Args:
            exclusive: Serialize with all other exclusive transactions, so that what this one reads stays
                valid until it commits. If false, PostgreSQL locks only the modified rows. SQLite always
                serializes writers.
        """
        with self._translate_errors(), self.engine.begin() as db:
            if self.is_sqlite:
                db.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                timeout = f"{IDLE_TRANSACTION_TIMEOUT_SECONDS}s"
                set_timeout = f"set_config('idle_in_transaction_session_timeout', '{timeout}', true)"
                acquire_lock = f", pg_advisory_xact_lock({WRITE_LOCK_ID})" if exclusive else ""
                db.exec_driver_sql(f"SELECT {set_timeout}{acquire_lock}")
            yield db
            is_checkpoint_requested = db.info.pop(_CHECKPOINT_REQUEST_KEY, False)
        if is_checkpoint_requested:
            with suppress(StorageError):  # The transaction has committed, so the caller must not repeat it.
                self.truncate_wal()

    def truncate_wal(self) -> bool:
        """Truncate SQLite's write-ahead log, which retains deleted rows. Does nothing on PostgreSQL.

        Returns:
            False if an open reader blocked the checkpoint.
        """
        if not self.is_sqlite:
            return True
        with self.read() as db:
            # The checkpoint blocks writers while it waits for readers, so its timeout is short.
            db.exec_driver_sql(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MS}")
            try:
                blocked = db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
                return not blocked
            finally:
                db.exec_driver_sql(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000}")

    def vacuum_table(self, table: Table) -> None:
        """Make the space of the deleted rows of `table` reusable. SQLite does that at each commit."""
        if not self.is_sqlite:
            with self.read() as db:
                db.execution_options(isolation_level="AUTOCOMMIT")
                db.exec_driver_sql(f"VACUUM (SKIP_LOCKED) {table.name}")

    def close(self) -> None:
        self.engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ensure_current_schema(self, *, migrate: bool, create: bool) -> None:
        revision = self._get_schema_revision()
        if revision == schema.REVISION:
            return
        if not migrate or (revision is None and not create):
            raise SpromptsError(
                f"The registry at {self.location} has schema revision {revision or 'none'}; "
                f"expected {schema.REVISION}."
            )
        # Alembic is slow to import and rarely needed. It logs during the import, so set its level first.
        logging.getLogger("alembic").setLevel(logging.WARNING)
        from sprompts.storage.migrate import migrate_registry

        with self._translate_errors():
            migrate_registry(self)

    def _get_schema_revision(self) -> str | None:
        """Return the Alembic revision of the database, or None if it has no version table yet."""
        with self.read() as db:
            if not inspect(db).has_table(schema.VERSION_TABLE):
                return None
            return db.scalar(text(f"SELECT version_num FROM {schema.VERSION_TABLE}"))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise SQLAlchemy errors as a one-line `StorageError` with passwords redacted."""
        try:
            yield
        except SQLAlchemyError as error:
            driver_error = getattr(error, "orig", None) or error
            cause = str(driver_error).strip().partition("\n")[0].rstrip(".")
            for password in (self._url.password, *self._url.normalized_query.get("password", ())):
                if password:
                    cause = cause.replace(password, "***")
            if self._tls_advice and ("SSL" in cause or "certificate" in cause):
                cause = f"{cause}. {self._tls_advice}"
            raise StorageError(f"Cannot use the registry at {self.location}: {cause}.") from None


def request_checkpoint(db: Connection) -> None:
    """Have `Registry.write` move SQLite's write-ahead log into the database file after `db` commits."""
    db.info[_CHECKPOINT_REQUEST_KEY] = True


@contextmanager
def enlarge_page_cache(db: Connection) -> Iterator[None]:
    """Let SQLite keep a large index in memory during the block, so that it writes each changed page once."""
    if db.dialect.name != "sqlite":
        yield
        return
    db.exec_driver_sql(f"PRAGMA cache_size = -{_LARGE_PAGE_CACHE_KIB}")
    try:
        yield
    finally:
        db.exec_driver_sql(f"PRAGMA cache_size = -{_DEFAULT_PAGE_CACHE_KIB}")


def _parse_url(url: str) -> URL:
    """Validate `url` and select the driver. Errors never quote it, since it may contain a password."""
    try:
        parsed = make_url(url)
    except ArgumentError, ValueError:
        raise SpromptsError(
            "The database URL is invalid; expected the form postgresql://user:password@host/name."
        ) from None
    if "@" in (parsed.host or ""):
        # The end of the password was parsed as the host, which connection errors would display.
        raise SpromptsError("Write @ as %40 in the password of the database URL.")
    backend = parsed.get_backend_name()
    if backend in ("postgres", "postgresql"):
        return parsed.set(drivername="postgresql+psycopg")
    if backend == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return parsed.set(drivername="sqlite")
    raise SpromptsError("The database URL must name a PostgreSQL database or a SQLite file.")


def _create_engine(url: URL, **options: Any) -> Engine:
    return create_engine(
        url,
        hide_parameters=True,
        json_serializer=lambda value: orjson.dumps(value, option=_JSON_OPTIONS).decode(),
        json_deserializer=orjson.loads,
        **options,
    )


def _create_postgresql_engine(url: URL) -> tuple[Engine, str | None]:
    """Return the engine and, if it verifies the server by default, the advice for a TLS error."""
    from sprompts.storage import postgresql_tls  # It imports psycopg, which SQLite does not need.

    _, url_parameters = url.get_dialect()().create_connect_args(url)
    tls_defaults = postgresql_tls.build_tls_defaults(url_parameters)
    # With libpq's defaults, an unreachable server blocks a thread for many minutes.
    timeouts = {"connect_timeout": "10", "keepalives_idle": "30", "tcp_user_timeout": "60000"}
    engine = _create_engine(
        url.set(query={**timeouts, **tls_defaults, **url.query}),
        pool_pre_ping=True,
        # At a stricter level, `write` would read a snapshot from before it acquired its lock.
        isolation_level="READ COMMITTED",
    )
    return engine, postgresql_tls.VERIFICATION_ADVICE if tls_defaults else None


def _create_sqlite_engine(url: URL, *, create_file: bool) -> Engine:
    path = Path(str(url.database))
    try:
        if not path.exists():
            if not create_file:
                raise SpromptsError(f"There is no registry at {path}.")
            path.touch(mode=0o600)
    except OSError as error:
        raise SpromptsError(f"Cannot create the registry at {path}: {error.strerror}.") from None
    # isolation_level=None disables the driver's implicit transactions, so `write` can BEGIN IMMEDIATE.
    engine = _create_engine(url, connect_args={"timeout": BUSY_TIMEOUT_SECONDS, "isolation_level": None})

    @event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA temp_store = MEMORY")
        # In pages. One that is spilled and changed again makes the commit reread the transaction's log.
        connection.execute("PRAGMA cache_spill = 20000")

    return engine
