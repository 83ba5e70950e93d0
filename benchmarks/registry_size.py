"""Measures the registry after one domain has returned 100 times, and the duration of a backup and a restore.

Usage: python benchmarks/registry_size.py [URL of an empty PostgreSQL database]

The sessions are random bytes, with the size that a returning domain's session has on CLIP ViT-B/16.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from sqlalchemy import text

from sprompts.core.identity import ModelIdentity
from sprompts.core.session import Session
from sprompts.core.session_details import SessionDetails
from sprompts.storage.backup.file import open_backup, write_backup
from sprompts.storage.backup.restore import restore_backup
from sprompts.storage.registry import Registry
from sprompts.storage.sessions.pruning import apply_rollback_depth
from sprompts.storage.sessions.revisions import activate_session

RETURN_COUNT = 100
SESSION_BYTES = 2_800_000
IDENTITY = ModelIdentity(method="one-pass", backbone="stub", weights_digest="0")


def measure_megabytes(registry: Registry, directory: Path) -> float:
    if registry.is_sqlite:
        return sum(path.stat().st_size for path in directory.glob("registry.db*")) / 1e6
    with registry.read() as db:
        return int(db.scalar(text("SELECT pg_database_size(current_database())"))) / 1e6


def run_benchmark(url: str, directory: Path) -> None:
    generator = random.Random(0)
    with Registry(url) as registry:
        print(f"empty: {measure_megabytes(registry, directory):.1f} MB")
        parent_id = None
        for return_count in range(RETURN_COUNT + 1):
            session = Session("day", ("a", "b"), 40, SessionDetails(40), generator.randbytes(SESSION_BYTES))
            with registry.write() as db:
                parent_id = activate_session(db, session, IDENTITY, parent_id=parent_id)
            apply_rollback_depth(registry)
            if return_count in (10, 50, RETURN_COUNT):
                print(f"after {return_count} returns: {measure_megabytes(registry, directory):.1f} MB")
        start_time = time.perf_counter()
        summary = write_backup(registry, directory / "backup.db")
        print(f"backup: {summary.byte_count / 1e6:.1f} MB in {time.perf_counter() - start_time:.1f} s")
    with Registry(f"sqlite:///{directory}/restored.db") as target:
        start_time = time.perf_counter()
        with open_backup(directory / "backup.db", target, directory) as backup:
            restore_backup(target, backup, "backup.db")
        print(f"restore into SQLite: {time.perf_counter() - start_time:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        run_benchmark(sys.argv[1] if len(sys.argv) > 1 else f"sqlite:///{name}/registry.db", Path(name))
