"""Takes a request through the limits: `hold` on an event loop, then `admit`, `start` and `release`."""

import asyncio
import contextvars
import threading

from hedgerow._base import clock
from hedgerow._base.clock import NEVER
from hedgerow._policy.settings import Shedding
from hedgerow._serving.shedding.loop import Held, LoopWatch
from hedgerow._serving.shedding.paths import Path, Paths
from hedgerow._serving.shedding.routes import RouteLimit
from hedgerow._serving.shedding.rules import DEFAULT_ALLOWED, SLOW, Refusals, allowed_time
from hedgerow._serving.shedding.waiting import WaitLimit

# From `hold` to `admit`, which a request calls in one task.
_held: contextvars.ContextVar[Held | None] = contextvars.ContextVar("hedgerow.held", default=None)
# A server counts as refusing for this many seconds after each refusal.
_REFUSING = 2.0


class Permit:
    """One admitted request's place."""

    def __init__(self, limiter: "Limiter", route: str | None, repeat: bool, seen: float, came: float) -> None:
        self._limiter, self._route, self._repeat, self._seen, self._came = limiter, route, repeat, seen, came
        self.stated, self.number = NEVER, 0  # its deadline on admission, and its place in a pool's queue
        self._running: tuple[Path, RouteLimit] | None = None
        limiter.places.add(id(self))

    def start(self, now: float, deadline: float = NEVER) -> bool:
        """Whether its handler may run. Only now are the wait and a gRPC call's deadline known."""
        with self._limiter.lock:
            runs = self._limiter.fixed is not None or self._may_run(now, deadline)
            if self.number:
                self._limiter.waiting.leave(self.number, now, runs=runs)
            if not runs:
                self._limiter.refused_at = now
        return runs

    def _may_run(self, now: float, deadline: float) -> bool:
        limiter, waited, repeat = self._limiter, now - self._came, self._repeat
        # gRPC's own deadline has been running since the call came. One from a header began when it was seen.
        allowed = allowed_time(self._came if deadline < self.stated else self._seen, deadline)
        limiter.latest_allowed = allowed
        if waited >= allowed:
            limiter.waiting.note_miss(now, waited)
        if now >= deadline:  # it is answered as late, or its deadline was soft and now counts as not stated
            deadline, allowed = NEVER, DEFAULT_ALLOWED
        if self._route is None:
            return limiter.waiting.admits(now, waited, 0, allowed, repeat=repeat)
        path, limit = limiter.paths.find(self._route, now, allowed)
        path.allowed.note(now, limiter.latest_allowed)  # what its caller allowed, even if it is late
        if not limiter.waiting.admits(now, waited, limit.recent.latency, allowed, repeat=repeat):
            return False
        if not (path.is_unaffected(limit) or limit.admits(now, allowed, repeat=repeat)):
            return False
        limit.running += 1
        self._running = path, limit
        self._started, self._deadline, self._allowed, self._in_flight = now, deadline, allowed, limit.running
        return True

    def release(self, now: float, *, timed_out: bool = False) -> None:
        self._limiter.places.discard(id(self))
        if self._running is None:
            return
        (path, limit), self._running = self._running, None
        latency, took, allowed = max(now - self._started, 1e-9), now - self._came, self._allowed
        timed_out |= now >= self._deadline
        with self._limiter.lock:
            limit.running -= 1
            # The wait for a loop goes on after the start, at every `await`, so less of it has been seen.
            if took >= allowed and took - latency > took / (2 if self.number else 5):
                self._limiter.waiting.note_miss(now, took)
            # One that was cut short, by its wait or by its caller, says nothing of how long handlers take.
            if not timed_out or latency > SLOW * allowed:
                limit.record(now, latency, allowed, self._in_flight, timed_out=timed_out)
                if latency > allowed / 4:
                    path.slow_at = now
                else:
                    path.prompt_at = self._started

    def __del__(self) -> None:
        # grpcio drops a queued handler without calling it when its caller has left. This takes no lock,
        # as the collector may run it in a thread that holds one.
        self._limiter.places.discard(id(self))


class Limiter:
    """Shared by the requests of one server."""

    def __init__(self, settings: Shedding) -> None:
        self.fixed = settings.max_concurrent
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.places: set[int] = set()
        self.paths, self.waiting, self.latest_allowed = Paths(), WaitLimit(), DEFAULT_ALLOWED
        self._refusals, self._loops = Refusals(), threading.local()
        self.refused_at = -NEVER

    def refusing(self, now: float) -> bool:
        """Whether a request was refused just now, so that work for a caller who has left is worth ending."""
        return now - self.refused_at < _REFUSING

    def hold(self, *, deadline: float = NEVER) -> asyncio.Future[None] | None:
        """On an event loop this comes before `admit`. A future says when the request may go on to it."""
        if self.fixed is not None:
            return None
        loop, watch = asyncio.get_running_loop(), getattr(self._loops, "watch", None)
        if watch is None or watch.loop is not loop:
            watch = self._loops.watch = LoopWatch(loop)
        now = clock.now()
        watch.shedding = self.waiting.sheds(now)
        _held.set(held := watch.arrive(min(deadline - now, self.latest_allowed)))
        return held.turn if held else None

    def admit(
        self, now: float, route: str | None, *, repeat: bool, pooled: bool = False, deadline: float = NEVER
    ) -> Permit | None:
        """`route` is None for a stream, whose length says nothing. `pooled` ones wait for a thread."""
        held = _held.get()
        seen, came = (held.seen, held.came) if held else (now, now)
        _held.set(None)
        with self.lock:
            if self.fixed is not None:
                fits = self._refusals.fits(len(self.places) + 1, self.fixed, now, repeat=repeat)
            else:
                fits = not pooled or self._may_queue(now, route, allowed_time(seen, deadline), repeat)
            if not fits:
                self.refused_at = now
                return None
            permit = Permit(self, route, repeat, seen, came)
            permit.stated, permit.number = deadline, self.waiting.join(now) if pooled else 0
            return permit

    def _may_queue(self, now: float, route: str | None, allowed: float, repeat: bool) -> bool:
        work = 0.0
        if route is not None:  # its own deadline is not known yet, so its method's callers stand for it
            path = self.paths.by_hash(hash(route))
            allowed = min(allowed, path.allowed.get(now) or allowed)
            work = path.limit.recent.latency if path.limit else 0
        wait = self.waiting.expected_wait(now, allowed)
        return self.waiting.admits(now, wait, work, allowed, repeat=repeat)
