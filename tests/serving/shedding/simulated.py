"""Servers in virtual time, each running out in its own way, behind the real limiter."""

import collections
import dataclasses
import functools
import heapq
import itertools
import math
import random
import types
from concurrent.futures import Future

from hedgerow import Shedding
from hedgerow._serving.shedding.backlogs import LoopQueue
from hedgerow._serving.shedding.limiter import Limiter


@dataclasses.dataclass
class Visit:
    sent: float
    work: float
    route: str
    deadline: float
    repeat: bool
    limited: bool  # it needs one of the server's workers
    end: str | None = None
    ended: float = math.inf


def traffic(rate, start, stop, work, *, route="/", timeout=math.inf, repeats=0, limited=True, seed=0):
    """Poisson arrivals. `work` is seconds, or a function of a random generator and the time."""
    chance, now, visits = random.Random(f"{seed}{route}{start}"), start, []
    while (now := now + chance.expovariate(rate)) < stop:
        seconds = work(chance, now) if callable(work) else work * chance.uniform(0.9, 1.1)
        visits.append(Visit(now, seconds, route, now + timeout, chance.random() < repeats, limited))
    return visits


def burst(count, at, work, route="/"):
    return [Visit(at + i * 1e-5, work, route, math.inf, False, True) for i in range(count)]


def count(visits, end, start=0, stop=math.inf):
    return sum(visit.end == end and start <= visit.sent < stop for visit in visits)


def goodput(visits, start, stop, within=0.5):
    good = (v for v in visits if v.end == "ok" and v.ended - v.sent <= within and start <= v.ended < stop)
    return sum(1 for _ in good) / (stop - start)


def _finish(visit, now, end=None):
    visit.end, visit.ended = end or ("ok" if now < visit.deadline else "late"), now


def serve_with_workers(visits, workers, *, threads=False, settings=None):
    """The workers are a semaphore inside async handlers, or with `threads` the pool in front of them."""
    limiter, order = Limiter(settings or Shedding()), itertools.count()
    events = [(visit.sent, next(order), visit, None) for visit in visits]
    heapq.heapify(events)
    waiting, working = collections.deque(), set()

    def end_at(instant, visit, permit):
        heapq.heappush(events, (instant, next(order), visit, permit))

    while events:
        now, _, visit, permit = heapq.heappop(events)
        if permit is None:
            permit = limiter.admit(now, visit.route, repeat=visit.repeat, pooled=threads)
            if permit is None:
                _finish(visit, now, "shed")
                continue
            if not threads:
                permit.start(now)
                end_at(visit.deadline, visit, permit)
            if visit.limited:
                waiting.append((visit, permit))
            else:
                end_at(now + visit.work, visit, permit)
        elif visit.end is None:
            _finish(visit, now)
            permit.release(now, timed_out=visit.end == "late")
            working.discard(id(visit))
        while waiting and len(working) < workers:
            visit, permit = waiting.popleft()
            if visit.deadline > now:
                if threads and not permit.start(now):
                    _finish(visit, now, "shed")
                    continue
                working.add(id(visit))
                end_at(now + visit.work, visit, permit)
            elif threads:
                _finish(visit, now)  # dropped unseen, as grpcio does
    return visits


def serve_on_loop(visits, *, one_by_one, overhead=0.0002, background=0.0):
    """Work is CPU time. A turn takes up every waiting request, or like grpc.aio one in two turns."""
    now, ready, pending = 0.0, [], collections.deque(sorted(visits, key=lambda visit: visit.sent))
    timers = {}

    def call_later(seconds, call, context):
        timers[call] = now + seconds
        return types.SimpleNamespace(cancel=lambda: timers.pop(call))

    loop = types.SimpleNamespace(
        call_soon=lambda call, context: ready.append(call), call_later=call_later, create_future=Future
    )
    queue = LoopQueue(loop, lambda: now)

    def run(visit, admitted):
        nonlocal now
        now += visit.work if admitted and now < visit.deadline else 0
        _finish(visit, now, None if admitted else "shed")

    def arrive(visit):
        nonlocal now
        now += overhead
        verdict = queue.arrive(visit.repeat)
        if verdict is None:
            run(visit, True)
        else:
            verdict.add_done_callback(lambda _: ready.append(lambda: run(visit, verdict.result())))

    for turn in itertools.count():
        if not (pending or ready or timers):
            return visits
        if not ready:
            now = max(now, min([pending[0].sent if pending else math.inf, *timers.values()]))
        now += 1e-5 + background
        calls, ready[:] = ready[:], []
        while pending and pending[0].sent <= now and not (one_by_one and turn % 2):
            calls.append(functools.partial(arrive, pending.popleft()))
            if one_by_one:
                break
        for call in calls:
            call()
        for call in [call for call, due in timers.items() if due <= now]:
            del timers[call]
            call()
