"""Runs `sprompts serve` in real processes. They fork from a server that has imported torch, to start fast."""

import importlib.util
import multiprocessing
import os
import sys
import threading
import traceback
from pathlib import Path

from faults.polling import wait_until

# Only installed modules are listed, since the tests' directory may not be on the fork server's sys.path.
PRELOADED_MODULES = [
    "sprompts.model",
    "sprompts.backbones.open_clip_loader",
    "sprompts.backbones.timm_loader",
    "sprompts.daemon.serve",
    "sprompts.cli.main",
    "psycopg",
]
FORK_CONTEXT = multiprocessing.get_context("forkserver")
STOP_TIMEOUT_SECONDS = 90


class DaemonProcesses:
    """A group of named daemon processes with common settings.

    Args:
        directory: The daemons' working directory, which receives one log file per name.
        settings: Values by setting name, passed as environment variables.
        setup: A picklable function that each process calls before it runs the command.
    """

    def __init__(self, directory, settings, setup=None):
        # The fork server ignores a module that it cannot import.
        missing_modules = [name for name in PRELOADED_MODULES if importlib.util.find_spec(name) is None]
        assert not missing_modules, f"PRELOADED_MODULES lists modules that do not exist: {missing_modules}"
        FORK_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)
        self.processes = {}
        self._settings = {"http": "off", "device": "cpu", "precision": "fp32", **settings}
        self._directory = directory
        self._setup = setup
        self._roles_by_name = {}

    def start_daemon(self, name, *roles, **overrides):
        """Start or restart the daemon `name`, and return its process once `setup` has succeeded in it.

        Without `roles`, a restarted daemon keeps its previous roles, and a new one runs all roles.
        """
        roles = roles or self._roles_by_name.get(name, ())
        self._roles_by_name[name] = roles
        receiver, sender = FORK_CONTEXT.Pipe(duplex=False)
        arguments = (self._settings | overrides, roles, self._get_log_file(name), self._setup, sender)
        process = FORK_CONTEXT.Process(target=_run_daemon, args=arguments, daemon=True)
        with receiver:
            with sender:
                process.start()
            self.processes[name] = process
            setup_error = receiver.recv()
        assert setup_error is None, f"the setup of the daemon {name!r} failed:\n{setup_error}"
        return process

    def stop_daemon(self, name):
        """Send SIGTERM to the daemon `name`, and return its exit code, or None on timeout."""
        process = self.processes[name]
        process.terminate()
        process.join(STOP_TIMEOUT_SECONDS)
        return process.exitcode

    def send_signal(self, name, signal_number):
        if self.processes[name].is_alive():
            os.kill(self.processes[name].pid, signal_number)

    def wait_until_suspended(self, name):
        """Wait for a SIGSTOP to take effect. A SIGCONT that arrived before it would never resume `name`."""
        stat_file = Path(f"/proc/{self.processes[name].pid}/stat")
        wait_until(
            lambda: stat_file.read_text().rpartition(")")[2].split()[0] == "T", f"{name} to be suspended"
        )

    def find_name(self, pid):
        """Return the name of the daemon whose latest process has `pid`, or None."""
        return next((name for name, process in self.processes.items() if process.pid == pid), None)

    def get_pids(self):
        return {process.pid for process in self.processes.values()}

    def read_logs(self, *names):
        """Return the concatenated logs of `names`, or of all daemons. A log spans restarts."""
        return "".join(
            self._get_log_file(name).read_text(errors="replace") for name in names or self.processes
        )

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.join()

    def _get_log_file(self, name):
        log_file = self._directory / f"{name}.log"
        log_file.touch()
        return log_file


def _run_daemon(settings, roles, log_file, setup, setup_result_sender):
    """Run in the child: call `setup`, send its traceback or None to the parent, and run `sprompts serve`."""
    import torch

    from sprompts.cli.main import main

    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with log_file.open("ab") as log_stream:
        os.dup2(log_stream.fileno(), 1)
        os.dup2(log_stream.fileno(), 2)
    for name in [name for name in os.environ if name.upper().startswith("SPROMPTS_")]:
        del os.environ[name]
    os.environ.update({f"SPROMPTS_{name.upper()}": str(value) for name, value in settings.items()})
    os.chdir(log_file.parent)
    torch.set_num_threads(1)
    with setup_result_sender:
        try:
            if setup:
                setup()
        except Exception:
            setup_result_sender.send(traceback.format_exc())
            raise
        setup_result_sender.send(None)
    sys.argv = ["sprompts", "serve", *(f"--role={role}" for role in roles)]
    main()


def _exit_with_parent():
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
