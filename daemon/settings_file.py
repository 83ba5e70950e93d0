"""Loads the settings from keyword arguments, environment variables and `sprompts.toml`."""

import difflib
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sprompts.daemon.settings import ENVIRONMENT_PREFIX, FILE_VALUES_KEYWORD, Settings
from sprompts.errors import SpromptsError

DEFAULT_FILE_NAME = "sprompts.toml"


def load_settings(config: Path | None = None, /, **overrides: Any) -> Settings:
    """Return the settings from all sources, in the order of `Settings.settings_customise_sources`.

    Args:
        config: The settings file. Default: `$SPROMPTS_CONFIG`, or else `./sprompts.toml` if it exists.
        **overrides: Values of flags or keyword arguments. A value of None counts as not set.

    Raises:
        SpromptsError: The file cannot be read or a value is invalid. The message names the source, and never
            contains the value of a secret.
    """
    explicit_path = config or os.environ.get(f"{ENVIRONMENT_PREFIX}CONFIG")
    path = Path(explicit_path or DEFAULT_FILE_NAME)
    file_values = read_settings_file(path, Settings.model_fields) if explicit_path or path.exists() else {}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    keyword_arguments: dict[str, Any] = {**overrides, FILE_VALUES_KEYWORD: file_values}
    try:
        return Settings(**keyword_arguments)
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0])
        cause = first_error["msg"].removeprefix("Value error, ")
        source = _describe_source(name, overrides, path)
        raise SpromptsError(f"The setting {name} is invalid: {cause} (set {source}).") from None


def read_settings_file(path: Path, known_names: Collection[str]) -> dict[str, Any]:
    """Return the values in the TOML file at `path`, with hyphens in keys replaced by underscores.

    Raises:
        SpromptsError: The file is unreadable or malformed, has a key that is not in `known_names`, or has
            one key in both spellings.
    """
    try:
        # Windows editors write a byte order mark.
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise SpromptsError(f"{path} is not UTF-8; save it in that encoding.") from None
    except OSError as error:
        raise SpromptsError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SpromptsError(f"{path} is not valid TOML: {error}.") from None
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name != key and name in table:
            raise SpromptsError(f"{path} sets both {key!r} and {name!r}; remove one.")
        values[name] = value
    for name in values:
        if name not in known_names:
            [closest_name] = difflib.get_close_matches(name.lower(), known_names, n=1, cutoff=0)
            raise SpromptsError(
                f"{path} has the unknown setting {name!r}; the closest match is {closest_name!r}."
            )
    return values


def _describe_source(name: str, override_names: Collection[str], path: Path) -> str:
    """Return which source supplied the setting `name`, as a phrase that follows "set"."""
    if name.lower() in map(str.lower, override_names):
        return "by a flag or keyword argument"
    for variable, value in os.environ.items():
        if value and variable.upper() == f"{ENVIRONMENT_PREFIX}{name.upper()}":
            return f"by {variable}"
    return f"in {path}"
