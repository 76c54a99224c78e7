"""The errors that Hedgerow raises itself."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeVar, cast

Theirs = TypeVar("Theirs", bound=Exception)


class ConfigError(ValueError):
    """A setting that cannot be used. The message names it."""


class DeadlineExceeded(TimeoutError):
    """The time allowed for the work ran out."""


class CircuitOpen(Exception):
    """The call was not sent, because the breaker of every replica is open."""


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional library, so that its absence names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: install Hedgerow with its '{extra}' extra, hedgerow[{extra}]",
            name=error.name,
        ) from error


# Tracebacks and the `error.type` attribute show the public name.
ConfigError.__module__ = DeadlineExceeded.__module__ = CircuitOpen.__module__ = "hedgerow"


def blend(theirs: type[Theirs], ours: type[Exception] | None) -> type[Theirs]:
    """An error class that `except` clauses for a client library and for Hedgerow both catch."""
    return theirs if ours is None else _blended(cast(Any, theirs), cast(Any, ours))


@functools.cache
def _blended(theirs: type[Exception], ours: type[Exception]) -> Any:
    members = {
        # Celery's result backend, for one, stores these two names, and looks the class up again by them.
        "__module__": theirs.__module__,
        "__qualname__": theirs.__qualname__,
        "_hedgerow_kind": ours,
        "__reduce__": lambda error: (_rebuild, (theirs, ours, error.args), vars(error)),
    }
    return type(ours.__name__, (theirs, ours), members)


def _rebuild(theirs: type[Exception], ours: type[Exception], args: tuple[object, ...]) -> Any:
    kind = blend(theirs, ours)
    error = kind.__new__(kind)
    error.args = args
    return error
