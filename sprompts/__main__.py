"""Entry point of the `sprompts` command: configures the process, then runs the CLI."""

import atexit
import gc
import os
import sys


def main() -> None:
    exit_codes: list[int] = []
    atexit.register(_skip_torch_teardown, exit_codes)  # The handler that is registered first runs last.
    if "OMP_WAIT_POLICY" not in os.environ:
        # By default, torch's OpenMP threads spin while they wait, which wastes cores on a loaded machine.
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    # Imports create almost no garbage, and collections during them take a third of a short command's time.
    gc.disable()
    from sprompts.cli.main import main as run_cli

    gc.freeze()
    gc.enable()
    try:
        run_cli()
    except SystemExit as system_exit:
        exit_codes.append(int(system_exit.code or 0))
        raise


def _skip_torch_teardown(exit_codes: list[int]) -> None:
    """Exit immediately with `exit_codes[0]` if torch is loaded, because its teardown takes about a second.

    All threads have ended and all other `atexit` handlers have run by now. `exit_codes` is empty if the
    command did not end with `SystemExit`; the interpreter then shuts down normally.
    """
    if exit_codes and "torch" in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_codes[0])


if __name__ == "__main__":
    main()
