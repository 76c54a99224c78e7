"""What the engine tells its driver and its target, with each step taken by hand."""

from unittest import mock

import pytest

from hedgerow import Breaker, Budget, Hedge, Policy, RateLimit, Retry
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import CANCELLED, OK, TIMEOUT, Outcome
from hedgerow._calling.engine import Finish, Send, Wait
from hedgerow._policy.a6 import A6Policy, A6Retry, Throttle
from hedgerow.adapter import Replicas
from tests.support.engines import World, engine_of, route_of

pytestmark = pytest.mark.usefixtures("first_replica_first")

DOWN = Outcome("status", 503)
NO_CONNECTION = Outcome("lost", unsent=True)
HEDGED = Policy(hedge=Hedge(delay=1))


def told_to_wait(seconds, status=503):
    return Outcome("status", status, seconds)


def started(policy, deadline=NEVER, replicas=1, **options):
    engine = engine_of(route_of(policy, replicas=replicas, protocol="http"), deadline, **options)
    return engine, engine.advance(0).attempt


def tickets(route):
    return sum(len(line.tickets) for line in route.target.lines.open.values())


def test_a_cancelled_call_ends_its_attempts_and_has_no_answer():
    engine, first = started(HEDGED, replicas=2)
    hedge = engine.advance(1).attempt
    assert engine.route.target.lines.in_flight == 2 and hedge.replica is not first.replica
    engine.cancel(2)
    assert engine.advance(2) == Finish("cancelled", None)
    assert [(each.outcome, each.ended_at) for each in engine.running] == [(CANCELLED, 2)] * 2
    assert engine.route.target.lines.in_flight == first.replica.in_flight == hedge.replica.in_flight == 0


def test_a_cancelled_call_leaves_its_line():
    engine, first = started(Policy())
    engine.report(first, told_to_wait(5, 429), 1)
    assert tickets(engine.route) == 1
    engine.cancel(3)
    assert tickets(engine.route) == 0 and engine.waits.in_line == {"rate_limit": 2}


def test_cancelling_a_finished_call_changes_nothing():
    engine, first = started(Policy())
    engine.report(first, OK, 1)
    engine.cancel(2)
    assert engine.advance(2) == Finish("ok", first) and engine.route.target.lines.in_flight == 0


def test_an_old_answer_spends_no_attempt_and_no_budget():
    engine, attempt = started(Policy(retry=Retry(attempts=2), budget=Budget(ratio=0, reserve=1)))
    for now in (1, 2):
        engine.report_old_answer(attempt, DOWN, now)
        assert (attempt.outcome, attempt.ended_at, engine.may_answer_with(attempt)) == (DOWN, now, True)
        attempt = engine.advance(now).attempt
        assert (attempt.kind, attempt.previous, engine.route.target.lines.in_flight) == ("retry", 0, 1)
    engine.report(attempt, DOWN, 3)
    engine.report(last := engine.advance(9).attempt, DOWN, 10)
    assert engine.advance(10) == Finish("attempts", last)


def test_a_stream_is_in_flight_at_its_replica_until_its_body_ends():
    engine, first = started(Policy(), replicas=2)
    engine.report(first, OK, 1, streaming=True)
    assert first.replica.in_flight == 1
    engine.body_ended(OK)
    assert first.replica.in_flight == 0


def test_a_deadline_that_moves_reaches_attempts_bodies_and_waits():
    engine, first = started(Policy(attempt_timeout=8), 5)
    engine.move_deadline(20, 30)
    assert first.expires == 8
    engine.move_deadline(4, 6)
    assert first.expires == 4
    first.responded_at = 1
    engine.move_deadline(4, 6)
    assert first.expires == 6
    engine.report(first, DOWN, 1)
    engine.move_deadline(50, 50)
    engine.report(engine.advance(2).attempt, told_to_wait(10), 3)
    assert engine.advance(3) == Wait(13, skippable=True)


def test_only_answers_that_may_yet_be_given_are_kept():
    engine, _ = started(Policy(retry=Retry(attempts=4)))
    for now in (1, 2, 3):
        engine.report(engine.running[0], DOWN, now)
        engine.advance(now)
    assert [engine.may_answer_with(each) for each in engine.attempts] == [True, False, True, False]
    engine.report(engine.running[0], OK, 4)
    assert [engine.may_answer_with(each) for each in engine.attempts] == [False, False, False, True]


def test_no_retry_starts_at_the_deadline_and_the_last_failure_is_the_answer():
    engine, first = started(Policy(), 5)
    engine.report(first, told_to_wait(1), 1)
    assert engine.advance(5) == Finish("deadline", first)


def test_no_hedge_starts_at_the_deadline_or_once_a_response_has_begun():
    late, _ = started(HEDGED, 1)
    answering, first = started(HEDGED)
    first.responded_at = 0.5
    assert late.advance(1) == answering.advance(1) == Wait(NEVER, skippable=False)


def test_a_repeat_from_above_is_not_hedged():
    engine, _ = started(HEDGED, inherited=1)
    assert (engine.advance(5), engine.unhedged) == (Wait(NEVER, skippable=False), "upstream_retry")


@pytest.mark.parametrize(
    ("failure", "next_hedge"), [(DOWN, 2), (told_to_wait(3), 4.5), (Outcome("status", 503, stop=True), NEVER)]
)
def test_a_hint_holds_back_the_next_hedge_and_a_stop_ends_them(failure, next_hedge):
    engine, _ = started(Policy(hedge=Hedge(delay=1, attempts=3)))
    engine.report(engine.advance(1).attempt, failure, 1.5)
    assert engine.advance(1.5) == Wait(next_hedge, skippable=False)


def test_under_a_service_config_a_non_fatal_code_starts_the_next_hedge_and_any_other_ends_the_call():
    engine, _ = started(A6Policy(retry=None, hedge=Hedge(delay=1, attempts=3), non_fatal=frozenset({503})))
    engine.report(engine.advance(1).attempt, DOWN, 1.5)
    engine.report(third := engine.advance(1.5).attempt, Outcome("status", 500), 2)
    assert (third.kind, engine.advance(2)) == ("hedge", Finish("not_retryable", third))


def test_under_a_service_config_pushback_is_exact(monkeypatch):
    monkeypatch.setattr("hedgerow._base.chance.draw", lambda: 0.5)
    engine, first = started(A6Policy(retry=A6Retry()))
    engine.report(first, told_to_wait(2), 1)
    assert engine.advance(1) == Wait(3, skippable=True)


def test_a_replicas_hint_holds_only_that_replica():
    engine, first = started(Policy(), replicas=2)
    engine.report(first, told_to_wait(5), 1)
    second = engine.advance(1).attempt
    assert second.replica is not first.replica and first.replica.held_until == 6
    engine.report(second, told_to_wait(9), 2)
    assert (engine.hint_left(2), engine.advance(2)) == (4, Wait(6, skippable=True))
    assert engine.advance(6).attempt.replica is first.replica


def test_a_rate_limits_hint_holds_the_call_at_every_replica():
    engine, first = started(Policy(), replicas=2)
    engine.report(first, told_to_wait(5, 429), 1)
    assert engine.advance(1) == Wait(6, skippable=True) and first.replica.held_until < 1


@pytest.mark.parametrize("deadline", [7, 20])
def test_a_retry_waits_again_if_every_replica_has_since_said_wait(deadline):
    engine, first = started(Policy(), deadline, replicas=2)
    engine.report(first, DOWN, 1)
    for replica in engine.route.replicas():
        replica.held_until = 8
    assert engine.advance(1) == (Wait(8, skippable=True) if deadline > 8 else Finish("deadline", first))


def test_an_open_breaker_stops_retries_and_new_calls():
    policy = Policy(breaker=Breaker(consecutive=1))
    (running, first), (backing_off, second), (opener, third) = (started(policy) for _ in range(3))
    backing_off.report(second, told_to_wait(1), 0.5)
    opener.report(third, Outcome("status", 500), 1)
    running.report(first, DOWN, 1)
    assert (running.reason, backing_off.advance(1.5)) == ("breaker", Finish("breaker", second))
    assert engine_of(running.route).advance(2) == Finish("breaker", None)


@pytest.mark.parametrize(("rate_limit", "reason"), [(None, "unsafe"), (RateLimit(), None)])
def test_a_rate_limited_write_is_sent_again_only_to_a_declared_limiter(rate_limit, reason):
    route = route_of(Policy(rate_limit=rate_limit), "write", protocol="http")
    limited, failed = engine_of(route), engine_of(route)
    first, second = limited.advance(0).attempt, failed.advance(0).attempt
    limited.report(first, told_to_wait(1, 429), 1)
    failed.report(second, DOWN, 1)
    assert (limited.reason, failed.reason) == (reason, "unsafe")


@pytest.mark.parametrize("first_failure", [Outcome("lost", unsent=True), told_to_wait(1, 429)])
def test_a_repeated_delete_keeps_its_404_if_the_first_cannot_have_run(first_failure):
    engine = engine_of(route_of(Policy(), "idempotent", protocol="http"))
    engine.report(engine.advance(0).attempt, first_failure, 0.1)
    engine.report(second := engine.advance(2).attempt, Outcome("status", 404), 3)
    assert engine.advance(3) == Finish("not_retryable", second)


def test_a_retry_that_succeeds_is_refunded_only_after_a_quick_failure():
    left = []
    for target, failed_at in (("quick", 0.01), ("slow", 0.9)):
        engine = engine_of(route_of(Policy(budget=Budget(window=999)), target=target))
        engine.report(engine.advance(0).attempt, DOWN, failed_at)
        engine.report(engine.advance(1).attempt, OK, 1.01)
        left.append(engine.route.budget.left(1.01))
    assert left[0] - left[1] == pytest.approx(1, abs=0.1)


def test_unlimited_attempts_that_the_budget_cannot_pay_for_wait_in_line_until_the_server_is_back():
    world = World(lambda run, attempt: (0.01, OK if world.now > 5 else DOWN))
    route = route_of(Policy(retry=Retry(attempts=None), budget=Budget(reserve=0)))
    runs = [world.call(route, 0, 20) for _ in range(10)]
    assert world.play().success == 1 and world.load < 3.5 and max(run.finished for run in runs) < 7
    assert {cause for run in runs for cause in run.engine.waits.in_line} == {"outage"}


def test_a_full_line_gives_the_last_answer_at_once(monkeypatch):
    monkeypatch.setattr("hedgerow._calling.waits.LONGEST_LINE", 1)
    (waiting, first), (excess, second) = started(Policy()), started(Policy())
    waiting.report(first, told_to_wait(1, 429), 1)
    excess.report(second, told_to_wait(1, 429), 1)
    assert (waiting.advance(1), excess.advance(1)) == (Wait(2, skippable=True), Finish("line_full", second))


def test_each_tenant_has_its_own_line():
    route = route_of(Policy(rate_limit=RateLimit(rate=1)))
    steps = [engine_of(route, tenant=tenant).advance(0) for tenant in ("ash", "elm", "ash")]
    assert [type(step) for step in steps] == [Send, Send, Wait]


@pytest.mark.parametrize(("timeout", "attempts"), [(NEVER, 3), (9, 5)])
def test_max_wait_is_also_the_total_for_unlimited_attempts_with_no_timeout(timeout, attempts):
    world = World(lambda run, attempt: (0.01, told_to_wait(2)))
    run = world.call(route_of(Policy(retry=Retry(attempts=None, max_wait=5))), 0, timeout)
    world.play()
    assert (run.engine.reason, len(run.starts)) == ("deadline", attempts)


def test_a_hint_of_zero_is_believed_only_once():
    world = World(lambda run, attempt: (0.5, told_to_wait(0, 429)))
    run = world.call(route_of(Policy()))
    world.play()
    assert run.starts == [0, 0.5, 3]


def test_no_wait_ends_at_the_deadline():
    engine, first = started(Policy(), 5)
    engine.report(first, told_to_wait(4), 1)
    assert engine.reason == "deadline" and not engine.waits.declined


def test_a_repeat_that_is_not_authorized_ends_the_call_with_the_first_failure():
    engine, first = started(Policy())
    engine.report(first, DOWN, 1)
    engine.report(engine.advance(1).attempt, Outcome("status", 401), 2)
    assert engine.advance(2) == Finish("not_retryable", first)


def test_a_lone_call_that_the_budget_cannot_pay_for_ends_at_once():
    engine, first = started(Policy(budget=Budget(reserve=0)))
    engine.report(first, DOWN, 0.01)
    assert engine.reason == "budget"


@pytest.mark.parametrize(("inherited", "replayable"), [(1, True), (0, False)])
def test_a_learned_timeout_never_cuts_an_attempt_that_cannot_be_repeated(inherited, replayable):
    engine = engine_of(route_of(Policy(attempt_timeout="auto")), inherited=inherited)
    engine.replayable = replayable
    for _ in range(100):
        engine.route.tail_latency.answered(0.1)
    assert engine.advance(0).attempt.expires == NEVER


@pytest.mark.parametrize(("attempts", "reason"), [(3, "ok"), (None, "deadline")])
def test_a_first_connection_counts_as_a_wait_only_with_unlimited_attempts(attempts, reason):
    class Connecting(Replicas):
        pending = True

        def is_ready(self, address):
            return world.now > 0.3

    world = World(lambda run, attempt: (0.01, OK))
    route = route_of(Policy(retry=Retry(attempts=attempts)), replicas=Connecting(["a", "b"]))
    assert engine_of(route).advance(0) == Wait(0.005, skippable=False)
    runs = [world.call(route, 0, 10, allowance=0.2) for _ in range(5)]
    world.play()
    assert {run.engine.reason for run in runs} == {reason}
    assert all(run.finished < 0.33 and set(run.engine.waits.in_line) == {"connection"} for run in runs)


@pytest.mark.parametrize(("in_handler", "seconds"), [(True, 2.25), (False, 30)])
def test_a_handlers_call_stays_in_line_only_as_long_as_its_own_attempts_would_take(in_handler, seconds):
    engine, first = started(Policy(), allowance=30, in_handler=in_handler)
    engine.report(first, told_to_wait(1, 429), 1)
    (line,) = engine.route.target.lines.open.values()
    assert [ticket.not_after for ticket in line.tickets] == [1 + seconds]


@pytest.mark.parametrize(("latency", "last_turn"), [(0.5, 9), (5, 6)])
def test_a_turn_must_leave_time_for_two_answers_or_half_of_what_is_left(latency, last_turn):
    engine, first = started(Policy(), 10)
    engine.route.target.usual_latency = latency
    engine.report(first, told_to_wait(1, 429), 1)
    (line,) = engine.route.target.lines.open.values()
    assert [ticket.not_after for ticket in line.tickets] == [last_turn]


def test_a_line_that_serves_nobody_sends_its_calls_away_early():
    world, route = World(lambda run, attempt: (0.01, told_to_wait(1, 429))), route_of(Policy())
    runs = [world.call(route, 0, 60) for _ in range(20)]
    world.play()
    assert {run.engine.reason for run in runs} == {"attempts"} and world.load < 2
    assert max(run.finished for run in runs) < 5


def test_a_success_is_counted_by_its_line():
    engine, first = started(Policy())
    engine.report(first, told_to_wait(1, 429), 1)
    engine.report(engine.advance(2).attempt, OK, 2.01)
    (line,) = engine.route.target.lines.open.values()
    assert line.pace.admitted_at == 2.01


def learned(route, seconds=0.1):
    for _ in range(100):
        route.tail_latency.answered(seconds)
    return route


def test_a_hedge_is_skipped_while_a_hint_holds():
    engine, _ = started(HEDGED)
    engine._waits(0).held_until = 5
    assert (engine.advance(1), engine.unhedged) == (Wait(NEVER, skippable=False), "wait_hint")


def test_a_stop_holds_after_a_later_failure_that_has_none():
    engine, first = started(Policy(hedge=Hedge(delay=1), retry=Retry(attempts=5)))
    engine.report(engine.advance(1).attempt, Outcome("status", 503, stop=True), 2)
    engine.report(first, DOWN, 3)
    assert engine.advance(3) == Finish("server_stop", first)


@pytest.mark.parametrize(("unprocessed", "previous"), [(True, 0), (False, 1)])
def test_an_attempt_that_was_refused_unprocessed_is_not_told_to_the_server(unprocessed, previous):
    engine, first = started(Policy())
    engine.report(first, Outcome("status", 503, unprocessed=unprocessed), 1)
    assert engine.advance(9).attempt.previous == previous


@pytest.mark.parametrize(
    ("attempts", "failure", "left"),
    [(2, DOWN, 4), (1, DOWN, 5), (2, Outcome("status", 400), 5), (1, Outcome("status", 400, stop=True), 4)],
)
def test_a_throttle_charges_for_a_failure_that_could_be_retried_and_for_a_stop(attempts, failure, left):
    throttle = Throttle(max_tokens=10, token_ratio=0.1)
    engine, first = started(A6Policy(retry=Retry(attempts=attempts), throttle=throttle))
    engine.report(first, failure, 1)
    assert engine.route.budget.left(1) == left


def test_a_grpc_rate_limit_holds_every_replica():
    engine, first = started(Policy(), replicas=2)
    engine.report(first, Outcome("status", "RESOURCE_EXHAUSTED", 4), 1)
    assert engine.hint_left(2) == 3


def test_a_timeout_at_the_deadline_is_blamed_on_the_deadline_even_for_the_last_attempt():
    engine, first = started(Policy(retry=Retry(attempts=1)), 5)
    engine.report(first, TIMEOUT, 5)
    assert engine.advance(5) == Finish("deadline", first)


def test_a_hedge_is_not_sent_once_the_attempts_are_spent():
    engine, first = started(Policy(hedge=Hedge(delay=5), retry=Retry(attempts=2)))
    engine.report(first, DOWN, 1)
    assert engine.advance(2).attempt.number == 2 and engine.advance(20) == Wait(NEVER, skippable=False)


def test_a_learned_timeout_uses_only_half_of_the_budget():
    route = learned(route_of(Policy(attempt_timeout="auto", budget=Budget(ratio=0, reserve=4))))
    limits = [engine_of(route).advance(0).attempt.limit < NEVER for _ in range(4)]
    assert limits == [True, True, False, False]


@pytest.mark.parametrize(("seconds", "cut"), [(1, False), (60, True)])
def test_a_learned_timeout_cuts_only_in_the_first_quarter_of_the_time(seconds, cut):
    route = learned(route_of(Policy(attempt_timeout="auto")))
    assert (engine_of(route, 100 + seconds).advance(100).attempt.limit < NEVER) == cut


@pytest.mark.parametrize(("timeout", "failure"), [(1, TIMEOUT), (1, DOWN), ("auto", DOWN)])
def test_only_a_learned_cut_may_overdraw_the_budget(timeout, failure):
    route = route_of(Policy(attempt_timeout=timeout, budget=Budget(reserve=2)), protocol="http")
    engine = engine_of(learned(route) if timeout == "auto" else route)
    first = engine.advance(0).attempt
    assert route.budget.withdraw(0) and route.budget.withdraw(0)
    engine.report(first, failure, first.limit if failure is TIMEOUT else 0.01)
    assert engine.reason == "budget"


@pytest.mark.parametrize(("others", "reason"), [(9, "budget"), (10, None)])
def test_in_a_burst_a_quick_failure_waits_for_the_successes_that_will_pay_for_it(others, reason):
    engine, first = started(Policy(budget=Budget(reserve=0)))
    engine.route.target.lines.in_flight += others
    engine.route.target.usual_latency = 1
    engine.report(first, DOWN, 0.01)
    assert engine.reason == reason


def test_a_closed_breaker_lets_a_retry_go():
    engine, first = started(Policy(breaker=Breaker(consecutive=1)))
    engine.report(first, DOWN, 1)
    assert isinstance(engine.advance(9), Send)


def test_a_cancelled_calls_earlier_failure_does_not_count_against_a_breaker():
    engine, first = started(Policy(breaker=Breaker(consecutive=1)))
    engine.report(first, DOWN, 1)
    engine.cancel(1)
    assert engine.route.allowed_replicas(1) == [first.replica]


def test_unlimited_attempts_keep_their_backoff_in_the_line_of_an_outage():
    engine, first = started(Policy(retry=Retry(attempts=None), budget=Budget(ratio=0, reserve=0)), 100)
    engine.report(first, told_to_wait(4), 1)
    assert engine.advance(1) == Wait(5, skippable=True) and engine.waits.cause == "outage"
    assert [(key.cause, line.pace.wait_ends) for key, line in engine.route.target.lines.open.items()] == [
        ("outage", 5)
    ]
    engine.cancel(3)
    assert engine.waits.in_line == {"outage": 2}


def test_the_waits_of_a_call_are_added_up_without_its_attempts():
    engine, attempt = started(Policy(retry=Retry(attempts=9)), allowance=5)
    for now in (10, 20):
        engine.report(attempt, told_to_wait(2), now)
        attempt = engine.advance(now + 2).attempt
    engine.report(attempt, told_to_wait(2), 30)
    assert (engine.reason, engine.waits.limit(), engine.waits.declined) == ("deadline", 31, True)


def test_max_wait_bounds_each_wait_of_a_call_with_few_attempts():
    engine, attempt = started(Policy(retry=Retry(attempts=4, max_wait=2)))
    for now in (10, 20, 30):
        engine.report(attempt, told_to_wait(2), now)
        assert (engine.waits.limit(), engine.waits.declined) == (now + 2, False)
        attempt = engine.advance(now + 2).attempt


def test_a_wait_that_the_deadline_rules_out_is_not_one_that_was_declined():
    engine, first = started(Policy(), 5, allowance=1)
    engine.report(first, told_to_wait(4), 1)
    assert (engine.reason, engine.waits.declined) == ("deadline", False)


def test_a_first_attempt_goes_when_a_line_with_a_learned_pace_is_full(monkeypatch):
    engine, first = started(Policy(rate_limit=RateLimit()))
    engine.report(first, told_to_wait(5, 429), 1)
    monkeypatch.setattr("hedgerow._calling.waits.LONGEST_LINE", 1)
    assert isinstance(engine_of(engine.route, 60).advance(2), Send)


def test_a_call_whose_turn_cannot_come_in_time_ends_for_its_deadline():
    engine, _ = started(Policy(rate_limit=RateLimit(rate=0.1)))
    late = engine_of(engine.route, 5)
    assert (late.advance(1), late.waits.declined) == (Finish("deadline", None), False)


@pytest.mark.parametrize(("hint", "slows"), [(1, True), (50, False)])
def test_a_wait_too_long_to_sit_out_slows_no_other_call(hint, slows):
    engine, first = started(Policy(), 30)
    engine.report(first, told_to_wait(1, 429), 1)
    (line,) = engine.route.target.lines.open.values()
    assert line.pace._streak == 0  # the line did not let that attempt go
    engine.report(engine.advance(2).attempt, told_to_wait(hint, 429), 3)
    assert (line.pace._streak, line.pace.wait_ends) == (slows, 3 + hint)


def test_a_wait_for_a_connection_takes_real_time_and_has_a_line_for_each_set_of_replicas():
    class Connecting(Replicas):
        pending = True

        def is_ready(self, address):
            return False

    engine = engine_of(route_of(Policy(), replicas=Connecting(["a", "b"])), 10)
    assert engine.advance(0) == Wait(0.005, skippable=False)
    assert list(engine.route.target.lines.open) == [("connection", engine.route.discovery, 0.01)]


def test_a_call_with_no_replica_is_not_sent():
    replicas = Replicas(["a", "b"])
    replicas.fixed, replicas.known_as, replicas.addresses = False, None, ()
    assert engine_of(route_of(Policy(), replicas=replicas)).advance(0) == Finish("no_replica", None)


def test_a_rate_limited_call_that_a_stated_ratio_cannot_pay_for_goes_on_waiting_if_it_is_unlimited():
    engine, first = started(Policy(retry=Retry(attempts=None), budget=Budget(ratio=0, reserve=0)), 100)
    engine.report(first, told_to_wait(1, 429), 1)
    assert engine.advance(2) == Wait(3, skippable=True) and engine.waits.cause == "outage"


def test_under_a_service_config_backoff_starts_again_after_a_pushback(monkeypatch):
    monkeypatch.setattr("hedgerow._base.chance.draw", lambda: 0.5)
    engine, first = started(A6Policy(retry=A6Retry(attempts=5)))
    engine.report(first, DOWN, 1)
    backoff = engine.wake_at - 1
    engine.report(engine.advance(2).attempt, told_to_wait(1), 2)
    engine.report(engine.advance(4).attempt, DOWN, 4)
    assert engine.wake_at - 4 == pytest.approx(backoff) and backoff > 0


@pytest.mark.parametrize("failure", [DOWN, NO_CONNECTION], ids=["a retry", "a move"])
def test_every_repeat_keeps_to_a_stated_rate(failure):
    engine, first = started(Policy(rate_limit=RateLimit(rate=1)), replicas=2)
    assert engine.waits.in_line == {}  # its first turn came at once
    engine.report(first, failure, 0.1)
    assert engine.advance(0.1) == Wait(1, skippable=True)


def test_the_time_in_line_is_the_sum_of_its_stays():
    engine, first = started(Policy())
    engine.report(first, told_to_wait(1, 429), 1)
    engine.report(engine.advance(2).attempt, told_to_wait(3, 429), 3)
    assert isinstance(engine.advance(6), Send) and engine.waits.in_line == {"rate_limit": 4}


def test_only_the_head_of_a_line_keeps_time_and_each_call_names_its_loop():
    first, _ = started(Policy(rate_limit=RateLimit(rate=1)))
    head, behind = engine_of(first.route), engine_of(first.route)
    assert head.advance(0).skippable and behind.advance(0) == Wait(NEVER, skippable=False)
    on_a_loop = engine_of(first.route, loop=(loop := mock.Mock(is_closed=bool)))
    on_a_loop.advance(0)
    (line,) = first.route.target.lines.open.values()
    assert {ticket.loop for ticket in line.tickets} == {None, loop}


def test_a_success_in_its_turn_counts_as_one_admission():
    engine, first = started(Policy())
    engine.report(first, told_to_wait(1, 429), 0)
    engine.report(engine.advance(1).attempt, OK, 1.01)
    (line,) = engine.route.target.lines.open.values()
    line.pace.settle(1.5)
    assert line.pace._admissions == 1


def test_each_rejection_beside_other_waiting_calls_excuses_one_attempt():
    (engine, attempt), (other, its_attempt) = (started(Policy(retry=Retry(attempts=2))) for _ in range(2))
    engine.route.target.lines.served_at = 0
    other.report(its_attempt, told_to_wait(50, 429), 1)
    engine.report(attempt, told_to_wait(1, 429), 1)
    engine.report(engine.advance(3).attempt, told_to_wait(1, 429), 3)
    other.cancel(3)
    engine.report(third := engine.advance(5).attempt, told_to_wait(1, 429), 5)
    assert engine.advance(5) == Finish("attempts", third)


@pytest.mark.parametrize(("now", "unhedged"), [(3, "rate_limit"), (13, None)])
def test_hedges_return_once_pacing_has_stopped(now, unhedged):
    engine, first = started(Policy(hedge=Hedge(delay=1), rate_limit=RateLimit()))
    engine.report(first, told_to_wait(1, 429), 0.5)
    engine.cancel(1)
    later = engine_of(engine.route)
    later.advance(now)
    later.advance(now + 1)
    assert (later.unhedged, len(later.running)) == (unhedged, 1 if unhedged else 2)


def test_joining_the_line_of_an_outage_does_not_slow_it():
    engine, first = started(Policy(retry=Retry(attempts=None), budget=Budget(reserve=0)), 100)
    engine.report(first, DOWN, 1)
    (line,) = engine.route.target.lines.open.values()
    assert line.pace._streak == 0


@pytest.mark.parametrize("ending", ["ok", "cancelled", "local", "lost", "timeout"])
def test_a_body_counts_against_its_replica_only_if_the_server_broke_it(ending):
    engine, first = started(Policy(), replicas=2)
    engine.report(first, OK, 1, streaming=True)
    engine.body_ended(Outcome(ending))
    assert (first.replica._failures > 0) == (ending in ("lost", "timeout")) and first.replica.latency > 0


def test_the_body_of_a_failed_answer_does_not_count_a_second_time():
    engine, first = started(Policy(retry=None), replicas=2)
    engine.report(first, DOWN, 1, streaming=True)
    first.replica.in_flight += 1  # another call's
    engine.body_ended(OK)
    assert first.replica.in_flight == 1


def test_a_first_attempt_goes_even_if_every_replica_has_said_wait():
    route = route_of(Policy(), replicas=2)
    for replica in route.replicas():
        replica.held_until = 8
    assert isinstance(engine_of(route).advance(0), Send)


def test_under_a_service_config_one_replicas_pushback_holds_the_call():
    engine, first = started(A6Policy(retry=A6Retry()), replicas=2)
    engine.report(first, told_to_wait(2), 1)
    assert engine.advance(1) == Wait(3, skippable=True)


def test_a_call_does_not_move_to_a_replica_whose_breaker_is_open():
    policy = Policy(retry=None, breaker=Breaker(consecutive=1))
    opener, failed = started(policy, replicas=2)
    opener.report(failed, DOWN, 0)
    engine, first = started(policy, replicas=2)
    engine.report(first, NO_CONNECTION, 1)
    assert first.replica is not failed.replica and engine.reason == "not_retryable"
    assert engine.hint_left(1) is None  # with every breaker open, no replica's hint is left to wait for


class Channels(Replicas):
    """Two, of which those in `ready` are connected."""

    def __init__(self, *ready):
        super().__init__(["a", "b"])
        self.ready = set(ready)

    def is_ready(self, address):
        return address in self.ready


def test_a_move_that_leads_back_to_the_same_replica_is_the_last():
    engine, first = started(Policy(retry=None), replicas=Channels("a"))
    engine.report(first, NO_CONNECTION, 1)
    engine.report(second := engine.advance(1).attempt, NO_CONNECTION, 2)
    assert second.replica is first.replica and engine.reason == "not_retryable"


@pytest.mark.parametrize(("connects_at", "probed"), [("its attempt", False), ("later", True)])
def test_a_channel_that_turns_ready_is_probed_unless_the_failed_attempt_connected_it(connects_at, probed):
    channels = Channels()
    engine, first = started(Policy(retry=None, breaker=Breaker(consecutive=1)), replicas=channels)
    if connects_at == "its attempt":
        channels.ready.add(first.replica.address)
    engine.report(first, DOWN, 1)
    channels.ready.add(first.replica.address)
    assert (engine_of(engine.route).advance(2).attempt.replica is first.replica) == probed


def test_in_a_burst_a_retry_goes_on_the_credit_of_the_attempts_in_flight():
    engine, first = started(Policy(budget=Budget(reserve=0)))
    engine.route.target.lines.in_flight += 10
    engine.report(first, DOWN, 0.01)
    assert isinstance(engine.advance(0.02), Send)


def test_a_hedge_goes_to_an_only_replica_and_not_before_its_delay_is_learned():
    (fixed, first), (learning, _) = started(HEDGED), started(Policy(hedge=Hedge()))
    assert fixed.advance(1).attempt.replica is first.replica
    assert learning.advance(99) == Wait(NEVER, skippable=False)


def test_a_learned_timeout_needs_no_budget():
    route = learned(route_of(Policy(attempt_timeout="auto", budget=None)))
    assert engine_of(route).advance(0).attempt.limit == pytest.approx(0.3)
