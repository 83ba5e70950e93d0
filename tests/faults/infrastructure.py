"""The broker, database and disk that the daemons depend on, with a way to make each of them fail."""

import os
import resource
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fixtures.postgres_server import PostgresServer

from sprompts.daemon.local_broker.broker import run_local_broker
from sprompts.daemon.local_broker.ports import find_free_port

TMPFS_OPTIONS = "size=400m,mode=755"


class Infrastructure(ExitStack):
    """A context manager that runs a private Kafka and database, and sets `brokers`, `database_url`, `home`.

    Args:
        directory: Holds the broker's data.
        database: "sqlite" or "postgresql".
        use_tmpfs: Put the home and the database on a small tmpfs, if this user is allowed to mount one.
            `is_tmpfs_mounted` tells whether that succeeded.
    """

    def __init__(self, directory, database, *, use_tmpfs=False):
        super().__init__()
        self._directory = directory
        self._database = database
        self._use_tmpfs = use_tmpfs
        self._broker_port = find_free_port()
        self._broker_stack = ExitStack()
        self._postgres_stack = ExitStack()

    def __enter__(self):
        try:
            self._create_disk()
            self._start_servers()
        except BaseException:
            self.close()
            raise
        return self

    def restart_broker(self, *, crash):
        """Stop Kafka, with SIGKILL if `crash` is true, and start it again with the same data and port."""
        if crash:
            self._broker.process.kill()
        self._broker_stack.close()
        self._start_broker()

    def restart_postgres(self, *, crash):
        """Restart PostgreSQL. With `crash`, it writes no checkpoint and must replay its WAL."""
        if crash:
            self._postgres_process.send_signal(signal.SIGQUIT)
            self._postgres_process.wait(60)
        self._postgres_stack.close()
        self._start_postgres()

    @contextmanager
    def fill_disk(self, pids):
        """Make file writes fail during the `with` block.

        Without a tmpfs, the processes `pids` get a file size limit of one byte, and PostgreSQL is unaffected.
        """
        if not self.is_tmpfs_mounted:
            _set_file_size_limit(pids, 1)
            yield
            _set_file_size_limit(pids, resource.RLIM_INFINITY)
            return
        filler_path = self._disk_directory / "filler"
        with filler_path.open("wb", buffering=0) as filler:
            # The last 8 MiB are written block by block, since other processes are writing too.
            free_bytes = shutil.disk_usage(self._disk_directory).free
            os.posix_fallocate(filler.fileno(), 0, max(1, free_bytes - (8 << 20)))
            filler.seek(0, os.SEEK_END)
            with suppress(OSError):
                while True:
                    filler.write(bytes(4096))
        yield
        filler_path.unlink()
        # PostgreSQL exits when it cannot write its WAL.
        if self._database == "postgresql" and self._postgres_process.poll() is not None:
            self.restart_postgres(crash=False)

    def _create_disk(self):
        self._disk_directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="sprompts-disk-")))
        self._disk_directory.chmod(0o755)
        command = ["mount", "-t", "tmpfs", "-o", TMPFS_OPTIONS, "tmpfs", str(self._disk_directory)]
        self.is_tmpfs_mounted = (
            self._use_tmpfs and subprocess.run(command, capture_output=True).returncode == 0
        )
        if self.is_tmpfs_mounted:
            self.callback(subprocess.run, ["umount", "--lazy", self._disk_directory], check=True)
        self.home = self._disk_directory / "home"
        self.home.mkdir()

    def _start_servers(self):
        self.push(self._broker_stack)
        self.push(self._postgres_stack)
        self.database_url = f"sqlite:///{self.home}/registry.db"
        if self._database == "postgresql":
            postgres_directory = self._disk_directory / "postgres"
            postgres_directory.mkdir()
            self._postgres_server = PostgresServer(postgres_directory)
            self.database_url = self._postgres_server.url
            self._start_postgres()
        self._start_broker()
        self.brokers = self._broker.address
        # The broker's data is not needed after exit, so it is spared a slow graceful shutdown.
        self.callback(lambda: self._broker.process.kill())

    def _start_broker(self):
        self._broker = self._broker_stack.enter_context(
            run_local_broker(self._directory / "kafka", self._broker_port)
        )

    def _start_postgres(self):
        self._postgres_process = self._postgres_stack.enter_context(self._postgres_server.run())


def _set_file_size_limit(pids, max_bytes):
    for pid in pids:
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))
