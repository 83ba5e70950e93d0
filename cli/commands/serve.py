"""`sprompts serve`: runs the daemon until it is interrupted."""

import logging
from typing import Annotated

import typer

from sprompts.cli.flags import add_settings_flags
from sprompts.cli.logging import set_log_format
from sprompts.daemon.settings import Settings
from sprompts.errors import SpromptsError

logger = logging.getLogger(__name__)

RolesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--role", metavar="ingest|learn|predict", help="Role to run; repeatable. Default: all three."
    ),
]


@add_settings_flags(*Settings.model_fields)
def run_daemon(settings: Settings, roles: RolesOption = None) -> None:
    """Run the daemon. It creates missing topics and migrates the registry."""
    from sprompts.daemon.kafka.security import build_security_options
    from sprompts.daemon.runtime.worker import format_error
    from sprompts.daemon.serve import ROLES, serve

    set_log_format(settings.log_format)
    try:
        # Fail now on invalid security settings, which the roles would retry indefinitely.
        build_security_options(settings)
        serve(settings, roles or ROLES)
    except Exception as error:
        if settings.log_format != "json":
            raise
        # Log the fatal error as JSON too, so that a log collector does not drop it.
        logger.critical("%s", format_error(error), exc_info=not isinstance(error, SpromptsError))
        raise typer.Exit(1) from None
