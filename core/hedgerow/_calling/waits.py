"""One call's waits between its attempts: how long each is, whether it fits, and the call's place in line.

Part of the engine, so it has no I/O or clock of its own.

- A wait lasts from the end of one attempt, or the start of the call, to the start of the next.
- Each wait fits the hard deadline and a stated `max_wait`. With none, they total at most the allowance.
- The call holds at most one ticket, which it gives back on every path.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple, Protocol

from hedgerow._base import chance
from hedgerow._base.clock import NEVER, kept_back
from hedgerow._base.outcome import Outcome, StopReason
from hedgerow._calling.history import AttemptState
from hedgerow._calling.route import Route
from hedgerow._policy import backoff
from hedgerow._policy.settings import RateLimit, Retry
from hedgerow._targets.line import Cause, LineKey, Loop, Ticket
from hedgerow._targets.pace import SLOWEST

# The calls that wait for a connection take turns to look for one, this far apart.
_LOOK_AGAIN = 0.01
# A call that has failed this often may be failing for a reason of its own. It slows no other.
_SUSPECT_AFTER = 3
# Beyond this many, refusals count as attempts even if the line chose their time.
_MOST_EXCUSED = 7
# A turn must leave the time for this many of the target's usual answers.
_ANSWERS = 2

_OUTAGE = LineKey("outage")


class Wait(NamedTuple):
    """Advance again at `until`, or sooner if woken or if an attempt ends."""

    until: float
    skippable: bool  # it waits for that instant and for nothing else, so a virtual clock may jump there


class Caller(Protocol):
    """What the engine asks of its call, and only once that has to wait."""

    def wake(self) -> None:
        """Have the driver advance the engine. It is called from any thread, and must not block."""

    def tenant(self) -> Hashable:
        """Whose rate limit the call counts against."""

    def loop(self) -> Loop:
        """The event loop that the call needs in order to go on, if any."""

    def wait_allowance(self) -> float:
        """The seconds that its waits may total."""

    def rate_limit(self) -> RateLimit | None:
        """Its policy's as it is now, since a watched file may change while the call waits."""


class Waits:
    def __init__(self, route: Route, caller: Caller, now: float) -> None:
        self._route = route
        self._retry = route.retry or Retry()
        self._lines = route.target.lines
        self._caller = caller
        self.held_until = -NEVER  # by a hint that speaks for every replica
        self.declined = False  # it gave up on a wait that the deadline had room for
        self.in_line: dict[Cause, float] = {}  # the seconds spent there
        self.cause: Cause | None = None  # of the latest line
        self.excused = 0  # refusals that were the pace's mistake, and do not count as attempts
        self.has_turn = False  # at the rate limit, for its next attempt
        self._began, self._total = now, 0.0
        self._backoffs = self._failures = 0
        self._spacing = _spacing(route.policy.rate_limit)
        self._ticket: Ticket | None = None
        self._joined_at = now
        self._send_anyway_at: float | None = None  # None if it may go only in its turn
        self._released: Ticket | None = None  # for the attempt that is next, or running
        self._sent: list[AttemptState] = []  # that attempt, where its line can see it

    @functools.cached_property
    def _tenant(self) -> Hashable:
        return self._caller.tenant()

    @property
    def rate_key(self) -> LineKey:
        """Different rates are those of different limits."""
        return LineKey("rate_limit", self._tenant, self._spacing)

    # How long

    def limit(self, deadline: float) -> float:
        """The instant by which the present wait must end."""
        allowance, max_wait = self._caller.wait_allowance(), self._retry.max_wait
        if max_wait is None:
            return min(deadline, self._began + allowance - self._total)
        # It takes the allowance's place. As a total, it ends a call that its attempts might not.
        open_ended = self._route.unlimited_attempts or self.cause is not None
        used = self._total if open_ended and (allowance < NEVER or deadline == NEVER) else 0.0
        return min(deadline, self._began + max_wait - used)

    def fits(self, until: float, deadline: float) -> bool:
        self.declined = self.limit(deadline) < until < deadline
        return until < deadline and not self.declined

    def after(self, outcome: Outcome, held: float, deadline: float, now: float) -> float:
        """The seconds to wait after this failure. `held` is what is left of the call's hints."""
        if self._route.retry is None or (self._route.exact_pushback and outcome.wait is not None):
            self._backoffs = 0
            return held
        self._backoffs += 1
        room = self.limit(deadline) - now
        # "Retry-After: 0" is a wait rounded down, and is believed only once.
        if outcome.rate_limited and (outcome.wait is None or (outcome.wait == 0 and self._backoffs > 1)):
            held = max(held, min(backoff.rate_limit_backoff(self._retry, self._backoffs), room / 3))
        if held or outcome.wait is not None:
            return backoff.above(held, room, chance.draw())
        return backoff.backoff(self._retry, self._backoffs, chance.draw())

    # What its attempts tell the lines

    def attempt_started(self, attempt: AttemptState) -> None:
        self._total += attempt.started - self._began
        self._began, self.has_turn = attempt.started, False
        if not self._route.operation.request_streaming:  # it pauses for its caller, and not for a pool
            self._sent[:] = [attempt]

    def succeeded(self, now: float) -> None:
        self._lines.succeeded(self.rate_key, self._released.turn if self._released else None, now)
        self._lines.succeeded(_OUTAGE, None, now)
        self._lines.close_an_idle_line(now)

    def failed(self, attempt: AttemptState, outcome: Outcome, deadline: float, now: float) -> None:
        ticket, self._released, self._began = self._released, None, now
        self._failures += 1
        paced = ticket.key.cause if ticket is not None and self._failures <= _SUSPECT_AFTER else None
        seconds = attempt.server_time(now)
        if outcome.rate_limited and self._route.a6 is None:
            wait = outcome.wait or (SLOWEST if outcome.wait is None or self._failures > 1 else 0.0)
            # A wait too long to sit out may be for this request alone, so it does not slow the others.
            slows = paced == "rate_limit" and now + (outcome.wait or 0.0) < self.limit(deadline)
            self._lines.refused(self.rate_key, ticket, wait, seconds, now, slows=slows)
            if ticket is not None and ticket.delayed and self._lines.is_serving(now):
                self.excused = min(self.excused + 1, _MOST_EXCUSED)
        elif ticket is not None and self._route.transient(outcome) and self._lines.open.get(_OUTAGE):
            self._lines.refused(_OUTAGE, None, 0.0, seconds, now, slows=paced is not None)

    # In line. Each way of joining one gives the reason to give up instead, if there is one.

    def join_for_pace(self, deadline: float, now: float) -> StopReason | None:
        """Under a `RateLimit`, an attempt that no refusal put in line waits there too."""
        reason = self._join(self.rate_key, now, now + SLOWEST, self.limit(deadline), deadline, now)
        if self._spacing:
            return reason
        # The pace is only a guess, so the dependency gets to decide, while there is time for its answer.
        self._send_anyway_at = now + (deadline - now) / 2
        return reason if self._lines.is_banned(self.rate_key, now) else None

    def join_after_refusal(self, wait: float, retries: int, deadline: float, now: float) -> StopReason | None:
        """If nothing is being served, the call stays only as long as its `retries` would take."""
        return self._join(
            self.rate_key, now + wait, now + wait * retries, self.limit(deadline), deadline, now
        )

    def join_for_outage(self, wait: float, deadline: float, now: float) -> StopReason | None:
        self._lines.refused(_OUTAGE, None, 0.0, 0.0, now, slows=False)
        return self._join(_OUTAGE, now + wait, NEVER, self.limit(deadline), deadline, now)

    def join_for_connection(self, deadline: float, now: float) -> StopReason | None:
        # A first connection is part of an attempt's own time. Sitting out an outage is a wait.
        limit = self.limit(deadline) if self._route.unlimited_attempts else deadline
        self.has_turn = False
        return self._join(self._connection_key, now + _LOOK_AGAIN / 2, NEVER, limit, deadline, now)

    def connected(self) -> None:
        if self.cause == "connection":
            self._lines.release_all(self._connection_key)

    def poll(self, now: float) -> Wait | None:
        """None once its time in line is over. It must then `leave`."""
        if (ticket := self._ticket) is None:
            return None
        again = self._lines.poll(ticket, now)
        if ticket.state in ("released", "dismissed") or now >= ticket.not_after:
            return None
        until = min(again, ticket.not_after)
        if self._send_anyway_at is not None:
            if now < self._send_anyway_at:
                until = min(until, self._send_anyway_at)
            elif not self._lines.is_banned(ticket.key, now):
                return None
        # A connection that is being made takes real time.
        return Wait(until, again < NEVER and (self.cause != "connection" or self._sits_out_an_outage()))

    def leave(self, deadline: float, now: float) -> StopReason | None:
        """Why the call's next attempt may not go, if it may not."""
        if (ticket := self._ticket) is None:  # the line was full
            self.has_turn = True
            return None
        dismissed, key = ticket.state == "dismissed", ticket.key
        self.close(now)
        banned = key.cause == "rate_limit" and self._lines.is_banned(key, now)
        if ticket.state == "released" or (self._send_anyway_at is not None and not banned):
            self._released = ticket if ticket.state == "released" else None
            if key.cause == "rate_limit":
                if now > self._joined_at:
                    self._spacing = _spacing(self._caller.rate_limit())
                self.has_turn = self._spacing == key.spacing
            return None
        if dismissed and now >= ticket.expendable_from and not self._lines.is_serving(now) and self._failures:
            return "attempts"
        self.declined = self.limit(deadline) < deadline
        return "deadline"

    def close(self, now: float) -> None:
        """Give back its ticket, if it holds one."""
        ticket, self._ticket = self._ticket, None
        if ticket is not None:
            self._lines.leave(ticket, now)
            if now > self._joined_at:
                cause = ticket.key.cause
                self.in_line[cause] = self.in_line.get(cause, 0.0) + now - self._joined_at

    @property
    def _connection_key(self) -> LineKey:
        return LineKey("connection", self._route.discovery, _LOOK_AGAIN)

    def _sits_out_an_outage(self) -> bool:
        replicas = self._route.discovery
        connecting = replicas.pending or any(map(replicas.is_ready, replicas.addresses))
        return self._route.unlimited_attempts and not connecting

    def _join(
        self,
        key: LineKey,
        not_before: float,
        expendable_from: float,
        limit: float,
        deadline: float,
        now: float,
    ) -> StopReason | None:
        left = deadline - not_before
        for_the_answer = min(max(kept_back(left), _ANSWERS * self._route.target.usual_latency), left / 2)
        not_after = limit if deadline == NEVER else min(limit, deadline - for_the_answer)
        self._sent = []
        ticket = Ticket(
            key,
            self._caller.wake,
            self._caller.loop(),
            not_before,
            not_after,
            expendable_from,
            stuck=functools.partial(_waits_for_a_pool, self._sent),
        )
        self.cause, self._joined_at, self._send_anyway_at = key.cause, now, None
        if not self._lines.join(ticket, now):
            return "line_full"
        self._ticket = ticket
        return None


def _spacing(settings: RateLimit | None) -> float:
    return 1 / settings.rate if settings and settings.rate else 0.0


def _waits_for_a_pool(sent: list[AttemptState]) -> bool:
    return any(attempt.outcome is None and attempt.waiting_since is None for attempt in sent)
