"""How far an attempt has got inside its library, which each library's `internals` reports."""

import contextvars
import math
from collections.abc import Collection, Iterable
from typing import Literal

from hedgerow.adapter import Attempt, now, wire

GIVE_WAY_SECONDS = 0.05

# A wait for a connection that is shorter than this is not worth new headers.
_NOTICEABLE = 0.005
# Libraries take zero to mean no limit, or no blocking.
_SHORTEST = 0.0001
# Longer limits overflow a socket's.
LONGEST = 9_999_999.0


def shrunk(own: float | None, left: float) -> float | None:
    """A library's own limit, made to end within `left` seconds."""
    if left == math.inf or (own is not None and own < left):
        return own
    return min(max(left, _SHORTEST), LONGEST)


class Progress:
    # It stays "unknown" on a transport that reports nothing, such as a mock.
    stage: Literal["unknown", "queued", "connecting", "sent", "answered"] = "unknown"
    reused = True
    failed = False
    # Another attempt of its call has succeeded, and so frees a connection just before this one is cancelled.
    # If it gets that one, it waits `GIVE_WAY_SECONDS` for the cancellation before it sends.
    overtaken = False
    signed_headers: Collection[str] = ()  # the request's own, if it is signed

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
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
            return {name: value for name, value in ours.items() if name not in self.signed_headers}
        return ours

    def queued(self) -> None:
        """It asks the pool for a connection."""
        if self.stage == "unknown":
            self.stage = "queued"
            self.attempt.pause()

    def dequeued(self) -> None:
        if self.stage == "queued":
            self.stage = "connecting"
            self.attempt.resume()

    def connecting(self) -> None:
        """The pool had no connection ready, and makes one."""
        self.reused = False
        self.dequeued()

    def sending(self, header_values: Iterable[object]) -> dict[str, str]:
        """Its headers are about to be written. Give those that the wait has made out of date."""
        self.dequeued()
        self.stage = "sent"
        # A transport that signs the request lists the headers that its signature covers.
        if now() - self._started < _NOTICEABLE or any(wire.TIMEOUT in str(each) for each in header_values):
            return {}
        return {name: value for name, value in self.headers().items() if name in wire.OF_ONE_ATTEMPT}

    def fail(self, error: BaseException) -> bool:
        """Say whether its pool's idle connections are likely to be as dead as the one that it was given."""
        timed_out, self.failed = self.attempt.time_left() <= 0, True
        if not self.reused or self.stage != "sent" or self.attempt.abandoned:
            return False
        # One timeout is more likely a slow server, which new connections would only burden.
        return self.attempt.number > 1 if timed_out else isinstance(error, Exception)


current_progress: contextvars.ContextVar[Progress | None] = contextvars.ContextVar(
    "hedgerow.progress", default=None
)
