"""The query with which an idle daemon polls the registry."""

from contextlib import closing

import pytest

from sprompts.storage.outbox import get_unpublished_events, mark_events_published
from sprompts.storage.pending_work import PendingWork, PendingWorkReader

NO_WORK = PendingWork(0, 0, has_unpublished_events=False, has_complete_batches=False, has_stale_metrics=False)


@pytest.fixture
def reader(registry):
    with closing(PendingWorkReader(registry, "train")) as reader:
        yield reader


def test_each_read_sees_the_latest_commit(registry, reader, ingest, add_active_session):
    assert reader.read_pending_work() == NO_WORK
    add_active_session("day")
    assert reader.read_pending_work() == NO_WORK._replace(revision=1, has_unpublished_events=True)
    ingest.add_complete_batch("night")
    mark_events_published(registry, list(get_unpublished_events(registry)))
    expected = NO_WORK._replace(revision=1, train_offset_sum=21, has_complete_batches=True)
    assert reader.read_pending_work() == expected
    assert registry.truncate_wal()  # An open read transaction would defer erasure.


def test_reading_resumes_after_a_failure(registry, reader):
    assert reader.read_pending_work() == NO_WORK
    for old_name, new_name, expected in (("events", "moved", None), ("moved", "events", NO_WORK)):
        with registry.write() as db:
            db.exec_driver_sql(f"ALTER TABLE {old_name} RENAME TO {new_name}")
        assert reader.read_pending_work() == expected


def test_reading_resumes_after_a_disconnect(registry, reader):
    if registry.is_sqlite:
        pytest.skip("SQLite has no server")
    assert reader.read_pending_work() == NO_WORK
    with registry.read() as db:
        db.exec_driver_sql(
            "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid != pg_backend_pid()"
        )
    assert reader.read_pending_work() is None
    assert reader.read_pending_work() == NO_WORK
