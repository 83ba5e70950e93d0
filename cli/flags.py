"""Flags that several commands have in common, including one flag for each field of `Settings`."""

import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from sprompts.daemon.settings import Settings
from sprompts.daemon.settings_file import load_settings

type Command = Callable[..., None]

JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
YesFlag = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
ReasonOption = Annotated[str | None, typer.Option("--reason", help="Reason to record in the history.")]
FreshFlag = Annotated[bool, typer.Option("--fresh", help="Inherit nothing from the domain's active session.")]
UrisFlag = Annotated[
    bool, typer.Option("--uris", help="Send each file's URI, not its bytes. The daemon needs uri_prefixes.")
]

REGISTRY_SETTINGS = ("home", "database_url")
KAFKA_SETTINGS = ("brokers", "topic_prefix", "security_protocol")
MODEL_SETTINGS = ("method", "backbone", "device", "precision")
TRAINING_SETTINGS = ("speed", "epochs", "learning_rate", "augment", "mirror")


def add_settings_flags(*visible_settings: str) -> Callable[[Command], Command]:
    """Return a decorator that adds `--config`, `--debug` and one flag per setting to a command.

    The command receives the loaded `Settings` as its first argument. If it declares a parameter with the
    name of a setting, that parameter replaces the setting's flag.

    Args:
        *visible_settings: The settings that the command's help lists. The others are accepted but hidden.
    """

    def decorate_command(command: Command) -> Command:
        command_parameters = list(inspect.signature(command).parameters.values())[1:]
        declared_names = {parameter.name for parameter in command_parameters}
        setting_names = [name for name in Settings.model_fields if name not in declared_names]

        @functools.wraps(command)
        def run_with_settings(*, config: Path | None, debug: bool, **arguments: Any) -> None:
            if debug:
                logging.getLogger("sprompts").setLevel(logging.DEBUG)
            overrides = {name: arguments.pop(name) for name in setting_names}
            command(load_settings(config, **overrides), **arguments)

        parameters = [
            *command_parameters,
            *(_build_setting_parameter(name, hidden=name not in visible_settings) for name in setting_names),
            _build_option_parameter(
                "config", Path | None, None, metavar="FILE", help="Settings file. Default: ./sprompts.toml."
            ),
            _build_option_parameter("debug", bool, False, help="Log debug messages and tracebacks."),
        ]
        # typer derives the flags from the signature and the annotations.
        vars(run_with_settings)["__signature__"] = inspect.Signature(parameters)
        run_with_settings.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_with_settings

    return decorate_command


def _build_setting_parameter(name: str, *, hidden: bool) -> inspect.Parameter:
    """Return the flag of the setting `name`.

    A setting that defaults to False gets a flag without a value. Any other flag is text, which `Settings`
    validates as it does a variable.
    """
    field = Settings.model_fields[name]
    if field.default is False:
        return _build_option_parameter(name, bool | None, None, help=field.description, hidden=hidden)
    member_types = (field.annotation, *get_args(field.annotation))
    choices = next((get_args(member) for member in member_types if get_origin(member) is Literal), ())
    help_text = str(field.description)
    if isinstance(field.default, str | int | float) and "Default:" not in help_text:
        help_text = f"{help_text} Default: {field.default}."
    metavar = "|".join(choices) or name.rpartition("_")[2].upper()
    return _build_option_parameter(name, str | None, None, help=help_text, metavar=metavar, hidden=hidden)


def _build_option_parameter(name: str, value_type: Any, default: Any, **option: Any) -> inspect.Parameter:
    """Return a keyword-only parameter for the flag `--name`. `option` is passed to `typer.Option`."""
    annotation = Annotated[value_type, typer.Option(f"--{name.replace('_', '-')}", **option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
