"""Seeded workloads of six kinds, and what is measured of each. `benchmarks.shedding` runs many of them."""

import dataclasses
import math
import random
import string

from tests.serving.shedding.simulated import Visit, serve_with_workers

# Each has a mean of 1.
SHAPES = {
    "constant": lambda chance: chance.uniform(0.95, 1.05),
    "uniform": lambda chance: chance.uniform(0.2, 1.8),
    "lognormal": lambda chance: chance.lognormvariate(-0.125, 0.5),
    "exponential": lambda chance: chance.expovariate(1),
    "two modes": lambda chance: chance.uniform(0.9, 1.1) * (2.6 if chance.random() < 0.2 else 0.6),
}
# These are only for servers with no queue, and need no mean of 1.
TAILS = SHAPES | {"heavy tail": lambda chance: chance.lognormvariate(0, 1.5)}


def between(chance, low, high):
    return math.exp(chance.uniform(math.log(low), math.log(high)))


@dataclasses.dataclass
class Flow:
    """The requests of one route. `{name}` and `{id}` in its path differ each time."""

    path: str
    timeout: float
    work: float  # the mean, in seconds
    shape: str
    hits: float = 0.0  # the share that a cache answers, in a hundredth of the time and with no worker
    limited: bool = True
    healthy: bool = True
    step: tuple[float, float] = (0, 1)  # before this instant, the work is this many times as long
    longest: float = math.inf

    def visit(self, chance, now):
        hit, path = chance.random() < self.hits, self.path
        work = self.work * SHAPES[self.shape](chance) * (self.step[1] if now < self.step[0] else 1)
        if "{" in path:
            name = "".join(chance.choices(string.ascii_lowercase, k=6))
            path = path.format(name=name, id=chance.randrange(10**6))
        work = min(work / 100 if hit else work, self.longest)
        return Visit(now, work, path, self.timeout, False, self.limited and not hit, self.healthy)

    def open_loop(self, chance, rate, start, stop):
        """`rate` is of the requests that miss the cache."""
        while (start := start + chance.expovariate(rate / (1 - self.hits))) < stop:
            yield self.visit(chance, start)

    def closed_loop(self, chance, callers, think, start, stop):
        """Each caller waits for its answer, and then for `think` seconds on average."""

        def caller(own):
            def then(now):
                if (now := now + own.uniform(0, 2 * think)) < stop:
                    visit = self.visit(own, now)
                    visit.then = then
                    return visit
                return None

            return then(start)

        return filter(None, [caller(random.Random(chance.random())) for _ in range(callers)])


@dataclasses.dataclass
class Workload:
    visits: list[Visit]
    workers: float
    about: str
    cancels: bool = True
    onset: float = 0.0
    deadline: float = 0.0  # the longest, of the routes that use the workers

    def run(self, serve, **options):
        return serve(self.visits, self.workers, cancels=self.cancels, **options)

    def goodput(self, served):
        """The share of the workers' time that went to answers in time, 4 to 10 deadlines after the onset."""
        start, stop = self.onset + 4 * self.deadline, self.onset + 10 * self.deadline
        useful = (min(v.ended, stop) - max(v.began, start) for v in served if v.end == "ok")
        return sum(max(seconds, 0) for seconds in useful) / (self.workers * (stop - start))

    def first_refusal(self, served):
        """In deadlines after the onset."""
        first = min((visit.ended for visit in served if visit.end == "shed"), default=math.inf)
        return (first - self.onset) / self.deadline


def _paths(chance, routes):
    forms = ("/{}", "/api/{}", "/{}/{{id}}", "/{}/{{name}}", "/{}/{{name}}/items")
    return [chance.choice(forms).format(word) for word in ("cart", "user", "item", "shop", "feed")[:routes]]


def _hits(chance):
    return chance.choice([0, chance.uniform(0, 0.5)])


def _overload(chance, deadlines):
    """Routes share a pool. At the onset, either the load steps up or the work gets slower."""
    deadline, load, routes = max(deadlines), between(chance, 1.5, 10), len(deadlines)
    workers, shape = round(between(chance, 2, 32)), chance.choice(list(SHAPES))
    # The pool serves at most 120 requests in a deadline, which keeps the simulation small.
    work = between(chance, min(max(1 / 40, workers / 120), 1 / 4), 1 / 4)
    cause, before = chance.choice(["load", "load", "slowdown", "callers", "cold"]), chance.uniform(0.2, 0.7)
    onset = 0 if cause == "cold" else (1 if cause == "slowdown" else 3) * deadline
    stop, visits, hits = onset + 10 * deadline, [], _hits(chance)
    weights = [chance.uniform(0.3, 1) * timeout for timeout in deadlines]
    for path, timeout, weight in zip(_paths(chance, routes), deadlines, weights, strict=True):
        flow = Flow(path, timeout, work * timeout, shape, hits)
        capacity = workers / flow.work * weight / sum(weights)
        if cause == "slowdown":
            flow.step = (onset, before / load)
            visits += flow.open_loop(chance, load * capacity, 0, stop)
            continue
        visits += flow.open_loop(chance, before * capacity, 0, stop)
        rate = (load - before) * capacity
        if cause == "callers":  # they send at that rate even when each answer takes its whole deadline
            visits += flow.closed_loop(
                chance, math.ceil(rate * 2 * timeout / (1 - hits)), timeout, onset, stop
            )
        else:
            visits += flow.open_loop(chance, rate, onset, stop)
    if chance.random() < 0.5:
        other = Flow("/other/{name}", deadline, deadline * between(chance, 0.002, 0.1), shape, limited=False)
        visits += other.open_loop(chance, 10 / deadline, 0, stop)
    cancels = chance.random() < 0.75
    about = (
        f"{load:.1f}x by {cause}, {workers} workers, {shape} work of {work:.2f} deadlines, {hits:.0%} hits, "
        f"{'reads' if cancels else 'writes'}, deadlines {' '.join(f'{each:.1f}' for each in deadlines)} s"
    )
    return Workload(visits, workers, about, cancels, onset, deadline)


def one_deadline(chance):
    return _overload(chance, [between(chance, 0.3, 30)] * chance.choice([1, 1, 2, 3, 5]))


def mixed_deadlines(chance):
    ratio = between(chance, 2, 20)
    shortest = between(chance, 0.3, 30 / ratio)
    others = [shortest * between(chance, 1, ratio) for _ in range(chance.choice([0, 0, 1, 2]))]
    return _overload(chance, [shortest, shortest * ratio, *others])


def healthy(chance):
    """Queues, bursts and steps in latency, some of which bring answers close to half their deadline."""
    deadline, workers = between(chance, 0.3, 30), chance.choice([math.inf, round(between(chance, 2, 32))])
    routes, visits, stop = chance.randint(1, 4), [], 8 * deadline
    for path in _paths(chance, routes):
        timeout = min(deadline * chance.choice([1, 1, 3]), 30)
        work, step = deadline * between(chance, 0.02, 0.3), (stop / 3, between(chance, 0.05, 2))
        flow = Flow(path, timeout, work, chance.choice(list(SHAPES)), _hits(chance), step=step)
        flow.longest = 0.49 * timeout
        capacity = min(workers / work, 60 / deadline) / routes
        if chance.random() < 0.3:
            callers = math.ceil(capacity * deadline * chance.uniform(0.1, 0.4))
            visits += flow.closed_loop(chance, callers, work / 10, 0, stop)
        else:
            visits += flow.open_loop(chance, capacity * chance.uniform(0.2, 0.9), 0, stop)
        if chance.random() < 0.5:
            at = chance.uniform(0, stop)
            visits += flow.open_loop(chance, capacity * chance.uniform(2, 10), at, at + deadline / 20)
    return Workload(visits, workers, f"{routes} routes, {workers} workers", deadline=deadline)


def _beside_healthy(chance, make_flow):
    workload = healthy(chance)
    path = chance.choice([*_paths(chance, 2), chance.choice(workload.visits or [Visit(0, 0)]).route])
    flow, deadline = make_flow(path, workload.deadline), workload.deadline
    workload.visits += flow.open_loop(chance, between(chance, 5, 150) / deadline, 2 * deadline, 8 * deadline)
    workload.about += f", beside {flow}"
    return workload


def hung_route(chance):
    """The requests that hang have a path of their own, or the same as healthy ones."""
    return _beside_healthy(
        chance, lambda path, deadline: Flow(path, deadline, 99 * deadline, "constant", 0, False, False)
    )


def tiny_deadlines(chance):
    """Some of the flood is just in time, and much of it is not."""

    def flood(path, deadline):
        timeout = max(deadline * between(chance, 0.005, 0.1), 0.002)
        limited = chance.random() < 0.5
        return Flow(path, timeout, timeout * between(chance, 0.5, 5), "lognormal", 0, limited, False)

    return _beside_healthy(chance, flood)


def _latency_with_a_tail(chance, tail):
    """Draws latencies, in deadlines, of which the share `tail` is over 1. Also gives their name."""
    name = chance.choice(list(TAILS))
    shape = TAILS[name]
    if chance.random() < 0.7:
        edge = sorted(shape(chance) for _ in range(400))[int(400 * (1 - tail))]
        return (lambda own: shape(own) / edge), name
    usual, longest = between(chance, 0.002, 0.1), chance.choice([1.4, 3])
    rare = tail * (longest - 0.6) / (longest - 1)
    return (
        lambda own: own.uniform(0.6, longest) if own.random() < rare else usual * shape(own)
    ), f"{name} of {usual:.3f} with a slow mode"


def no_queue(chance):
    """Nothing waits, but 0.5% to 30% of requests take longer than their deadline. The rest are healthy.

    The tail is there from the start, or comes at once or gradually. The load may step up as well.
    """
    deadline, tail, hits = between(chance, 0.3, 30), between(chance, 0.005, 0.3), _hits(chance)
    stop, onset, visits = 30 * deadline, chance.uniform(3, 10) * deadline, []
    latency, name = _latency_with_a_tail(chance, tail)
    change, before = chance.choice(["steady", "step", "ramp"]), between(chance, 0.05, 0.7)
    ramp = {"steady": 0, "step": 1e-9, "ramp": chance.uniform(1, 10) * deadline}[change]

    class Slowing(Flow):
        def visit(self, own, now):
            visit, grown = super().visit(own, now), min(max((now - onset) / ramp, 0), 1) if ramp else 1
            visit.work *= latency(own) * (before + (1 - before) * grown)
            visit.healthy = visit.work < deadline
            return visit

    paths, rate = _paths(chance, chance.randint(1, 3)), between(chance, 3, 60) / deadline
    for path in paths:
        flow = Slowing(path, deadline, deadline, "constant", hits, limited=False)
        if chance.random() < 0.25:
            visits += flow.closed_loop(chance, math.ceil(rate * deadline / 2), deadline / 2, 0, stop)
        else:
            visits += flow.open_loop(chance, rate / len(paths), 0, stop)
        if chance.random() < 0.4:
            at = chance.choice([onset, chance.uniform(0, stop)])
            visits += flow.open_loop(chance, rate * chance.uniform(1, 4), at, at + 3 * deadline)
    cancels = chance.random() < 0.5
    about = (
        f"{tail:.1%} late, {name}, {change}, {len(paths)} routes, {rate * deadline:.0f} a deadline, "
        f"{hits:.0%} hits, {'reads' if cancels else 'writes'}"
    )
    return Workload(visits, math.inf, about, cancels, onset, deadline)


OVERLOADS = (one_deadline, mixed_deadlines)
HARMLESS = (healthy, hung_route, tiny_deadlines, no_queue)


def generate(kind, seed):
    """A harmless kind is drawn again until the bare server answers healthy requests in half their time."""
    for draw in range(1000):
        name = f"{kind.__name__} {seed} {draw}"
        if kind in (*OVERLOADS, no_queue) or all(
            visit.end == "ok" and visit.ended - visit.sent <= visit.timeout / 2
            for visit in kind(random.Random(name)).run(serve_with_workers, shedding=None)
            if visit.healthy
        ):
            return kind(random.Random(name))
    raise AssertionError("no draw was harmless")
