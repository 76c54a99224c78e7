"""Every decision of one call, as a state machine with no I/O or clock of its own.

A driver calls `report` when an attempt ends. It calls `advance` at the start, after each report, when a wait
ends and whenever it is woken, and is told to `Send`, `Wait` or `Finish`.

    State        Waits for                          Leads to
    backing_off  the next attempt's time, if any    in_line, running
    in_line      its turn                           backing_off, in_line, running
    running      a report, or a hedge's time        backing_off, in_line, running
    finished     nothing; every state leads here

- No attempt starts at or after the deadline, and none that may repeat a write.
- Each repeat is paid for once: from the budget, or by waiting in a line that paces it. Only a move to another
  replica after a connect error, or to a job's next key, is free.
- `_finish` runs once, and gives back all that the call holds. The driver cancels what is still `running`.
"""

import dataclasses
from typing import Literal, NamedTuple

from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import CANCELLED, Outcome, StopReason
from hedgerow._calling import history
from hedgerow._calling.history import AttemptState, Kind
from hedgerow._calling.route import Route
from hedgerow._calling.waits import Caller, Wait, Waits
from hedgerow._targets.line import Cause
from hedgerow._targets.pace import SLOWEST
from hedgerow._targets.replica import Replica

# What a repeat gets when the attempt before it did the work, and when it carries a spent signature.
_ALREADY_DONE = (404, 409, 410, 412)
_NOT_AUTHORIZED = (401, 403)
# A learned timeout cuts one call this often at most, and only within this part of the call's time.
_MOST_CUTS, _TIME_FOR_CUTS = 2, 0.25
# Each attempt in flight lends the budget this much of a retry, since its success is yet to be counted.
# A call waits for that only in a burst of this many, since the budget's reserve covers a smaller one.
_CREDIT, _BURST = 0.5, 10

State = Literal["backing_off", "in_line", "running", "finished"]


@dataclasses.dataclass(slots=True)
class Send:
    attempt: AttemptState


class Finish(NamedTuple):
    reason: StopReason
    answer: AttemptState | None


Step = Send | Wait | Finish


class Engine:
    replayable = True  # until the request cannot be sent again whole
    _latest_failure: AttemptState | None = None
    _first_sent: AttemptState | None = None  # of its failures, the earliest that may have reached a server
    _first_may_have_run: AttemptState | None = None  # likewise, for a request that only HTTP calls idempotent
    _stopped = False  # by a server
    _moves = _cuts = 0
    _refund_at: float | None = None  # when the running retry was paid for, if a success refunds it

    def __init__(self, route: Route, deadline: float, inherited: int, caller: Caller) -> None:
        """`inherited` counts the earlier attempts of the layers above."""
        self.route = route
        self.deadline = deadline
        self.state: State = "backing_off"
        self.reason: StopReason | None = None
        self.last: AttemptState | None = None  # the attempt to answer with, once it has finished
        self.waits: Waits | None = None  # made when first needed, which a call that succeeds at once avoids
        self.wake_at = -NEVER  # the earliest start of the next attempt or hedge
        self.attempts: list[AttemptState] = []
        self.running: list[AttemptState] = []
        self.unhedged = "upstream_retry" if inherited else None  # why a hedge was not sent, or would not be
        self._caller = caller
        self._inherited = self._previous = inherited
        self._owes = False  # the next attempt is yet to be paid for
        self._prepaid_at: float | None = None  # for the retry after a learned timeout

    def advance(self, now: float) -> Step:
        if self.reason is not None:
            return Finish(self.reason, self.last)
        if self.state == "in_line":
            return self._take_turn(now)
        if now < self.wake_at:
            return Wait(self.wake_at, skippable=self.state == "backing_off")
        self.wake_at = NEVER
        if self.state == "running":
            return self._hedge(now) or Wait(NEVER, skippable=False)
        return self._start(now)

    def report(self, attempt: AttemptState, outcome: Outcome, now: float, streaming: bool = False) -> None:
        """`streaming` says that a body follows, and that `body_ended` will be called if it is the answer."""
        route = self.route
        attempt.outcome, attempt.ended_at = outcome, now
        self.running.remove(attempt)
        if outcome.result != "ok":
            self._after_failure(attempt, outcome, now)
            return
        history.learn_from_success(route, attempt, now, streaming)
        if attempt.kind == "retry" and self._refund_at is not None and route.budget is not None:
            route.budget.refund(self._refund_at)
        if route.target.lines.open:
            self._waits(now).succeeded(now)
        self._finish("ok", attempt, now)

    def report_old_answer(self, attempt: AttemptState, outcome: Outcome, now: float) -> None:
        """A replay from an earlier delivery of a job is no news of the server. The next key goes free."""
        attempt.outcome, attempt.ended_at = outcome, now
        self.running.remove(attempt)
        history.learn_from_failure(self.route, attempt, CANCELLED, now)
        self.state, self.wake_at, self._latest_failure = "backing_off", now, attempt
        self._moves += 1
        self._previous -= 1

    def body_ended(self, ending: Outcome) -> None:
        if self.reason == "ok" and self.last is not None and self.last.epoch is not None:
            whole = ending.result in ("ok", "cancelled", "local")  # the last two are the caller's doing
            self.route.target.release(self.last.replica, whole, self.last.latency)

    def cancel(self, now: float) -> None:
        if self.reason is None:
            self._finish("cancelled", None, now)

    def move_deadline(self, deadline: float, body_deadline: float) -> None:
        self.deadline = deadline
        if self.waits is not None:
            self.waits.deadline = deadline
        for attempt in tuple(self.running):
            attempt.expires = min(attempt.limit, body_deadline if attempt.responded_at else deadline)

    def may_answer_with(self, attempt: AttemptState) -> bool:
        if self.reason is not None:
            return attempt is self.last
        return attempt in (self._latest_failure, self._first_sent, self._first_may_have_run)

    def hint_left(self, now: float) -> float | None:
        """What is left of the wait that this call was told."""
        until = self.waits.held_until if self.waits else -NEVER
        if self.attempts and len(self.route.replicas()) > 1:
            until = max(
                until, min((each.held_until for each in self.route.allowed_replicas(now)), default=until)
            )
        return until - now if until > now else None

    # Starting an attempt

    def _start(self, now: float) -> Step:
        """Each check may make the call wait, after which all are made again."""
        route = self.route
        if now >= self.deadline:
            return self._give_up("deadline", now)
        if route.sole_replica is not None and not self._owes:
            return self._launch(route.sole_replica, None, now)
        # In this order, because a lookup's thread gives the addresses first and ends the wait after.
        if (route.unlimited_attempts or route.discovery.pending) and not route.has_a_ready_replica():
            return self._line_up("connection", now)
        if not route.replicas():
            return self._give_up("no_replica", now)
        if (held := self.hint_left(now)) is not None:  # the other replicas have since said "wait" too
            self.state, self.wake_at = "backing_off", now + held
            return self.advance(now) if self._waits(now).fits(now + held) else self._give_up("deadline", now)
        if route.policy.rate_limit is not None and self._waits(now).needs_a_turn(now):
            return self._line_up("rate_limit", now)
        if self._owes and not self._pay(now, _CREDIT * route.target.lines.in_flight):
            unlimited = route.unlimited_attempts
            return self._line_up("outage", now, SLOWEST) if unlimited else self._give_up("budget", now)
        return self._choose(now) or self._give_up("breaker", now)

    def _line_up(self, cause: Cause, now: float, wait: float = 0.0) -> Step:
        self.state = "in_line"
        self._waits(now).join(cause, now, wait)
        return self._take_turn(now)

    def _take_turn(self, now: float) -> Step:
        if wait := self._waits(now).poll(now):
            return wait
        reason, self.wake_at = self._waits(now).leave(now), NEVER
        return self._give_up(reason, now) if reason else self._start(now)

    def _choose(self, now: float) -> Send | None:
        route, replicas = self.route, self.route.replicas()
        if route.sole_replica is not None:
            return self._launch(route.sole_replica, None, now)
        avoided = [attempt.replica for attempt in (*self.attempts[-len(replicas) :], *self.running)]
        choice = route.target.choose(replicas, route.policy.breaker, route.discovery.is_ready, avoided, now)
        return None if choice is None else self._launch(*choice, now)

    def _launch(self, replica: Replica, epoch: int | None, now: float) -> Send:
        route, attempts = self.route, self.attempts
        kind: Kind = "first"
        if attempts:
            kind = "hedge" if self.running or route.non_fatal is not None else "retry"
        limit = now + (route.attempt_timeout if route.tail_latency is None else self._learned_limit(now))
        number, expires = len(attempts) + 1, limit if limit < self.deadline else self.deadline
        attempt = AttemptState(number, kind, replica, epoch, self._previous, now, limit, expires, now)
        if self.waits is not None and not self.running:
            self.waits.attempt_started(attempt)
        self.state = "running"
        self._previous += 1
        route.target.lines.in_flight += 1
        attempts.append(attempt)
        self.running.append(attempt)
        if route.hedge is not None and self.unhedged is None and self._hedges_left():
            delay = route.hedge_delay()
            self.wake_at = NEVER if delay is None else now + delay
        return Send(attempt)

    @property
    def _spent(self) -> int:
        excused = self.waits.excused if self.waits and self.route.attempts > 1 else 0
        return len(self.attempts) - self._moves - excused

    def _learned_limit(self, now: float) -> float:
        """An attempt is cut short only if its retry is sure to follow, with most of the time left."""
        route, seconds = self.route, self.route.learned_timeout() or NEVER
        last = self._spent + 1 >= route.attempts or self._inherited or not self.replayable or not route.retry
        began = self.attempts[0].started if self.attempts else now
        too_late = now + seconds >= began + _TIME_FOR_CUTS * (self.deadline - began)
        if last or self.running or self._cuts >= _MOST_CUTS or too_late:
            return NEVER
        if self._prepaid_at is None and route.budget is not None:
            if not route.budget.withdraw(now, optional=True):
                return NEVER
            # Few attempts are cut, so a budget that can be overdrawn need not set a retry aside for each.
            if route.budget.adaptive:
                route.budget.refund(now)
            else:
                self._prepaid_at = now
        return seconds

    def _hedge(self, now: float) -> Send | None:
        route = self.route
        if now >= self.deadline or any(attempt.responded_at for attempt in self.running):
            return None
        if self.waits is not None and self.waits.is_paced(now):
            self.unhedged = "rate_limit"
        elif self.hint_left(now) is not None:
            self.unhedged = "wait_hint"
        elif route.budget is not None and not route.budget.withdraw(now, optional=True):
            self.unhedged = "budget"
        elif send := self._choose(now):
            return send
        else:
            self.unhedged = "breaker"
            if route.budget is not None:
                route.budget.refund(now)
        return None

    def _hedges_left(self) -> bool:
        hedge, sent = self.route.hedge, sum(attempt.kind == "hedge" for attempt in self.attempts)
        return hedge is not None and self._spent < self.route.attempts and sent < hedge.attempts - 1

    # After a failure

    def _after_failure(self, attempt: AttemptState, outcome: Outcome, now: float) -> None:
        route = self.route
        expired = outcome.out_of_time and attempt.nearly_expired(now)
        transient = expired or route.transient(outcome)
        self._note_failure(attempt, outcome, transient, now)
        self._cuts += expired
        # Only a service config lets a hedge's failure end the call while an earlier attempt runs.
        outlived = self.running and (outcome.server_fault or self.running[0].number < attempt.number)
        if self.running and (transient or (outlived and route.non_fatal is None)):
            self._reschedule_hedge(now)
        elif self._first_may_have_run not in (None, attempt) and outcome.status in _ALREADY_DONE:
            self._finish("unsafe", self._first_may_have_run, now)
        elif self._first_sent not in (None, attempt) and outcome.status in _NOT_AUTHORIZED and not transient:
            self._finish("not_retryable", self._first_sent, now)
        elif transient and not expired and self._may_move(attempt, outcome, now):
            self.state, self.wake_at = "backing_off", now
            self._moves += 1
            self._previous -= 1
        elif reason := self._obstacle(attempt, outcome, expired, transient) or self._schedule(attempt, now):
            self._finish(reason, attempt, now)

    def _note_failure(self, attempt: AttemptState, outcome: Outcome, transient: bool, now: float) -> None:
        route, waits, first = self.route, self._waits(now), self._first_sent
        history.learn_from_failure(route, attempt, outcome, now)
        waits.failed(attempt, outcome, now)
        self._latest_failure, self._refund_at = attempt, None
        self._stopped |= outcome.stop
        self._previous -= outcome.unprocessed
        if not outcome.unsent and (first is None or attempt.number < first.number):
            self._first_sent = attempt
        if route.idempotent_by_method and transient and not (outcome.did_nothing or outcome.rate_limited):
            self._first_may_have_run = self._first_may_have_run or attempt
        if outcome.wait is not None:
            # An unavailable replica speaks for itself. Any other wait, such as a rate limit's, is for all.
            if outcome.server_fault and not (outcome.rate_limited or route.a6) and len(route.replicas()) > 1:
                attempt.replica.held_until = max(attempt.replica.held_until, now + outcome.wait)
            else:
                waits.held_until = max(waits.held_until, now + outcome.wait)
        if route.budget is not None and ((transient and route.attempts > 1) or outcome.stop):
            route.budget.failed()

    def _reschedule_hedge(self, now: float) -> None:
        """One attempt failed while another runs on."""
        free_at = now + (self.hint_left(now) or 0.0)
        if self._stopped:
            self.wake_at = NEVER
        elif self.route.non_fatal is not None and self._hedges_left():
            self.wake_at = free_at
        else:
            self.wake_at = max(self.wake_at, free_at)

    def _may_move(self, attempt: AttemptState, outcome: Outcome, now: float) -> bool:
        """After a connect error, a plain client would go on to the next address too."""
        if not outcome.unsent or self._stopped or attempt.waiting_since is None:  # None: our pool was full
            return False
        tried = {each.replica for each in self.attempts}
        return self._moves < len(tried) and not tried.issuperset(self.route.allowed_replicas(now))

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
        if self._spent >= route.attempts:
            return "attempts"
        if self._inherited:
            return "upstream_retry"
        return None

    def _schedule(self, attempt: AttemptState, now: float) -> StopReason | None:
        """Set the time of the retry, or say why there is none. The budget comes last, so none is wasted."""
        route, outcome, waits = self.route, attempt.outcome, self._waits(now)
        assert outcome is not None
        wait = waits.after(outcome, self.hint_left(now) or 0.0, now)
        if not waits.fits(now + wait):
            return "deadline"
        if route.policy.breaker and not route.allowed_replicas(now):
            return "breaker"
        self.state, self.wake_at = "backing_off", now + wait
        # A stated ratio is a ceiling on every repeat, so one that waits in line pays when its turn comes.
        ceiling = route.budget is not None and not route.budget.adaptive
        was_cut = route.tail_latency is not None and outcome.out_of_time and attempt.limit < NEVER
        if outcome.rate_limited and route.a6 is None:
            if not (ceiling or route.unlimited_attempts) and waits.opens_the_line(now) and not self._pay(now):
                return "budget"
            waits.join("rate_limit", now, wait, route.attempts - self._spent)
        elif self._pay(now, credit=NEVER if was_cut else 0.0):
            return None
        elif route.unlimited_attempts:
            waits.join("outage", now, wait)
        else:
            # In a burst, the quick failures come back before the successes that would pay for their retries.
            self._owes = (
                not ceiling and route.target.lines.in_flight >= _BURST and attempt.failed_quickly(route)
            )
            return None if self._owes else "budget"
        self.state, self._owes = "in_line", ceiling
        return None

    def _pay(self, now: float, credit: float = 0.0) -> bool:
        budget, failure = self.route.budget, self._latest_failure
        if budget is not None and self._prepaid_at is None and not budget.withdraw(now, credit=credit):
            return False
        if budget is not None and budget.adaptive and failure and failure.failed_quickly(self.route):
            self._refund_at = now
        self._owes, self._prepaid_at = False, None
        return True

    def _waits(self, now: float) -> Waits:
        self.waits = self.waits or Waits(self.route, self._caller, self.deadline, now)
        return self.waits

    # The end

    def _give_up(self, reason: StopReason, now: float) -> Finish:
        self._finish(reason, self._latest_failure, now)
        return Finish(reason, self.last)

    def _finish(self, reason: StopReason, last: AttemptState | None, now: float) -> None:
        route = self.route
        self.state, self.last, self.reason = "finished", last, reason
        if self.waits is not None:
            self.waits.close(now)
        if self._prepaid_at is not None and route.budget is not None:
            route.budget.refund(self._prepaid_at)
        for loser in self.running:
            loser.outcome, loser.ended_at = CANCELLED, now
            history.learn_from_failure(route, loser, CANCELLED, now)
        if breaker := route.policy.breaker:
            for replica, attempt in {attempt.replica: attempt for attempt in self.attempts}.items():
                healthy = None if reason == "cancelled" and attempt not in self.running else attempt.healthy
                if not replica.ready:  # a connection made for this very attempt is no sign of recovery
                    replica.ready = route.discovery.is_ready(replica.address)
                replica.circuit(breaker).record(attempt.epoch or 0, healthy, now)
