"""The lines of one target, and the lock that guards them."""

import math
import threading
from collections.abc import Callable, Hashable

from hedgerow._base.shared import kept
from hedgerow._targets.line import CATCH_UP, OUTAGE, RATE_LIMIT, Cause, Line, Loop, Refusal, Ticket

MOST_LINES = 1024
LONGEST_LINE = 20_000

# A line's first refusal often comes out of a burst on new connections, and is slower than later ones will be.
_SLOWEST_FIRST_REFUSAL = 0.1


class Lines:
    """Safe to use from any thread or event loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.open: dict[tuple[Cause, Hashable], Line] = {}
        self._paid: dict[Hashable, None] = {}  # the keys of rate limits whose last line ended in a success
        # Of all the target's attempts. Every call writes these, so without the lock: they are only signs.
        self.served_at = -math.inf
        self.under_way = 0

    def join(
        self, cause: Cause, key: Hashable, wake: Callable[[], None], loop: Loop, interval: float, now: float
    ) -> Ticket | None:
        """Its holder must `leave`. None if the line is full, or there are too many."""
        with self._lock:
            line = self.open.get((cause, key))
            if line is None or not _in_use(line, now):
                if len(self.open) >= MOST_LINES:
                    self.open = {name: each for name, each in self.open.items() if _in_use(each, now)}
                if len(self.open) >= MOST_LINES:
                    return None
                line = self.open[cause, key] = Line(cause, key, self.served_at, now)
            if line.members >= LONGEST_LINE:
                return None
            if cause is RATE_LIMIT and key in self._paid:
                del self._paid[key]
                line.paid = True
            line.members += 1
            return Ticket(line, wake, loop, interval)

    def refused(self, ticket: Ticket, refusal: Refusal, now: float) -> None:
        """Calls that never waited keep coming, so only the refusal of one that did holds the others."""
        with self._lock:
            line, had_its_turn = ticket.line, ticket.state != "outside"
            line.remove(ticket)
            ticket.one_too_many = False
            if had_its_turn and ticket.released_in == line.round:
                ticket.one_too_many = not (line.probing or refusal.guessed)
                # The calls that used the quota up may have been answered only since, or not yet.
                line.end_round(refusal, self.under_way > 0 or self.served_at > line.opened_at, now)
            elif line.members == 1:
                line.hold(refusal.wait, min(refusal.latency, _SLOWEST_FIRST_REFUSAL), now)
            elif not refusal.guessed:
                line.shorten_hold(refusal, now)
            line.dispatch(now)

    def pay(self, ticket: Ticket, withdraw: Callable[[], bool]) -> bool:
        """The calls that meet one rate limit together pay once between them."""
        with self._lock:
            ticket.line.paid = ticket.line.paid or withdraw()
            return ticket.line.paid

    def enqueue(self, ticket: Ticket, not_before: float, *, keep_place: bool = False) -> None:
        with self._lock:
            ticket.not_before = not_before
            ticket.line.enqueue(ticket, ticket.place[0] if keep_place else not_before)

    def poll(self, ticket: Ticket, now: float) -> float | None:
        """None if its turn has come. Else when to ask again, which is never for one behind a head."""
        with self._lock:
            line = ticket.line
            if ticket.state == "released" and ticket.released_in != line.round:  # a refusal overtook it
                line.remove(ticket)
                line.enqueue(ticket, ticket.place[0])
            ticket.asks_at, wake, ticket.wake = math.inf, ticket.wake, _awake
            if ticket.state == "waiting":
                line.dispatch(now)
            ticket.wake = wake
            if ticket.state != "released":
                return ticket.asks_at
            line.send(ticket, now)
            line.dispatch(now)
            return None

    def leave(self, ticket: Ticket, now: float, *, served: bool = False) -> None:
        with self._lock:
            line = ticket.line
            line.remove(ticket)
            line.members -= 1
            if served:
                line.served(ticket, now)
            line.dispatch(now)
            if line.paid and not line.members:
                line.paid = False
                if served:  # or a loop that makes one call at a time would pay for every wait
                    kept(self._paid, line.key, lambda: None, MOST_LINES)
            self._close_if_idle(line, now)

    def succeeded(self, now: float) -> None:
        """Any call has, in a line or not."""
        with self._lock:
            if line := self.open.get((OUTAGE, None)):
                # Those that wait out an outage need no probe now. But under overload successes and failures
                # alternate, and the line must still mostly rest.
                line.held_until = min(line.held_until, line.refused_at + CATCH_UP)
                line.widen(RATE_LIMIT.widening)
                line.dispatch(now)
            if line := next(iter(self.open.values()), None):  # or every success would come here for good
                self._close_if_idle(line, now)

    def _close_if_idle(self, line: Line, now: float) -> None:
        if not _in_use(line, now):
            self.open.pop((line.cause, line.key), None)


def _awake() -> None:
    """The call that polls needs no waking."""


def _in_use(line: Line, now: float) -> bool:
    return line.members > 0 or (line.cause is RATE_LIMIT and now < max(line.held_until, line.paced_until))
