"""Every decision of one call, as a state machine with no I/O or clock of its own.

A driver calls `advance` at the start, whenever `wake_at` comes and whenever it is woken, and `report` when
an attempt ends. After either, the engine's answer is one of:

- start: `advance` returned an attempt;
- wait: `reason` is None, until `wake_at`, a wake or the next report;
- finish: `reason` is set. `last` is the attempt to answer with, if any, and those in `running` are to be
  cancelled.
"""

from hedgerow._base import chance
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import CANCELLED, Outcome, StopReason
from hedgerow._calling.history import AttemptState, Kind, learn_from_failure, learn_from_success
from hedgerow._calling.route import Route
from hedgerow._calling.turns import Caller, Turn
from hedgerow._policy import backoff
from hedgerow._targets.line import CONNECTION, OUTAGE, RATE_LIMIT
from hedgerow._targets.replica import Replica

# What a repeat gets when the attempt before it did the work.
_ALREADY_DONE = (404, 409, 412)
_LONG_AGO = -NEVER


class Engine:
    __slots__ = (
        *("route", "deadline", "attempts", "running", "reason", "last", "wake_at", "replayable", "unhedged"),
        *("turn", "latest_failure", "first_in_doubt", "_caller", "_inherited", "_previous", "_stopped"),
        *("_held_until", "_backoffs", "_hedges", "_spent", "_prepaid_at", "_refund_at"),
    )

    def __init__(self, route: Route, deadline: float, inherited: int, caller: Caller) -> None:
        """`inherited` counts the earlier attempts of the layers above."""
        self.route = route
        self.deadline = deadline
        self.attempts: list[AttemptState] = []
        self.running: list[AttemptState] = []
        self.reason: StopReason | None = None
        self.last: AttemptState | None = None
        self.wake_at = self._held_until = _LONG_AGO
        self.replayable = True  # until the request cannot be sent again whole
        self.unhedged = "upstream_retry" if inherited else None  # why a hedge was not sent, or would not be
        self.turn: Turn | None = None
        # The two failures that the call may yet answer with.
        self.latest_failure: AttemptState | None = None
        self.first_in_doubt: AttemptState | None = None
        self._caller = caller
        self._inherited = self._previous = inherited
        self._stopped = False
        self._backoffs = self._hedges = 0
        self._spent = 0  # attempts, less those that a moving line excused
        self._prepaid_at: float | None = None  # for the retry after a learned timeout
        self._refund_at: float | None = None  # when the running retry was paid for, if a success refunds it

    def move_deadline(self, deadline: float, body_deadline: float) -> None:
        self.deadline = deadline
        for attempt in tuple(self.running):
            attempt.expires = min(attempt.limit, body_deadline if attempt.responded_at else deadline)

    def advance(self, now: float) -> AttemptState | None:
        if self.reason is not None:
            return None
        if self.turn is None or not self.turn.waiting:
            if now < self.wake_at:
                return None
            self.wake_at = NEVER
            if self.running:
                return self._hedge(now)
            if now >= self.deadline:
                return self._give_up("deadline", now)
            if self.route.sole_replica is not None:
                return self._launch(self.route.sole_replica, None, now)
            if self.route.policy.rate_limit is None:
                return self._start(now)
            if reason := self._own_turn().for_attempt(self.deadline, now):
                return self._give_up(reason, now)
        return self._start(now) if self._has_its_turn(now) else None

    def report(self, attempt: AttemptState, outcome: Outcome, now: float) -> None:
        route = self.route
        attempt.outcome, attempt.ended_at = outcome, now
        self.running.remove(attempt)
        if outcome.result == "ok":
            learn_from_success(route, attempt, now)
            if self._refund_at is not None and attempt.kind == "retry" and route.budget is not None:
                route.budget.refund(self._refund_at)
            self._finish("ok", attempt, now)
            return

        expired = outcome.out_of_time and attempt.nearly_expired(now)
        transient = expired or route.transient(outcome)
        self._note_failure(attempt, outcome, transient, now)
        if self.running and (transient or (outcome.server_fault and route.non_fatal is None)):
            self._reschedule_hedge(now)
        elif (doubt := self.first_in_doubt) not in (None, attempt) and outcome.status in _ALREADY_DONE:
            self._finish("unsafe", doubt, now)
        elif reason := self._obstacle(attempt, outcome, expired, transient) or self._schedule(attempt, now):
            self._finish(reason, attempt, now)

    def cancel(self, now: float) -> None:
        if self.reason is None:
            self._finish("cancelled", None, now)

    def hint_left(self, now: float) -> float | None:
        """What is left of the wait that this call was told."""
        until, breaker = self._held_until, self.route.policy.breaker
        if len(replicas := self.route.replicas()) > 1 and self.attempts:
            allowed = (each for each in replicas if breaker is None or each.circuit(breaker).allows(now))
            until = max(until, min((replica.held_until for replica in allowed), default=until))
        return until - now if until > now else None

    # Starting an attempt

    def _start(self, now: float) -> AttemptState | None:
        route = self.route
        # In this order, because a lookup's thread gives the addresses first and ends the wait after.
        waits = route.patient or route.discovery.pending
        replicas = route.replicas()
        if not replicas and not waits:
            return self._give_up("no_replica", now)
        if not replicas or (waits and not any(route.discovery.is_ready(r.address) for r in replicas)):
            self.wake_at = now
            reason = self._own_turn().for_connection(self.deadline, now)
            return None if reason is None else self._give_up(reason, now)
        if self.turn is not None and self.turn.cause is CONNECTION:
            self.turn.leave(now, served=True)
            self.wake_at = now
            return self.advance(now)
        if (held := self.hint_left(now)) is not None:  # the other replicas have since said "wait" too
            self.wake_at = now + held
            if self.turn is not None:
                self.turn.leave(now)
            return None if self._fits(held, now) else self._give_up("deadline", now)
        return self._choose(now) or self._give_up("breaker", now)

    def _choose(self, now: float) -> AttemptState | None:
        route, replicas = self.route, self.route.replicas()
        avoided = [attempt.replica for attempt in (*self.attempts[-len(replicas) :], *self.running)]
        choice = route.target.choose(replicas, route.policy.breaker, route.discovery.is_ready, avoided, now)
        return None if choice is None else self._launch(choice.replica, choice.epoch, now)

    def _launch(self, replica: Replica, epoch: int | None, now: float) -> AttemptState:
        route, attempts = self.route, self.attempts
        kind: Kind = "first"
        if attempts:
            kind = "hedge" if self.running or route.non_fatal is not None else "retry"
            self._hedges += kind == "hedge"
        self._spent += 1
        route.target.lines.under_way += 1
        limit = route.attempt_timeout if route.tail_latency is None else self._learned_limit(now)
        attempt = AttemptState(
            len(attempts) + 1, kind, replica, self._previous, now, now + limit, self.deadline
        )
        attempt.epoch = epoch
        self._previous += 1
        attempts.append(attempt)
        self.running.append(attempt)
        if route.hedge is not None and self.unhedged is None and self._hedges_left():
            delay = route.hedge_delay()
            self.wake_at = NEVER if delay is None else now + delay
        return attempt

    def _learned_limit(self, now: float) -> float:
        """An attempt is cut short only if its retry is sure to follow, so a slowdown fails no call."""
        route, seconds = self.route, self.route.learned_timeout()
        last = self._spent >= route.attempts or self._inherited or not self.replayable or route.retry is None
        if seconds is None or last or self.running or 4 * seconds > self.deadline - now:
            return NEVER
        if self._prepaid_at is None and route.budget is not None:
            if not route.budget.withdraw(now, optional=True):
                return NEVER
            self._prepaid_at = now
        return seconds

    def _hedge(self, now: float) -> AttemptState | None:
        route = self.route
        if now >= self.deadline or any(attempt.responded_at for attempt in self.running):
            return None
        if self.turn is not None and self.turn.throttled:
            self.unhedged = "rate_limit"
        elif self.hint_left(now) is not None:
            self.unhedged = "wait_hint"
        elif route.budget is not None and not route.budget.withdraw(now, optional=True):
            self.unhedged = "budget"
        elif attempt := self._choose(now):
            return attempt
        else:
            self.unhedged = "breaker"
            if route.budget is not None:
                route.budget.refund(now)
        return None

    def _hedges_left(self) -> bool:
        assert self.route.hedge is not None
        return self._spent < self.route.attempts and self._hedges < self.route.hedge.attempts - 1

    def _reschedule_hedge(self, now: float) -> None:
        """One attempt failed while another runs on."""
        free_at = now + (self.hint_left(now) or 0.0)
        if self._stopped:
            self.wake_at = NEVER
        elif self.route.non_fatal is not None and self._hedges_left():
            self.wake_at = free_at
        else:
            self.wake_at = max(self.wake_at, free_at)

    # After a failure

    def _note_failure(self, attempt: AttemptState, outcome: Outcome, transient: bool, now: float) -> None:
        route = self.route
        learn_from_failure(route, attempt, outcome, now)
        self.latest_failure, self._refund_at = attempt, None
        self._stopped |= outcome.stop
        self._previous -= outcome.unprocessed
        if route.idempotent_by_method and transient and not (outcome.did_nothing or outcome.rate_limited):
            self.first_in_doubt = self.first_in_doubt or attempt
        if outcome.wait is not None:
            # An unavailable replica speaks for itself. Any other wait, such as a rate limit's, is for all.
            if (
                outcome.server_fault
                and not outcome.rate_limited
                and len(route.replicas()) > 1
                and not route.a6
            ):
                attempt.replica.held_until = max(attempt.replica.held_until, now + outcome.wait)
            else:
                self._held_until = max(self._held_until, now + outcome.wait)
        if route.budget is not None and ((transient and route.attempts > 1) or outcome.stop):
            route.budget.failed()
        if outcome.rate_limited and route.policy.rate_limit is not None and not self.running:
            self._own_turn().hold_line(attempt, outcome.wait, self.deadline, now)
        elif transient and self.turn is not None and self.turn.cause is OUTAGE:
            self.turn.hold_for_outage(attempt, now)

    def _obstacle(
        self, attempt: AttemptState, outcome: Outcome, expired: bool, transient: bool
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
        limiter_refused = outcome.rate_limited and route.policy.rate_limit is not None
        if route.safety == "write" and not (outcome.did_nothing or limiter_refused):
            return "unsafe"
        if route.idempotent_by_method and attempt.may_still_run:
            return "unsafe"
        if not self.replayable and not outcome.unsent:
            return "committed"
        if self._spent >= route.attempts and not (outcome.rate_limited and self._had_a_turn()):
            return "attempts"
        if self._inherited:
            return "upstream_retry"
        return None

    def _schedule(self, attempt: AttemptState, now: float) -> StopReason | None:
        """Set the time of the retry, or say why there is none. The budget comes last, so none is wasted."""
        route, outcome, breaker = self.route, attempt.outcome, self.route.policy.breaker
        assert outcome is not None
        if outcome.rate_limited and route.a6 is None:
            return self._wait_out_rate_limit(attempt, outcome.wait, now)
        if self.turn is not None and self.turn.cause is OUTAGE:  # it was the probe
            return self._wait_out_outage(None, now)
        wait = self._wait(outcome, now)
        if not self._fits(wait, now):
            return "deadline"
        if breaker and not any(replica.circuit(breaker).allows(now) for replica in route.replicas()):
            return "breaker"
        paid_at, self._prepaid_at = self._prepaid_at, None
        if paid_at is None and route.budget is not None:
            if not route.budget.withdraw(now):
                return self._wait_out_outage(attempt, now) if route.patient else "budget"
            paid_at = now
        if route.budget is not None and route.budget.adaptive and attempt.was_a_blip(route):
            self._refund_at = paid_at
        if self.turn is not None:
            self.turn.leave(now)
        self.wake_at = now + wait
        return None

    def _fits(self, wait: float, now: float) -> bool:
        route = self.route
        longest = route.retry.max_wait if route.retry else NEVER
        if route.patient and self.deadline == NEVER:
            longest -= now - self.attempts[0].ended_at
        return wait <= longest and now + wait < self.deadline

    def _wait(self, outcome: Outcome, now: float) -> float:
        retry, held = self.route.retry, self.hint_left(now) or 0.0
        if retry is None or (self.route.exact_pushback and outcome.wait is not None):
            self._backoffs = 0
            return held
        self._backoffs += 1
        if outcome.wait is None and outcome.rate_limited:
            held = max(held, backoff.rate_limit_backoff(retry, self._backoffs))
        if held or outcome.wait is not None:
            return backoff.above(held, min(self.deadline - now, retry.max_wait), chance.draw())
        return backoff.backoff(retry, self._backoffs, chance.draw())

    # Waiting in line

    def _own_turn(self) -> Turn:
        self.turn = self.turn or Turn(self.route, self._caller)
        return self.turn

    def _had_a_turn(self) -> bool:
        return self.turn is not None and self.turn.repeating and self.turn.cause is RATE_LIMIT

    def _wait_out_rate_limit(
        self, attempt: AttemptState, hint: float | None, now: float
    ) -> StopReason | None:
        route, turn = self.route, self._own_turn()
        self._spent -= self._had_a_turn()  # from now on the line counts its rounds
        if route.policy.rate_limit is None:
            turn.hold_line(attempt, hint, self.deadline, now)
        own_wait = max(self.hint_left(now) or 0.0, backoff.RATE_LIMIT_BACKOFF if hint is None else 0.0)
        if not self._fits(own_wait, now):
            return "deadline"
        self.wake_at = now + own_wait
        return turn.after_rate_limit(hint, own_wait, route.attempts - self._spent, self.deadline, now)

    def _wait_out_outage(self, unheard: AttemptState | None, now: float) -> StopReason | None:
        """`unheard` is a failure that the line has not been told of."""
        turn, self.wake_at = self._own_turn(), now
        if unheard is not None:
            turn.hold_for_outage(unheard, now)
        return turn.after_outage(self.hint_left(now) or 0.0, self.deadline, now)

    def _has_its_turn(self, now: float) -> bool:
        turn, budget = self._own_turn(), self.route.budget
        answer = turn.poll(now)
        self.wake_at = answer if isinstance(answer, float) else NEVER
        # A stated ratio is a ceiling on every repeat, in line or not.
        if answer is None and turn.repeating and budget and not (budget.adaptive or budget.withdraw(now)):
            assert self.latest_failure is not None
            answer = self._wait_out_outage(self.latest_failure, now) if self.route.patient else "budget"
            answer = answer or now
        if isinstance(answer, str):
            self._give_up(answer, now)
        return answer is None

    # The end

    def _give_up(self, reason: StopReason, now: float) -> AttemptState | None:
        self._finish(reason, self.latest_failure, now)
        return None

    def _finish(self, reason: StopReason, last: AttemptState | None, now: float) -> None:
        route = self.route
        self.reason, self.last, self.wake_at = reason, last, NEVER
        if self.turn is not None:
            answered = last is not None and last.ended_at == now and reason in ("ok", "not_retryable")
            self.turn.leave(
                now, served=answered and not (last and last.outcome and last.outcome.rate_limited)
            )
        if self._prepaid_at is not None and route.budget is not None:
            route.budget.refund(self._prepaid_at)
        for loser in self.running:
            loser.outcome, loser.ended_at = CANCELLED, now
            learn_from_failure(route, loser, CANCELLED, now)
        if breaker := route.policy.breaker:
            for replica, attempt in {attempt.replica: attempt for attempt in self.attempts}.items():
                healthy = None if reason == "cancelled" and attempt not in self.running else attempt.healthy
                if not replica.ready:  # a connection made for this very attempt is no sign of recovery
                    replica.ready = route.discovery.is_ready(replica.address)
                replica.circuit(breaker).record(attempt.epoch or 0, healthy, now)
