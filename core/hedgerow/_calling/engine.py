"""Every decision of one call, as a state machine with no I/O, clock or randomness of its own.

A driver calls `advance` at the start and whenever `wake_at` comes, and `report` when an attempt ends.
After either, the engine's answer is one of:

- start: `advance` returned an attempt;
- wait: `reason` is None, until `wake_at` or the next report;
- finish: `reason` is set. `last` is the attempt to answer with, if any, and those in `running` are to be
  cancelled.
"""

from collections.abc import Callable
from typing import Any, Literal

from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import CANCELLED, Outcome, StopReason
from hedgerow._calling.route import Route
from hedgerow._policy import backoff

Kind = Literal["first", "retry", "hedge"]

_LONG_AGO = -NEVER


class Attempt:
    __slots__ = (
        *("number", "kind", "replica", "previous", "started", "expires", "epoch", "outcome", "healthy"),
        *("handle", "value", "error", "span", "context"),
    )

    def __init__(
        self, number: int, kind: Kind, replica: int, previous: int, started: float, expires: float, epoch: int
    ) -> None:
        self.number = number
        self.kind = kind
        self.replica = replica
        self.previous = previous  # earlier attempts, here or above
        self.started = started
        self.expires = expires
        self.epoch = epoch
        self.outcome: Outcome | None = None
        self.healthy: bool | None = None
        # The rest is for the driver, the adapter and telemetry.
        self.handle: Any = None
        self.value: Any = None
        self.error: Exception | None = None
        self.span: Any = None
        self.context: Any = None

    def nearly_expired(self, now: float) -> bool:
        """Each server below keeps back a little time, so its own timeout arrives a little early."""
        return self.expires - now <= min(0.3 * (self.expires - self.started), 0.1)


class Engine:
    __slots__ = (
        *("route", "deadline", "replayable", "hedging", "attempts", "running", "wake_at", "reason", "last"),
        *("_random", "_inherited", "_previous", "_stopped", "_held_until", "_backoffs"),
    )

    def __init__(self, route: Route, deadline: float, inherited: int, random: Callable[[], float]) -> None:
        """`inherited` counts the earlier attempts of the request whose handler makes this call."""
        self.route = route
        self.deadline = deadline
        self.attempts: list[Attempt] = []
        self.running: list[Attempt] = []
        self._random = random
        self._inherited = self._previous = inherited
        self._stopped = False
        self._backoffs = 0
        self.wake_at = self._held_until = _LONG_AGO
        self.reason: StopReason | None = None
        self.last: Attempt | None = None
        self.replayable = True  # the adapter clears this once the request cannot be sent again whole
        # The driver clears this if it cannot run attempts side by side.
        self.hedging = route.hedge is not None and not inherited and route.hedge_delay() is not None

    def advance(self, now: float) -> Attempt | None:
        if self.reason is not None or now < self.wake_at:
            return None
        self.wake_at = NEVER
        route, attempts, running = self.route, self.attempts, self.running
        if now >= self.deadline:
            return self._cannot_start("deadline", now)

        replica: int | None = 0
        if route.rotation is not None or route.circuits:
            replica = self._choose_replica(now)
        if replica is None:
            return self._cannot_start("breaker", now)
        if running and route.budget is not None and not route.budget.withdraw(now, hedge=True):
            return None
        epoch = route.circuits[replica].admit(now) if route.circuits else 0
        if epoch is None:
            return self._cannot_start("breaker", now)

        kind: Kind = "first"
        if attempts:
            kind = "hedge" if running or route.non_fatal is not None else "retry"
        expires = now + route.attempt_timeout
        if expires > self.deadline:
            expires = self.deadline
        attempt = Attempt(len(attempts) + 1, kind, replica, self._previous, now, expires, epoch)
        self._previous += 1
        attempts.append(attempt)
        running.append(attempt)
        if self.hedging and self._hedges_left() and (delay := route.hedge_delay()) is not None:
            self.wake_at = now + delay
        return attempt

    def report(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        route = self.route
        attempt.outcome = outcome
        self.running.remove(attempt)
        if outcome.result == "ok":
            attempt.healthy = True
            if route.budget is not None:
                route.budget.succeeded(now)
            if route.latency is not None:
                route.latency.answered(now - attempt.started)
            if self.running or route.circuits:
                self._finish("ok", attempt, now)
            else:
                self.reason, self.last, self.wake_at = "ok", attempt, NEVER
            return

        expired = outcome.out_of_time and attempt.nearly_expired(now)
        transient = expired or route.transient(outcome)
        self._learn_from_failure(attempt, outcome, expired, transient, now)
        if self.running and (transient or (outcome.server_fault and route.non_fatal is None)):
            self._reschedule_hedge(now)
        elif reason := self._obstacle(attempt, outcome, expired, transient) or self._schedule(outcome, now):
            self._finish(reason, attempt, now)

    def cancel(self, now: float) -> None:
        if self.reason is None:
            self._finish("cancelled", None, now)

    def hint_left(self, now: float) -> float | None:
        """What is left of the longest wait that any attempt was told."""
        return self._held_until - now if self._held_until > now else None

    def _learn_from_failure(
        self, attempt: Attempt, outcome: Outcome, expired: bool, transient: bool, now: float
    ) -> None:
        route = self.route
        self._stopped |= outcome.stop
        self._previous -= outcome.unprocessed
        if outcome.wait is not None:
            self._held_until = max(self._held_until, now + outcome.wait)
        if route.budget is not None and ((transient and route.attempts > 1) or outcome.stop):
            route.budget.failed()
        if outcome.out_of_time:
            # A limit that the engine does not know of, such as a client library's, may have cut it short.
            cut_short = outcome.result == "timeout" and not expired
            if (now if cut_short else attempt.expires) - attempt.started >= route.fair_time:
                attempt.healthy = False
            if route.latency is not None:
                route.latency.unanswered(now - attempt.started)
        elif outcome.server_fault and not (outcome.unprocessed and outcome.wait is not None):
            attempt.healthy = False  # a server that sheds its excess is working, and must not lose the rest

    def _obstacle(
        self, attempt: Attempt, outcome: Outcome, expired: bool, transient: bool
    ) -> StopReason | None:
        """Why no further attempt may follow this failure, whatever the wait."""
        route = self.route
        if outcome.result == "cancelled":
            return "cancelled"
        if self._stopped:
            return "server_stop"
        if expired and attempt.expires >= self.deadline:
            return "deadline"
        if not transient or (route.retry is None and route.non_fatal is None):
            return "not_retryable"
        if route.safety == "write" and not outcome.did_nothing:
            return "unsafe"
        if not self.replayable and not outcome.unsent:
            return "committed"
        if len(self.attempts) >= route.attempts:
            return "attempts"
        if self._inherited:
            return "upstream_retry"
        return None

    def _schedule(self, outcome: Outcome, now: float) -> StopReason | None:
        """Set the time of the retry, or say why there is none. The budget comes last, so none is wasted."""
        route = self.route
        longest = route.retry.max_wait if route.retry else NEVER
        wait = self._wait(outcome, now, min(self.deadline - now, longest))
        if wait > longest or now + wait >= self.deadline:
            return "deadline"
        if route.circuits and not any(circuit.allows(now) for circuit in route.circuits):
            return "breaker"
        if route.budget is not None and not route.budget.withdraw(now, hedge=False):
            return "budget"
        self.wake_at = now + wait
        return None

    def _wait(self, outcome: Outcome, now: float, room: float) -> float:
        retry = self.route.retry
        held = max(self.hint_left(now) or 0.0, outcome.wait or 0.0)
        if retry is None or (self.route.exact_pushback and outcome.wait is not None):
            self._backoffs = 0
            return held
        self._backoffs += 1
        if outcome.wait is None and outcome.status == 429:
            held = max(held, backoff.rate_limit_backoff(retry, self._backoffs))
        if held or outcome.wait is not None:
            return backoff.above(held, room, self._random())
        return backoff.backoff(retry, self._backoffs, self._random())

    def _hedges_left(self) -> bool:
        route, attempts = self.route, self.attempts
        assert route.hedge is not None
        if len(attempts) >= route.attempts:
            return False
        return len(attempts) == 1 or sum(a.kind == "hedge" for a in attempts) < route.hedge.attempts - 1

    def _reschedule_hedge(self, now: float) -> None:
        """One attempt failed while another runs on."""
        if self._stopped:
            self.wake_at = NEVER
        elif self.route.non_fatal is not None and self._hedges_left():
            self.wake_at = max(now, self._held_until)
        else:
            self.wake_at = max(self.wake_at, self._held_until)

    def _choose_replica(self, now: float) -> int | None:
        """The replica that this call has used least, among those that their breakers allow."""
        route = self.route
        allowed = [
            i for i in range(len(route.replicas)) if not route.circuits or route.circuits[i].allows(now)
        ]
        if len(allowed) < 2:
            return allowed[0] if allowed else None
        if not self.attempts:
            assert route.rotation is not None
            return allowed[next(route.rotation.turns) % len(allowed)]
        used = [attempt.replica for attempt in self.attempts]
        busy = [attempt.replica for attempt in self.running] or used[-1:]
        # Chance breaks ties, so that a dead replica's neighbour does not get all of its retries.
        return min(allowed, key=lambda replica: (replica in busy, used.count(replica), self._random()))

    def _cannot_start(self, reason: StopReason, now: float) -> Attempt | None:
        if not self.running:
            self._finish(reason, None, now)
        return None

    def _finish(self, reason: StopReason, last: Attempt | None, now: float) -> None:
        route = self.route
        self.reason = reason
        self.last = last
        self.wake_at = NEVER
        for loser in self.running:
            loser.outcome = CANCELLED
            if now >= loser.expires >= loser.started + route.fair_time:
                loser.healthy = False  # it had timed out, and the cancellation only came first
            if route.latency is not None:
                route.latency.unanswered(now - loser.started)
        if route.circuits:
            for replica, attempt in {attempt.replica: attempt for attempt in self.attempts}.items():
                healthy = None if reason == "cancelled" and attempt not in self.running else attempt.healthy
                route.circuits[replica].record(attempt.epoch, healthy, now)
