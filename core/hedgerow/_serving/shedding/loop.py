"""Measures the wait for a busy event loop.

That queue is in the sockets, or in gRPC's core, where nothing can see it. So when the loop has not caught up
for a while, arrivals are held instead of run. Holding costs next to nothing, so the whole queue soon comes
in. It formed since the loop last caught up, and in this order, which tells about when each request came.
"""

import asyncio
import contextvars
import dataclasses
import math
from collections import deque

from hedgerow._base import clock

# Arrivals are held once the loop has been busy for a fifth of their time, within these bounds.
_SOONEST, _LATEST = 0.1, 1.0
# The loop has caught up once it has idled this long. After long work, a false end would cost more.
_IDLE = 0.003
# After an arrival, the loop is watched for some turns, in which a server may bring in the next one. Then it
# is watched in naps, which leave the CPU to the thread that feeds grpc.aio's loop.
_TURNS, _NAP = 8, 0.001
# A loop that keeps up is watched only this often.
_WATCH_EVERY = 0.05
# A loop with other work never idles. So after its first turns, a hold lasts only as long as its arrivals can
# explain: these seconds, and these for each, up to a limit.
_SHORTEST_HOLD, _HOLD_COST, _LONGEST_HOLD = 0.03, 0.002, 0.3
MOST_HELD = 4096


@dataclasses.dataclass(slots=True)
class Held:
    turn: asyncio.Future[None]
    seen: float
    came: float  # when it is thought to have reached the server


class LoopWatch:
    """Belongs to one loop's thread. Its one callback or timer ends by itself when the loop catches up."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.watching = loop, False
        self._context = contextvars.Context()  # so that no request's context is kept alive
        self._began = self._stepped = self._hold_began = -math.inf
        self._passed = 0  # arrivals of this watch that were not held
        self._held: list[Held] = []
        self.shedding = self._one_by_one = False
        self._going: deque[Held] = deque()
        self._idle, self._quiet_steps, self._hold_steps = 0.0, 0, 0
        self._nap: asyncio.TimerHandle | None = None

    def arrive(self, allowed: float) -> Held | None:
        """None lets the request go on at once."""
        now = clock.now()
        if not self.watching:
            if self.shedding or now - self._began >= _WATCH_EVERY:
                self._watch(now)
            return None
        self._quiet_steps = 0
        if self._nap is not None:
            self._nap.cancel()
            self._count_nap(now)
            self.loop.call_soon(self._step, context=self._context)
        tolerated = min(max(allowed / 5, _SOONEST), _LATEST)
        if len(self._held) >= MOST_HELD:
            self._one_by_one = False
            self._let_go(now)
        elif not (self._held or self._going or self.shedding or now - self._began > tolerated):
            self._passed += 1
            return None
        if not self._held:
            self._idle, self._hold_steps = 0, 0
        self._held.append(Held(self.loop.create_future(), now, now))
        return self._held[-1]

    def _watch(self, now: float) -> None:
        self.watching, self._began = True, now
        self._idle = self._passed = self._quiet_steps = 0
        self.loop.call_soon(self._step, context=self._context)

    def _count_nap(self, now: float) -> None:
        """A nap that ends late was spent on work, unless the one before was too: some timers are coarse."""
        if now - self._stepped < 2 * _NAP or self._quiet_steps > _TURNS + 1:
            self._idle += min(now - self._stepped, _NAP)
        self._nap = None

    def _step(self) -> None:
        now = clock.now()
        if self._nap is not None:
            self._count_nap(now)
        self._quiet_steps += 1
        caught_up = self._idle >= _IDLE * min(1 + 5 * (now - self._began), 6)
        if self._going:
            self._quiet_steps = 0
            for _ in range(1 if self._one_by_one else len(self._going)):
                if not (turn := self._going.popleft().turn).done():
                    turn.set_result(None)
            self.loop.call_soon(self._step, context=self._context)
        elif self._held and (caught_up or self._held_too_long(now)):
            # If one goes on in each turn, its wait includes the work of those before, even if they `await`.
            self._one_by_one = caught_up and (self.shedding or now - self._began > 2 * _SOONEST)
            self._let_go(now)
            self._watch(now)
        elif caught_up:
            self.watching = False
        elif self._quiet_steps < _TURNS:
            self.loop.call_soon(self._step, context=self._context)
        else:
            self._stepped, self._nap = now, self.loop.call_later(_NAP, self._step, context=self._context)

    def _held_too_long(self, now: float) -> bool:
        self._hold_steps += 1
        # The last handlers to go on may still be running.
        if self._hold_steps <= _TURNS * (2 if self.shedding else 0.5):
            self._hold_began = now
        return now - self._hold_began > min(_SHORTEST_HOLD + _HOLD_COST * len(self._held), _LONGEST_HOLD)

    def _let_go(self, now: float) -> None:
        gap = (now - self._began) / (self._passed + len(self._held))
        for number, held in enumerate(self._held, self._passed + 1):
            held.came = min(self._began + number * gap, held.seen)
        self._going += self._held
        self._held = []
