"""Backup and restore, within one registry and between the two dialects."""

import json
import shutil
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from sqlalchemy import update

from sprompts.errors import SpromptsError
from sprompts.protocol.training import Marker
from sprompts.storage import schema
from sprompts.storage.backup import file, restore
from sprompts.storage.backup.file import open_backup, write_backup
from sprompts.storage.backup.restore import ID_GAP, MONITORING_TABLES, restore_backup
from sprompts.storage.backup.rows import read_rows
from sprompts.storage.batches.buffer import get_or_open_batch
from sprompts.storage.batches.leases import LeaseLostError, claim_batch, finish_batch
from sprompts.storage.batches.operations import discard_batch
from sprompts.storage.batches.queries import list_batches
from sprompts.storage.batches.samples import StoredSamples
from sprompts.storage.offsets import get_next_offsets, record_caught_up
from sprompts.storage.outbox import get_unpublished_events
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.deletion import delete_session
from sprompts.storage.sessions.history import list_history
from sprompts.storage.sessions.pruning import prune_sessions
from sprompts.storage.sessions.queries import list_sessions, load_parent
from sprompts.storage.sessions.revisions import activate_session, get_current_revision, roll_back_sessions

FORMATS_DIRECTORY = Path(__file__).parents[2] / "formats"


@pytest.fixture
def backup_path(tmp_path):
    (tmp_path / "100% a?b").mkdir()
    return tmp_path / "100% a?b" / "backup.db"


@pytest.fixture
def new_registry(request, registry, tmp_path):
    """An empty registry in the dialect that `registry` does not use."""
    url = request.getfixturevalue("postgres_url") if registry.is_sqlite else f"sqlite:///{tmp_path}/new.db"
    with Registry(url) as other_registry:
        yield other_registry


def restore_file(registry, path, **options):
    with open_backup(path, registry, path.parent) as backup:
        return restore_backup(registry, backup, path.name, **options)[0].to_json()


def get_statuses(registry):
    return [session.status for session in list_sessions(registry)]


def dump_tables(registry, tables=schema.metadata.sorted_tables):
    with registry.read() as db:
        return {table.name: [row | {"padding": None} for row in read_rows(db, table)] for table in tables}


def add_session(registry, session, identity):
    with registry.write() as db:
        return activate_session(db, session, identity, parent_id=None, fresh=True)


def test_restore_handles_every_table():
    merged_names = "registry sessions tensors history batches samples markers buffer letters positions events"
    handled_names = {*merged_names.split(), *(table.name for table in MONITORING_TABLES)}
    assert schema.metadata.tables.keys() - handled_names == {schema.heartbeats.name}


def test_restore_keeps_groups_and_normal_classes(registry, new_registry, ingest, backup_path):
    ingest.add_complete_batch("dusk", normal="a")
    samples = [replace(sample, group=sample.id) for sample in ingest.create_samples(3, "dawn")]
    ingest.send_messages(*samples, Marker("dawn", count=20, normal="b"))
    write_backup(registry, backup_path)
    restore_file(new_registry, backup_path)
    dusk_batch, dawn_batch = list_batches(new_registry)
    assert (dusk_batch.normal_class, dawn_batch.normal_class) == ("a", "b")
    assert StoredSamples(new_registry, dawn_batch.id).groups == ["0", "1", "2"]


def test_restore_moves_a_registry_to_the_other_dialect_and_skips_ids(
    registry, new_registry, ingest, add_active_session, make_session, identity, backup_path
):
    for domain in ("day", "day", "night", "fog"):
        add_active_session(domain)
    delete_session(registry, 4)
    ingest.add_complete_batch("dusk")
    ingest.send_messages(*ingest.create_samples(5, "dawn"))
    write_backup(registry, backup_path)
    assert [(path.name, path.stat().st_mode & 0o777) for path in backup_path.parent.iterdir()] == [
        ("backup.db", 0o600)
    ]

    assert restore_file(new_registry, backup_path)["activated"] == [2, 3]
    tables = [
        table
        for table in schema.metadata.sorted_tables
        if table.name not in ("registry", "history", "events")
    ]
    assert dump_tables(new_registry, tables) == dump_tables(registry, tables)
    assert list_history(new_registry)[:-1] == list_history(registry)[:-1]
    assert get_current_revision(new_registry) == (5 + ID_GAP + 1, (2, 3))
    # The reserved ids survive a second backup, though no row has one.
    write_backup(new_registry, backup_path, overwrite=True)
    with Registry(f"sqlite:///{backup_path.parents[1]}/third.db") as third_registry:
        restore_file(third_registry, backup_path)
        assert add_session(third_registry, make_session("day"), identity) == 4 + 2 * ID_GAP + 1
    assert add_session(new_registry, make_session("day"), identity) == 4 + ID_GAP + 1
    with new_registry.write() as db:
        assert get_or_open_batch(db, "noon", None) == 2 + ID_GAP + 1


def test_backup_is_a_snapshot_and_does_not_block_writers(
    registry, new_registry, add_active_session, backup_path, monkeypatch
):
    add_active_session("day")

    def read_rows_after_a_write(db, table):
        if table is schema.history:
            add_active_session("night")
        return read_rows(db, table)

    monkeypatch.setattr(file, "read_rows", read_rows_after_a_write)
    summary = write_backup(registry, backup_path)
    assert (summary.revision, summary.session_count) == (1, 1)
    assert restore_file(new_registry, backup_path)["activated"] == [1]


def test_restore_in_place_loses_nothing_and_can_be_undone(registry, ingest, add_active_session, backup_path):
    add_active_session("day")
    write_backup(registry, backup_path)
    add_active_session("day")
    add_active_session("night")
    batch_id = ingest.add_complete_batch("dusk")
    write_backup(registry, backup_path.with_name("later.db"))

    restore_file(registry, backup_path, reason="bad labels")
    assert get_statuses(registry) == ["active", "rolled_back", "rolled_back"]
    assert get_current_revision(registry) == (4, (1,))
    entry = list_history(registry)[-1]
    assert (entry.action, entry.reason) == ("restore_backup", "bad labels (restore of backup.db)")
    event = list(get_unpublished_events(registry).values())[-1]
    assert (event["type"], event["activated"], event["rolled_back"]) == ("registry.restored", [1], [2, 3])
    assert len(StoredSamples(registry, batch_id)) == 20
    with registry.read() as db:
        assert get_next_offsets(db, ingest.topic)[0] == 21

    restore_file(registry, backup_path.with_name("later.db"))
    assert get_statuses(registry) == ["replaced", "active", "active"]
    assert add_active_session("day") == 4


def test_removed_sessions_and_batches_return_only_on_request(
    registry, ingest, add_active_session, backup_path
):
    for domain in ("day", "day", "night"):
        add_active_session(domain)
    batch_id = ingest.add_complete_batch("dusk")
    write_backup(registry, backup_path)
    roll_back_sessions(registry, 2)
    delete_session(registry, 3)
    discard_batch(registry, batch_id)

    result = restore_file(registry, backup_path)
    assert (result["excluded"], result["excluded_batches"]) == ([2, 3], [batch_id])
    assert get_statuses(registry) == ["active", "rolled_back", "deleted"]
    assert [row["session_id"] for row in dump_tables(registry)["tensors"]] == [1, 2]
    assert list_batches(registry) == dump_tables(registry)["samples"] == []

    restore_file(registry, backup_path, include_removed=True)
    assert get_statuses(registry) == ["replaced", "active", "active"]
    assert load_parent(registry, "night").session.tensors == b"tensors of night"
    assert [(batch.id, batch.status) for batch in list_batches(registry)] == [(batch_id, "complete")]
    assert StoredSamples(registry, batch_id)[19].image.startswith(b"pixels of 19;")


def test_descendant_of_a_rolled_back_session_stays_rolled_back(registry, add_active_session, backup_path):
    add_active_session("day")
    write_backup(registry, backup_path)
    add_active_session("day")
    write_backup(registry, backup_path.with_name("later.db"))
    restore_file(registry, backup_path)
    roll_back_sessions(registry, 1)

    result = restore_file(registry, backup_path.with_name("later.db"))
    assert get_statuses(registry) == ["rolled_back", "rolled_back"]
    assert result["excluded"] == [1, 2]


def test_samples_that_joined_a_held_batch_since_the_backup_are_not_added_again(registry, ingest, backup_path):
    def complete_after_idle_time():
        with registry.write() as db:
            for seconds in (0, 20, 40):
                record_caught_up(db, ingest.topic, (0, 1), time.time() + seconds, resumed=not seconds)
        return ingest.run_completion()

    ingest.send_messages(*ingest.create_samples(20), Marker("night", 25))
    assert complete_after_idle_time()[0].is_held
    ingest.send_messages(*ingest.create_samples(5, first_id=20))
    write_backup(registry, backup_path)
    assert [batch.sample_count for batch in complete_after_idle_time()] == [25]

    restore_file(registry, backup_path)
    assert [batch.sample_count for batch in list_batches(registry)] == [25]


def test_later_backup_carries_deletions_and_samples_and_respects_the_target(
    registry, new_registry, ingest, add_active_session, backup_path
):
    add_active_session("day")
    add_active_session("night")
    ingest.send_messages(*ingest.create_samples(5))
    write_backup(registry, backup_path)
    restore_file(new_registry, backup_path)
    delete_session(new_registry, 1)
    add_active_session("day")
    delete_session(registry, 2)
    add_active_session("fog")
    ingest.send_messages(*ingest.create_samples(5, first_id=5))
    write_backup(registry, backup_path, overwrite=True)

    result = restore_file(new_registry, backup_path)
    assert (result["deleted"], result["excluded"]) == ([2], [1, 3])
    assert get_statuses(new_registry) == ["deleted", "deleted", "deleted", "active"]
    assert [row["session_id"] for row in dump_tables(new_registry)["tensors"]] == [4]
    assert len(StoredSamples(new_registry, 1)) == 10
    with new_registry.read() as db:
        assert get_next_offsets(db, ingest.topic)[0] == 10


def test_lease_from_before_a_restore_cannot_finish(registry, ingest, make_session, identity, backup_path):
    batch_id = ingest.add_complete_batch("day")
    lease = claim_batch(registry, 600)
    write_backup(registry, backup_path)
    restore_file(registry, backup_path)
    with pytest.raises(LeaseLostError):
        finish_batch(registry, lease, make_session("day"), identity, None)
    assert claim_batch(registry, 600).batch_id == batch_id


def test_restore_repairs_corrupt_and_pruned_sessions(registry, add_active_session, backup_path):
    add_active_session("day")
    add_active_session("day")
    write_backup(registry, backup_path)
    prune_sessions(registry, 0)
    with registry.write() as db:
        db.execute(update(schema.tensors).values(serving=b"corrupt"))
    restore_file(registry, backup_path)
    assert load_parent(registry, "day").id == 2
    roll_back_sessions(registry)
    assert load_parent(registry, "day").id == 1


def test_unrelated_backup_needs_force_and_gets_new_ids(
    registry, new_registry, ingest, add_active_session, make_session, identity, backup_path
):
    add_active_session("day")
    add_active_session("day")
    ingest.send_messages(*ingest.create_samples(5, "dusk"))
    write_backup(registry, backup_path)
    add_session(new_registry, make_session("night"), identity)
    with new_registry.write() as db:
        get_or_open_batch(db, "dusk", None)
    with pytest.raises(SpromptsError, match=r"another registry.*--force"):
        restore_file(new_registry, backup_path)
    restore_file(new_registry, backup_path, force=True)
    assert [(session.id, session.status, session.parent_id) for session in list_sessions(new_registry)] == [
        (1, "rolled_back", None),
        (ID_GAP + 3, "replaced", None),
        (ID_GAP + 4, "active", ID_GAP + 3),
    ]
    assert {batch.status: batch.sample_count for batch in list_batches(new_registry)} == {
        "open": 0,
        "failed": 5,
    }


def test_invalid_file_is_refused_and_changes_nothing(
    registry, add_active_session, make_session, identity, backup_path
):
    add_active_session("day")
    write_backup(registry, backup_path)
    add_active_session("day")
    content = backup_path.read_bytes()
    with closing(sqlite3.connect(backup_path.with_name("foreign"))) as connection:
        connection.execute("CREATE TABLE notes (text)")
    plain_path = backup_path.parents[1] / "plain.db"
    with Registry(f"sqlite:///{plain_path}") as other_registry:
        add_session(other_registry, make_session("day"), replace(identity, method="s-iprompts"))
    plain_content = plain_path.read_bytes()
    expected_tables = dump_tables(registry)
    for invalid_content, expected_error in [
        (b"", "not a backup"),
        (b"text" * 100, "not a backup"),
        (backup_path.with_name("foreign").read_bytes(), "not a backup"),
        (content[:-4096], "damaged"),
        (content.replace(b"tensors of day", b"tensors of dax"), "damaged"),
        (plain_content[:-4096], "damaged"),
        (plain_content.replace(b"tensors of day", b"tensors of dax"), "session 1 is corrupt"),
        (plain_content.replace(schema.REVISION.encode(), b"9999"), "newer version"),
        (plain_content, "the method s-iprompts, not one-pass"),
    ]:
        backup_path.write_bytes(invalid_content)
        with pytest.raises(SpromptsError, match=expected_error):
            restore_file(registry, backup_path, force=True)
    assert dump_tables(registry) == expected_tables


def test_failed_restore_and_failed_backup_change_nothing(
    registry, new_registry, add_active_session, backup_path, monkeypatch
):
    def raise_disk_full(*_, **__):
        raise SpromptsError("disk full")

    add_active_session("day")
    write_backup(registry, backup_path)
    expected_content = backup_path.read_bytes()
    expected_tables = dump_tables(new_registry)
    monkeypatch.setattr(restore, "add_event", raise_disk_full)
    monkeypatch.setattr(file, "reserve_ids", raise_disk_full)
    with pytest.raises(SpromptsError, match="disk full"):
        restore_file(new_registry, backup_path)
    with pytest.raises(SpromptsError, match="disk full"):
        write_backup(registry, backup_path, overwrite=True)
    assert dump_tables(new_registry) == expected_tables
    assert [path.read_bytes() for path in backup_path.parent.iterdir()] == [expected_content]


@pytest.mark.parametrize("revision", ["0002", "0003"])
def test_registry_file_of_an_older_schema_is_migrated(registry, backup_path, revision):
    expected = json.loads((FORMATS_DIRECTORY / f"{revision}.json").read_text())
    shutil.copyfile(FORMATS_DIRECTORY / f"{revision}.db", backup_path)
    restore_file(registry, backup_path)
    assert backup_path.read_bytes() == (FORMATS_DIRECTORY / f"{revision}.db").read_bytes()
    assert get_statuses(registry) == [session["status"] for session in expected["sessions"]]
    batches = list_batches(registry, include_finished=True)
    assert [batch.sample_count for batch in batches] == [batch["samples"] for batch in expected["batches"]]
    assert len(dump_tables(registry)["letters"]) > 0
    assert prune_sessions(registry, 0, automatic=True).pruned_ids == ()


def test_plain_copy_of_an_open_sqlite_file_has_the_newest_session(tmp_path, make_session, identity):
    with Registry(f"sqlite:///{tmp_path}/registry.db") as registry:
        add_session(registry, make_session("day"), identity)
        shutil.copyfile(tmp_path / "registry.db", tmp_path / "copy.db")
    with Registry(f"sqlite:///{tmp_path}/copy.db") as copy:
        assert get_current_revision(copy) == (1, (1,))
