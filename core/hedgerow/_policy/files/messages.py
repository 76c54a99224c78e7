"""The wording that both formats use for their mistakes."""

import difflib
import reprlib
from collections.abc import Iterable

from hedgerow._base.errors import ConfigError


def expected(key: str, what: str, value: object) -> ConfigError:
    if value is None:
        return ConfigError(f"{key} is missing; expected {what}")
    return ConfigError(f"{key} must be {what}, not {reprlib.repr(value)}")


def suggestion(word: str, known: Iterable[str]) -> str:
    spellings = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), spellings, n=1):
        return f"did you mean {spellings[close[0]]!r}?"
    return f"expected one of {', '.join(spellings.values())}"
