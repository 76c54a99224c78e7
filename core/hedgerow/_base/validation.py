"""Checks of settings. Each error names the setting."""

import math
from collections.abc import Iterable
from typing import Any, get_args

from hedgerow._base.errors import ConfigError


def check_number(
    name: str, value: object, *, least: float = 0, above: bool = False, most: float = math.inf
) -> None:
    if (
        not isinstance(value, int | float)
        or isinstance(value, bool)
        or not least <= value <= min(most, 1e300)
        or (above and value == least)
    ):
        bounds = f"above {least:g}" if above else f"of at least {least:g}"
        if most < math.inf:
            bounds += f" and at most {most:g}"
        raise ConfigError(f"{name} must be a finite number {bounds}, not {value!r}")


def check_limit(name: str, seconds: object) -> None:
    if seconds is not None:
        check_number(name, seconds, above=True)


def check_count(name: str, value: object, *, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, get_args(choices)))}, not {value!r}")


def check_kind(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise ConfigError(f"{name} must be a {kind.__name__} or None, not {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, not {value!r}")


def check_keywords(entry_point: str, given: Iterable[str], options: Any) -> None:
    """Raise Python's own error for a keyword that the `TypedDict` lacks, naming what the user called."""
    if unknown := set(given) - options.__optional_keys__:
        raise TypeError(f"{entry_point}() got an unexpected keyword argument {min(unknown)!r}")
