"""How a handler gives its key back."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

current_release: ContextVar[Callable[[], None] | None] = ContextVar("hedgerow.release", default=None)


def release_key() -> None:
    """Say that this handler did nothing, so that the next attempt with its key runs afresh.

    It does nothing in a request that has no key, or once the answer is complete.
    """
    if release := current_release.get():
        release()


@contextlib.contextmanager
def releasing(release: Callable[[], None] | None) -> Iterator[None]:
    """Make `release` what `release_key` calls inside the block."""
    token = current_release.set(release)
    try:
        yield
    finally:
        current_release.reset(token)
