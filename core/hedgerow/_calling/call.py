"""One logical call: the engine joined to the clock, the ambient scope, telemetry and the log.

An adapter subclasses `BlockingCall` or `AsyncCall` to send an attempt and to translate its result.
"""

import abc
import random
from collections.abc import Callable
from typing import Any

from opentelemetry import context, propagate

from hedgerow._base import clock, wire
from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._base.errors import CircuitOpen, DeadlineExceeded
from hedgerow._base.outcome import (
    CANCELLED,
    RATE_LIMITED,
    TIMEOUT,
    UNAVAILABLE,
    GiveUp,
    Outcome,
    StopReason,
    Trouble,
    mark,
)
from hedgerow._calling.engine import Attempt, Engine
from hedgerow._calling.route import Route
from hedgerow._calling.spans import CallTelemetry, failure_name
from hedgerow._runtime.scope import Scope
from hedgerow._telemetry import log
from hedgerow._telemetry.propagation import inject_span
from hedgerow._telemetry.providers import Protocol, Telemetry

# How long a unary call or an HTTP request waits for a response when nothing at all limits it.
DEFAULT_TIMEOUT = 30.0

_WRITES = ("write", "keyed")

# Told of every call that ends; see `hedgerow.testing`.
observers: list[Callable[["Call", StopReason], None]] = []


class Call(abc.ABC):
    """Belongs to one call. Its driver makes sure that only one thread uses it at a time."""

    protocol: Protocol
    # The library ends an attempt when it expires, so the driver need not.
    times_itself = False
    # A response is followed by a body or stream, and the spans stay open until `settle`.
    has_body = False
    can_fall_back = True
    # Code that is not ours runs inside an attempt, and should find its span to be the current one.
    has_inner_layers = True
    # How to declare the method safe, if nothing has said whether it is.
    safety_fix: str | None = None

    def __init__(self, name: str, route: Route, telemetry: Telemetry, scope: Scope, deadline: float) -> None:
        self.name = name
        self._hop = hop = scope.hop
        self._telemetry = telemetry
        self._observer: CallTelemetry | None = None
        self._ended = False
        # The attempt whose body or stream is open. In a list, as two threads may come to take it at once.
        self.unsettled: list[Attempt] = []
        inherited = 0
        if hop is not None and hop.previous_attempts and clock.now() < hop.repeat_until:
            inherited = hop.previous_attempts
        if LONGEST < deadline < NEVER:
            deadline = min(deadline, clock.now() + LONGEST)
        self.engine = Engine(route, deadline, inherited, random.random)

    @abc.abstractmethod
    def describe(self, attempt: Attempt | None) -> dict[str, Any]:
        """A new dict of the attempt's span attributes."""

    @abc.abstractmethod
    def classify(self, attempt: Attempt, error: Exception) -> Outcome:
        """Translate an error that an attempt raised. It may put a better one in `attempt.error`."""

    @abc.abstractmethod
    def own_error(self, kind: type[DeadlineExceeded] | type[CircuitOpen], message: str) -> Exception:
        """An error that is both a `kind` and one of the client library's own."""

    def status_error(self, attempt: Attempt) -> Exception:
        """The error to give a fallback, where the library answers a failure with a response."""
        raise NotImplementedError

    def drop_unprocessed(self, attempt: Attempt) -> None:
        """Take that header off the answer: it is true of this attempt, but an earlier one may have run."""
        raise NotImplementedError

    def expiry(self, attempt: Attempt) -> float:
        """When the driver is to give up on the attempt's first response. It is asked again at that time."""
        return attempt.expires

    def wire_headers(self, attempt: Attempt, seconds: float) -> dict[str, str]:
        headers = {}
        if seconds < NEVER:
            headers[wire.TIMEOUT] = str(int(seconds * 1000)) if seconds > 0 else "0"
        if attempt.previous:
            headers[wire.PREVIOUS_ATTEMPTS] = str(attempt.previous)
        if attempt.span is not None and self._observer is not None:
            inject_span(headers, attempt.span, self._observer.context)
        elif trace_context := context.get_current():
            propagate.inject(headers, trace_context)
        return headers

    def begin(self) -> None:
        if self._telemetry.active():
            self._observer = CallTelemetry(self, self._telemetry, clock.now())
        if self.safety_fix is not None and self.engine.route.policy.hedge is not None:
            log.undeclared(self.name, "hedged", self.safety_fix)

    def start_attempt(self) -> Attempt | None:
        attempt = self.engine.advance(clock.now())
        if attempt is not None and self._observer is not None:
            self._observer.attempt_started(self, attempt)
        return attempt

    def failed(self, attempt: Attempt, error: Exception) -> Outcome:
        if attempt.outcome is not None:  # it was given up on, and this is the echo of that
            return attempt.outcome
        attempt.error = error
        return self.classify(attempt, error)

    def timed_out(self, attempt: Attempt) -> Outcome:
        attempt.error = self.own_error(DeadlineExceeded, "no response came in time")
        return TIMEOUT

    def end_attempt(self, attempt: Attempt, outcome: Outcome) -> bool:
        """Say whether the caller will get this attempt's answer. If not, the driver discards it."""
        engine, now = self.engine, clock.now()
        engine.report(attempt, outcome, now)
        kept = engine.last is attempt and (engine.reason == "ok" or not self.falls_back())
        if kept and self.has_body and attempt.error is None:
            self.unsettled.append(attempt)
        elif self._observer is not None:
            self._observer.attempt_ended(self, attempt, outcome)
        if engine.reason is None and not engine.running:
            failure = failure_name(outcome, attempt.error)
            log.retrying(self.name, engine.route.target, attempt.number, failure, engine.wake_at - now)
        return kept

    def pause(self) -> float:
        """The seconds until the engine next wants to advance."""
        engine = self.engine
        seconds = engine.wake_at - clock.now() if engine.running else clock.wait_until(engine.wake_at)
        return min(max(seconds, 0.0), LONGEST)

    def abandon(self) -> None:
        """The caller has left."""
        engine = self.engine
        engine.cancel(clock.now())
        if self._hop is not None and engine.running and engine.route.safety in _WRITES:
            self._hop.latest = GiveUp("cancelled", write=True, at=clock.now())
        self._end_losers()
        self.settle(CANCELLED)
        self._end("cancelled", CANCELLED, None)

    def falls_back(self) -> bool:
        engine = self.engine
        if (
            engine.route.policy.fallback is None
            or not self.can_fall_back
            or engine.reason in ("ok", "cancelled")
        ):
            return False
        outcome = engine.last.outcome if engine.last else None
        return outcome is None or outcome.server_fault or outcome.out_of_time or outcome.result == "relayed"

    def result(self) -> Any:
        """Once the engine has finished: the answer, or its error. For a fallback, the call stays open."""
        engine = self.engine
        reason, last = engine.reason, engine.last
        assert reason is not None
        if engine.running:
            self._end_losers()
        if reason == "ok":
            assert last is not None
            if self._hop is not None:
                self._hop.latest = None
            if not self.unsettled:
                self._end(reason, last.outcome, None)
            return last.value

        falls_back = self.falls_back()
        error: Exception | None
        if last is None:
            outcome, error = None, self._unsent_error(reason)
        else:
            outcomes = [attempt.outcome or CANCELLED for attempt in engine.attempts]
            if outcomes[last.number - 1].unprocessed and not all(each.did_nothing for each in outcomes):
                self.drop_unprocessed(last)
            outcome, error = last.outcome, last.error or (self.status_error(last) if falls_back else None)
        self._give_up(reason, outcome, error, last.value if error is None and last else None)
        if not (self.unsettled or falls_back):
            self._end(reason, outcome, error)
        if error is not None:
            raise error
        assert last is not None
        return last.value

    def end_fallback(self, error: Exception, *, served: bool) -> None:
        engine = self.engine
        assert engine.reason is not None
        if served:
            log.fell_back(self.name, engine.route.target)
            if self._hop is not None:
                self._hop.latest = None
        self._end(engine.reason, engine.last.outcome if engine.last else None, error, fell_back=served)

    def settle(self, outcome: Outcome | None = None, error: Exception | None = None) -> None:
        """The body or stream has ended, as its first response did unless `outcome` says otherwise."""
        try:
            last = self.unsettled.pop()
        except IndexError:
            return
        reason = self.engine.reason
        assert reason is not None and last.outcome is not None
        last.outcome = outcome = outcome or last.outcome
        last.error = error
        if outcome.result == "cancelled":
            reason = "cancelled"
        elif error is not None:
            reason = "deadline" if isinstance(error, DeadlineExceeded) else "committed"
            self._give_up(reason, outcome, error, None)
        if self._observer is not None:
            self._observer.attempt_ended(self, last, outcome)
        self._end(reason, outcome, error)

    def _unsent_error(self, reason: StopReason) -> Exception:
        if reason == "breaker":
            error = self.own_error(CircuitOpen, f"the breaker of {self.engine.route.target} is open")
        else:
            error = self.own_error(DeadlineExceeded, "the deadline passed before the attempt could start")
        if self.engine.attempts:
            error.__cause__ = self.engine.attempts[-1].error
        return error

    def _give_up(
        self, reason: StopReason, outcome: Outcome | None, error: Exception | None, response: object
    ) -> None:
        engine = self.engine
        if outcome is not None and outcome.result in ("local", "relayed"):
            # Not this call's to explain, and an inner call's mark must stay.
            log.gave_up(
                self.name, engine.route.target, reason, len(engine.attempts), failure_name(outcome, error)
            )
            return
        wait = engine.hint_left(clock.now()) if outcome is None or outcome.wait is None else outcome.wait
        stop = reason == "server_stop" or (reason in ("attempts", "budget") and wait is None)
        stop |= outcome is not None and outcome.stop
        write = engine.route.safety in _WRITES
        give_up = GiveUp(
            reason,
            _trouble(reason, outcome),
            wait,
            stop,
            write,
            clock.now(),
            outcome.status if outcome else None,
        )
        mark(error or response, give_up)
        note = f"hedgerow: {self.name} {log.explain(reason, len(engine.attempts))}"
        if error is not None and note not in getattr(error, "__notes__", ()):  # an error may be raised again
            error.add_note(note)
        if self._hop is not None:
            self._hop.latest = give_up
            self._hop.rate_limited |= outcome is not None and outcome.status in RATE_LIMITED
        if reason == "unsafe" and self.safety_fix is not None:
            log.undeclared(self.name, "retried", self.safety_fix)
        log.gave_up(
            self.name, engine.route.target, reason, len(engine.attempts), failure_name(outcome, error)
        )

    def _end_losers(self) -> None:
        running = self.engine.running
        while running:
            loser = running.pop()
            if self._observer is not None:
                self._observer.attempt_ended(self, loser, CANCELLED)

    def _end(
        self, reason: StopReason, outcome: Outcome | None, error: Exception | None, fell_back: bool = False
    ) -> None:
        if self._ended:
            return
        self._ended = True
        if self._observer is not None:
            self._observer.call_ended(self, reason, outcome, error, fell_back)
        for observer in observers:
            observer(self, reason)


def _trouble(reason: StopReason, outcome: Outcome | None) -> Trouble | None:
    if outcome is None:
        return "unavailable" if reason == "breaker" else "deadline"
    if outcome.out_of_time:
        return "deadline"
    if outcome.result == "lost" or outcome.status in UNAVAILABLE or outcome.status in RATE_LIMITED:
        return "unavailable"
    return None
