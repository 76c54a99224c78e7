"""Where calls wait their turn at a dependency that rejects them. No I/O and no clock of its own.

- A line paces; it never holds. Each call first sits out its own wait, and only then enters the queue.
- Only the head of a queue keeps time. The others sleep until they are woken, so waiting costs no CPU.
- An event loop may be blocked, stopped or closed while its calls wait. So each loop has its own queue, as do
  the calls that use none, and turns are given out only by a call of the same queue, which is plainly running.
- Only its line changes a ticket, under the line's lock.
"""

import asyncio
import dataclasses
import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

from hedgerow._targets.pace import SLOWEST, Pace

Loop = asyncio.AbstractEventLoop | None
Cause = Literal["rate_limit", "outage", "connection"]

MOST_LINES = 1024
LONGEST_LINE = 20_000
# Quotas are commonly counted by the minute, so one that served a call this recently may yet refill.
QUOTA_WINDOW = 65.0

# How far a line may catch up after a late timer.
_CATCH_UP = 0.05
# The head of one queue gives the head of another this long to take a turn that it has waited longer for.
_GIVE_WAY = 0.005


class LineKey(NamedTuple):
    cause: Cause
    owner: Hashable = None  # the tenant of a rate limit, or the replicas of a connection
    spacing: float = 0.0  # the least seconds between two turns


@dataclasses.dataclass(eq=False)
class Turn:
    """Leave to send one attempt. Its line may keep it, so it holds nothing of the request."""

    waits_for_a_pool: Callable[[], bool] = bool  # its holder sets this, and until then it gives False


@dataclasses.dataclass(eq=False)
class Ticket:
    wake: Callable[[], None]  # asks the call to `poll` again, and must not block
    loop: Loop
    not_before: float  # its own wait ends
    not_after: float  # a turn is of no more use
    expendable_from: float  # it is dismissed if the line then proves not to be moving
    asks_at: float = math.inf
    turn: Turn | None = None


class Line:
    """Safe to use from any thread or event loop."""

    def __init__(self, key: LineKey) -> None:
        self.key = key
        self.pace = Pace()
        self.tickets: weakref.WeakSet[Ticket] = weakref.WeakSet()  # weak: a closed loop's tasks must go
        self._queues: dict[Loop, OrderedDict[Ticket, None]] = {}
        self._latest, self._latest_at = Turn(), -math.inf
        self._lock = threading.Lock()

    def is_needed(self, now: float, memory: float) -> bool:
        """`memory` is how long after the last wait its pace is worth keeping."""
        until = max(self.pace.banned_until(now), self._latest_at + self.key.spacing)
        return bool(self.tickets) or now < until or (memory > 0 and now < self.pace.wait_ends + memory)

    def join(self, ticket: Ticket, now: float) -> None:
        """At a stated rate, a turn that cannot come in time is known at once, and the ticket is not taken."""
        with self._lock:
            ahead = len(self.tickets) * self.key.spacing if self.key.cause == "rate_limit" else 0.0
            if max(self._latest_at + self.key.spacing, now) + ahead < ticket.not_after:
                self.tickets.add(ticket)

    def poll(self, ticket: Ticket, now: float) -> float | None:
        """When to ask again: never, for one behind a head. None once it has a turn or is dismissed."""
        with self._lock:
            if ticket not in self.tickets:
                return None
            if now < ticket.not_before:
                return ticket.not_before
            self._queues.setdefault(ticket.loop, OrderedDict())[ticket] = None
            while queue := self._queues.get(ticket.loop):
                if (due := self._due(head := next(iter(queue)), now)) > now:
                    ticket.asks_at = due if head is ticket else math.inf
                    break
                self._give_turn(head, max(due, head.not_before, now - _CATCH_UP), now)
                if head is not ticket:
                    head.wake()
            self._wake_heads(now)
            return None if ticket.turn else ticket.asks_at

    def leave(self, ticket: Ticket, now: float) -> None:
        with self._lock:
            self._remove(ticket)
            self._wake_heads(now)

    def succeeded(self, turn: Turn | None, now: float) -> None:
        with self._lock:
            self.pace.admitted(turn, now)
            self._wake_heads(now)

    def rejected(self, turn: Turn | None, wait: float, seconds: float, now: float, *, slows: bool) -> None:
        with self._lock:
            self.pace.rejected(turn, wait, seconds, now, slows=slows)

    def dismiss(self, stalled_until: float, now: float) -> None:
        """Send away the calls that would wait in vain, and have waited long enough to know it."""
        with self._lock:
            for ticket in list(self.tickets):
                if ticket.expendable_from <= now and ticket.not_after <= stalled_until:
                    self._remove(ticket)
                    ticket.wake()
            self._wake_heads(now)

    def release_all(self, now: float) -> None:
        with self._lock:
            for ticket in list(self.tickets):
                self._give_turn(ticket, now, now)
                ticket.wake()

    def _give_turn(self, ticket: Ticket, due: float, now: float) -> None:
        ticket.turn = turn = Turn()
        self._latest, self._latest_at = turn, due
        self._remove(ticket)
        if self.key.cause == "rate_limit":
            self.pace.sent(turn, now)

    def _remove(self, ticket: Ticket) -> None:
        self.tickets.discard(ticket)
        if (queue := self._queues.get(ticket.loop)) is not None:
            queue.pop(ticket, None)
            if not queue:
                del self._queues[ticket.loop]

    def _wake_heads(self, now: float) -> None:
        """Those that would otherwise sleep past their turn."""
        for loop, queue in list(self._queues.items()):
            if loop is not None and loop.is_closed():
                self.tickets -= self._queues.pop(loop).keys()
            elif (due := self._due(head := next(iter(queue)), now)) < head.asks_at:
                head.asks_at = due
                head.wake()

    def _due(self, head: Ticket, now: float) -> float:
        """When its turn comes, or the pace may change."""
        settles_at, spacing = self.pace.settle(now), self.key.spacing
        due = self._latest_at + max(self.pace.interval(now), spacing)
        if any(next(iter(queue)).not_before < head.not_before for queue in self._queues.values()):
            due += _GIVE_WAY
        # Calls that pile up behind a full pool would leave it together, at more than the stated rate.
        if spacing and due <= now < due + SLOWEST and self._latest.waits_for_a_pool():
            due = now + max(spacing, _GIVE_WAY)
        return min(due, settles_at)


class Lines:
    """The lines of one target."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.open: dict[LineKey, Line] = {}
        # Of all the target's attempts. Every call writes these, so without the lock: they are only signs.
        self.served_at = -math.inf
        self.in_flight = 0

    def is_serving(self, now: float) -> bool:
        """Whether the dependency has served a call of late, or may be serving one now."""
        return self.in_flight > 0 or now - self.served_at < QUOTA_WINDOW

    def line(self, key: LineKey, now: float) -> Line | None:
        """It is opened if need be. None if there are too many."""
        with self._lock:
            if key not in self.open and len(self.open) >= MOST_LINES:
                self.open = {name: line for name, line in self.open.items() if line.is_needed(now, 0)}
            if key not in self.open and len(self.open) < MOST_LINES:
                self.open[key] = Line(key)
            return self.open.get(key)

    def close_an_idle_line(self, now: float) -> None:
        """Or every success would look for its line for good."""
        with self._lock:
            if (line := next(iter(self.open.values()), None)) and not line.is_needed(now, QUOTA_WINDOW):
                del self.open[line.key]
