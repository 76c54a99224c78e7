"""How far an attempt has got inside its library, which each library's `internals` reports."""

import contextvars
import math
from collections.abc import Collection, Iterable
from typing import Literal

from hedgerow.adapter import Attempt, now
from hedgerow.adapter._toolkit import LONGEST, wire

GIVE_WAY_SECONDS = 0.05

# A wait for a connection that is shorter than this is not worth new headers.
_NOTICEABLE = 0.005
# Never zero, which libraries take to mean no limit, or no blocking.
_SHORTEST = 0.0001


def shrunk(own: float | None, left: float) -> float | None:
    """A library's own limit, made to end within `left` seconds."""
    if left == math.inf or (own is not None and own < left):
        return own
    return min(max(left, _SHORTEST), LONGEST)


class AttemptProgress:
    """A request counts as unsent only between the reported start and end of a wait or of connecting.

    At any other time it may have been sent, so a report that a library stops making cannot repeat a write.
    """

    reused = True
    # Whether another attempt of its call has succeeded. The winner's connection is free before the losers are
    # cancelled, so a loser that is given it waits `GIVE_WAY_SECONDS` for its cancellation before it sends.
    overtaken = False
    signed_headers: Collection[str] = ()  # the request's own, if it is signed

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.stage: Literal["unknown", "queued", "connecting", "sent", "answered"] = "unknown"
        self.failed = self._paused = False
        self._started = now()

    @property
    def unsent(self) -> bool:
        return self.stage in ("queued", "connecting")

    def time_left(self) -> float:
        return 0.0 if self.failed or self.attempt.abandoned else self.attempt.time_left()

    def headers(self) -> dict[str, str]:
        """Hedgerow's, less any that would replace one of a signed request's."""
        ours = self.attempt.headers()
        if self.signed_headers:
            return {name: ours[name] for name in ours if name not in self.signed_headers}
        return ours

    def queued(self) -> None:
        """It asks the pool for a connection."""
        if self.stage == "unknown":
            self.stage, self._paused = "queued", True
            self.attempt.pause()

    def connecting(self) -> None:
        """The pool had no connection ready, and makes one."""
        self.reused = False
        self.resume()
        if self.stage in ("unknown", "queued"):
            self.stage = "connecting"

    def ready(self) -> None:
        """The wait for the pool, or a step of connecting, is over."""
        if self.unsent:
            self.stage = "unknown"

    def resume(self) -> None:
        """From here on, its time counts against the server."""
        if self._paused:
            self._paused = False
            self.attempt.resume()

    def sending(self, header_values: Iterable[object]) -> dict[str, str]:
        """Its headers are about to be written. Give those that the wait has made out of date."""
        self.resume()
        self.stage = "sent"
        # A transport that signs the request lists the headers that its signature covers.
        if now() - self._started < _NOTICEABLE or any(wire.TIMEOUT in str(each) for each in header_values):
            return {}
        return {name: value for name, value in self.headers().items() if name in wire.OF_ONE_ATTEMPT}

    def fail(self, error: BaseException) -> bool:
        """Record the failure. True if it points to a stale connection, so that idle ones should be closed."""
        timed_out, self.failed = self.attempt.time_left() <= 0, True
        if not self.reused or self.stage != "sent" or self.attempt.abandoned:
            return False
        # A first timeout more likely means a slow server, which new connections would slow further.
        return self.attempt.number > 1 if timed_out else isinstance(error, Exception)


current_progress: contextvars.ContextVar[AttemptProgress | None] = contextvars.ContextVar(
    "hedgerow.progress", default=None
)
