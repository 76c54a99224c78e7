"""What an adapter gives a call, and what a call gives back to it."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

from hedgerow._base.clock import NEVER
from hedgerow._base.errors import CircuitOpen, DeadlineExceeded
from hedgerow._base.outcome import TIMEOUT, GiveUp, Outcome
from hedgerow._calling.route import Operation

# How long a call waits for a response when nothing hard limits it. It must end hangs, and not honest work.
DEFAULT_TIMEOUT = 300.0

OwnError = type[DeadlineExceeded] | type[CircuitOpen]
"""The classes of error that Hedgerow raises itself, for `Sender.own_error`."""


@dataclasses.dataclass(slots=True)
class Description:
    """One call, as its caller made it.

    Args:
        operation: What is called.
        path: The URL's path, for HTTP's patterns.
        timeout: The caller's own limit on this call, in seconds.
        default_timeout: The seconds that apply if nothing else limits it. None means no limit.
        body: "memory" may be hedged, "rewindable" may be retried, and "once" only if none of it left.
        not_after: The instant, by `now()`, at which the policy's timeout of an earlier redirect hop ends.
        library_timeout: The seconds that the user gave the client library to wait for a response.
        previous_attempts: How often a layer above, such as a vendor's SDK, has already tried.
        incidental: The library makes this request on the way to the caller's own, as for a token.
        foreign: A redirect led to another origin, which gets no trace context and no attempt count.
        began: When the library began on it, by `now()`, if the policy's timeout is to count from then.
    """

    operation: Operation
    path: str | None = None
    timeout: float | None = None
    default_timeout: float | None = DEFAULT_TIMEOUT
    body: Literal["memory", "rewindable", "once"] = "memory"
    not_after: float = NEVER
    library_timeout: float | None = None
    previous_attempts: int = 0
    incidental: bool = False
    foreign: bool = False
    began: float = NEVER


@dataclasses.dataclass(slots=True)
class Reply:
    """An attempt's answer.

    Args:
        outcome: What it means.
        value: What the caller gets if the call ends with it.
        streaming: A body or stream follows. The adapter then calls `Attempt.finish` when that ends.
    """

    outcome: Outcome
    value: Any
    streaming: bool = False


class Failure(NamedTuple):
    """An attempt's error.

    Args:
        outcome: What it means.
        error: What the caller gets if the call ends with it.
    """

    outcome: Outcome
    error: Exception


class Attempt(Protocol):
    """One attempt, as its sender sees it. Its methods may be used from any thread."""

    @property
    def number(self) -> int:
        """From 1."""

    @property
    def replica(self) -> str:
        """The address to send to."""

    @property
    def abandoned(self) -> bool:
        """Whether the call has gone on without it. It must then send nothing more."""

    def time_left(self) -> float:
        """Its seconds, or infinity. Ask again when they run out: an inherited deadline can lapse."""

    def nearly_expired(self) -> bool:
        """Whether a timeout that comes now is this attempt's own, as a server's arrives a little early."""

    def headers(self) -> dict[str, str]:
        """The time left, attempt count, trace context and key. They replace the request's own."""

    def delegate_timeout(self) -> float | None:
        """The seconds left, for a library that ends the attempt itself. The limit then no longer moves."""

    def pause(self) -> None:
        """It waits on our own side: for a pooled connection, or for the caller's next message."""

    def resume(self) -> None:
        """It waits for the server, from now."""

    def responded(self) -> None:
        """The response has begun. From now on only the call's deadline applies, and no hedge starts."""

    def commit(self) -> None:
        """The request can no longer be sent again whole."""

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Say how to stop it from another thread, perhaps twice. An async attempt is cancelled as a task."""

    def on_expiry(self, callback: Callable[[], object]) -> None:
        """Say how to end its stream, from another thread, at a deadline that `delegate_timeout` left out."""

    def finish(self, ending: Outcome | Failure | None = None) -> None:
        """Its body or stream has ended, as its reply said unless `ending` says otherwise."""


class Sender(abc.ABC):
    """Translates between one call and a client library. Subclass `BlockingSender` or `AsyncSender`.

    Its `backstop`, by default 0, is how many seconds past an attempt's time Hedgerow waits before it ends the
    attempt. Raise it, up to infinity, if the library does that itself with `Attempt.delegate_timeout`.
    """

    backstop = 0.0
    own_retries = False  # the library repeats this call itself; under `instrument`, Hedgerow then does not

    @abc.abstractmethod
    def classify(self, attempt: Attempt, error: Exception) -> Failure:
        """Say what an error that `send` raised means."""

    def own_error(self, kind: OwnError, message: str) -> Exception:
        """An error of Hedgerow's. `blend` makes one that is the client library's own too."""
        return kind(message)

    def timed_out(self, attempt: Attempt, message: str) -> Failure:
        """Hedgerow has ended the attempt, because its time ran out."""
        return Failure(TIMEOUT, self.own_error(DeadlineExceeded, message))

    def status_error(self, answer: Any) -> Exception:
        """The error that stands for a failed reply: for a fallback, or once the reply has been discarded."""
        return RuntimeError("the dependency answered with an error")

    def amend(self, answer: Any, give_up: GiveUp) -> Any:
        """The call has given up. Give the reply's value, or the error, as the caller is to see it."""
        return answer

    def request_headers(self) -> Mapping[str, Any]:
        """The request's own, by lower-case name. They tell tenants apart, and may hold an idempotency key."""
        return {}

    def content(self) -> Iterable[bytes] | None:
        """The query and body, from which a job derives its key. None if they cannot be read twice."""
        return None

    def describe(self, replica: str | None, number: int) -> dict[str, Any]:
        """A new dict of the span attributes of an attempt."""
        return {}


class BlockingSender(Sender):
    """For `run`."""

    @abc.abstractmethod
    def send(self, attempt: Attempt) -> Reply:
        """Block until the attempt's first response."""

    def discard(self, answer: Any) -> None:
        """Free the value of a reply that the caller will not get."""


class CallbackSender(BlockingSender):
    """For a library that can start an attempt without blocking, which saves a thread for each."""

    @abc.abstractmethod
    def start(self, attempt: Attempt, done: Callable[[Reply | Exception], None]) -> None:
        """Begin the attempt. Unless this raises, call `done` once, from any thread."""


class AsyncSender(Sender):
    """For `run_async`."""

    @abc.abstractmethod
    async def send(self, attempt: Attempt) -> Reply:
        """Wait for the attempt's first response. Cancelling this must stop the attempt."""

    async def discard(self, answer: Any) -> None:
        """Free the value of a reply that the caller will not get."""
