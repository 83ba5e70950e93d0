"""The isolation level and the TLS defaults of PostgreSQL connections."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
import trustme
from fixtures.postgres_server import PostgresServer
from sqlalchemy import make_url, text

from sprompts.storage import schema
from sprompts.storage.postgresql_tls import build_tls_defaults
from sprompts.storage.registry import Registry, StorageError
from sprompts.storage.sessions.revisions import activate_session, get_current_revision

# The resolver expands it to 127.0.0.1, but it is not in a form that counts as loopback.
REMOTE_HOST = "127.1"


@pytest.fixture(autouse=True)
def _default_libpq_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="module")
def tls_server():
    """The URL of a server whose certificate names only 127.0.0.1, and the path of its CA's certificate."""
    with tempfile.TemporaryDirectory(prefix="sprompts-postgres-") as name:
        directory = Path(name)
        server = PostgresServer(directory)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(directory / "ca.pem")
        key_path = directory / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key_path)
        key_path.chmod(0o600)
        shutil.chown(key_path, directory.stat().st_uid)
        with server.run(ssl="on", ssl_cert_file=key_path, ssl_key_file=key_path):
            yield server.url, directory / "ca.pem"


def build_remote_url(url, **query):
    return make_url(url).set(host=REMOTE_HOST, query=query).render_as_string(hide_password=False)


def is_encrypted(url):
    with Registry(url) as registry, registry.read() as db:
        return db.scalar(text("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"))


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_concurrent_writers_succeed_under_another_default_isolation(
    postgres_url, make_session, identity, level
):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        database = make_url(postgres_url).database
        connection.execute(f"ALTER DATABASE {database} SET default_transaction_isolation = '{level}'")

    def activate_domain(index):
        with registry.write() as db:
            activate_session(db, make_session(f"domain {index}"), identity, parent_id=None)

    with Registry(postgres_url) as registry, ThreadPoolExecutor(4) as executor:
        registry.vacuum_table(schema.tensors)  # It changes the level of a pooled connection.
        list(executor.map(activate_domain, range(12)))
        assert get_current_revision(registry) == (12, tuple(range(1, 13)))
        with registry.read() as db:
            assert db.scalar(text("SHOW transaction_isolation")) == "read committed"


def test_remote_server_with_an_unknown_authority_is_refused(tls_server):
    with pytest.raises(StorageError, match=r"certificate verify failed.*sslrootcert=FILE.*sslmode=prefer"):
        Registry(build_remote_url(tls_server[0]))


def test_remote_server_without_tls_is_refused_unless_the_url_allows_it(postgres_url):
    with pytest.raises(StorageError, match=r"does not support SSL.*sslmode=prefer"):
        Registry(build_remote_url(postgres_url))
    assert not is_encrypted(build_remote_url(postgres_url, sslmode="prefer"))


def test_remote_server_with_another_name_is_refused(tls_server):
    url, ca_path = tls_server
    query = {"sslrootcert": str(ca_path), "host": "db.invalid", "hostaddr": REMOTE_HOST}
    with pytest.raises(StorageError, match="does not match host name"):
        Registry(build_remote_url(url, **query))


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "PGSSLROOTCERT", None])
def test_remote_server_with_a_trusted_authority_is_accepted(tls_server, monkeypatch, variable):
    url, ca_path = tls_server
    if variable:
        monkeypatch.setenv(variable, str(ca_path))
    assert is_encrypted(build_remote_url(url, **{} if variable else {"sslrootcert": str(ca_path)}))


@pytest.mark.parametrize(
    ("parameters", "variables", "expected_mode"),
    [
        ({}, {}, None),
        ({"host": "/run/postgresql"}, {}, None),
        ({"host": "localhost,::1"}, {}, None),
        ({"host": "db", "hostaddr": "127.0.0.1"}, {}, None),
        ({"host": "db", "sslmode": "disable"}, {}, None),
        ({"host": "db"}, {"PGSSLMODE": "prefer"}, None),
        ({"host": "localhost,db"}, {}, "verify-full"),
        ({"host": "localhost", "hostaddr": "192.0.2.1"}, {}, "verify-full"),
        ({}, {"PGHOST": "db"}, "verify-full"),
    ],
)
def test_verification_applies_to_remote_hosts_without_a_chosen_mode(
    monkeypatch, parameters, variables, expected_mode
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert build_tls_defaults(parameters).get("sslmode") == expected_mode
