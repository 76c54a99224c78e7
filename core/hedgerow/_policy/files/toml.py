"""Hedgerow's own format: a table for each pattern, whose keys are the settings' names."""

import dataclasses
import math
import re
from typing import Any

from hedgerow._base.errors import ConfigError
from hedgerow._policy.files.messages import expected, suggestion
from hedgerow._policy.patterns import check_pattern
from hedgerow._policy.settings import Breaker, Budget, Hedge, Policy, RateLimit, Retry

_PARTS: dict[str, Any] = {
    "retry": Retry,
    "hedge": Hedge,
    "budget": Budget,
    "breaker": Breaker,
    "rate_limit": RateLimit,
}
_TIMES = {
    *("timeout", "attempt_timeout", "initial_backoff", "max_backoff", "max_wait"),
    *("delay", "window", "cooldown"),
}
_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+) ?(ms|s|m|h)")


def policies(document: dict[str, Any]) -> dict[str, Policy]:
    if not document:
        raise ConfigError('the file holds no policy; expected a table for each pattern, such as ["*"]')
    loaded = {}
    for pattern, table in document.items():
        if pattern in Policy.__dataclass_fields__ or not isinstance(table, dict):
            raise ConfigError(f'{pattern!r} must be inside the table of a pattern, such as ["*"]')
        check_pattern(pattern)
        loaded[pattern] = _settings(Policy, table, f'["{pattern}"] ')
    return loaded


def _settings(kind: Any, table: dict[str, Any], prefix: str) -> Any:
    names = [field.name for field in dataclasses.fields(kind) if field.name != "fallback"]
    values = {}
    for name, value in table.items():
        if name not in names:
            raise ConfigError(f"{prefix}{name:.200} is not a setting; {_advice(kind, name, names)}")
        values[name] = _value(name, value, prefix + name)
    try:
        return kind(**values)
    except ConfigError as error:
        raise ConfigError(prefix + str(error).removeprefix(f"{kind.__name__}.")) from None


def _advice(kind: Any, name: str, names: list[str]) -> str:
    if name == "fallback":
        return "a fallback is a function, so add it in code with dataclasses.replace"
    if kind is not Policy and name in Policy.__dataclass_fields__:
        return "it belongs directly under the pattern"
    if kind is Policy:
        for part, settings in _PARTS.items():
            if name in settings.__dataclass_fields__:
                return f"did you mean '{part}.{name}'?"
    return suggestion(name, names)


def _value(name: str, value: object, key: str) -> object:
    if name in _PARTS:
        if isinstance(value, bool):
            return _PARTS[name]() if value else None
        if not isinstance(value, dict):
            raise expected(key, "true, false or a table of settings", value)
        return _settings(_PARTS[name], value, f"{key}.")
    if (name, value) == ("attempt_timeout", "auto"):
        return value
    if name == "attempts" and value == math.inf and ".retry" in key.replace(" ", "."):  # TOML has no null
        return None
    if name in _TIMES and isinstance(value, str):
        if not (parts := _DURATION.fullmatch(value)):
            raise expected(key, 'seconds, such as 0.25, or a time in ms, s, m or h, such as "250ms"', value)
        return round(float(parts[1]) * _MILLISECONDS[parts[2]] / 1000, 12)
    if name == "on" and not isinstance(value, list):
        raise expected(key, 'a list of statuses, such as ["UNAVAILABLE", 503]', value)
    if isinstance(value, int) and value.bit_length() > 63:
        raise expected(key, "within TOML's 64 bits", value)
    return value
