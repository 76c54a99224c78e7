"""The engine with no driver: many calls side by side, on a virtual clock."""

import dataclasses
import heapq
import itertools
import types

from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import TIMEOUT
from hedgerow._calling.engine import Engine, Finish, Send
from hedgerow._calling.route import Operation, Route
from hedgerow._policy.patterns import Match
from hedgerow._targets.discovery import Replicas


def route_of(policy, safety="read", replicas=1, *, protocol="function", target="t"):
    if isinstance(replicas, int):
        replicas = Replicas([f"r{number}" for number in range(replicas)])
    return Route(Operation("m", target, protocol, safety, replicas), Match("*", policy), target)


def engine_of(
    route,
    deadline=NEVER,
    inherited=0,
    *,
    wake=lambda: None,
    tenant=None,
    loop=None,
    allowance=NEVER,
    in_handler=False,
):
    caller = types.SimpleNamespace(
        waiter=types.SimpleNamespace(wake=wake),
        tenant=lambda: tenant,
        loop=lambda: loop,
        limits=types.SimpleNamespace(wait_allowance=allowance, delays_a_request=in_handler),
        rate_limit=lambda: route.policy.rate_limit,
    )
    return Engine(route, deadline, inherited, caller)


@dataclasses.dataclass(eq=False)
class Run:
    """One call."""

    started: float
    tenant: object
    engine: Engine = None
    finished: float | None = None
    wakes: int = 0
    timer: float = NEVER
    ends: dict = dataclasses.field(default_factory=dict)  # attempt to the instant when it was reported

    @property
    def ok(self):
        return self.engine.reason == "ok"

    @property
    def starts(self):
        return [attempt.started for attempt in self.engine.attempts]

    @property
    def seconds(self):
        return self.finished - self.started


class World:
    """`serve(run, attempt)` gives the seconds that an attempt takes, and its outcome."""

    def __init__(self, serve, lateness=0.0):
        self.now = 0.0
        self.runs = []
        self._serve = serve
        self._lateness = lateness  # of every timer
        self._events, self._order = [], itertools.count()

    def at(self, instant, action, *args):
        heapq.heappush(self._events, (max(instant, self.now), next(self._order), action, args))

    def call(self, route, at=0.0, timeout=NEVER, *, then=None, cancel_after=None, replayable=True, **options):
        """`then()` runs when the call has finished."""
        run = Run(at, options.get("tenant"))
        run.then = then
        run.engine = engine_of(
            route, at + timeout, wake=lambda: self.at(self.now, self._step, run), **options
        )
        if not replayable:
            run.engine.replayable, run.engine.unhedged = False, "body"
        self.runs.append(run)
        self.at(at, self._step, run)
        if cancel_after is not None:
            self.at(at + cancel_after, self._cancel, run)
        return run

    def play(self):
        while self._events:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        assert all(run.finished is not None for run in self.runs), "a call hangs"
        return self

    @property
    def success(self):
        return sum(run.ok for run in self.runs) / len(self.runs)

    @property
    def load(self):
        return sum(len(run.engine.attempts) for run in self.runs) / len(self.runs)

    def _step(self, run):
        engine = run.engine
        run.wakes += 1
        while isinstance(step := engine.advance(self.now), Send):
            attempt = step.attempt
            seconds, outcome = self._serve(run, attempt)
            end = (
                (self.now + seconds, outcome)
                if self.now + seconds < attempt.expires
                else (attempt.expires, TIMEOUT)
            )
            self.at(end[0], self._report, run, attempt, end[1])
        if not isinstance(step, Finish):
            run.timer = step.until
            if step.until < NEVER:
                self.at(step.until + self._lateness, self._ring, run, step.until)
        elif run.finished is None:
            run.finished = self.now
            if run.then:
                run.then()

    def _ring(self, run, instant):
        if run.timer == instant and run.finished is None:
            run.timer = NEVER
            self._step(run)

    def _report(self, run, attempt, outcome):
        if attempt.outcome is None:
            run.ends[attempt] = self.now
            run.engine.report(attempt, outcome, self.now)
            self._step(run)

    def _cancel(self, run):
        run.engine.cancel(self.now)
        self._step(run)
