"""One call's waits between its attempts: how long each is, whether it fits, and the call's place in line.

Part of the engine, so it has no I/O or clock of its own.

- A wait lasts from the end of one attempt, or the start of the call, to the start of the next.
- Each wait fits the hard deadline and a stated `max_wait`. With none, they total at most the allowance.
- The call holds at most one ticket, which it gives back on every path.
"""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from hedgerow._base import chance
from hedgerow._base.clock import NEVER, kept_back
from hedgerow._base.outcome import Outcome, StopReason
from hedgerow._calling.history import AttemptState
from hedgerow._calling.limits import Limits
from hedgerow._calling.route import Route
from hedgerow._policy import backoff
from hedgerow._policy.a6 import A6Retry
from hedgerow._policy.settings import RateLimit, Retry
from hedgerow._runtime.waiter import Waiter
from hedgerow._targets.line import LONGEST_LINE, QUOTA_WINDOW, Cause, Line, LineKey, Loop, Ticket, Turn
from hedgerow._targets.pace import SLOWEST

# The calls that wait for a connection take turns to look for one, this far apart.
_LOOK_AGAIN = 0.01
# A call that has failed this often may be failing for a reason of its own. It slows no other.
_SUSPECT_AFTER = 2
# While others wait in line too, a rejection is likely to be bad luck. So this many do not count as attempts.
_MOST_EXCUSED = 5
# A turn must leave the time for this many of the target's usual answers.
_ANSWERS = 2
# A server's request stays in line only this much longer than the waits of its own attempts would take.
_LEEWAY = 0.25

_OUTAGE = LineKey("outage")


class Wait(NamedTuple):
    """Advance again at `until`, or sooner if woken or if an attempt ends."""

    until: float
    skippable: bool  # it waits for that instant and for nothing else, so a virtual clock may jump there


class Caller(Protocol):
    """What the engine asks of its call, and only once that has to wait."""

    limits: Limits
    waiter: Waiter  # waking it has the driver advance the engine

    def tenant(self) -> Hashable:
        """Whose rate limit the call counts against."""

    def loop(self) -> Loop:
        """The event loop that the call needs in order to go on, if any."""

    def rate_limit(self) -> RateLimit | None:
        """Its policy's as it is now, since a watched file may change while the call waits."""


class Waits:
    declined = False  # the call gave up on a wait that the deadline had room for
    cause: Cause | None = None  # of its latest line
    held_until = -NEVER  # by a hint that speaks for every replica
    excused = 0  # rejections that do not count as attempts
    _backoffs = _failures = 0
    _place: tuple[Line, Ticket] | None = None
    _send_anyway_at: float | None = None  # None if it may go only in its turn
    _turn: Turn | None = None  # for the attempt that is next, or running
    _paced = False  # the next attempt has done its waiting at the rate limit

    def __init__(self, route: Route, caller: Caller, deadline: float, now: float) -> None:
        self.deadline = deadline
        self.in_line: dict[Cause, float] = {}  # the seconds spent there
        self._route, self._lines, self._caller = route, route.target.lines, caller
        self._retry = route.retry or Retry()
        self._began = self._joined_at = now
        self._total = 0.0
        # Different rates are those of different limits.
        self._rate_key = LineKey("rate_limit", caller.tenant(), _spacing(route.policy.rate_limit))

    # How long

    def limit(self) -> float:
        """The instant by which the present wait must end."""
        allowance, max_wait = self._caller.limits.wait_allowance, self._retry.max_wait
        if max_wait is None:
            return min(self.deadline, self._began + allowance - self._total)
        # It takes the allowance's place. As a total, it ends a call that its attempts might not.
        open_ended = self._route.unlimited_attempts or self.cause is not None
        used = self._total if open_ended and (allowance < NEVER or self.deadline == NEVER) else 0.0
        return min(self.deadline, self._began + max_wait - used)

    def fits(self, until: float) -> bool:
        self.declined, self._paced = self.limit() < until < self.deadline, False
        return until < self.deadline and not self.declined

    def after(self, outcome: Outcome, held: float, now: float) -> float:
        """The seconds to wait after this failure. `held` is what is left of the call's hints."""
        if self._route.retry is None or (isinstance(self._retry, A6Retry) and outcome.wait is not None):
            self._backoffs = 0
            return held
        self._backoffs += 1
        room = self.limit() - now
        if outcome.rate_limited and self._hint(outcome) is None:
            held = max(held, min(backoff.rate_limit_backoff(self._retry, self._backoffs), room / 3))
        if held or self._hint(outcome) is not None:
            return backoff.above(held, room, chance.draw())
        return backoff.backoff(self._retry, self._backoffs, chance.draw())

    def _hint(self, outcome: Outcome) -> float | None:
        """A hint of 0 is a wait rounded down, and is believed only once."""
        return outcome.wait if self._failures == 1 else outcome.wait or None

    # What its attempts tell the lines

    def attempt_started(self, attempt: AttemptState) -> None:
        self._total += attempt.started - self._began
        self._began, self._paced = attempt.started, False
        if self._turn and not self._route.operation.request_streaming:  # which pauses for its caller
            self._turn.waits_for_a_pool = attempt.waits_for_a_pool

    def succeeded(self, now: float) -> None:
        if line := self._lines.open.get(self._rate_key):
            line.succeeded(self._turn, now)
        if line := self._lines.open.get(_OUTAGE):
            line.succeeded(None, now)
        self._lines.close_an_idle_line(now)

    def failed(self, attempt: AttemptState, outcome: Outcome, now: float) -> None:
        turn, self._turn, self._began = self._turn, None, now
        self._failures += 1
        slows, hint = turn is not None and self._failures <= _SUSPECT_AFTER, self._hint(outcome)
        if not outcome.rate_limited or self._route.a6:
            if turn and self._route.transient(outcome) and (line := self._lines.open.get(_OUTAGE)):
                line.rejected(None, 0.0, 0.0, now, slows=slows)
        elif line := self._lines.line(self._rate_key, now):
            # A wait too long to sit out may be for this request alone, so it does not slow the others.
            slows &= now + (hint or 0.0) < self.limit()
            line.rejected(turn, SLOWEST if hint is None else hint, attempt.server_time(now), now, slows=slows)
            serving = self._lines.is_serving(now)
            if turn and line.tickets and serving and not self._caller.limits.delays_a_request:
                self.excused = min(self.excused + 1, _MOST_EXCUSED)
            # One rejected probe speaks for all the calls behind it.
            if turn and (stalled_until := line.pace.banned_until(now) if serving else NEVER) > now + SLOWEST:
                line.dismiss(stalled_until, now)

    # The rate limit's line

    def is_paced(self, now: float) -> bool:
        line = self._lines.open.get(self._rate_key)
        return self._rate_key.spacing > 0 or (line is not None and line.pace.interval(now) > 0)

    def needs_a_turn(self, now: float) -> bool:
        return not self._paced and self.is_paced(now)

    def opens_the_line(self, now: float) -> bool:
        """No call waits there, and none of its tenant's has been admitted of late."""
        line = self._lines.open.get(self._rate_key)
        return line is None or not (line.tickets or now - line.pace.admitted_at < QUOTA_WINDOW)

    # In any line

    def join(self, cause: Cause, now: float, wait: float = 0.0, retries: int | None = None) -> None:
        """`retries` are those left to a rejected call. It stays at least as long as they would take."""
        deadline, limit, key, stays = self.deadline, self.limit(), _OUTAGE, NEVER
        self.cause, self._joined_at, self._send_anyway_at, self._paced = cause, now, None, False
        if cause == "connection":
            key, wait = LineKey(cause, self._route.discovery, _LOOK_AGAIN), _LOOK_AGAIN / 2
            # A first connection is part of an attempt's own time. Only sitting out an outage is a wait.
            limit = limit if self._route.unlimited_attempts else deadline
        elif cause == "rate_limit":
            key, stays = self._rate_key, SLOWEST if retries is None else wait * retries
            if retries is None and not key.spacing:
                # The pace is only a guess, so the dependency gets to decide, while there is time to answer.
                self._send_anyway_at = now + (deadline - now) / 2
            elif retries is not None and self._caller.limits.delays_a_request:
                limit = min(limit, now + stays + _LEEWAY)
        if (line := self._lines.line(key, now)) is None or len(line.tickets) >= LONGEST_LINE:
            return
        if (left := deadline - now - wait) < NEVER:
            answer = max(kept_back(left), _ANSWERS * self._route.target.usual_latency)
            limit = min(limit, deadline - min(answer, left / 2))
        wake, loop = self._caller.waiter.wake, self._caller.loop()
        self._place = line, Ticket(wake, loop, now + wait, limit, now + stays)
        if cause == "outage":
            line.rejected(None, wait, 0.0, now, slows=False)
        line.join(self._place[1], now)

    def poll(self, now: float) -> Wait | None:
        """None once its time in line is over. It must then `leave`."""
        if self._place is None:
            return None
        line, ticket = self._place
        if (again := line.poll(ticket, now)) is None or now >= ticket.not_after:
            return None
        until = min(again, ticket.not_after)
        if self._send_anyway_at is not None and line.pace.banned_until(now) <= max(now, self._send_anyway_at):
            until = min(until, self._send_anyway_at)
        # A connection that is being made takes real time.
        route = self._route
        connecting = self.cause == "connection" and (route.discovery.pending or route.has_a_ready_replica())
        return Wait(until, again < NEVER and not connecting) if now < until else None

    def leave(self, now: float) -> StopReason | None:
        """Why the call's next attempt may not go, if it may not."""
        if self._place is None:
            self._paced = True
            return "line_full" if self._send_anyway_at is None else None
        (line, ticket), waited = self._place, now > self._joined_at
        self.close(now)
        if ticket.turn or (self._send_anyway_at is not None and line.pace.banned_until(now) <= now):
            if waited:
                self._rate_key = self._rate_key._replace(spacing=_spacing(self._caller.rate_limit()))
            self._turn, self._paced = ticket.turn, line.key == self._rate_key
            if self.cause == "connection" and self._route.has_a_ready_replica():
                line.release_all(now)
            return None
        if (
            self._failures
            and ticket.expendable_from <= now < ticket.not_after
            and not self._lines.is_serving(now)
        ):
            return "attempts"
        self.declined = self.limit() < self.deadline
        return "deadline"

    def close(self, now: float) -> None:
        """Give back its ticket, if it holds one."""
        if self._place is not None:
            (line, ticket), self._place = self._place, None
            line.leave(ticket, now)
            if now > self._joined_at:
                self.in_line[line.key.cause] = self.in_line.get(line.key.cause, 0.0) + now - self._joined_at


def _spacing(settings: RateLimit | None) -> float:
    return 1 / settings.rate if settings and settings.rate else 0.0
