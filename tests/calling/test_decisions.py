"""The engine's rules, one at a time: scripted answers, a virtual clock, and no jitter."""

import itertools

import pytest

from hedgerow import Breaker, Budget, Hedge, Policy, RateLimit, Retry
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import CANCELLED, LOCAL, OK, Outcome
from hedgerow._calling.engine import Finish, Send, Wait
from hedgerow.adapter import Replicas
from tests.support.engines import World, engine_of, route_of

DOWN = Outcome("status", 503)
NO_CONNECTION = Outcome("lost", unsent=True)
HANG = (NEVER, OK)
NO_BUDGET = Budget(reserve=0)


@pytest.fixture(autouse=True)
def no_jitter(first_replica_first):
    pass


def status(number, wait=None, **more):
    return Outcome("status", number, wait, **more)


def scripted(*answers):
    """Each call gets these in turn, and then the last again. One takes 10 ms unless it says otherwise."""

    def serve(run, attempt):
        answer = answers[min(attempt.number, len(answers)) - 1]
        return answer if isinstance(answer, tuple) else (0.01, answer)

    return World(serve)


def one_call(policy, *answers, timeout=NEVER, safety="read", replicas=1, **options):
    world = scripted(*answers)
    route = route_of(policy, safety, replicas, protocol="http") if isinstance(policy, Policy) else policy
    world.call(route, 0, timeout, **options)
    return world.play().runs[0]


def ending(run):
    return run.engine.reason, len(run.engine.attempts)


def test_a_call_goes_through_its_states():
    engine = engine_of(route_of(Policy()), 10)
    first = engine.advance(0).attempt
    assert (engine.state, engine.advance(0)) == ("running", Wait(NEVER, skippable=False))
    engine.report(first, status(503, 1), 1)
    assert (engine.state, engine.advance(1)) == ("backing_off", Wait(2, skippable=True))
    engine.report(engine.advance(2).attempt, status(429, 1), 3)
    assert (engine.state, engine.advance(3)) == ("in_line", Wait(4, skippable=True))
    engine.report(third := engine.advance(4).attempt, OK, 5)
    assert (engine.state, engine.advance(5)) == ("finished", Finish("ok", third))
    assert engine.waits.in_line == {"rate_limit": 1}
    assert [(each.kind, each.previous) for each in engine.attempts] == [
        ("first", 0),
        ("retry", 1),
        ("retry", 2),
    ]


@pytest.mark.parametrize(
    ("answer", "options", "expected"),
    [
        (DOWN, {}, ("attempts", 3)),
        (status(429, 1), {}, ("attempts", 3)),
        (status(404), {}, ("not_retryable", 1)),
        (LOCAL, {}, ("not_retryable", 1)),
        (CANCELLED, {}, ("cancelled", 1)),
        (status(503, stop=True), {}, ("server_stop", 1)),
        (HANG, {"timeout": 1}, ("deadline", 1)),
        (OK, {"timeout": 0}, ("deadline", 0)),
        (DOWN, {"safety": "write"}, ("unsafe", 1)),
        (status(429, 1), {"safety": "write"}, ("unsafe", 1)),
        (status(503, unprocessed=True), {"safety": "write"}, ("attempts", 3)),
        (status(504), {"safety": "idempotent"}, ("unsafe", 1)),
        (DOWN, {"replayable": False}, ("committed", 1)),
        (NO_CONNECTION, {"replayable": False}, ("attempts", 3)),
        (DOWN, {"inherited": 1}, ("upstream_retry", 1)),
    ],
)
def test_why_a_call_ends(answer, options, expected):
    assert ending(one_call(Policy(), answer, **options)) == expected


# Waits


@pytest.mark.parametrize("refusal", [503, 429])
@pytest.mark.parametrize(
    ("hint", "max_wait", "options", "attempts", "declined"),
    [
        (45, None, {"timeout": 3600}, 3, False),
        (45, None, {"timeout": 40}, 1, False),
        (45, 40, {"timeout": 3600}, 1, True),
        (45, 50, {"timeout": 3600}, 3, False),
        (20, None, {"allowance": 5}, 1, True),
        (3, None, {"allowance": 5}, 2, True),
        (2, None, {"allowance": 5}, 3, False),
        (20, 60, {"allowance": 5}, 3, False),
    ],
)
def test_a_hint_is_waited_out_only_if_it_fits(refusal, hint, max_wait, options, attempts, declined):
    run = one_call(Policy(retry=Retry(max_wait=max_wait)), status(refusal, hint), **options)
    assert ending(run) == ("attempts" if attempts == 3 else "deadline", attempts)
    assert run.seconds == pytest.approx(0.01 * attempts + hint * (attempts - 1))
    assert run.engine.waits.declined == declined and run.engine.last is run.engine.attempts[-1]


@pytest.mark.parametrize(
    ("timeout", "starts"), [(60, [0, 1.01, 3.02]), (0.61, [0, 0.21, 0.21 + 0.01 + 0.13])]
)
def test_with_no_hint_a_rate_limit_is_given_a_second_or_a_third_of_the_time(timeout, starts):
    run = one_call(Policy(), status(429), timeout=timeout)
    assert run.starts[:2] == pytest.approx(starts[:2])
    assert timeout < 1 or run.starts == pytest.approx(starts)


@pytest.mark.parametrize("hint", [0, 1e-9, 1e9])
def test_an_odd_hint_causes_no_spin_and_no_hang(hint):
    run = one_call(Policy(retry=Retry(attempts=None)), status(429, hint), allowance=30)
    assert len(run.starts) < 400 and run.seconds < 30 + 0.011 * len(run.starts)


def test_a_wait_in_line_ends_with_the_allowance():
    world, route = scripted(status(429, 1)), route_of(Policy(retry=Retry(attempts=None)))
    runs = [world.call(route, allowance=5) for _ in range(20)]
    world.play()
    assert all(run.engine.waits.declined and 4 <= run.seconds < 5.1 for run in runs) and world.load < 1.4


# Repeats can only improve the answer

HEDGED = Policy(hedge=Hedge(delay=0.1))


@pytest.mark.parametrize("failure", [status(404), status(401), DOWN, LOCAL])
def test_a_hedge_that_fails_leaves_the_first_attempt_running(failure):
    run = one_call(HEDGED, (1, OK), failure)
    assert run.ok and run.engine.last.number == 1 and run.starts == [0, 0.1]


@pytest.mark.parametrize(("first", "answer"), [(status(404), 1), (status(500), 2), (DOWN, 2)])
def test_only_a_final_answer_of_the_first_attempt_ends_a_hedge(first, answer):
    assert one_call(HEDGED, (0.5, first), (1, OK)).engine.last.number == answer


@pytest.mark.parametrize(
    ("answers", "answer"),
    [
        ([DOWN, status(401)], 1),
        ([DOWN, status(502), status(403)], 1),
        ([DOWN, status(400)], 2),
        ([NO_CONNECTION, status(401)], 2),
        ([DOWN, status(403, 0.1), OK], 3),
    ],
)
def test_a_repeat_that_is_not_authorized_gives_the_first_result(answers, answer):
    assert one_call(Policy(), *answers).engine.last.number == answer


def test_a_repeated_delete_that_finds_nothing_gives_the_failure_before_it():
    run = one_call(Policy(), DOWN, status(404), safety="idempotent")
    assert (run.engine.reason, run.engine.last.number) == ("unsafe", 1)


# Moves


@pytest.mark.parametrize(("retry", "inherited"), [(None, 0), (Retry(), 2)])
def test_a_connect_error_moves_a_call_to_each_replica_for_free(retry, inherited):
    policy = Policy(retry=retry, budget=NO_BUDGET)
    run = one_call(policy, NO_CONNECTION, replicas=5, safety="write", inherited=inherited)
    assert run.starts == pytest.approx([0, 0.01, 0.02, 0.03, 0.04])
    assert len({each.replica for each in run.engine.attempts}) == 5
    assert {each.previous for each in run.engine.attempts} == {inherited}


def test_moves_spend_no_attempt():
    assert ending(one_call(Policy(), NO_CONNECTION, NO_CONNECTION, DOWN, replicas=3)) == ("attempts", 5)


def test_a_shed_request_or_a_full_pool_is_not_moved():
    route = route_of(Policy(retry=None), replicas=2)
    assert len(one_call(route, status(503, unprocessed=True)).starts) == 1
    engine = engine_of(route)
    attempt = engine.advance(0).attempt
    attempt.waiting_since = None
    engine.report(attempt, Outcome("timeout", unsent=True), 1)
    assert engine.reason == "not_retryable"


# The budget


@pytest.mark.parametrize(("budget", "served"), [(Budget(), 90), (Budget(ratio=0.14), 70)])
def test_in_a_burst_attempts_in_flight_lend_to_an_adaptive_budget(budget, served):
    world = World(lambda run, attempt: (0.001, DOWN) if attempt.number == 1 and run in unlucky else (1, OK))
    route = route_of(Policy(budget=budget))
    unlucky = [world.call(route) for _ in range(90)][:30]
    assert sum(run.ok for run in world.play().runs) == served


def test_a_burst_that_all_fails_gets_no_credit():
    world, route = scripted(DOWN), route_of(Policy(retry=Retry(jitter="equal")))
    for _ in range(100):
        world.call(route)
    assert world.play().load <= 1.2


@pytest.mark.parametrize("budget", [Budget(window=999), Budget(ratio=0, window=999)])
def test_hedges_stop_at_half_the_budget(budget):
    world, route = scripted((1, OK)), route_of(Policy(hedge=Hedge(delay=0.1), budget=budget))
    runs = [world.call(route) for _ in range(8)]
    world.play()
    assert [run.engine.unhedged for run in runs] == [None] * 5 + ["budget"] * 3


def test_paced_calls_are_not_hedged():
    run = one_call(Policy(hedge=Hedge(delay=0.1), rate_limit=RateLimit(rate=1000)), (1, OK))
    assert (len(run.starts), run.engine.unhedged) == (1, "rate_limit")


def test_a_hedge_that_a_breaker_blocks_is_refunded():
    policy = Policy(retry=None, hedge=Hedge(delay=1), breaker=Breaker(consecutive=1), budget=Budget(ratio=0))
    world, route = World(lambda run, attempt: (2, OK) if run is slow else (0.01, DOWN)), route_of(policy)
    slow, _ = world.call(route), world.call(route)
    world.play()
    assert slow.engine.unhedged == "breaker" and route.budget.left(world.now) == 10


def test_only_the_call_that_opens_a_line_pays():
    world, route = scripted(status(429, 1), OK), route_of(Policy(budget=Budget(reserve=1, window=999)))
    for at in (0, 0, 0, 20):
        world.call(route, at)
    assert world.play().success == 1
    assert ending(one_call(Policy(budget=NO_BUDGET), status(429, 1), tenant="new")) == ("budget", 1)


def test_under_a_stated_ratio_each_call_in_line_pays():
    world, route = scripted(status(429, 1), OK), route_of(Policy(budget=Budget(ratio=0, reserve=2)))
    runs = [world.call(route) for _ in range(3)]
    world.play()
    assert [run.engine.reason for run in runs] == ["ok", "ok", "budget"]


# The learned timeout


def having_learned(seconds, **settings):
    route = route_of(Policy(attempt_timeout="auto", **settings))
    for _ in range(100):
        route.tail_latency.answered(seconds / 3)
    return route


@pytest.mark.parametrize(("timeout", "attempts"), [(3.9, 1), (4.1, 2), (7.9, 2), (8.1, 3)])
def test_a_learned_timeout_needs_three_quarters_of_the_time_left(timeout, attempts):
    run = one_call(having_learned(1), (2, OK), timeout=timeout)
    assert run.ok and len(run.starts) == attempts


@pytest.mark.parametrize(("attempts", "made"), [(None, 3), (9, 3), (2, 2), (1, 1)])
def test_a_learned_timeout_cuts_one_call_at_most_twice_and_never_its_last_attempt(attempts, made):
    assert ending(one_call(having_learned(0.1, retry=Retry(attempts=attempts)), (5, OK))) == ("ok", made)


def test_a_learned_timeout_needs_a_retry_that_is_paid_for_and_refunds_one_that_is_not_used():
    assert ending(one_call(having_learned(0.1, budget=NO_BUDGET), (5, OK))) == ("ok", 1)
    route = having_learned(0.1, budget=Budget(ratio=0))
    assert one_call(route, OK).ok and route.budget.left(1) == 10


def test_all_the_cuts_of_a_call_leave_it_three_quarters_of_its_time():
    assert ending(one_call(having_learned(0.2), (0.7, OK), timeout=1)) == ("ok", 2)


def test_a_wait_of_zero_is_believed_only_once(monkeypatch):
    monkeypatch.setattr("hedgerow._base.chance.draw", lambda: 0.5)
    run = one_call(Policy(retry=Retry(attempts=None), budget=None), status(503, 0), timeout=20)
    assert 10 < len(run.starts) < 40


@pytest.mark.parametrize("sickness", [NO_CONNECTION, status(500)])
def test_one_replicas_hint_does_not_leave_other_calls_to_a_sick_one(sickness):
    def serve(run, attempt):
        healthy = attempt.replica is route.replicas()[0]
        return 0.01, next(answers) if healthy else sickness

    answers = itertools.chain([status(503, 10)], itertools.repeat(OK))
    world, route = World(serve), route_of(Policy(), "write", 2, protocol="http")
    for number in range(40):
        world.call(route, number / 10, 1)
    assert world.play().success > 0.8


def test_a_learned_timeout_learns_from_answers_alone():
    route = having_learned(0.06)
    world = World(lambda run, attempt: HANG if next(arrivals) % 10 == 0 else (0.02, OK))
    arrivals = itertools.count()
    for number in range(300):
        world.call(route, number, 10)
    assert world.play().success == 1 and route.learned_timeout() == pytest.approx(0.06)


# RateLimit

LIMITED = Policy(rate_limit=RateLimit())


def test_during_a_ban_one_call_a_second_is_sent():
    world, route = World(lambda run, attempt: (0.01, status(429, 3600 - world.now))), route_of(LIMITED)
    for number in range(1500):
        world.call(route, number / 50, 10)
    sent = sorted(start for run in world.play().runs for start in run.starts)
    assert len(sent) > 25 and all(b - a >= 0.999 for a, b in itertools.pairwise(sent[4:]))
    assert max(run.seconds for run in world.runs) < 2.1


def test_a_model_that_is_out_of_quota_does_not_hold_up_the_fallback():
    world = World(lambda run, attempt: (0.01, OK if run in fallbacks else status(429, 3600)))
    route, fallbacks = route_of(LIMITED), []
    for number in range(100):
        world.call(route, number / 10, 10, then=lambda: fallbacks.append(world.call(route, world.now, 10)))
    world.play()
    assert all(run.ok and run.seconds < 0.3 for run in fallbacks)


def test_a_first_attempt_whose_turn_does_not_come_is_sent_with_half_its_time_left():
    world, route = (
        World(lambda run, attempt: (0.001, OK if run in late else status(429, 1))),
        route_of(LIMITED),
    )
    world.call(route, 0, 0.5)
    late = [world.call(route, 0.1, 0.2) for _ in range(50)]
    world.play()
    assert all(run.ok for run in late) and late[0].starts == [0.1] and late[-1].starts == pytest.approx([0.2])


def test_a_stated_rate_fails_at_once_the_calls_that_it_has_no_time_for():
    world, route = scripted(OK), route_of(Policy(rate_limit=RateLimit(rate=2)))
    runs = [world.call(route, 0, 1.2) for _ in range(4)]
    world.play()
    assert [run.starts for run in runs] == [[0], [0.5], [1], []] and runs[3].seconds == 0


def test_calls_in_line_follow_a_rate_that_is_lowered():
    world, route = scripted(OK), route_of(Policy(rate_limit=RateLimit(rate=20)))
    lowered = route_of(Policy(rate_limit=RateLimit(rate=10)))
    for _ in range(40):
        world.call(route)
        world.call(lowered, 0.5)
    world.at(0.5, setattr, route, "policy", lowered.policy)
    sent = sorted(run.starts[0] for run in world.play().runs if run.starts[0] > 0.5)
    assert all(b - a > 0.099 for a, b in itertools.pairwise(sent))


def test_no_turn_is_given_while_the_last_paced_call_waits_for_a_connection():
    route = route_of(Policy(rate_limit=RateLimit(rate=10)))
    first, second = engine_of(route), engine_of(route)
    attempt = first.advance(0).attempt
    attempt.waiting_since = None
    assert second.advance(0.5) == Wait(0.6, skippable=True)
    attempt.waiting_since = 0.55
    assert isinstance(second.advance(0.6), Send)


# Connections


def test_calls_wait_for_a_first_connection_and_then_all_go():
    class Connecting(Replicas):
        pending = True

        def is_ready(self, address):
            return world.now > 3

    world, route = scripted(OK), route_of(Policy(), replicas=Connecting(["a", "b"]))
    runs = [world.call(route, 0, 10, allowance=2) for _ in range(500)]
    hurried = world.call(route, 0, 1)
    world.play()
    assert all(run.ok and 3 < run.starts[0] < 3.02 for run in runs) and ending(hurried) == ("deadline", 0)
    assert sum(run.wakes for run in runs) < 6 * 500


@pytest.mark.parametrize(("calls", "most"), [(1, 3), (2, 8)])
def test_rejections_that_calls_share_are_excused_up_to_five_times(calls, most):
    world, route = (
        World(lambda run, attempt: (0.01, OK if run is served else status(429, 1))),
        route_of(Policy()),
    )
    served, runs = world.call(route), [world.call(route, 1) for _ in range(calls)]
    world.play()
    assert max(ending(run) for run in runs) == ("attempts", most)


def test_a_learned_timeout_covers_more_calls_at_once_than_the_budget_has_retries():
    world, route = scripted(HANG, OK), having_learned(0.1)
    for _ in range(50):
        world.call(route, 0, 10)
    late = world.call(route, 1, 10)
    world.play()
    assert [run.ok for run in world.runs] == [True] * 50 + [False] and len(late.starts) == 1
