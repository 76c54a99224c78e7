"""What a call inherits from the code around it: the deadline, the request being served, and overrides."""

import contextlib
import dataclasses
from collections import ChainMap
from collections.abc import Iterator
from contextvars import ContextVar, Token
from typing import Any

from hedgerow._base import clock
from hedgerow._base.clock import NEVER
from hedgerow._base.errors import ConfigError, DeadlineExceeded
from hedgerow._base.validation import check_number
from hedgerow._policy.settings import Policy
from hedgerow._runtime.alarm import Alarm
from hedgerow._runtime.hop import NO_LIMIT, Effect, Hop, Limit

Changes = ChainMap[str, Any]


@dataclasses.dataclass(slots=True, eq=False)
class Scope:
    """The value of the context variable. It is replaced, and never changed."""

    limit: float = NEVER  # from `deadline()` blocks alone, since the hop's may lapse
    hop: Hop | None = None
    changes: Changes | None = None
    # The hop's deadline does not apply. The hop is still told how calls end, or retries would multiply.
    detached: bool = False

    def visible_limit(self) -> Limit:
        """What `remaining()` and `check()` go by."""
        hop = self.hop
        return (NO_LIMIT if hop is None or self.detached else hop.limit()).until(self.limit, "block")

    def limit_for(self, effect: Effect, started: float) -> Limit:
        hop = self.hop
        inherited = NO_LIMIT if hop is None or self.detached else hop.limit_for(effect, started)
        return inherited.until(self.limit, "block")


_EMPTY = Scope()
current_scope: ContextVar[Scope] = ContextVar("hedgerow.scope", default=_EMPTY)


def leave(token: Token[Any]) -> None:
    # An abandoned generator is closed in some other context, where there is nothing to restore.
    with contextlib.suppress(ValueError):
        token.var.reset(token)


def remaining() -> float | None:
    """The seconds left of the sooner deadline, hard or soft, never below zero. None if there is none."""
    instant, _, _ = current_scope.get().visible_limit().sooner()
    return None if instant == NEVER else max(instant - clock.now(), 0.0)


def check() -> None:
    """Raise `DeadlineExceeded` if a limit of your own has passed, or a deadline that arrived hard.

    It does so in a write too, since the code asked. It never does for a deadline that arrived soft.
    """
    scope = current_scope.get()
    limit = scope.visible_limit()
    if limit.hard <= clock.now():
        if scope.hop is not None:
            scope.hop.timed_out(limit.source)
        raise DeadlineExceeded("the deadline has passed")


class deadline:
    """Give a block at most `seconds` from when it is entered. None adds no limit.

    Blocks nest, and only shrink. `with` limits the calls made inside; `async with` also cancels the
    block, and raises `DeadlineExceeded`. The limit is hard, for writes too.

    Args:
        seconds: The most that the block may take, or None.
    """

    def __init__(self, seconds: float | None) -> None:
        if seconds is not None and seconds != NEVER:
            check_number("deadline", seconds)
        self._seconds = NEVER if seconds is None else seconds
        self._token: Token[Scope] | None = None

    def __enter__(self) -> None:
        if self._token is not None:
            raise RuntimeError("this deadline is in use; call hedgerow.deadline() for each block")
        outer = current_scope.get()
        limit = min(outer.limit, clock.now() + self._seconds)
        self._token = current_scope.set(Scope(limit, outer.hop, outer.changes, outer.detached))

    def __exit__(self, *exc_info: object) -> None:
        if self._token is not None:
            leave(self._token)
            self._token = None

    async def __aenter__(self) -> None:
        self.__enter__()
        scope = current_scope.get()

        def ends() -> float:
            # The block may hold a write, which its caller's deadline must not cut.
            return scope.limit_for("write", clock.now()).hard

        # A moment later, so that a call in the block ends as a timeout, and can serve its fallback.
        margin = clock.kept_back(max(ends() - clock.now(), 0)) / 2
        self._alarm = Alarm(lambda: ends() + margin)
        self._alarm.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__()
        self._alarm.__exit__(kind, error, traceback)


@contextlib.contextmanager
def detached() -> Iterator[None]:
    """Run work that must outlive the caller: it inherits no deadline or override, and keeps the trace.

    A server puts off cancelling its handler while such a block is open.
    """
    hop = current_scope.get().hop
    open_blocks = [] if hop is None else hop.detached_blocks
    open_blocks.append(None)
    token = current_scope.set(Scope(hop=hop, detached=True))
    try:
        yield
    finally:
        open_blocks.pop()
        leave(token)


@contextlib.contextmanager
def override(**settings: Any) -> Iterator[None]:
    """Replace the named `Policy` settings for the gRPC and HTTP calls that start inside the block.

    Args:
        settings: Any of `Policy`'s keywords. Those that are not named stay as the client's policy has them.
    """
    if unknown := settings.keys() - Policy.__dataclass_fields__.keys():
        raise ConfigError(f"override: Policy has no setting {min(unknown)!r}")
    Policy(**settings)
    outer = current_scope.get()
    changes = (outer.changes or ChainMap()).new_child(settings)
    token = current_scope.set(Scope(outer.limit, outer.hop, changes, outer.detached))
    try:
        yield
    finally:
        # A task that was started in the block shares this dict, and must lose the overrides too.
        settings.clear()
        leave(token)
