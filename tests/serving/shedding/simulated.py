"""Servers in virtual time, each running out in its own way, behind the real limiter or middleware."""

import asyncio
import collections
import contextlib
import dataclasses
import heapq
import itertools
import math
import random
import selectors
from unittest import mock

from hedgerow import Shedding
from hedgerow._base import clock
from hedgerow._serving.shedding.limiter import Limiter
from hedgerow_http import HedgerowMiddleware

ADAPTIVE = Shedding()


@dataclasses.dataclass(slots=True)
class Visit:
    sent: float
    work: float
    route: str = "/"
    timeout: float = math.inf
    repeat: bool = False
    limited: bool = True  # it needs one of the server's workers
    healthy: bool = True
    then: object = None  # in a closed loop, a function from the time of the answer to the caller's next visit
    end: str | None = None
    began: float = math.inf  # when it got a worker
    ended: float = math.inf

    def finish(self, now, end=None):
        """Gives the caller's next visit, if any."""
        self.end, self.ended = end or ("ok" if now < self.sent + self.timeout else "late"), now
        return self.then and self.then(now)


def traffic(rate, start, stop, work, *, route="/", timeout=math.inf, repeats=0, limited=True, seed=0):
    """Poisson arrivals. `work` and `route` may be functions of a random generator and the time."""
    chance, now, visits = random.Random(f"{seed}{rate}{start}{'' if callable(route) else route}"), start, []
    while (now := now + chance.expovariate(rate)) < stop:
        seconds = work(chance, now) if callable(work) else work * chance.uniform(0.9, 1.1)
        path = route(chance, now) if callable(route) else route
        visits.append(Visit(now, seconds, path, timeout, chance.random() < repeats, limited))
    return visits


def burst(count, at, work, timeout=math.inf):
    return [Visit(at + i * 1e-5, work, timeout=timeout) for i in range(count)]


def count(visits, end, start=0, stop=math.inf):
    return sum(visit.end == end and start <= visit.sent < stop for visit in visits)


def goodput(visits, start, stop):
    return sum(visit.end == "ok" and start <= visit.ended < stop for visit in visits) / (stop - start)


def serve_with_workers(visits, workers, *, threads=False, cancels=True, stated=True, shedding=ADAPTIVE):
    """A fast model. The workers are a semaphore in async handlers, or with `threads` the pool before them.

    Without `cancels`, work that has begun runs to its end. Without `stated`, the deadline is known only once
    the handler starts, as with a stock gRPC client. With no `shedding`, this is the bare server.
    """
    limiter, order, served = Limiter(shedding or Shedding(max_concurrent=10**9)), itertools.count(), []
    events = [(visit.sent, next(order), visit, None) for visit in visits]
    heapq.heapify(events)
    waiting, working = collections.deque(), set()

    def at(instant, visit, permit):
        heapq.heappush(events, (instant, next(order), visit, permit))

    def finish(visit, end=None):
        if following := visit.finish(now, end):
            at(following.sent, following, None)

    def due(visit):
        return visit.sent + visit.timeout

    while events:
        now, _, visit, permit = heapq.heappop(events)
        if permit is None:
            served.append(visit)
            deadline = due(visit) if stated else math.inf
            route = f"GET {visit.route}"
            permit = limiter.admit(now, route, repeat=visit.repeat, pooled=threads, deadline=deadline)
            if permit is None or not (threads or permit.start(now, due(visit))):
                finish(visit, "shed")
                continue
            if cancels and not threads:
                at(due(visit), visit, permit)
            if visit.limited or threads:
                waiting.append((visit, permit))
            else:
                at(now + visit.work, visit, permit)
        elif visit.end is None:
            finish(visit)
            permit.release(now, timed_out=visit.end == "late")
            working.discard(id(visit))
        while waiting and len(working) < workers:
            visit, permit = waiting.popleft()
            if visit.end is not None:
                continue
            if due(visit) <= now:  # a thread pool drops it unseen, as grpcio does
                finish(visit)
                permit.release(now, timed_out=True)
            elif threads and not permit.start(now, due(visit)):
                finish(visit, "shed")
            else:
                visit.began = now
                working.add(id(visit))
                at(now + visit.work, visit, permit)
    return served


class VirtualLoop(asyncio.SelectorEventLoop):
    """Time passes only when the loop would sleep, or when someone adds to `now`."""

    def __init__(self):
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "the simulation hangs"
                loop.now += max(timeout, 1e-7)
                return []

        self.now = 0.0
        super().__init__(Selector())

    def time(self):
        return self.now

    def run(self, main):
        with contextlib.closing(self), mock.patch.object(clock, "now", self.time):
            self.run_until_complete(main)


async def _ask(middleware, visit, method="GET"):
    loop, messages, status = asyncio.get_running_loop(), [{"type": "http.request"}], None

    async def receive():
        return messages.pop() if messages else await loop.create_future()

    async def send(message):
        nonlocal status
        status = message.get("status", status)

    headers = [(b"x-previous-attempts", b"1")] if visit.repeat else []
    if visit.timeout < math.inf:
        headers.append((b"x-request-timeout-ms", b"%d" % round(visit.timeout * 1000)))
    scope = {"type": "http", "method": method, "path": visit.route, "headers": headers, "visit": visit}
    await middleware(scope, receive, send)
    return visit.finish(loop.time(), {200: None, 503: "shed", 504: "late"}[status])


async def _answer(send, status=200):
    await send({"type": "http.response.start", "status": status, "headers": []})
    await send({"type": "http.response.body"})


def serve_through_middleware(visits, workers, *, cancels=True, checks=True):
    """As `serve_with_workers`, but for real. Without `cancels` the requests are writes.

    Without `checks`, a handler does its work even if its deadline passed while it waited for a worker.
    """
    loop, served = VirtualLoop(), []
    pool = asyncio.Semaphore(min(workers, 10**9))

    async def app(scope, receive, send):
        visit = scope["visit"]
        async with pool if visit.limited else contextlib.nullcontext():
            if in_time := not checks or loop.now < visit.sent + visit.timeout:
                visit.began = loop.now if visit.limited else math.inf
                await asyncio.sleep(visit.work)
        await _answer(send, 200 if in_time else 504)

    middleware = HedgerowMiddleware(app, shedding=Shedding())

    async def caller(visit):
        served.append(visit)
        while visit := await _ask(middleware, visit, "GET" if cancels else "POST"):
            await asyncio.sleep(visit.sent - loop.now)
            served.append(visit)

    async def main():
        async with asyncio.TaskGroup() as tasks:
            for visit in sorted(visits, key=lambda visit: visit.sent):
                await asyncio.sleep(visit.sent - loop.now)
                tasks.create_task(caller(visit))

    loop.run(main())
    return served


def serve_on_loop(visits, *, like_grpc, overhead=0.0001, background=0.0, awaits=0):
    """Work is CPU time, and so is the overhead of a request, half of which comes before the limiter.

    Under ASGI, a turn takes in every waiting request, whose time starts then. grpc.aio takes in one in two
    turns, drops those that have expired, and tells the true deadline when the handler starts.
    """
    loop, pending = VirtualLoop(), collections.deque(sorted(visits, key=lambda visit: visit.sent))
    limiter = Limiter(ADAPTIVE)

    async def serve(visit):
        loop.now += overhead / 2
        deadline = (visit.sent if like_grpc else loop.now) + visit.timeout
        stated = math.inf if like_grpc else deadline
        if turn := limiter.hold(deadline=stated):
            await turn
        permit = limiter.admit(loop.now, f"GET {visit.route}", repeat=visit.repeat, deadline=stated)
        for _ in range(2 * like_grpc):  # the message is read
            await asyncio.sleep(0)
        runs = permit.start(loop.now, deadline)
        for _ in range(awaits * runs):  # before the handler's work
            await asyncio.sleep(0)
        loop.now += overhead / 2 + (visit.work if runs and loop.now < deadline else 0)
        permit.release(loop.now, timed_out=loop.now >= deadline)
        visit.finish(loop.now, None if runs else "shed")

    async def other_work():
        while background and pending:
            loop.now += background
            await asyncio.sleep(0)

    async def main():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(other_work())
            while pending:
                await asyncio.sleep(pending[0].sent - loop.now)
                while pending and pending[0].sent <= loop.now:
                    visit = pending.popleft()
                    if like_grpc and visit.sent + visit.timeout <= loop.now:
                        visit.finish(loop.now)
                        continue
                    tasks.create_task(serve(visit))
                    if like_grpc:
                        await asyncio.sleep(0)
                        break

    loop.run(main())
    return visits
