"""One logical call: the engine joined to the clock, the ambient scope, telemetry and the log."""

import asyncio
import uuid
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, final

from hedgerow._base import clock, wire
from hedgerow._base.clock import LONGEST
from hedgerow._base.errors import DeadlineExceeded
from hedgerow._base.outcome import CANCELLED, GiveUp, Outcome, StopReason
from hedgerow._calling.attempt import LiveAttempt
from hedgerow._calling.automatic import end_googles_retries
from hedgerow._calling.client import Client
from hedgerow._calling.engine import Engine, Send, Step
from hedgerow._calling.giving_up import WRITES, announce, summarize, unsent_error
from hedgerow._calling.limits import Limits
from hedgerow._calling.record import CallRecord
from hedgerow._calling.sender import AsyncSender, Description, Failure, Reply, Sender
from hedgerow._calling.spans import CallTelemetry
from hedgerow._calling.waits import Wait
from hedgerow._policy.settings import RateLimit
from hedgerow._runtime.keys import DerivedKey
from hedgerow._runtime.scope import current_scope
from hedgerow._runtime.waiter import Waiter
from hedgerow._targets.tenants import tenant_of
from hedgerow._telemetry import log
from hedgerow._telemetry.failures import failure_name

AnySender = TypeVar("AnySender", bound=Sender, covariant=True)

# Told of every call that ends; see `hedgerow.testing`.
observers: list[Callable[["AnyCall", StopReason], None]] = []


@final
class Call(CallRecord, Generic[AnySender]):
    """One call with all its attempts. Give it to `run`, `run_async` or `BackgroundCall`, once.

    It takes its deadline, overrides and trace from the context in which it is made. Its `policy` is the one
    that applies. `service_config` says that this has gRFC A6's meaning. `wait_for_ready` says whether to wait
    for a connection that is down, and is None to leave that to the library.

    Args:
        client: The client that makes it.
        description: What the caller asked for.
        sender: What sends its attempts.
    """

    sender: AnySender
    _step: Step  # the engine's latest

    def __init__(self, client: Client, description: Description, sender: AnySender) -> None:
        scope = current_scope.get() if client.automatic is None else client.automatic.scope_for(sender)
        now = clock.now()
        changes: Any = scope.changes
        if changes and description.incidental:
            changes = {name: value for name, value in changes.items() if name not in ("safety", "fallback")}
        self.client = client
        self.description = description
        self.sender = sender
        self.route = route = client.route(description.operation, description.path, changes)
        self.policy = route.policy
        self.service_config = route.a6 is not None
        self.wait_for_ready = route.wait_for_ready
        self.limits = Limits(description, route, scope, now)
        if client.automatic is not None and self.limits.deadline <= now:
            end_googles_retries(sender)
        self.waiter = Waiter()
        self.key = self.context = None
        self.ended = False
        self._changes = changes
        self._derived: DerivedKey | None = None
        self._observer: CallTelemetry | None = None
        self.attempts: dict[int, LiveAttempt] = {}  # those that run, or whose answer may yet be given
        self.hop = hop = scope.hop
        inherited = description.previous_attempts
        if hop is not None and now < hop.repeat_until and not sender.own_retries:
            inherited += hop.previous_attempts
        if route.policy.rate_limit is not None:  # its `by` is the user's code, which may raise
            self._tenant = tenant_of(sender.request_headers(), route.policy.rate_limit)
        # With a cycle, only the collector would free the call and its request.
        self.engine = Engine(route, self.limits.deadline, inherited, weakref.proxy(self))
        if description.body != "memory":
            self.engine.unhedged, self.engine.replayable = "body", description.body == "rewindable"
        if route.safety == "keyed" and wire.IDEMPOTENCY_KEY not in sender.request_headers():
            if hop is not None and (job := hop.job()) is not None and job.keys is not None:
                where = route.target.name, route.operation.name, description.path
                self._derived = job.keys.for_request(where, sender.content())
                if self._derived is None:
                    log.advise(self.subject(), log.RANDOM_KEY)
            self._take_key()

    def _take_key(self) -> None:
        key = uuid.uuid4() if self._derived is None else self._derived.value
        # HTTP's draft makes the key a quoted string.
        self.key = f'"{key}"' if self.route.operation.protocol == "http" else str(key)

    # For the engine, as its `Caller`

    def tenant(self) -> Hashable:
        return self._tenant if self.policy.rate_limit else tenant_of(self.sender.request_headers(), None)

    def loop(self) -> asyncio.AbstractEventLoop | None:
        return asyncio.get_running_loop() if isinstance(self.sender, AsyncSender) else None

    def rate_limit(self) -> RateLimit | None:
        description = self.description
        return self.client.route(description.operation, description.path, self._changes).policy.rate_limit

    # For adapters

    @property
    def stop_reason(self) -> StopReason | None:
        """Why no further attempt will start. None while one may."""
        return self.engine.reason

    @property
    def winner(self) -> int | None:
        """The number of the attempt that succeeded, if one has."""
        return self.engine.last.number if self.engine.last and self.engine.reason == "ok" else None

    @property
    def may_repeat(self) -> bool:
        """Whether the policy allows a second attempt, so that the request must be kept."""
        return self.route.attempts > 1 or self._derived is not None

    # For drivers. Each makes sure that only one thread decides at a time.

    def begin(self) -> None:
        if self.hop is not None and self.route.effect == "write":
            self.hop.sent("write")  # before its first attempt, which may have to wait its turn
        if self.client.telemetry.active():
            self._observer = CallTelemetry(self, self.client.telemetry)
        if self.route.safety_fix is not None and self.route.policy.hedge is not None:
            log.undeclared(self.subject(), "hedged", self.route.safety_fix)

    def start_attempt(self) -> LiveAttempt | None:
        if self.engine.attempts:
            self.refresh()
        self._step = step = self.engine.advance(clock.now())
        if not isinstance(step, Send):
            return None
        state = step.attempt
        attempt = self.attempts[state.number] = LiveAttempt(self, state)
        if self.hop is not None:
            self.hop.sent(self.route.effect)
        if self._observer is not None:
            self._observer.attempt_started(self, attempt)
        return attempt

    def failed(self, attempt: LiveAttempt, error: Exception) -> Failure:
        if attempt.abandoned:  # the error is only the result of cancelling it
            return Failure(CANCELLED, error)
        return self.sender.classify(attempt, error)

    def timed_out(self, attempt: LiveAttempt) -> Failure:
        return self.sender.timed_out(attempt, "no response came in time")

    def end_attempt(self, attempt: LiveAttempt, result: Reply | Failure) -> list[Any]:
        """Give the values of the replies that the caller will not get, for the driver to discard."""
        engine, outcome = self.engine, result.outcome
        if not attempt.abandoned:
            attempt.cancellers = ()  # they refer to it, and only the cycle collector would free the call
        if isinstance(result, Reply):
            attempt.reply, streaming = result, result.streaming
        else:
            attempt.error, streaming = result.error, False
        if outcome.result != "ok":
            self.refresh()
        now, key = clock.now(), self._derived
        if key and engine.replayable and engine.running == [attempt.state] and key.moves_on(outcome):
            self._take_key()
            engine.report_old_answer(attempt.state, outcome, now)
        else:
            engine.report(attempt.state, outcome, now, streaming)
        answers = engine.last is attempt.state and (engine.reason == "ok" or not self.falls_back())
        if answers and streaming:
            attempt.responded()
            attempt.unfinished = [self._body_ended]
        elif self._observer is not None:
            self._observer.attempt_ended(self, attempt, outcome)
        if engine.reason is None and not engine.running:
            failure = failure_name(self.route.operation.protocol, outcome, attempt.error)
            log.retrying(self.subject(), attempt.number, attempt.replica, failure, engine.wake_at - now)
        return [] if answers and len(self.attempts) == 1 else self.needless_replies()

    def pause(self) -> float:
        """After `start_attempt` gave none: the seconds until the engine next wants to advance."""
        if not isinstance(wait := self._step, Wait):
            return 0.0
        seconds = clock.wait_until(wait.until) if wait.skippable else wait.until - clock.now()
        return min(max(seconds, 0.0), LONGEST)

    def abandon(self) -> list[Any]:
        """The caller has left. Give the values that are still to be discarded."""
        engine = self.engine
        engine.cancel(clock.now())
        if self.hop is not None and engine.running and self.route.safety in WRITES:
            self.hop.latest = GiveUp("cancelled", write=True, at=clock.now())
        attempts = self._close_attempts()
        for attempt in attempts:
            attempt.finish(CANCELLED)
        self.end("cancelled", CANCELLED, None)
        return [attempt.reply.value for attempt in attempts if attempt.reply is not None]

    def result(self) -> Any:
        """Once the engine has finished: the answer, or its error. For a fallback, the call stays open."""
        engine, reason = self.engine, self.engine.reason
        last = None if engine.last is None else self.attempts[engine.last.number]
        if engine.running:
            self._close_attempts()
        self.attempts = {}
        if self.limits.source == "default" and self.limits.held_too_long(clock.now()):
            log.advise(self.subject(), log.NO_LIMIT_OF_ITS_OWN)
        if last is None or last.reply is None or reason != "ok":
            return self._failed_result(last)
        value, last.reply = last.reply.value, None
        if self.hop is not None:
            self.hop.latest = None
        if not last.unfinished:
            self.end("ok", last.state.outcome, None)
        return value

    # The end

    def _body_ended(self, attempt: LiveAttempt, ending: Outcome | Failure | None) -> None:
        reason, outcome = self.engine.reason, attempt.state.outcome
        assert reason is not None and outcome is not None
        if isinstance(ending, Failure):
            outcome, attempt.error = ending
            reason = "deadline" if isinstance(ending.error, DeadlineExceeded) else "committed"
        elif ending is not None:
            outcome = ending
        attempt.state.outcome = outcome
        self.engine.body_ended(outcome)
        if outcome.result == "cancelled":
            reason = "cancelled"
        elif attempt.error is not None:
            announce(self, summarize(self, reason, outcome), outcome, attempt.error, None)
        if self._observer is not None:
            self._observer.attempt_ended(self, attempt, outcome)
        self.end(reason, outcome, attempt.error)

    def needless_replies(self) -> list[Any]:
        # A failed reply is kept while the call may yet answer with it, unless it holds a connection.
        engine, values = self.engine, []
        for attempt in [each for each in self.attempts.values() if each.state not in engine.running]:
            reply, wanted = attempt.reply, engine.may_answer_with(attempt.state)
            if reply is not None and not attempt.unfinished and (reply.streaming or not wanted):
                values.append(reply.value)
                attempt.reply = None
                if wanted:
                    attempt.error = self.sender.status_error(reply.value)
            if not wanted:
                del self.attempts[attempt.number]
        return values

    def _close_attempts(self) -> list[LiveAttempt]:
        attempts, running = list(self.attempts.values()), self.engine.running
        self.attempts = {}
        for attempt in attempts:
            if attempt.state in running:
                running.remove(attempt.state)
                attempt.abandoned = True
                if self._observer is not None:
                    self._observer.attempt_ended(self, attempt, CANCELLED)
        return attempts

    def _failed_result(self, last: LiveAttempt | None) -> Any:
        reason, covered, value = self.engine.reason, self.falls_back(), None
        assert reason is not None
        outcome = None if last is None else last.state.outcome
        give_up = summarize(self, reason, outcome)
        if last is None:
            error: Exception | None = unsent_error(self, reason)
        elif last.reply is None:
            error = self.sender.amend(last.error, give_up)
        else:
            value, last.reply = self.sender.amend(last.reply.value, give_up), None
            error = self.sender.status_error(value) if covered else None
        announce(self, give_up, outcome, error, value)
        if not (covered or (last and last.unfinished)):
            self.end(reason, outcome, error)
        if error is not None:
            raise error
        return value

    def end(
        self, reason: StopReason, outcome: Outcome | None, error: Exception | None, fell_back: bool = False
    ) -> None:
        if self.ended:
            return
        self.ended = True
        if self._observer is not None:
            self._observer.call_ended(self, reason, outcome, error, fell_back)
        for observer in observers:
            observer(self, reason)


AnyCall = Call[Sender]
