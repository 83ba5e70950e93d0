"""`get_wait_reason` reads an existing registry, and never creates or migrates one."""

import sqlite3
from contextlib import closing

from sprompts.daemon.operations.wait_reason import get_wait_reason
from sprompts.daemon.settings import Settings
from sprompts.storage import schema
from sprompts.storage.registry import Registry


def test_missing_registry_is_not_created(tmp_path):
    home = tmp_path / "home"
    assert get_wait_reason(Settings(home=home)) is None
    assert get_wait_reason(Settings(home=home, database_url=f"sqlite:///{tmp_path}/registry.db")) is None
    assert list(tmp_path.iterdir()) == []


def test_empty_database_is_not_migrated(tmp_path):
    settings = Settings(home=tmp_path)
    settings.default_database_path.touch()
    assert get_wait_reason(settings) is None
    with closing(sqlite3.connect(settings.default_database_path)) as db:
        assert db.execute("SELECT name FROM sqlite_master").fetchall() == []


def test_reason_is_read_only_from_a_registry_with_the_current_schema(database_url):
    settings = Settings(database_url=database_url)
    with Registry(database_url) as registry:
        assert "start one with `sprompts serve`" in get_wait_reason(settings)
        with registry.write() as db:
            db.exec_driver_sql(f"UPDATE {schema.VERSION_TABLE} SET version_num = 'other'")
    assert get_wait_reason(settings) is None
