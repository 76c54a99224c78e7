"""How a handler gives its key back."""

from collections.abc import Callable
from contextvars import ContextVar

current_release: ContextVar[Callable[[], None] | None] = ContextVar("hedgerow.release", default=None)


def release_key() -> None:
    """Say that this handler did nothing, so that the next attempt with its key runs afresh.

    It does nothing in a request that has no key.
    """
    if release := current_release.get():
        release()
