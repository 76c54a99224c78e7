"""What a call inherits from the code around it: the deadline, the request being served, and overrides."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator
from contextvars import ContextVar, Token
from types import TracebackType
from typing import Any, Literal, NamedTuple

from hedgerow._base import clock
from hedgerow._base.clock import NEVER
from hedgerow._base.errors import ConfigError, DeadlineExceeded
from hedgerow._base.outcome import GiveUp
from hedgerow._base.validation import check_number
from hedgerow._policy.settings import Policy
from hedgerow._runtime.alarm import Alarm

# How long the handler of a repeat leaves retrying to its caller. A long-lived stream must get its own back.
REPEAT_PERIOD = 10.0


Changes = ChainMap[str, Any]


# What is known of a call: that it only reads, that it writes, or neither. SQL has rules of its own, which
# depend on whether the statement is the first on its connection.
Effect = Literal["read", "write", "unknown", "statement", "first_statement"]
# Which limit bounds a call.
Source = Literal["caller", "server", "block", "policy", "call", "default"]


class Allowance(NamedTuple):
    """The time that one call may take, as instants."""

    told: float  # what the callee is told
    waited: float  # how long the caller waits, where a protocol lets that be longer; never before `told`
    source: Source
    grace_from: float = NEVER  # what is told past this instant is grace

    def until(self, limit: float, source: Source) -> "Allowance":
        """The same, under a limit that has no grace."""
        if limit >= self.waited:
            return self
        return Allowance(min(self.told, limit), limit, source, self.grace_from)


UNLIMITED = Allowance(NEVER, NEVER, "default")


class Hop:
    """One handler's run. Every copy of the context holds this same object, so a lapse reaches them all."""

    __slots__ = (
        *("deadline", "previous_attempts", "repeat_until", "latest", "rate_limited", "detached_blocks"),
        "possible_writes",
    )

    def __init__(self, deadline: float, previous_attempts: int, now: float) -> None:
        self.deadline = deadline
        self.previous_attempts = previous_attempts
        self.repeat_until = now + REPEAT_PERIOD if previous_attempts else -NEVER
        self.latest: GiveUp | None = None  # None if the latest call succeeded
        self.rate_limited = False  # some call was
        self.detached_blocks: list[None] = []  # one entry for each that is open; threads may share it
        self.possible_writes = 0  # commits, and attempts of calls that are not known reads

    def time_limit(self) -> float:
        """The instant that `remaining()` and `check()` report."""
        return self.deadline

    def allowance(self, effect: Effect, started: float) -> Allowance:
        """For a call that began at `started`. A running call asks again, since the answer may grow."""
        return Allowance(self.deadline, self.deadline, "caller")

    def sent(self, effect: Effect) -> None:
        """An attempt of a call with this effect is leaving. A commit counts as a write."""
        if effect in ("write", "unknown"):
            self.possible_writes += 1

    def deadline_raised(self) -> None:
        """`check()` or a statement has raised a deadline error. Calls say so in `latest`."""

    def holds_a_request(self) -> bool:
        """Whether a wait here keeps a server's request, and perhaps its thread, waiting too."""
        return False

    def lapse(self) -> None:
        self.deadline = NEVER
        self.repeat_until = -NEVER


class Scope:
    """The immutable value of the context variable."""

    __slots__ = ("limit", "hop", "changes", "detached")

    def __init__(
        self,
        limit: float = NEVER,
        hop: Hop | None = None,
        changes: Changes | None = None,
        detached: bool = False,
    ) -> None:
        self.limit = limit  # from `deadline()` blocks alone, since the hop's may lapse
        self.hop = hop
        self.changes = changes
        # The hop's deadline does not apply. It still hears how calls end, or retries would multiply.
        self.detached = detached

    def deadline(self) -> float:
        hop = self.hop
        return self.limit if hop is None or self.detached else min(self.limit, hop.time_limit())

    def allowance(self, effect: Effect, started: float) -> Allowance:
        hop = self.hop
        inherited = UNLIMITED if hop is None or self.detached else hop.allowance(effect, started)
        return inherited.until(self.limit, "block")


_EMPTY = Scope()
current_scope: ContextVar[Scope] = ContextVar("hedgerow.scope", default=_EMPTY)


def leave(token: Token[Scope]) -> None:
    # An abandoned generator is closed in some other context, where there is nothing to restore.
    try:  # noqa: SIM105 (this is on every request's path)
        current_scope.reset(token)
    except ValueError:
        pass


def remaining() -> float | None:
    """The seconds left of the ambient deadline, never below zero, or None if there is none.

    In a handler this is the caller's time, without the grace.
    """
    instant = current_scope.get().deadline()
    return None if instant == NEVER else max(instant - clock.now(), 0.0)


def check() -> None:
    """Raise `DeadlineExceeded` if the ambient deadline has passed."""
    if remaining() == 0:
        if (hop := current_scope.get().hop) is not None:
            hop.deadline_raised()
        raise DeadlineExceeded("the deadline has passed")


class deadline:
    """Give a block at most `seconds` from when it is entered. None adds no limit.

    Blocks nest, and only shrink. `with` limits the calls made inside; `async with` also cancels the
    block, and raises `DeadlineExceeded`. The block's own limit has no grace.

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
        # A moment later, so that a call in the block ends as a timeout, and can serve its fallback.
        margin = clock.kept_back(max(scope.deadline() - clock.now(), 0)) / 2
        # The block may hold a write, which the caller's deadline must not cut while it has the grace.
        self._alarm = Alarm(lambda: scope.allowance("write", clock.now()).waited + margin)
        self._alarm.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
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
        # A task born in the block must not go on treating its writes as safe.
        settings.clear()
        leave(token)
