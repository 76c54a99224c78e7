"""The engine, driven through random outcomes, timings and cancellations on a virtual clock."""

import dataclasses
import itertools
import random
from typing import get_args
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hedgerow import Breaker, Budget, Hedge, Policy, RateLimit, Retry, testing
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import CANCELLED, LOCAL, OK, Outcome, StopReason
from hedgerow._calling.engine import Finish
from hedgerow._policy import backoff
from hedgerow._targets.latency import Latency
from tests.support.engines import World, route_of

DOWN = Outcome("status", 503)
SLACK = 1e-9


def maybe(strategy):
    return st.none() | strategy


seconds = st.sampled_from([0.001, 0.01, 0.05, 0.1, 0.3, 1.0, 5.0])
retries = [
    Retry(),
    Retry(attempts=5, jitter="grpc"),
    Retry(attempts=4, max_wait=0.2),
    Retry(attempts=None, max_wait=3),
]
policies = st.builds(
    Policy,
    attempt_timeout=maybe(seconds | st.just("auto")),
    retry=st.sampled_from([None, *retries]),
    hedge=maybe(st.builds(Hedge, delay=st.just(0) | seconds, attempts=st.integers(2, 4))),
    budget=maybe(
        st.builds(
            Budget, ratio=st.sampled_from([None, 0, 0.5]), reserve=st.integers(0, 8), window=st.just(999)
        )
    ),
    breaker=maybe(st.builds(Breaker, consecutive=st.integers(1, 3), cooldown=seconds)),
    rate_limit=st.sampled_from([None, None, RateLimit(), RateLimit(rate=5)]),
)
failures = st.builds(
    Outcome,
    st.just("status"),
    st.sampled_from(
        [503, "UNAVAILABLE", 429, 429, 500, 504, 404, 409, "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED"]
    ),
    wait=maybe(seconds),
    stop=st.sampled_from([False] * 7 + [True]),
    unprocessed=st.sampled_from([False] * 3 + [True]),
)
outcomes = failures | st.sampled_from([OK, DOWN, LOCAL, Outcome("lost"), Outcome("lost", unsent=True)])


@dataclasses.dataclass
class Script:
    answers: list  # (latency, outcome) for each attempt, over and over
    at: float = 0
    timeout: float = NEVER
    cancel_after: float | None = None
    inherited: int = 0
    replayable: bool = True
    tenant: int = 0
    allowance: float = NEVER


scripts = st.builds(
    Script,
    st.lists(st.tuples(seconds, outcomes), min_size=1, max_size=5),
    at=st.just(0) | seconds,
    timeout=st.just(NEVER) | seconds,
    cancel_after=maybe(seconds),
    inherited=st.sampled_from([0, 0, 0, 2]),
    replayable=st.sampled_from([True, True, True, False]),
    tenant=st.integers(0, 1),
    allowance=st.sampled_from([NEVER, NEVER, 0.5, 30]),
)


def play(route, calls, lateness=0):
    answers = {}
    world = World(lambda run, attempt: next(answers[run]), lateness)
    for script in calls:
        options = {name: value for name, value in vars(script).items() if name != "answers"}
        answers[world.call(route, **options)] = itertools.cycle(script.answers)
    with mock.patch("hedgerow._base.chance.draw", random.Random(0).random):
        return world.play().runs


def check_call(route, script, run, lateness):
    engine, attempts, policy = run.engine, run.engine.attempts, route.policy
    for attempt in attempts:
        earlier = attempts[: attempt.number - 1]
        ended = [other for other in earlier if run.ends.get(other, NEVER) < attempt.started]
        # Time only shrinks.
        assert attempt.started < engine.deadline and attempt.expires <= engine.deadline
        assert attempt.expires <= attempt.started + route.attempt_timeout
        # A write runs once, and a request is sent whole or not at all.
        assert attempt.kind != "hedge" or route.safety == "read"
        for outcome in (other.outcome for other in earlier):
            refused = outcome.unsent or outcome.unprocessed or (policy.rate_limit and outcome.rate_limited)
            assert route.safety != "write" or refused
            assert not route.idempotent_by_method or refused or not outcome.out_of_time
            assert script.replayable or outcome.unsent
        # "Wait" and "stop" are obeyed. Only another replica may be asked during a 503's wait.
        for other in ended:
            assert not other.outcome.stop
            if other.replica is attempt.replica or not other.outcome.server_fault:
                assert attempt.started >= run.ends[other] + (other.outcome.wait or 0) - SLACK
    # Retries add. Only a turn in line, or a move after a connect error, may be free.
    free = sum(attempt.outcome.rate_limited for attempt in attempts) * (not script.inherited)
    moves = min(sum(attempt.outcome.unsent for attempt in attempts), len(route.replicas()) - 1)
    assert len(attempts) - free - moves <= (1 if script.inherited else route.attempts)
    # Waits fit their allowance.
    if route.hedge is None and not (policy.retry and policy.retry.max_wait):
        working = sum(attempt.ended_at - attempt.started for attempt in attempts)
        assert run.seconds - working <= script.allowance + lateness + SLACK
    assert not attempts or attempts[0].previous == script.inherited
    # Every exit cleans up: each attempt has ended or is named to be cancelled, and no timer is left.
    assert set(engine.running) == set(attempts) - set(run.ends)
    assert all(attempt.outcome is CANCELLED for attempt in engine.running)
    assert engine.advance(run.finished + 99) == Finish(engine.reason, engine.last)
    assert run.finished <= engine.deadline + lateness + SLACK
    # Nothing is silent.
    assert engine.reason in get_args(StopReason)
    assert (engine.reason == "ok") == any(attempt.outcome is OK for attempt in attempts)
    assert engine.last is not None or engine.reason == "cancelled" or not attempts
    if engine.last and engine.last.outcome is not OK:
        assert all(engine.last.number < each.number for each in engine.running)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    policies,
    st.sampled_from(["read", "read", "idempotent", "keyed", "write"]),
    st.integers(1, 3),
    st.lists(scripts, min_size=1, max_size=8),
    st.sampled_from([0, 0.02]),
)
def test_the_promises(policy, safety, replicas, calls, lateness):
    testing.reset()
    route = route_of(policy, safety, replicas, protocol="http")
    runs = play(route, calls, lateness)
    for script, run in zip(calls, runs, strict=True):
        check_call(route, script, run, lateness)
    if policy.budget and policy.budget.ratio is not None:
        repeats = sum(not each.outcome.unsent for run in runs for each in run.engine.attempts[:-1])
        assert repeats <= policy.budget.ratio * sum(run.ok for run in runs) + policy.budget.reserve
    # No place is kept in a line or at a replica, and a probe that was cancelled keeps no breaker shut.
    assert not any(line.tickets for line in route.target.lines.open.values())
    assert route.target.lines.in_flight == 0
    for replica in route.replicas():
        assert replica.in_flight == 0
        assert all(each.state != "half_open" or each.allows(999) for each in replica.circuits.values())


def test_when_two_attempts_end_together_the_first_report_wins():
    (run,) = play(route_of(Policy(hedge=Hedge(delay=0.25))), [Script([(0.5, OK), (0.25, OK)])])
    assert (run.engine.last.number, [attempt.number for attempt in run.engine.running]) == (1, [2])


def test_the_breaker_opens_on_a_ratio_within_its_window():
    route = route_of(Policy(retry=None, breaker=Breaker()))
    circuit = route.replicas()[0].circuit(Breaker())
    for start, calls in ((0, 19), (11, 19), (11, 2)):
        assert circuit.state == "closed"
        play(route, [Script([(0.001, OK if number % 2 else DOWN)], start) for number in range(calls)])
    assert circuit.state == "open"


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
