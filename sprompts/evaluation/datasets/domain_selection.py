"""Selects the domains to train on, their order, and the domains that are only tested."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sprompts.core.names import get_name_key
from sprompts.errors import SpromptsError
from sprompts.evaluation.datasets.presets import Preset

_MAX_LISTED_DOMAINS = 12


class DomainSelection(NamedTuple):
    """Domain names, spelled as in the dataset, and notes for the user on the domains that were omitted."""

    learned: list[str]
    unseen: list[str]
    notes: list[str]


def select_domains(
    available: Collection[str],
    *,
    order: Sequence[str],
    unseen: Sequence[str],
    preset: Preset | None,
    default_unseen: Sequence[str],
) -> DomainSelection:
    """Select domains. `order` and `unseen` take precedence over `preset`, and that over `default_unseen`.

    Args:
        available: The names of the dataset's domains.
        order: The value of `--order`. If it is empty, the preset's order or else natural sort order is used.
        unseen: The value of `--unseen`.
        preset: The benchmark named by `--preset`.
        default_unseen: The domains that the layout reserves for testing.

    Raises:
        SpromptsError: A name is unknown, is repeated, or is in both `order` and `unseen`.
    """
    names_by_key = {get_name_key(name): name for name in sorted(available, key=_get_natural_sort_key)}
    learned_names = _resolve_names(order, names_by_key, flag="--order")
    unseen_names = _resolve_names(unseen, names_by_key, flag="--unseen")
    if conflicts := [name for name in learned_names if name in unseen_names]:
        raise SpromptsError(
            f"{conflicts[0]!r} is in both --order and --unseen; an unseen domain is never learned"
        )
    notes = []
    if not unseen:
        defaults = (
            preset.unseen if preset and preset.unseen else sorted(default_unseen, key=_get_natural_sort_key)
        )
        if missing_names := [name for name in defaults if get_name_key(name) not in names_by_key]:
            notes.append(f"The preset also tests on {', '.join(missing_names)}, which the dataset lacks.")
        present_names = [names_by_key[get_name_key(name)] for name in defaults if name not in missing_names]
        unseen_names = [name for name in present_names if name not in learned_names]
    if not order:
        default_order = _resolve_preset_order(preset, names_by_key) if preset else names_by_key.values()
        learned_names = [name for name in default_order if name not in unseen_names]
    selected_names = {*learned_names, *unseen_names}
    if omitted_names := [name for name in names_by_key.values() if name not in selected_names]:
        notes.append(f"Omitted, since the order does not name them: {', '.join(omitted_names)}.")
    return DomainSelection(learned_names, unseen_names, notes)


def format_truncated_list(items: Collection[str], max_items: int) -> str:
    """Join the first `max_items` of `items` with commas, and append the number of the remaining ones."""
    text = ", ".join(list(items)[:max_items])
    return f"{text} and {len(items) - max_items} more" if len(items) > max_items else text


def _resolve_preset_order(preset: Preset, names_by_key: Mapping[str, str]) -> list[str]:
    if missing_names := [name for name in preset.order if name not in names_by_key]:
        available = format_truncated_list(names_by_key.values(), _MAX_LISTED_DOMAINS)
        raise SpromptsError(
            f"the preset learns {', '.join(missing_names)}, which the dataset lacks (it has {available}); "
            "add the missing domains, or select domains with --order"
        )
    return [names_by_key[name] for name in preset.order]


def _resolve_names(requested_names: Sequence[str], names_by_key: Mapping[str, str], flag: str) -> list[str]:
    """Return the dataset's spelling of each of `requested_names`. Errors name the command-line `flag`."""
    resolved_names: list[str] = []
    for name in requested_names:
        key = get_name_key(name)
        if key not in names_by_key:
            [closest_key] = difflib.get_close_matches(key, names_by_key, n=1, cutoff=0)
            available = format_truncated_list(names_by_key.values(), _MAX_LISTED_DOMAINS)
            raise SpromptsError(
                f"{flag} names {name!r}, which is not a domain; "
                f"the closest match among {available} is {names_by_key[closest_key]!r}"
            )
        if names_by_key[key] in resolved_names:
            raise SpromptsError(f"{flag} names {names_by_key[key]!r} twice")
        resolved_names.append(names_by_key[key])
    return resolved_names


def _get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that compares runs of digits as numbers, so that `day2` sorts before `day10`."""
    parts = re.split(r"(\d+)", get_name_key(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
