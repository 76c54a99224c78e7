"""Decides which requests a server takes on. It does no I/O, and is told the time.

A Python server runs out in one of three places, and each shows differently: in its event loop (`LoopQueue`),
in its thread pool (`PoolQueue`), or inside its handlers (`Lanes`). A request must pass each that it meets.
"""

import asyncio
import random
import re
import threading

from hedgerow._base import clock
from hedgerow._policy.settings import Shedding
from hedgerow._serving.shedding.backlogs import Door, LoopQueue, PoolQueue
from hedgerow._serving.shedding.lanes import Lanes

_DIGIT = re.compile("[0-9]")


def _likely_route(route: str) -> str:
    """Routing is yet to come. A path segment with a digit in it is taken for a parameter."""
    if " " not in route:
        return route
    return "/".join("*" if _DIGIT.search(part) else part for part in route.split("/", 8)[:8])


class Permit:
    """One admitted request's place."""

    __slots__ = ("_limiter", "_places", "_since", "_route", "_ticket", "running")

    def __init__(
        self, limiter: "Limiter", places: set[int], now: float, route: int | None = None, ticket: int = 0
    ) -> None:
        self._limiter = limiter
        self._places = places
        self._since = now
        self._route = route
        self._ticket = ticket
        self.running = False
        places.add(id(self))

    def start(self, now: float, deadline: float = clock.NEVER) -> bool:
        """Its handler is about to run. False if it is to be refused after all."""
        self.running = True
        if self._ticket:
            self._since = now  # the wait for a thread is the pool's to judge
            with self._limiter.lock:
                self.running = self._limiter.pool.start(self._ticket, now)
        return self.running

    def release(self, now: float, *, timed_out: bool = False) -> None:
        self._places.discard(id(self))
        if self._route is not None and self.running:
            with self._limiter.lock:
                self._limiter.lanes.record(self._route, self._since, now, timed_out)

    def __del__(self) -> None:
        # grpcio drops a queued handler without calling it when its caller has left. This takes no lock,
        # as the collector may run it in a thread that holds one.
        self._places.discard(id(self))


class Limiter:
    """Shared by the requests of one server."""

    def __init__(self, settings: Shedding) -> None:
        self._fixed = settings.max_concurrent
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.places: set[int] = set()  # those that are in no lane
        self.lanes = Lanes()
        self._door = Door()
        self.pool = PoolQueue()
        self._loops = threading.local()

    def hold(self, *, repeat: bool, deadline: float = clock.NEVER) -> asyncio.Future[bool] | None:
        """On an event loop this comes before `admit`. A future says whether the request may go on to it."""
        if self._fixed is not None:
            return None
        loop = asyncio.get_running_loop()
        queue: LoopQueue | None = getattr(self._loops, "queue", None)
        if queue is None or queue.loop is not loop:
            queue = self._loops.queue = LoopQueue(loop, lambda: clock.now())
        return queue.arrive(repeat)

    def admit(
        self,
        now: float,
        route: str | None,
        *,
        repeat: bool,
        pooled: bool = False,
        deadline: float = clock.NEVER,
    ) -> Permit | None:
        """`route` is None for a stream, whose length says nothing. `pooled` ones wait for a thread."""
        with self.lock:
            if self._fixed is not None:
                fits = self._door.fits(len(self.places), self._fixed, now, repeat)
                return Permit(self, self.places, now) if fits else None
            key = None if route is None else hash(_likely_route(route))  # a path may be long
            lane = None if key is None else self.lanes.of(key, now)
            if (pooled and not self.pool.has_room(now, repeat)) or (lane and not lane.has_room(now, repeat)):
                return None
            ticket = self.pool.join(now) if pooled else 0
            return Permit(self, lane.places if lane else self.places, now, key, ticket)

    def wait_hint(self) -> float:
        return random.uniform(0.1, 0.3)
