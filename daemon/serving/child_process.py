"""A function that runs in a new interpreter, with a connection to its parent."""

import multiprocessing
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection

_BOOTSTRAP_CODE = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import run_child; run_child()"


class ChildProcess:
    """Unlike `multiprocessing.Process`, it takes an environment and does not import the parent's script.

    Only the parent stops the child, in its own order of shutdown: a terminal's signals do not reach it,
    and it ignores the SIGTERM that a service manager sends to every process.

    Args:
        target: Is pickled, and called in the child with its end of the connection. It must return at the end
            of the connection's input, which is how a child notices that its parent has died.
        environment: Is added to the parent's environment variables.
    """

    def __init__(self, target: Callable[[Connection], None], environment: Mapping[str, str]) -> None:
        self.connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP_CODE, str(descriptor), *map(str, sys.path)],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                process_group=0,
            )
        self.process_id = self._process.pid
        with suppress(OSError):  # The child has died already, which the first read reports.
            self.connection.send(target)

    def set_io_timeout(self, timeout_seconds: float) -> None:
        """Make a read or write of `connection` raise `BlockingIOError` after `timeout_seconds` of stall."""
        time_value = struct.pack("ll", *divmod(round(timeout_seconds * 1e6), 1_000_000))
        with socket.socket(fileno=os.dup(self.connection.fileno())) as duplicate:
            duplicate.setblocking(True)  # The constructor applies the process's default timeout.
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                duplicate.setsockopt(socket.SOL_SOCKET, option, time_value)

    def close(self, timeout_seconds: float = 0) -> int:
        """Close the connection, kill the child unless it exits in time, and return its exit code."""
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout_seconds)
        self._process.kill()
        return self._process.wait()


def run_child() -> None:
    """Call the target that the parent sends, and exit without the slow teardown of torch."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)  # A grandchild would keep it open after this process dies.
    with suppress(EOFError, ConnectionError):
        connection.recv()(connection)
    os._exit(0)
