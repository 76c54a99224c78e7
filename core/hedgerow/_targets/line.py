"""Where calls wait their turn at a dependency that refuses them. No I/O and no clock of its own.

A line works in rounds. It is held for the wait that the dependency asked for; then one call goes; each
success widens the window of calls that may be under way; and a refusal narrows it and ends the round.
Only the call at the head keeps time. The others sleep until they are woken.
"""

import bisect
import itertools
import math
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

MOST_LINES = 1024
LONGEST_LINE = 20_000

# A refusal quarters the window.
_NARROWING = 0.25
# How far a paced line may catch up after a late timer.
_CATCH_UP = 0.05


class Cause(NamedTuple):
    """What a line waits for, and how boldly it lets calls go."""

    name: Literal["rate_limit", "outage", "connection"]
    widening: float  # for each success
    # Refusals come quickly, so a call that has been under way for longer than this has been let in.
    least_doubt: float


RATE_LIMIT = Cause("rate_limit", 0.2, 0.05)
OUTAGE = Cause("outage", 1.0, 1.0)
CONNECTION = Cause("connection", math.inf, 1.0)

_numbers = itertools.count()
_by_place = operator.attrgetter("place")


class Ticket:
    """One call's membership of a line. `wake` asks the call to `poll` again, and must not block."""

    def __init__(self, line: "Line", wake: Callable[[], None], interval: float) -> None:
        self.line = line
        self.wake = wake
        self.rounds = math.inf  # how many it sits through with no success
        self.interval = interval  # the seconds that it keeps the next call back
        self.joined_in = self.released_in = line.round
        self.place = (math.inf, 0)  # when its own wait ends, and its number
        self.asks_at = math.inf
        self.useless_from = math.inf  # its call cannot use a turn that comes after this instant
        self.state: Literal["outside", "waiting", "released", "sent"] = "outside"

    @property
    def exhausted(self) -> bool:
        return self.line.round - max(self.joined_in, self.line.moved_in) >= self.rounds

    @property
    def failed_rounds(self) -> int:
        """Those since the line's latest success, as they will be once this ticket's refusal is counted."""
        return max(self.line.round - self.line.moved_in + (self.state != "outside"), 0)

    @property
    def too_late(self) -> bool:
        return max(self.line.held_until, self.place[0]) >= self.useless_from


class Line:
    """Guarded by the lock of its `Lines`."""

    def __init__(self, cause: Cause, key: Hashable) -> None:
        self.cause = cause
        self.key = key
        self.members = 0
        self.paid = False  # its opening, from the budget
        self.waiting: list[Ticket] = []
        self.held_until = self.paced_until = self.refused_at = -math.inf
        self.round = self.moved_in = 0  # the present round, and the first after the latest success
        self.window = math.inf
        self._probing = False
        self._doubt = cause.least_doubt
        self._in_doubt: dict[Ticket, float] = {}  # when each was released, in order
        self._let_in: set[Ticket] = set()

    def enqueue(self, ticket: Ticket, not_before: float) -> None:
        ticket.state, ticket.place, ticket.asks_at = "waiting", (not_before, next(_numbers)), math.inf
        bisect.insort(self.waiting, ticket, key=_by_place)

    def remove(self, ticket: Ticket) -> None:
        if ticket.state == "waiting":
            del self.waiting[bisect.bisect_left(self.waiting, ticket.place, key=_by_place)]
        self._in_doubt.pop(ticket, None)
        self._let_in.discard(ticket)
        ticket.state = "outside"

    def hold(self, until: float, latency: float, now: float) -> None:
        self.held_until, self.refused_at, self._probing = until, now, True
        self.window = max(min(self.window, len(self._in_doubt) + len(self._let_in) + 1) * _NARROWING, 1)
        self._doubt = max(2 * latency, self.cause.least_doubt)

    def end_round(self) -> None:
        self.round += 1
        if self._let_in:
            self.moved_in = self.round
        for ticket in self.waiting:
            if ticket.exhausted or ticket.too_late:
                ticket.wake()

    def widen(self, by: float) -> None:
        self.window += by
        self._probing = False

    def dispatch(self, now: float) -> None:
        """Release those whose turn has come, and tell the head when the next may."""
        while self._in_doubt and now >= self._doubt_ends():
            self._let_in.add(oldest := next(iter(self._in_doubt)))
            del self._in_doubt[oldest]
            if oldest.released_in == self.round:
                self.widen(1)
        while self.waiting and (due := self._due()) <= now:
            ticket = self.waiting.pop(0)
            ticket.state, ticket.released_in, self._in_doubt[ticket] = "released", self.round, now
            self.paced_until = max(self.paced_until, ticket.place[0], now - _CATCH_UP) + ticket.interval
            ticket.wake()
        if self.waiting and due < (head := self.waiting[0]).asks_at:
            head.asks_at = due
            head.wake()

    def _doubt_ends(self) -> float:
        return next(iter(self._in_doubt.values())) + self._doubt

    def _due(self) -> float:
        due = max(self.held_until, self.paced_until, self.waiting[0].place[0])
        full = len(self._in_doubt) + 1 > (1 if self._probing else self.window)
        return max(due, self._doubt_ends()) if full else due


class Lines:
    """The lines of one target. Safe to use from any thread or event loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.open: dict[tuple[Cause, Hashable], Line] = {}

    def join(
        self, cause: Cause, key: Hashable, wake: Callable[[], None], interval: float, now: float
    ) -> Ticket | None:
        """Its holder must `leave`. None if the line is full, or there are too many."""
        with self._lock:
            line = self.open.get((cause, key))
            if line is None:
                if len(self.open) >= MOST_LINES:
                    self.open = {name: each for name, each in self.open.items() if _in_use(each, now)}
                if len(self.open) >= MOST_LINES:
                    return None
                line = self.open[cause, key] = Line(cause, key)
            if line.members >= LONGEST_LINE:
                return None
            line.members += 1
            return Ticket(line, wake, interval)

    def refused(self, ticket: Ticket, until: float, latency: float, now: float) -> None:
        """Calls that never waited keep coming, so only the refusal of one that did holds the others."""
        with self._lock:
            line, had_its_turn = ticket.line, ticket.state != "outside"
            ends_round = had_its_turn and ticket.released_in == line.round
            line.remove(ticket)
            if ends_round or line.members == 1:
                line.hold(until, latency, now)
            if ends_round:
                line.end_round()
            line.dispatch(now)

    def pay(self, ticket: Ticket, withdraw: Callable[[], bool]) -> bool:
        """The calls that meet one rate limit together pay once between them."""
        with self._lock:
            ticket.line.paid = ticket.line.paid or withdraw()
            return ticket.line.paid

    def enqueue(self, ticket: Ticket, not_before: float) -> None:
        with self._lock:
            ticket.line.enqueue(ticket, not_before)

    def poll(self, ticket: Ticket, now: float) -> float | None:
        """None if its turn has come. Else when to ask again, which is never for one behind the head."""
        with self._lock:
            line = ticket.line
            if (
                ticket.state == "released" and ticket.released_in != line.round
            ):  # it was overtaken by a refusal
                line.remove(ticket)
                line.enqueue(ticket, ticket.place[0])
            ticket.asks_at, wake, ticket.wake = math.inf, ticket.wake, _awake
            line.dispatch(now)
            ticket.wake = wake
            if ticket.state != "released":
                return ticket.asks_at
            ticket.state = "sent"
            return None

    def leave(self, ticket: Ticket, now: float, *, served: bool = False) -> None:
        with self._lock:
            line = ticket.line
            line.remove(ticket)
            line.members -= 1
            if served:
                line.moved_in = line.round + 1
                if ticket.released_in == line.round:
                    line.widen(line.cause.widening)
            line.dispatch(now)
            line.paid &= line.members > 0
            if not _in_use(line, now):
                self.open.pop((line.cause, line.key), None)

    def recovered(self, now: float) -> None:
        """A call that did not wait has succeeded, so those that wait out an outage need no probe."""
        with self._lock:
            if line := self.open.get((OUTAGE, None)):
                # Under overload successes and failures alternate, and the line must still mostly rest.
                line.held_until = min(line.held_until, line.refused_at + _CATCH_UP)
                line.widen(RATE_LIMIT.widening)
                line.dispatch(now)


def _awake() -> None:
    """The call that polls needs no waking."""


def _in_use(line: Line, now: float) -> bool:
    return line.members > 0 or (line.cause is RATE_LIMIT and now < max(line.held_until, line.paced_until))
