"""Where calls wait their turn at a dependency that refuses them. No I/O and no clock of its own.

A line works in rounds. It is held for the wait that the dependency asked for; then one call goes; each
success widens the window of calls that may be under way; and a refusal narrows it and ends the round.
Whatever is under way when a quota runs out is refused, so the window also narrows where the last round ended.

An event loop may be blocked, stopped or closed while its calls wait. So the first call of each loop keeps
time, as does the first of those that use none. The others sleep until they are woken.
"""

import asyncio
import bisect
import itertools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

Loop = asyncio.AbstractEventLoop | None

# How far a paced line may catch up after a late timer.
CATCH_UP = 0.05
# A refusal quarters the window.
_NARROWING = 0.25
# A wait that the dependency did not name is halved at most this often.
_MOST_HALVINGS = 6
# Quotas are commonly counted by the minute, so one that served a call this recently may yet refill.
_QUOTA_WINDOW = 65.0


class Cause(NamedTuple):
    """What a line waits for, and how boldly it lets calls go."""

    name: Literal["rate_limit", "outage", "connection"]
    widening: float  # for each success
    # Refusals come quickly, so a call that has been under way for longer than this has been let in.
    least_doubt: float


RATE_LIMIT = Cause("rate_limit", 0.2, 0.05)
OUTAGE = Cause("outage", 1.0, 1.0)
CONNECTION = Cause("connection", math.inf, 1.0)


class Refusal(NamedTuple):
    wait: float
    latency: float = 0.0
    guessed: bool = False  # the wait is ours, for want of a hint


_numbers = itertools.count()
_by_place = operator.attrgetter("place")


class Ticket:
    """One call's membership of a line. `wake` asks the call to `poll` again, and must not block."""

    def __init__(self, line: "Line", wake: Callable[[], None], loop: Loop, interval: float) -> None:
        self.line = line
        self.wake = wake
        self.loop = loop
        self.rounds = math.inf  # how many it sits through with no success
        self.interval = interval  # the seconds that it keeps the next call back
        self.joined_in, self.released_in = line.full_rounds, line.round
        self.not_before = math.inf  # when its own wait ends
        self.place = (math.inf, 0)  # as a rule that instant, and its number
        self.one_too_many = False  # it was refused in a round that let others in
        self.asks_at = math.inf
        self.useless_from = math.inf  # its call cannot use a turn that comes after this instant
        self.state: Literal["outside", "waiting", "released", "sent"] = "outside"

    @property
    def exhausted(self) -> bool:
        line = self.line
        return line.full_rounds - max(self.joined_in, line.moved_in) >= self.rounds * line.pooled

    @property
    def failed_rounds(self) -> int:
        """Those since the line's latest success, as they will be once this ticket's refusal is counted."""
        return max(self.line.full_rounds - self.line.moved_in + (self.state != "outside"), 0)

    @property
    def too_late(self) -> bool:
        return max(self.line.held_until, self.not_before) >= self.useless_from


class Line:
    """Guarded by the lock of its `Lines`."""

    def __init__(self, cause: Cause, key: Hashable, served_at: float, now: float) -> None:
        self.cause = cause
        self.key = key
        self.opened_at, self.served_at = now, served_at
        self.members = self.waiting = 0
        self.paid = False  # its opening, from the budget
        self.held_until = self.paced_until = self.refused_at = -math.inf
        self.round = 0
        self.full_rounds = 0  # only those that followed a whole wait count against a call
        self.moved_in = 0  # the first of them after the latest success
        self.pooled = 1  # how many calls have put their rounds together
        self.window = math.inf
        self.probing = False
        self._halvings = 0
        self._released = self._quota = 0  # in this round; and what the round before it got through
        self._least_window = 1.0
        self._doubt = cause.least_doubt
        self._queues: dict[Loop, list[Ticket]] = {}
        self._in_doubt: dict[Ticket, float] = {}  # when each was released or sent, in order
        self._let_in: set[Ticket] = set()
        self._late: set[Ticket] = set()  # released, and not heard from: their loops get no more turns

    def enqueue(self, ticket: Ticket, place: float) -> None:
        ticket.state, ticket.place, ticket.asks_at = "waiting", (place, next(_numbers)), math.inf
        bisect.insort(self._queues.setdefault(ticket.loop, []), ticket, key=_by_place)
        self.waiting += 1

    def remove(self, ticket: Ticket) -> None:
        if ticket.state == "waiting":
            queue = self._queues[ticket.loop]
            del queue[bisect.bisect_left(queue, ticket.place, key=_by_place)]
            self.waiting -= 1
            if not queue:
                del self._queues[ticket.loop]
        self._in_doubt.pop(ticket, None)
        self._let_in.discard(ticket)
        self._late.discard(ticket)
        ticket.state = "outside"

    def send(self, ticket: Ticket, now: float) -> None:
        self.remove(ticket)
        ticket.state, self._in_doubt[ticket] = "sent", now

    def hold(self, wait: float, latency: float, now: float) -> None:
        self.held_until, self.refused_at, self.probing = now + wait, now, True
        self._narrow()
        self._least_window = 1.0
        self._doubt = max(2 * latency, self.cause.least_doubt)

    def _narrow(self) -> None:
        used = min(self.window, len(self._in_doubt) + len(self._let_in) + 1)
        self.window = self._least_window = max(used * _NARROWING, self._least_window)

    def shorten_hold(self, refusal: Refusal, now: float) -> None:
        """If a call that was sent later is told far less, the long wait was for another endpoint."""
        sent_later = self.refused_at < now - refusal.latency
        if self.cause is RATE_LIMIT and sent_later and now + 2 * refusal.wait < self.held_until:
            self.held_until = now + refusal.wait

    def end_round(self, refusal: Refusal, others_let_in: bool, now: float) -> None:
        self.round += 1
        self._quota = self._released - len(self._in_doubt) - 1 if self.cause is RATE_LIMIT else 0
        self._released = 0
        self.full_rounds += not self._halvings
        if self._let_in:
            self.moved_in = max(self.moved_in, self.full_rounds)
        # A guess that was long enough may have been too long, as for a limit on calls in progress.
        step = -1 if self.probing else 1
        self._halvings = min(max(self._halvings + step, 0), _MOST_HALVINGS) if refusal.guessed else 0
        self.hold(refusal.wait / 2**self._halvings, refusal.latency, now)
        # A few refusals do not show that a limiter which has just been serving will refuse all the rest.
        served_at = max(self.served_at, self.opened_at) if others_let_in else self.served_at
        self.pooled = self.members if now - served_at < _QUOTA_WINDOW else 1
        for ticket in itertools.chain.from_iterable(self._queues.values()):
            if ticket.exhausted or ticket.too_late:
                ticket.wake()

    def served(self, ticket: Ticket, now: float) -> None:
        self.moved_in, self.served_at = self.full_rounds + 1, now
        if ticket.released_in == self.round:
            # Far from the server, a small step for each round trip would leave much of a quota unused.
            step = self.cause.widening
            self.widen(max(step, min(step * self._doubt / self.cause.least_doubt, 1)))

    def widen(self, by: float) -> None:
        self.window += by
        self.probing = False

    def dispatch(self, now: float) -> None:
        """Release those whose turn has come, and tell the heads when the next may."""
        self._settle_doubts(now)
        while (heads := self._heads()) and (due := self._due(ticket := min(heads, key=_by_place))) <= now:
            self.remove(ticket)
            ticket.state, ticket.released_in, self._in_doubt[ticket] = "released", self.round, now
            self.paced_until = max(self.paced_until, ticket.not_before, now - CATCH_UP) + ticket.interval
            ticket.wake()
            self._released += 1
            if self._released == self._quota:
                self._narrow()
        for head in heads:
            if due < head.asks_at:
                head.asks_at = due
                head.wake()

    def _settle_doubts(self, now: float) -> None:
        while self._in_doubt and now >= self._doubt_ends():
            del self._in_doubt[oldest := next(iter(self._in_doubt))]
            (self._let_in if oldest.state == "sent" else self._late).add(oldest)
            if oldest.state == "sent" and oldest.released_in == self.round:
                self.widen(1)
        for loop in {*self._queues, *(ticket.loop for ticket in self._late)}:
            if loop is not None and loop.is_closed():  # its tasks leave once they can be collected
                for ticket in [*self._queues.get(loop, ()), *self._late]:
                    if ticket.loop is loop:
                        self.remove(ticket)

    def _heads(self) -> list[Ticket]:
        stalled = {ticket.loop for ticket in self._late}
        return [queue[0] for loop, queue in self._queues.items() if loop not in stalled]

    def _doubt_ends(self) -> float:
        return next(iter(self._in_doubt.values())) + self._doubt

    def _due(self, ticket: Ticket) -> float:
        due = max(self.held_until, self.paced_until, ticket.not_before)
        full = len(self._in_doubt) + 1 > (1 if self.probing else self.window)
        return max(due, self._doubt_ends()) if full else due
