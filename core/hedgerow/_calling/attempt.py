"""An attempt under way: the `Attempt` that a sender is given, and what its driver keeps of it."""

from collections.abc import Callable
from contextvars import Token

from opentelemetry.context import Context, attach
from opentelemetry.trace import Span

from hedgerow._base import clock, wire
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import Outcome
from hedgerow._calling.history import AttemptState
from hedgerow._calling.record import CallRecord
from hedgerow._calling.sender import Failure, Reply
from hedgerow._runtime import timers
from hedgerow._telemetry import log
from hedgerow._telemetry.propagation import inject_trace


class LiveAttempt:
    def __init__(self, call: CallRecord, state: AttemptState) -> None:
        self.call = call
        self.state = state
        self.number = state.number
        self.replica = state.replica.address
        self.span: Span | None = None
        self.context: Context | None = None
        self.reply: Reply | None = None  # until it is delivered or discarded
        self.error: Exception | None = None
        self.abandoned = False
        self.backstop = 0.0 if call.limits.relayed else call.sender.backstop
        self._expiry: timers.Timer | None = None
        self._delegated = False
        # What to call when its body ends. It is in a list, since two threads may come to take it at once.
        self.unfinished: list[Callable[[LiveAttempt, Outcome | Failure | None], None]] | None = None
        self.cancellers: tuple[Callable[[], object], ...] = ()

    def time_left(self) -> float:
        self.call.refresh()
        ends = self.call.limits.body_deadline if self.state.responded_at else self.state.expires
        return ends - clock.now()

    def nearly_expired(self) -> bool:
        self.call.refresh()
        return self.state.nearly_expired(clock.now())

    def headers(self) -> dict[str, str]:
        call, state = self.call, self.state
        headers = call.limits.headers(state)
        if call.key is not None:
            headers[wire.IDEMPOTENCY_KEY] = call.key
        if call.route.declared_repeatable:
            headers[wire.REPEATABLE] = "true"
        if not call.description.foreign:
            if state.previous:
                headers[wire.PREVIOUS_ATTEMPTS] = str(state.previous)
            # Without an SDK nobody has asked for baggage, unless the policy does.
            asked, traced = call.route.policy.baggage, self.context
            send_baggage = call.route.baggage if traced is not None else bool(asked)
            if inject_trace(headers, traced, send_baggage) and traced is not None and asked is None:
                log.advise(call.subject(), log.HELD_BACK_BAGGAGE)
            if "baggage" in headers and "baggage" in call.sender.request_headers():
                del headers["baggage"]  # the caller's own stays
        return headers

    def delegate_timeout(self) -> float | None:
        state, limits = self.state, self.call.limits
        if limits.relayed:
            instant = limits.own
        else:
            instant = state.limit = state.expires  # the library will not hear of a later deadline
            self._delegated = True
        return None if instant == NEVER else instant - clock.now()

    def pause(self) -> None:
        if self.state.waiting_since is not None:
            self.state.paused_at, self.state.waiting_since = clock.now(), None

    def resume(self) -> None:
        now = clock.now()
        self.state.paused, self.state.waiting_since = self.state.paused_for(now), now

    def responded(self) -> None:
        state = self.state
        if state.responded_at is None:
            state.responded_at = clock.now()
            if not self._delegated:
                state.limit, state.expires = NEVER, self.call.limits.body_deadline

    def commit(self) -> None:
        self.call.engine.replayable = False

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self.cancellers += (callback,)
        if self.abandoned:  # `cancel` may have missed it
            callback()

    def on_expiry(self, callback: Callable[[], object]) -> None:
        if self.call.limits.relayed and self.unfinished:
            if (left := self.time_left()) <= 0:
                callback()
            elif left < NEVER:
                self._expiry = timers.call_later(left, lambda: self.on_expiry(callback))

    def finish(self, ending: Outcome | Failure | None = None) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        try:
            body_ended = (self.unfinished or []).pop()
        except IndexError:
            return
        body_ended(self, ending)

    def attach(self) -> Token[Context] | None:
        """Make its span the current one, if other code may run inside it. The caller must detach."""
        return attach(self.context) if self.context and self.call.route.operation.inner_layers else None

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
        callbacks, self.cancellers = self.cancellers, ()
        for callback in callbacks:
            try:
                callback()
            except Exception:
                log.logger.exception("an attempt of %s could not be cancelled", self.call.route.name)
