"""`sprompts broker`: runs a local Kafka broker until it is interrupted."""

import contextlib
from typing import Annotated

import typer

from sprompts.cli import output
from sprompts.cli.flags import add_settings_flags
from sprompts.cli.signals import interrupt_on_sigterm
from sprompts.daemon.settings import DEFAULT_KAFKA_PORT, Settings
from sprompts.errors import SpromptsError

PortOption = Annotated[
    int,
    typer.Option("--port", min=0, max=65535, metavar="N", help="Port to listen on; 0 selects a free port."),
]


@add_settings_flags("home")
def run_broker(settings: Settings, port: PortOption = DEFAULT_KAFKA_PORT) -> None:
    """Run a single-node Apache Kafka on loopback, with its data in the home directory."""
    from sprompts.daemon.local_broker.broker import DIRECTORY_NAME, run_local_broker

    directory = settings.ensure_private_home() / DIRECTORY_NAME
    with (
        contextlib.suppress(KeyboardInterrupt),
        interrupt_on_sigterm(),
        run_local_broker(directory, port) as broker,
    ):
        output.print_line(
            f"Kafka is ready on {broker.address}, with its data in {directory}. Ctrl-C stops it."
        )
        exit_code = broker.process.wait()
        raise SpromptsError(f"Kafka stopped with exit status {exit_code}; its log is {broker.log_file}.")
