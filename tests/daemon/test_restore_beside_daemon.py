"""A running daemon follows a restore, and applies `rollback_depth`."""

from sprompts.storage.backup.file import open_backup, write_backup
from sprompts.storage.backup.restore import restore_backup
from sprompts.storage.sessions.queries import list_sessions


def test_daemon_follows_a_restore_and_learns_each_batch_once(harness, trained_model, tmp_path):
    def wait_for_active_ids(*session_ids):
        harness.wait_until(lambda: set(trained_model.sessions) == set(session_ids))

    with harness.create_daemon(trained_model, rollback_depth=1):
        write_backup(harness.registry, tmp_path / "backup.db")
        harness.send_batch("day", complete=True)
        wait_for_active_ids(2)
        harness.send_batch("night", count=10)
        harness.wait_until(lambda: harness.get_batch_states() == {"night": ("open", 10)})

        with open_backup(tmp_path / "backup.db", harness.registry, tmp_path) as backup:
            restore_backup(harness.registry, backup, "backup.db")
        assert harness.wait_for_event("registry.restored")["rolled_back"] == [2]
        wait_for_active_ids(1)
        harness.send_batch("night", count=10, first_id=10, complete=True)
        wait_for_active_ids(1, 3)
        for session_id in (4, 5):
            harness.send_batch("night", first_id=100 * session_id, complete=True)
            wait_for_active_ids(1, session_id)
        harness.wait_until(lambda: list_sessions(harness.registry)[2].is_pruned)
    calls = [(domain, len(labels)) for domain, labels, _ in trained_model.training_calls]
    assert calls == [("day", 20)] * 2 + [("night", 20)] * 3
