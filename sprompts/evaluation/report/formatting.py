"""The Jinja filters that format the report's values."""

from collections.abc import Callable

from sprompts.evaluation.results import Interval, SettingValue

NOT_APPLICABLE = "\N{EN DASH}"


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage without the percent sign, which is in the table header.

    >>> format_percent(0.8862), format_percent(-0.0001)
    ('88.6', '0.0')
    """
    if fraction is None:
        return NOT_APPLICABLE
    return f"{100 * fraction:z.1f}".replace("-", "\N{MINUS SIGN}")


def format_interval(bounds: Interval) -> str:
    return " to ".join(map(format_percent, bounds))


def format_integer(number: float) -> str:
    """Round `number` and add thousands separators."""
    return f"{number:,.0f}"


def format_rate(rate: float) -> str:
    """Format `rate` with three significant digits, or as an integer from 100 upward."""
    return format_integer(rate) if rate >= 100 else f"{rate:.3g}"


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours.

    >>> [format_duration(seconds) for seconds in (0.26, 111, 2402, 9000)]
    ['0.3 s', '111 s', '40.0 min', '2.5 h']
    """
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


def format_setting(value: SettingValue) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "not set" if value is None else str(value)


FILTERS: dict[str, Callable[..., str]] = {
    "percent": format_percent,
    "interval": format_interval,
    "integer": format_integer,
    "rate": format_rate,
    "duration": format_duration,
    "setting": format_setting,
}
