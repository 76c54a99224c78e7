"""What is known of a call. Its attempts, telemetry and errors read this, and never reach into `Call`."""

import contextvars

from opentelemetry.context import Context

from hedgerow._base import clock
from hedgerow._calling.client import Client
from hedgerow._calling.engine import Engine
from hedgerow._calling.limits import Limits
from hedgerow._calling.route import Route
from hedgerow._calling.sender import Description, Sender
from hedgerow._runtime.hop import Hop
from hedgerow._telemetry import log

# The calls whose fallbacks are running.
falling_back: contextvars.ContextVar[tuple["CallRecord", ...]] = contextvars.ContextVar(
    "hedgerow.falling_back", default=()
)


class CallRecord:
    client: Client
    description: Description
    sender: Sender
    route: Route
    limits: Limits
    engine: Engine
    hop: Hop | None
    key: str | None  # the idempotency key that Hedgerow gave it
    # Holds the span that gets the call's attributes: its own, or with `call_spans=False` its last attempt's.
    context: Context | None
    ended: bool
    _paused = 0.0

    def subject(self) -> log.Subject:
        return log.Subject(self.route.name, self.route.target.name, self.context)

    def time_left(self) -> float:
        """The seconds to its deadline, or infinity."""
        self.refresh()
        return self.limits.deadline - clock.now()

    def refresh(self) -> None:
        """An inherited deadline may have lapsed or turned soft, and the default one may be paused."""
        if not self.limits.may_move:
            return
        paused = self._paused
        for attempt in tuple(self.engine.running):
            paused = max(paused, attempt.paused_for(clock.now()))
        if self.hop is not None or paused > self._paused:
            self.limits.update(paused)
            self.engine.move_deadline(self.limits.deadline, self.limits.body_deadline)
            self._paused = paused

    def falls_back(self) -> bool:
        """Once the engine has finished: whether the policy's fallback answers the call."""
        engine, fallback = self.engine, self.route.fallback
        if fallback is None or engine.reason in ("ok", "cancelled"):
            return False
        if any(not outer.ended and outer.route.fallback == fallback for outer in falling_back.get()):
            return False  # that fallback made this call, and would make it again without end
        outcome = engine.last.outcome if engine.last else None
        return outcome is None or outcome.server_fault or outcome.out_of_time or outcome.result == "relayed"
