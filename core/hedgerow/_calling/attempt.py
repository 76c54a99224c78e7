"""An attempt under way: the `Attempt` that a sender is given, and what its driver keeps of it."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context
from opentelemetry.trace import Span

from hedgerow._base import clock
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import Outcome
from hedgerow._calling.history import AttemptState
from hedgerow._calling.sender import Failure, Reply

if TYPE_CHECKING:
    from hedgerow._calling.call import AnyCall


class LiveAttempt:
    span: Span | None = None
    context: Context | None = None
    reply: Reply | None = None  # until it is delivered or discarded
    error: Exception | None = None
    abandoned = False
    backstop = 0.0  # how long past its expiry the driver lets it run
    _paused = _paused_at = 0.0

    def __init__(self, call: "AnyCall", state: AttemptState) -> None:
        self.call = call
        self.state = state
        self.number = state.number
        self.replica = state.replica.address
        # Lists, since two threads may come to take the one entry at once.
        self.unfinished: list[None] = []
        self._cancellers: list[Callable[[], Any]] = []

    def time_left(self) -> float:
        self.call.refresh()
        return (self.call.body_deadline if self.state.responded_at else self.state.expires) - clock.now()

    def nearly_expired(self) -> bool:
        self.call.refresh()
        return self.state.nearly_expired(clock.now())

    def headers(self) -> dict[str, str]:
        return self.call.headers(self)

    def delegate_timeout(self, backstop: float = NEVER) -> float | None:
        state = self.state
        state.limit, self.backstop = state.expires, backstop  # the library will not hear of a later deadline
        return None if state.limit == NEVER else state.limit - clock.now()

    def pause(self) -> None:
        if self.state.waiting_since is not None:
            self.state.waiting_since, self._paused_at = None, clock.now()

    def resume(self) -> None:
        now = clock.now()
        self._paused, self.state.waiting_since = self.paused_for(now), now

    def paused_for(self, now: float) -> float:
        return self._paused + (now - self._paused_at if self.state.waiting_since is None else 0.0)

    def responded(self) -> None:
        state = self.state
        if state.responded_at is None:
            state.responded_at = clock.now()
            if self.backstop == 0:
                state.limit, state.expires = NEVER, self.call.body_deadline

    def commit(self) -> None:
        self.call.engine.replayable = False

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self._cancellers.append(callback)
        if self.abandoned:
            self.cancel()

    def finish(self, ending: Outcome | Failure | None = None) -> None:
        try:
            self.unfinished.pop()
        except IndexError:
            return
        self.call.body_ended(self, ending)

    def due(self) -> float:
        """When the driver is to give up on it. It is asked again at that time."""
        state, first_response = self.state, self.call.route.first_response
        self.call.refresh()
        instant = state.expires + self.backstop
        if first_response < NEVER:
            instant = min(instant, (state.waiting_since or clock.now()) + first_response)
        return instant

    def cancel(self) -> None:
        self.abandoned = True
        while True:
            try:
                callback = self._cancellers.pop()
            except IndexError:
                return
            try:
                callback()
            except Exception:
                logging.getLogger("hedgerow").exception(
                    "an attempt of %s could not be cancelled", self.call.route.name
                )

    def ended(self) -> None:
        """Its callbacks refer to it, and without this only the cycle collector would free the call."""
        if not self.abandoned:
            self._cancellers = []
