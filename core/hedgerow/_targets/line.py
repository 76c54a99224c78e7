"""Where calls wait their turn at a dependency that refuses them. No I/O and no clock of its own.

- A line paces; it never holds. Each call first sits out its own wait, and only then enters the queue.
  `Pace` says how far apart the turns are.
- Only the head of a queue keeps time. The others sleep until they are woken, so waiting costs no CPU.
- An event loop may be blocked, stopped or closed while its calls wait. So each loop has its own queue, as do
  the calls that use none, and turns are given out only by a call of the same queue, which is plainly running.
- One lock, that of `Lines`, guards everything here. Nothing outside changes a line or a ticket.
"""

import asyncio
import dataclasses
import math
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

from hedgerow._targets.pace import SLOWEST, Pace

Loop = asyncio.AbstractEventLoop | None
Cause = Literal["rate_limit", "outage", "connection"]

MOST_LINES = 1024
LONGEST_LINE = 20_000

# Quotas are commonly counted by the minute, so one that served a call this recently may yet refill.
_QUOTA_WINDOW = 65.0
# A line stops pacing this long after the end of the last wait that it heard of.
_CALM = 10.0
# How far a line may catch up after a late timer.
_CATCH_UP = 0.05
# The head of one queue gives the head of another this long to take a turn that it has waited longer for.
_GIVE_WAY = 0.005
# This many refusals in a row, with no call admitted for `SLOWEST` seconds, are a ban.
_BAN = 5


class LineKey(NamedTuple):
    cause: Cause
    owner: Hashable = None  # the tenant of a rate limit, or the replicas of a connection
    spacing: float = 0.0  # the least seconds between two turns


@dataclasses.dataclass(eq=False, slots=True)
class Ticket:
    """One wait of one call."""

    key: LineKey
    wake: Callable[[], None]  # asks the call to `poll` again, and must not block
    loop: Loop
    not_before: float  # its own wait ends
    not_after: float  # a turn is of no more use
    expendable_from: float  # it is dismissed if the line then proves not to be moving
    # Whether the attempt that it led to still waits on our own side, as for a pooled connection.
    stuck: Callable[[], bool] = bool
    state: Literal["resting", "queued", "released", "dismissed"] = "resting"
    asks_at: float = math.inf
    delayed: bool = False  # among other calls, past the end of its own wait
    turn: int | None = None  # the number by which the pace knows of its attempt, if it does


class Line:
    def __init__(self, key: LineKey) -> None:
        self.key = key
        self.pace = Pace()
        self.tickets: set[Ticket] = set()  # resting or queued
        self.refusals = 0  # in a row
        self.wait_ends = -math.inf  # the wait that the latest refusal asked for
        self.turn_at = -math.inf
        self._latest: Callable[[], bool] = bool  # `stuck`, of the latest ticket that had a turn
        self._queues: dict[Loop, OrderedDict[Ticket, None]] = {}
        self._loops: Counter[Loop] = Counter()  # of its tickets

    def banned_until(self, now: float) -> float:
        banned = self.refusals >= _BAN and now - self.pace.admitted_at > SLOWEST
        return self.wait_ends if banned else -math.inf

    def interval(self, now: float) -> float:
        if now < self.banned_until(now):
            return max(SLOWEST, self.key.spacing)
        return max(self.pace.interval if now < self.wait_ends + _CALM else 0.0, self.key.spacing)

    def idle(self, now: float) -> bool:
        return not self.tickets and now > max(self.wait_ends + _QUOTA_WINDOW, self.turn_at + self.key.spacing)

    def add(self, ticket: Ticket, now: float) -> None:
        # At a stated rate, a turn that cannot come in time is known at once.
        ahead = len(self.tickets) * self.key.spacing if self.key.cause == "rate_limit" else 0.0
        if max(self.turn_at + self.key.spacing, now) + ahead >= ticket.not_after:
            ticket.state = "dismissed"
        else:
            self.tickets.add(ticket)
            self._loops[ticket.loop] += 1

    def poll(self, ticket: Ticket, now: float) -> float:
        if ticket.state == "resting":
            if now < ticket.not_before:
                return ticket.not_before
            ticket.state = "queued"
            self._queues.setdefault(ticket.loop, OrderedDict())[ticket] = None
        self._drop_closed_loops()
        ticket.asks_at = math.inf
        while queue := self._queues.get(ticket.loop):
            if (due := self._due(head := next(iter(queue)), now)) > now:
                ticket.asks_at = due if head is ticket else math.inf
                break
            self._release(head, due, now)
            if head is not ticket:
                head.wake()
        self.wake_heads(now)
        return ticket.asks_at

    def remove(self, ticket: Ticket, state: Literal["released", "dismissed"]) -> None:
        if ticket.state == "queued":
            queue = self._queues[ticket.loop]
            del queue[ticket]
            if not queue:
                del self._queues[ticket.loop]
        self.tickets.remove(ticket)
        self._loops[ticket.loop] -= 1
        if not self._loops[ticket.loop]:
            del self._loops[ticket.loop]
        ticket.state = state

    def wake_heads(self, now: float) -> None:
        """Those that would otherwise sleep past their turn."""
        for head in self._heads():
            if (due := self._due(head, now)) < head.asks_at:
                head.asks_at = due
                head.wake()

    def _heads(self) -> list[Ticket]:
        return [next(iter(queue)) for queue in self._queues.values()]

    def _due(self, head: Ticket, now: float) -> float:
        """When its turn comes, or the pace may change."""
        settles_at, interval = self.pace.settle(now), self.interval(now)
        due = self.turn_at + interval
        if any(other.not_before < head.not_before for other in self._heads()):
            due += _GIVE_WAY
        # Calls that pile up behind a full pool would leave it together, at more than the stated rate.
        if self.key.spacing and due <= now < due + SLOWEST and self._latest():
            due = now + max(interval, _GIVE_WAY)
        return min(due, settles_at)

    def _release(self, ticket: Ticket, due: float, now: float) -> None:
        self.remove(ticket, "released")
        self.turn_at, self._latest = max(due, ticket.not_before, now - _CATCH_UP), ticket.stuck
        ticket.delayed = due > ticket.not_before and bool(self.tickets)
        if self.key.cause == "rate_limit":
            ticket.turn = self.pace.sent(now)

    def _drop_closed_loops(self) -> None:
        """Their tasks end once nothing refers to them."""
        if closed := [loop for loop in self._loops if loop is not None and loop.is_closed()]:
            for ticket in [each for each in self.tickets if each.loop in closed]:
                self.remove(ticket, "dismissed")


class Lines:
    """The lines of one target. Safe to use from any thread or event loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.open: dict[LineKey, Line] = {}
        # Of all the target's attempts. Every call writes these, so without the lock: they are only signs.
        self.served_at = -math.inf
        self.in_flight = 0

    def is_serving(self, now: float) -> bool:
        """Whether the dependency has served a call of late, or may be serving one now."""
        return self.in_flight > 0 or now - self.served_at < _QUOTA_WINDOW

    def is_banned(self, key: LineKey, now: float) -> bool:
        return (line := self.open.get(key)) is not None and now < line.banned_until(now)

    def is_pacing(self, key: LineKey, now: float) -> bool:
        return key.spacing > 0 or ((line := self.open.get(key)) is not None and line.interval(now) > 0)

    def is_in_use(self, key: LineKey, now: float) -> bool:
        """Whether calls wait in the line, or its tenant has been admitted of late."""
        line = self.open.get(key)
        return line is not None and (bool(line.tickets) or now - line.pace.admitted_at < _QUOTA_WINDOW)

    def join(self, ticket: Ticket, now: float) -> bool:
        """False if the line is full, or there are too many. Otherwise its holder must `leave`."""
        with self._lock:
            line = self._line(ticket.key, now)
            if line is None or len(line.tickets) >= LONGEST_LINE:
                return False
            line.add(ticket, now)
            return True

    def poll(self, ticket: Ticket, now: float) -> float:
        """Move the ticket on. If it still waits, give when to ask again: never, for one behind a head."""
        with self._lock:
            if ticket.state in ("released", "dismissed"):
                return now
            return self.open[ticket.key].poll(ticket, now)

    def leave(self, ticket: Ticket, now: float) -> None:
        with self._lock:
            if (line := self.open.get(ticket.key)) is not None and ticket in line.tickets:
                line.remove(ticket, "dismissed")
                line.wake_heads(now)

    def release_all(self, key: LineKey) -> None:
        with self._lock:
            if (line := self.open.pop(key, None)) is not None:
                for ticket in line.tickets:
                    ticket.state = "released"
                    ticket.wake()

    def refused(
        self, key: LineKey, ticket: Ticket | None, wait: float, seconds: float, now: float, *, slows: bool
    ) -> None:
        """An attempt was refused after so many `seconds`, and is to `wait`. `ticket` gave it its turn."""
        with self._lock:
            if (line := self._line(key, now)) is None:
                return
            if ticket is not None and ticket.turn is not None:
                line.pace.answered(ticket.turn)
            line.pace.settle(now)
            line.pace.told_to_wait(wait, seconds)
            if slows:
                line.pace.refused(now)
            line.refusals, line.wait_ends = line.refusals + 1, now + wait
            if ticket is not None:
                self._dismiss_if_stalled(line, now)

    def succeeded(self, key: LineKey, turn: int | None, now: float) -> None:
        """Any call has, in line or not."""
        with self._lock:
            if (line := self.open.get(key)) is not None:
                if turn is None or line.pace.answered(turn):
                    line.pace.admitted(now)
                line.refusals = 0
                line.wake_heads(now)

    def close_an_idle_line(self, now: float) -> None:
        """Or every success would look for its line for good."""
        with self._lock:
            if (line := next(iter(self.open.values()), None)) is not None and line.idle(now):
                del self.open[line.key]

    def _dismiss_if_stalled(self, line: Line, now: float) -> None:
        """One refused probe speaks for all the calls behind it."""
        stalled_until = line.banned_until(now) if self.is_serving(now) else math.inf
        if stalled_until > now + SLOWEST:
            for ticket in tuple(line.tickets):
                if ticket.expendable_from <= now and ticket.not_after <= stalled_until:
                    line.remove(ticket, "dismissed")
                    ticket.wake()
            line.wake_heads(now)

    def _line(self, key: LineKey, now: float) -> Line | None:
        if key not in self.open:
            if len(self.open) >= MOST_LINES:
                self.open = {
                    name: line
                    for name, line in self.open.items()
                    if line.tickets or now < max(line.banned_until(now), line.turn_at + name.spacing)
                }
            if len(self.open) < MOST_LINES:
                self.open[key] = Line(key)
        return self.open.get(key)
