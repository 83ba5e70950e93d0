import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine, inspect, make_url, text

from sprompts.daemon.runtime.status_report import get_status_report
from sprompts.errors import SpromptsError
from sprompts.storage import schema
from sprompts.storage.migrate import create_alembic_config
from sprompts.storage.registry import Registry, StorageError

PRINT_UUID_SCRIPT = (
    "import sys; from sprompts.storage.registry import Registry; print(Registry(sys.argv[1]).uuid)"
)


def test_migrations_produce_the_declared_schema(registry):
    with registry.read() as db:
        context = MigrationContext.configure(db, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
    assert ScriptDirectory.from_config(create_alembic_config()).get_current_head() == schema.REVISION


def test_concurrent_processes_create_one_registry(database_url):
    command = [sys.executable, "-c", PRINT_UUID_SCRIPT, database_url]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert len({process.communicate(timeout=120)[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0, 0, 0]


def test_current_registry_opens_without_slow_imports(tmp_path):
    url = f"sqlite:///{tmp_path}/registry.db"
    Registry(url).close()
    script = (
        f"{PRINT_UUID_SCRIPT}; import sprompts.storage.status.snapshot; "
        "print({'alembic', 'kafka', 'torch'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, url], text=True)
    assert output.splitlines()[-1] == "set()"


def test_registry_with_a_newer_schema_is_rejected(registry, database_url):
    with registry.write() as db:
        db.execute(text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(SpromptsError, match="newer version"):
        Registry(database_url)


def test_migrate_false_opens_only_the_current_schema(registry, database_url):
    with Registry(database_url, migrate=False) as reopened:
        assert reopened.uuid == registry.uuid
    with registry.write() as db:
        db.execute(text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '0002'"))
    with pytest.raises(SpromptsError, match=f"schema revision 0002; expected {schema.REVISION}"):
        Registry(database_url, migrate=False)


def test_migrate_false_creates_no_sqlite_file(tmp_path):
    with pytest.raises(SpromptsError, match="There is no registry"):
        Registry(f"sqlite:///{tmp_path}/registry.db", migrate=False)
    assert list(tmp_path.iterdir()) == []


def test_migrate_false_creates_no_postgresql_table(postgres_url):
    with pytest.raises(SpromptsError, match="schema revision none"):
        Registry(postgres_url, migrate=False)
    engine = create_engine(make_url(postgres_url).set(drivername="postgresql+psycopg"))
    assert inspect(engine).get_table_names() == []
    engine.dispose()


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg2"])
def test_any_postgresql_scheme_works_and_status_omits_the_password(postgres_url, scheme):
    with Registry(f"{scheme}://{postgres_url.partition('://')[2]}") as registry:
        assert make_url(postgres_url).password not in str(get_status_report(registry).to_json())


def test_errors_omit_the_password(postgres_url):
    wrong_url = make_url(postgres_url).set(password="hunter2").render_as_string(hide_password=False)
    urls = (wrong_url, f"{wrong_url}?password=hunter2", wrong_url.replace("hunter2", "x@hunter2"), "hunter2")
    for url in urls:
        with pytest.raises(SpromptsError) as error:
            Registry(url)
        assert "hunter2" not in str(error.value)


def test_error_names_a_file_that_is_not_a_database(tmp_path):
    (tmp_path / "notes").write_text("not a database " * 100)
    with pytest.raises(StorageError, match="notes: file is not a database"):
        Registry(f"sqlite:///{tmp_path}/notes")
