"""The engine, driven through random outcomes, timings and cancellations on a virtual clock."""

import dataclasses
import itertools
import random
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hedgerow import Breaker, Budget, Hedge, Policy, Retry, testing
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import CANCELLED, LOCAL, OK, TIMEOUT, Outcome, StopReason
from hedgerow._calling.engine import Engine
from hedgerow._policy import backoff
from hedgerow._targets.latency import Latency
from tests.support.engines import engine_of, route_of

DOWN = Outcome("status", 503)
SLACK = 1e-9


def maybe(strategy):
    return st.none() | strategy


seconds = st.sampled_from([0.001, 0.01, 0.05, 0.1, 0.3, 1.0, 5.0])
policies = st.builds(
    Policy,
    attempt_timeout=maybe(seconds),
    retry=st.sampled_from([None, Retry(), Retry(attempts=5, jitter="grpc"), Retry(attempts=4, max_wait=0.2)]),
    hedge=maybe(st.builds(Hedge, delay=st.just(0) | seconds, attempts=st.integers(2, 4))),
    budget=maybe(
        st.builds(Budget, ratio=st.sampled_from([0, 0.5]), reserve=st.integers(0, 8), window=st.just(3))
    ),
    breaker=maybe(st.builds(Breaker, consecutive=st.integers(1, 3), cooldown=seconds)),
)
failures = st.builds(
    Outcome,
    st.just("status"),
    st.sampled_from(
        [503, "UNAVAILABLE", 503, 429, 500, 504, 404, 409, "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED"]
    ),
    wait=maybe(seconds),
    stop=st.sampled_from([False] * 5 + [True]),
    unprocessed=st.sampled_from([False] * 3 + [True]),
)
outcomes = failures | st.sampled_from([OK, DOWN, LOCAL, Outcome("lost"), Outcome("lost", unsent=True)])


@dataclasses.dataclass
class Script:
    answers: list  # (latency, outcome) for each attempt, over and over
    timeout: float | None = None
    cancel_after: float | None = None
    inherited: int = 0
    replayable: bool = True
    lateness: float = 0  # of every timer


scripts = st.builds(
    Script,
    st.lists(st.tuples(seconds, outcomes), min_size=1, max_size=5),
    timeout=maybe(seconds),
    cancel_after=maybe(seconds),
    inherited=st.sampled_from([0, 0, 0, 2]),
    replayable=st.sampled_from([True, True, True, False]),
    lateness=st.sampled_from([0, 0.02]),
)


@dataclasses.dataclass
class Run:
    engine: Engine
    ends: dict  # attempt to the instant when it was reported
    decided: dict  # repeat to the instant when it was paid for
    finished: float


def drive(route, script, now=0.0):
    engine = engine_of(route, now + (script.timeout or NEVER), script.inherited)
    engine.replayable = script.replayable
    engine.unhedged = engine.unhedged if script.replayable else "body"
    cancel_at, answers = now + (script.cancel_after or NEVER), itertools.cycle(script.answers)
    due, ends, decided, reported_at = {}, {}, {}, now
    while engine.reason is None:
        if attempt := engine.advance(now):
            latency, outcome = next(answers)
            due[attempt] = min((now + latency, outcome), (attempt.expires, TIMEOUT), key=lambda end: end[0])
            if attempt.kind != "first":
                decided[attempt] = now if attempt.kind == "hedge" else reported_at
        elif engine.reason is None:
            first = min(due, key=lambda attempt: due[attempt][0], default=None)
            now = min(engine.wake_at + script.lateness, cancel_at, due[first][0] if first else NEVER)
            assert now < NEVER, "the call hangs"
            if now == cancel_at:
                engine.cancel(now)
            elif first and now == due[first][0]:
                ends[first] = reported_at = now
                engine.report(first, due.pop(first)[1], now)
    return Run(engine, ends, decided, now)


def check_call(route, script, run):
    engine, attempts = run.engine, run.engine.attempts
    for attempt in attempts:
        earlier = attempts[: attempt.number - 1]
        ended = [other for other in earlier if run.ends.get(other, NEVER) < attempt.started]
        # 1. Time only shrinks.
        assert attempt.started < engine.deadline and attempt.expires <= engine.deadline
        assert attempt.expires <= attempt.started + (route.policy.attempt_timeout or NEVER)
        # 2. A write runs once, and a request is sent whole or not at all.
        assert attempt.kind != "hedge" or route.safety == "read"
        for other in earlier:
            outcome = other.outcome
            assert route.safety != "write" or outcome.unsent or outcome.unprocessed or outcome.status == 429
            assert script.replayable or outcome.unsent
        # 4. "Wait" and "stop" are obeyed.
        for other in ended:
            assert not other.outcome.stop
            assert attempt.started >= run.ends[other] + (other.outcome.wait or 0) - SLACK
    # 3. Retries add.
    limits = [part.attempts for part in (route.policy.retry, route.policy.hedge) if part]
    assert len(attempts) <= (1 if script.inherited else max(limits, default=1))
    assert not attempts or attempts[0].previous == script.inherited
    # 5. Every exit cleans up: each attempt has ended or is named to be cancelled, and no timer is left.
    assert set(engine.running) == set(attempts) - set(run.ends)
    assert all(attempt.outcome is CANCELLED for attempt in engine.running)
    assert engine.wake_at == NEVER and engine.advance(run.finished + 99) is None
    assert run.finished <= engine.deadline + script.lateness + SLACK
    # 6. Nothing is silent.
    assert engine.reason in get_args(StopReason)
    assert (engine.reason == "ok") == any(attempt.outcome is OK for attempt in attempts)
    assert not (engine.running and engine.last and engine.last.outcome.server_fault)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(
    policies,
    st.sampled_from(["read", "read", "idempotent", "keyed", "write"]),
    st.integers(1, 3),
    st.lists(scripts, min_size=1, max_size=8),
)
def test_the_six_promises(policy, safety, replicas, calls):
    testing.reset()
    route = route_of(policy, safety, replicas)
    now, successes, repeats = 0.0, [], []
    for script in calls:
        run = drive(route, script, now)
        check_call(route, script, run)
        now = run.finished
        for attempt, paid_at in run.decided.items():
            repeats.append(paid_at)
            if budget := policy.budget:
                spent, earned = (
                    sum(at > paid_at - budget.window for at in ats) for ats in (repeats, successes)
                )
                allowance = budget.ratio * earned + budget.reserve
                assert spent <= (allowance / 2 if attempt.kind == "hedge" else allowance)
        successes += [now] * (run.engine.reason == "ok")
    # A probe that was cancelled does not keep its breaker shut.
    assert all(
        circuit.state != "half_open" or circuit.allows(now)
        for replica in route.replicas()
        for circuit in replica.circuits.values()
    )


def test_when_two_attempts_end_together_the_first_report_wins():
    run = drive(route_of(Policy(hedge=Hedge(delay=0.25))), Script([(0.5, OK), (0.25, OK)]))
    assert (run.engine.last.number, [attempt.number for attempt in run.engine.running]) == (1, [2])


@pytest.mark.parametrize(
    ("error_rate", "failed", "load"), [(0.1, 0.01, 1.1), (0.3, 0.25, 1.075), (1, 1, 1.0)]
)
def test_the_price_of_the_default_budget(error_rate, failed, load):
    route, chance = route_of(Policy(retry=Retry(initial_backoff=0))), random.Random(1)
    engines = []
    for number in range(20_000):
        answers = [(0.0001, DOWN if chance.random() < error_rate else OK) for _ in range(3)]
        engines.append(drive(route, Script(answers), number / 1000).engine)
    assert sum(engine.reason != "ok" for engine in engines) / len(engines) == pytest.approx(failed, abs=0.01)
    assert sum(len(engine.attempts) for engine in engines) / len(engines) == pytest.approx(load, abs=0.01)


def test_the_breaker_opens_on_a_ratio_within_its_window():
    route = route_of(Policy(retry=None, breaker=Breaker()))
    for start, calls in ((0, 19), (11, 19), (11, 2)):
        assert route.replicas()[0].circuit(Breaker()).state == "closed"
        for number in range(calls):
            drive(route, Script([(0.001, OK if number % 2 else DOWN)]), start)
    assert route.replicas()[0].circuit(Breaker()).state == "open"


@pytest.mark.parametrize(("jitter", "least", "most"), [("full", 0, 2), ("equal", 1, 2), ("grpc", 1.6, 2.4)])
def test_backoff_reaches_its_cap_without_overflow(jitter, least, most):
    waits = [backoff.backoff(Retry(jitter=jitter, multiplier=2), 2000, chance) for chance in (0, 1)]
    assert waits == pytest.approx([least, most])


def test_cancelled_slow_attempts_keep_the_learned_delay_from_shrinking():
    latency, chance = Latency(95), random.Random(2)
    for _ in range(20_000):
        seconds = chance.uniform(0.01, 1)
        if latency.seconds is not None and seconds > latency.seconds:
            latency.unanswered(min(seconds, latency.seconds + 0.1))
        else:
            latency.answered(seconds)
    assert latency.seconds == pytest.approx(0.95, abs=0.03)
