"""Takes a request through the limits: `hold` on an event loop, then `admit`, `start` and `release`."""

import asyncio
import contextvars
import random
import threading

from hedgerow._base import clock
from hedgerow._policy.settings import Shedding
from hedgerow._serving.shedding.loop import Held, LoopWatch
from hedgerow._serving.shedding.paths import Path, Paths
from hedgerow._serving.shedding.routes import RouteLimit
from hedgerow._serving.shedding.rules import DEFAULT_ALLOWED, SLOW, Refusals
from hedgerow._serving.shedding.waiting import WaitLimit

# From `hold` to `admit`, which a request calls in one task.
_held: contextvars.ContextVar[Held | None] = contextvars.ContextVar("hedgerow.held", default=None)


def _allowed(seen: float, deadline: float) -> float:
    return max(deadline - seen, 1e-6) if deadline < clock.NEVER else DEFAULT_ALLOWED


class Permit:
    """One admitted request's place under a fixed limit."""

    def __init__(self, places: set[int]) -> None:
        self._places = places
        places.add(id(self))

    def start(self, now: float, deadline: float = clock.NEVER) -> bool:
        """Its handler is about to run. False if it is to be refused after all."""
        return True

    def release(self, now: float, *, timed_out: bool = False) -> None:
        self._places.discard(id(self))

    def __del__(self) -> None:
        # grpcio drops a queued handler without calling it when its caller has left. This takes no lock,
        # as the collector may run it in a thread that holds one.
        self._places.discard(id(self))


class _AdaptivePermit(Permit):
    """Decides at `start`, since only then are the wait and a stock gRPC client's deadline known."""

    def __init__(
        self, limiter: "Limiter", route: str | None, repeat: bool, seen: float, came: float, number: int
    ) -> None:
        super().__init__(limiter.places)
        self._limiter, self._route, self._repeat = limiter, route, repeat
        self._seen, self._came, self._number = seen, came, number
        self._running: tuple[Path, RouteLimit] | None = None

    def start(self, now: float, deadline: float = clock.NEVER) -> bool:
        limiter, waited, allowed = self._limiter, now - self._came, _allowed(self._seen, deadline)
        with limiter.lock:
            if self._number:
                limiter.waiting.leave(self._number, now)
            if waited >= allowed:
                limiter.waiting.note_miss(now, waited, waited)
            if now >= deadline:  # it is answered as late, and its handler does not run
                return True
            if self._route is None:
                return limiter.waiting.admits(now, waited, 0, allowed, repeat=self._repeat)
            path, limit = limiter.paths.find(self._route, now, allowed)
            if not limiter.waiting.admits(now, waited, limit.recent.latency, allowed, repeat=self._repeat):
                return False
            if not (path.is_spared(limit) or limit.admits(now, allowed, repeat=self._repeat)):
                return False
            self._places.discard(id(self))
            self._places, self._running = limit.running, (path, limit)
            self._places.add(id(self))
            self._started, self._allowed, self._in_flight = now, allowed, len(self._places)
            return True

    def release(self, now: float, *, timed_out: bool = False) -> None:
        super().release(now)
        running, self._running = self._running, None
        if running is None:
            return
        (path, limit), allowed = running, self._allowed
        latency, took = max(now - self._started, 1e-9), now - self._came
        missed, slow = took >= allowed * (1 - 1e-9), latency > SLOW * allowed
        with self._limiter.lock:
            if missed:
                self._limiter.waiting.note_miss(now, took - latency, took)
            # One that was cut short, by its wait or by its caller, says nothing of how long handlers take.
            if slow or not timed_out:
                limit.record(now, latency, allowed, self._in_flight, missed=timed_out or latency >= allowed)
            if latency > allowed / 4:
                path.slow_at = now
            elif not timed_out:
                path.prompt_at = self._started


class Limiter:
    """Shared by the requests of one server. It does no I/O."""

    def __init__(self, settings: Shedding) -> None:
        self._fixed = settings.max_concurrent
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.places: set[int] = set()  # the permits that no route counts
        self.paths = Paths()
        self.waiting = WaitLimit()
        self._refusals = Refusals()
        self._loops = threading.local()

    def hold(self, *, repeat: bool, deadline: float = clock.NEVER) -> asyncio.Future[bool] | None:
        """On an event loop this comes before `admit`. A future says whether the request may go on to it."""
        if self._fixed is not None:
            return None
        loop = asyncio.get_running_loop()
        watch: LoopWatch | None = getattr(self._loops, "watch", None)
        if watch is None or watch.loop is not loop:
            watch = self._loops.watch = LoopWatch(loop)
        _held.set(held := watch.arrive())
        return held.verdict if held else None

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
        seen = came = now
        if held := _held.get():
            _held.set(None)
            seen, came = held.seen, held.seen - held.unseen_wait
        with self.lock:
            if self._fixed is not None:
                fits = self._refusals.fits(len(self.places) + 1, self._fixed, now, repeat=repeat)
                return Permit(self.places) if fits else None
            waiting, allowed = self.waiting, _allowed(seen, deadline)
            if pooled and not waiting.admits(
                now, waiting.expected_wait(now, allowed), 0, allowed, repeat=repeat
            ):
                return None
            return _AdaptivePermit(self, route, repeat, seen, came, waiting.join(now) if pooled else 0)

    def wait_hint(self) -> float:
        return random.uniform(0.1, 0.3)
