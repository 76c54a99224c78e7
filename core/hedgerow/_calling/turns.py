"""One call's waits in the lines of its target. Part of the engine: no I/O or clock of its own.

Each way of lining up gives None if the call is now waiting, or else the reason why it gives up.
"""

from collections.abc import Hashable
from typing import Protocol

from hedgerow._base import chance
from hedgerow._base.clock import NEVER, kept_back
from hedgerow._base.outcome import StopReason
from hedgerow._calling.history import AttemptState
from hedgerow._calling.route import Route
from hedgerow._policy import backoff
from hedgerow._policy.settings import Retry
from hedgerow._targets.line import CONNECTION, OUTAGE, RATE_LIMIT, Cause, Loop, Refusal, Ticket

# How often the one call at the head of the line looks for a replica that is ready: at first, and at least.
_FIRST_LOOK, _LOOK_AGAIN = 0.005, 0.05


class Caller(Protocol):
    holds_a_request: bool  # a server's request waits along with this call

    def wake(self) -> None:
        """Have the driver advance the engine. It is called from any thread, and must not block."""

    def tenant(self) -> Hashable:
        """Whose rate limit the call counts against."""

    def loop(self) -> Loop:
        """The event loop that the call needs in order to go on, if any."""


class Turn:
    """Holds at most one ticket."""

    def __init__(self, route: Route, caller: Caller) -> None:
        self._route = route
        self._retry = route.retry or Retry()
        self._lines = route.target.lines
        self._caller = caller
        self._brief = caller.holds_a_request and route.policy.rate_limit is None
        self._ticket: Ticket | None = None
        self._patience = NEVER  # the seconds that it may wait in all
        self._waited = self._since = 0.0
        self.waits: dict[str, float] = {}  # for telemetry: the seconds spent in line, by cause
        self.latest_cause: Cause | None = None  # which outlasts its ticket
        self.repeating = False  # its ticket is for a retry
        self.keeps_time = False  # it waits for an instant, and not for the calls ahead

    @property
    def cause(self) -> Cause | None:
        return None if self._ticket is None else self._ticket.line.cause

    @property
    def waiting(self) -> bool:
        return self._ticket is not None and self._ticket.state in ("waiting", "released")

    @property
    def throttled(self) -> bool:
        return self._ticket is not None and (self._ticket.interval > 0 or self._ticket.line.window < NEVER)

    def for_attempt(self, deadline: float, now: float) -> StopReason | None:
        """With a `RateLimit`, an attempt that no refusal put in the line waits there too."""
        ticket = self._join(RATE_LIMIT, now)
        return "line_full" if ticket is None else self._wait(ticket, now, deadline, now)

    def hold_line(self, attempt: AttemptState, hint: float | None, deadline: float, now: float) -> None:
        """Tell the line of a rate limit, whether or not this call goes on to wait."""
        if (ticket := self._join(RATE_LIMIT, now)) is not None:
            longest = self._retry.max_wait
            # "Retry-After: 0" is a wait rounded down, which would have a line of calls spin.
            if hint == 0 and (ticket.line.members > 1 or ticket.line.served_at > ticket.line.opened_at):
                hint = None
            wait = backoff.rate_limit_backoff(self._retry, ticket.failed_rounds + 1) if hint is None else hint
            wait = backoff.above(min(wait, longest), min(deadline - now, longest), chance.draw())
            self._lines.refused(ticket, Refusal(wait, attempt.server_time(now), hint is None), now)

    def after_rate_limit(
        self, hint: float | None, own_wait: float, retries: int, deadline: float, now: float
    ) -> StopReason | None:
        """This follows `hold_line`. `retries` is how many more attempts the call would have had alone."""
        if (ticket := self._ticket) is None:
            return "line_full"
        # Sent to the back each time, behind first attempts, it could be the one too many for ever.
        keep_place = self.repeating and ticket.one_too_many and self._route.policy.rate_limit is not None
        if not self.repeating:
            ticket.rounds, ticket.joined_in, self.repeating = retries, ticket.line.full_rounds, True
            if self._brief and not self._route.patient:
                self._patience = self._waited + backoff.rate_limit_waits(self._retry, hint, retries)
        if ticket.exhausted:
            return "attempts"
        if reason := self._wait(ticket, now + own_wait, deadline, now, keep_place=keep_place):
            return reason
        if (budget := self._route.budget) is None:
            return None
        if budget.adaptive:
            return None if self._lines.pay(ticket, lambda: budget.withdraw(now)) else "budget"
        return (
            None if self._route.patient or budget.left(now) >= 1 else "budget"
        )  # it pays when its turn comes

    def hold_for_outage(self, attempt: AttemptState, now: float) -> None:
        """Tell the line of a failure, whether or not this call goes on to wait."""
        if (ticket := self._join(OUTAGE, now)) is not None:
            hold = backoff.probe_backoff(self._retry, ticket.failed_rounds + 1, chance.draw())
            self._lines.refused(ticket, Refusal(hold, attempt.server_time(now)), now)

    def after_outage(self, own_wait: float, deadline: float, now: float) -> StopReason | None:
        """After `hold_for_outage`: a patient call that the budget cannot pay for waits behind one probe."""
        self.repeating = True
        return (
            "line_full" if self._ticket is None else self._wait(self._ticket, now + own_wait, deadline, now)
        )

    def for_connection(self, deadline: float, now: float) -> StopReason | None:
        if (ticket := self._join(CONNECTION, now)) is None:
            return "line_full"
        self._lines.refused(ticket, Refusal(min(_FIRST_LOOK * (ticket.failed_rounds + 1), _LOOK_AGAIN)), now)
        return self._wait(ticket, now, deadline, now)

    def poll(self, now: float) -> float | StopReason | None:
        """None if its turn has come. Else when to ask again, or why it never will."""
        ticket = self._ticket
        assert ticket is not None
        if ticket.exhausted:
            return "attempts"
        if ticket.too_late or now >= ticket.useless_from:
            return "deadline"
        if (again := self._lines.poll(ticket, now)) is None:
            self._waited += now - self._since
            self._note_wait(ticket, now)
            return None
        # A connection that is being made takes real time, which a virtual clock must not skip.
        self.keeps_time = again < NEVER and (self.cause is not CONNECTION or self._sits_out_an_outage())
        return min(again, ticket.useless_from)

    def _sits_out_an_outage(self) -> bool:
        replicas = self._route.discovery
        return self._route.patient and not (
            replicas.pending or any(map(replicas.is_ready, replicas.addresses))
        )

    def leave(self, now: float, *, served: bool = False) -> None:
        ticket, self._ticket, self.repeating = self._ticket, None, False
        if ticket is not None:
            if ticket.state in ("waiting", "released"):
                self._note_wait(ticket, now)
            self._lines.leave(ticket, now, served=served)

    def _note_wait(self, ticket: Ticket, now: float) -> None:
        if now > self._since:
            cause = ticket.line.cause.name
            self.waits[cause] = self.waits.get(cause, 0.0) + now - self._since

    def _join(self, cause: Cause, now: float) -> Ticket | None:
        if self.cause is not cause:
            self.leave(now)
            self.latest_cause = cause
            key: Hashable = self._route.discovery if cause is CONNECTION else None
            interval, settings = 0.0, self._route.policy.rate_limit
            if cause is RATE_LIMIT:
                interval = 1 / settings.rate if settings and settings.rate else 0.0
                key = self._caller.tenant(), interval  # different rates are those of different limits
            self._ticket = self._lines.join(cause, key, self._caller.wake, self._caller.loop(), interval, now)
        return self._ticket

    def _wait(
        self, ticket: Ticket, not_before: float, deadline: float, now: float, *, keep_place: bool = False
    ) -> StopReason | None:
        patience = min(self._patience, self._retry.max_wait if deadline == NEVER else NEVER)
        # A moment early, so that the last real answer arrives before anything is cancelled.
        ticket.useless_from = min(deadline - kept_back(deadline - now), now + patience - self._waited)
        self._since, self.keeps_time, line = now, False, ticket.line
        paced = max(line.paced_until, now) + line.waiting * ticket.interval
        if max(not_before, line.held_until, paced) >= ticket.useless_from:
            return "deadline"
        self._lines.enqueue(ticket, not_before, keep_place=keep_place)
        return None
