"""Real servers for the tests. Kafka and SQL clients are imported inside fixtures: `model/` needs neither.

`TEST_BROKERS` (`host:port`) and `TEST_POSTGRES_URL` (a user who may create databases) name servers that
are already running. Without them, each pytest process starts its own.
"""

import os
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[1]

pytest_plugins = ["fixtures.tiny_backbones", "fixtures.unusual_images"]


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Hide the user's settings, so that no test can reach their registry or brokers."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.upper().startswith("SPROMPTS_")]:
            patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.chdir(tmp_path_factory.mktemp("cwd"))  # The working directory may hold a sprompts.toml.
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The directory of the public image sets, which are too large for the repository."""
    directory = REPOSITORY.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip(f"needs the public image sets in {directory}")
    return directory


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """`host:port` of a Kafka broker. All tests share it, so each must use a unique topic prefix."""
    if address := os.environ.get("TEST_BROKERS"):
        yield address
        return
    from sprompts.daemon.local_broker.broker import run_local_broker

    with run_local_broker(tmp_path_factory.mktemp("kafka")) as local_broker:
        yield local_broker.address


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """The URL of an empty database, once for each supported dialect."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'registry.db'}"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def postgres_url(create_postgres_database):
    with create_postgres_database() as url:
        yield url


@pytest.fixture(scope="session")
def create_postgres_database(_postgres_server_url):
    """A context manager that creates an empty PostgreSQL database, yields its URL and drops it."""
    import psycopg
    from sqlalchemy import make_url

    @contextmanager
    def create_database():
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(_postgres_server_url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
            yield make_url(_postgres_server_url).set(database=name).render_as_string(hide_password=False)
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")

    return create_database


@pytest.fixture(scope="session")
def _postgres_server_url():
    if url := os.environ.get("TEST_POSTGRES_URL"):
        yield url
        return
    from fixtures.postgres_server import PostgresServer

    # The account that runs PostgreSQL cannot read pytest's temporary directories.
    with tempfile.TemporaryDirectory(prefix="sprompts-postgres-") as directory:
        server = PostgresServer(Path(directory))
        with server.run():
            yield server.url
