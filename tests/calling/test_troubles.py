"""Everyday trouble at full scale, in virtual time: the work gets done, at close to the least load."""

import collections
import random

import pytest

from hedgerow import Breaker, Budget, Hedge, Policy, RateLimit, Retry, testing
from hedgerow._base.outcome import OK, Outcome
from tests.support.engines import World, engine_of, route_of

DOWN = Outcome("status", 503)
REFUSED = Outcome("lost", unsent=True)
LIMITED = Outcome("status", 429, wait=1.0)
UNLIMITED = Policy(retry=Retry(attempts=None))


@pytest.fixture(autouse=True)
def chance(monkeypatch):
    generator = random.Random(7)
    monkeypatch.setattr("hedgerow._base.chance.draw", generator.random)
    return generator


class Bucket:
    def __init__(self, rate, burst):
        self._rate, self._burst, self._tokens, self._at = rate, burst, burst, 0.0

    def take(self, now):
        self._tokens, self._at = min(self._tokens + (now - self._at) * self._rate, self._burst), now
        taken = self._tokens >= 1
        self._tokens -= taken
        return taken


def steady(serve, policy=None, *, rate=150, seconds=8, timeout=2.0, replicas=1, safety="read", **options):
    world, route = World(serve), route_of(policy or Policy(), safety, replicas)
    for number in range(int(rate * seconds)):
        world.call(route, number / rate, timeout, **options)
    return world.play()


def quota(per_second, work=0.005):
    bucket = Bucket(per_second, per_second)
    return lambda run, attempt: (work, OK) if bucket.take(attempt.started) else (0.002, LIMITED)


def batch(serve, calls, workers, policy=None, timeout=25):
    world, route, left = World(serve), route_of(policy or Policy()), iter(range(calls))

    def work():
        if next(left, None) is not None:
            world.call(route, world.now, timeout, then=work)

    for _ in range(workers):
        work()
    return world.play()


@pytest.mark.parametrize(("errors", "success", "load"), [(0.1, 0.995, 1.14), (0.3, 0.95, 1.45), (1, 0, 1.02)])
def test_random_errors_are_retried_and_an_outage_is_not(chance, errors, success, load):
    world = steady(lambda run, attempt: (0.005, DOWN if chance.random() < errors else OK))
    assert world.success >= success and world.load <= load
    assert max(run.seconds for run in world.runs) < 0.2


def test_a_long_outage_adds_no_pulses_of_load_even_from_a_quiet_client():
    world = steady(lambda run, attempt: (0.005, DOWN if attempt.started > 10 else OK), rate=2, seconds=70)
    repeats = [attempt.started for run in world.runs for attempt in run.engine.attempts[1:]]
    assert 0 < sum(instant > 25 for instant in repeats) <= 5


def test_a_stated_ratio_is_a_ceiling_and_refunds_nothing(chance):
    world = steady(
        lambda run, attempt: (0.005, DOWN if chance.random() < 0.3 else OK), Policy(budget=Budget(ratio=0.1))
    )
    assert 1.05 < world.load <= 1.1


@pytest.mark.parametrize("failure", [(0.005, Outcome("status", 503, wait=0.01)), (1, DOWN), (9, OK)])
def test_hinted_and_slow_failures_are_never_refunded(chance, failure):
    world = steady(
        lambda run, attempt: failure if chance.random() < 0.3 else (0.005, OK),
        Policy(attempt_timeout=1.1),
        timeout=9,
    )
    assert world.load <= 1.14


@pytest.mark.parametrize(("overload", "success", "load"), [(2, 0.48, 1.16), (1.2, 0.8, 1.35)])
def test_an_overloaded_server_gets_little_more(overload, success, load):
    bucket = Bucket(150 / overload, 3)
    world = steady(lambda run, attempt: (0.005, OK if bucket.take(attempt.started) else DOWN))
    assert world.success >= success and world.load <= load


@pytest.mark.parametrize("failure", [DOWN, REFUSED, Outcome("status", 503, wait=120)])
@pytest.mark.parametrize(("replicas", "rate", "work"), [(3, 150, 0.005), (30, 1500, 0.005), (3, 150, 0.05)])
def test_a_sick_replica_is_left_out(failure, replicas, rate, work):
    def serve(run, attempt):
        return (0.0005, failure) if attempt.replica.address == "r0" else (work, OK)

    world = steady(serve, replicas=replicas, rate=rate, seconds=8 * 150 / rate)
    assert world.success == 1 and world.load <= 1.03


def test_it_is_probed_back_in_within_seconds_and_not_before_its_hint_ends():
    def sick_until(instant, failure):
        def serve(run, attempt):
            return 0.005, failure if attempt.replica.address == "r0" and attempt.started < instant else OK

        world = steady(serve, replicas=3, seconds=30)
        arrivals = [a for run in world.runs for a in run.engine.attempts if a.replica.address == "r0"]
        return [attempt.started for attempt in arrivals if attempt.started > instant]

    healed = sick_until(15, DOWN)
    assert healed[0] < 20 and len(healed) > 10 * 150 / 5
    assert sick_until(1, Outcome("status", 503, wait=20))[0] > 20


def test_with_every_replica_failing_all_are_used():
    world = steady(lambda run, attempt: (0.005, DOWN if attempt.started < 4 else OK), replicas=3)
    assert all(run.ok for run in world.runs if run.started >= 4)


@pytest.mark.parametrize("slow", [0.4, 4])
def test_a_slow_replica_is_avoided_with_no_hedge(slow):
    world = steady(
        lambda run, attempt: (slow if attempt.replica.address == "r0" else 0.005, OK), replicas=3, timeout=9
    )
    assert sum(run.seconds > 0.1 for run in world.runs) < 0.02 * len(world.runs) and world.load == 1


def test_so_are_many_slow_replicas():
    def serve(run, attempt):
        return 0.4 if attempt.replica.address.endswith(("0", "1", "2")) else 0.005, OK

    world = steady(serve, replicas=30)
    assert sum(run.seconds > 0.1 for run in world.runs) < 0.05 * len(world.runs)


def test_equal_replicas_share_the_load(chance):
    world = steady(lambda run, attempt: (0.005 * chance.lognormvariate(0, 0.4), OK), replicas=3, seconds=30)
    used = [run.engine.attempts[0].replica.address for run in world.runs]
    assert min(map(used.count, set(used))) > len(used) / 5


@pytest.mark.parametrize(("scale", "work", "load"), [(1, 0.005, 2.2), (10, 0.005, 2.2), (1, 0.5, 2.3)])
def test_a_batch_waits_out_a_rate_limit(scale, work, load):
    world = batch(quota(75 * scale, work), 600 * scale, 600 * scale)
    assert world.success == 1 and world.load <= load and max(run.finished for run in world.runs) <= 10 + work
    assert max(run.wakes for run in world.runs) < 30, "calls poll"


@pytest.mark.parametrize(
    ("rate_limit", "load"), [(None, 1.6), (RateLimit(), 1.25), (RateLimit(rate=70), 1.0)]
)
def test_workers_wait_out_a_rate_limit(rate_limit, load):
    world = batch(quota(75), 600, 50, Policy(rate_limit=rate_limit))
    assert world.success == 1 and world.load <= load and max(run.finished for run in world.runs) <= 10


@pytest.mark.parametrize("scale", [1, 10])
def test_few_calls_are_under_way_when_a_quota_runs_out(chance, scale):
    limiter = fixed_window(75 * scale, 1, 1)

    def serve(run, attempt):
        # To a busy client a refusal is as slow as an answer, so all that it sent meanwhile is refused too.
        return chance.uniform(0.004, 0.008), limiter(run, attempt)[1]

    world = batch(serve, 600 * scale, 50 * scale, Policy(rate_limit=RateLimit()))
    assert world.success == 1 and world.load <= 1.18


def fixed_window(calls, seconds, hint, work=0.005):
    used = collections.Counter()

    def serve(run, attempt):
        used[window := attempt.started // seconds] += 1
        return (work, OK) if used[window] <= calls else (0.002, Outcome("status", 429, wait=hint))

    return serve


@pytest.mark.parametrize("rate_limit", [None, RateLimit()])
@pytest.mark.parametrize(("hint", "work"), [(None, 0.005), (0, 0.005), (1, 0.005), (1, 9)])
def test_a_quota_by_the_minute_is_waited_out_whatever_its_hint(hint, work, rate_limit):
    world = batch(fixed_window(60, 60, hint, work), 150, 150, Policy(rate_limit=rate_limit), timeout=142)
    assert world.success == 1 and world.load < 2.8


def test_a_quota_that_never_refills_is_given_up_on_after_a_minute():
    world = batch(fixed_window(50, 9999, None), 150, 150, timeout=600)
    assert all(65 < run.seconds < 75 and run.engine.reason == "attempts" for run in world.runs if not run.ok)


@pytest.mark.parametrize("hint", [None, 0])
@pytest.mark.parametrize(("rate", "burst", "calls", "load"), [(50, 5, 300, 2.7), (10, 1, 60, 4.2)])
def test_with_no_hint_the_wait_shrinks_to_what_the_limiter_needs(hint, rate, burst, calls, load):
    bucket, refusal = Bucket(rate, burst), Outcome("status", 429, wait=hint)
    world = batch(lambda run, attempt: (0.005, OK if bucket.take(attempt.started) else refusal), calls, calls)
    assert world.success == 1 and world.load <= load and world.runs[-1].finished < 3 * calls / rate


def test_calls_that_are_always_refused_do_not_fail_those_behind_them():
    serve = quota(10)
    world = World(lambda run, attempt: (0.001, LIMITED) if run in doomed else serve(run, attempt))
    route = route_of(Policy())
    doomed = [world.call(route, 0, 25) for _ in range(3)]
    others = [world.call(route, 0, 25) for _ in range(60)]
    assert world.play().load < 2.5 and all(run.ok for run in others)


def test_a_slow_first_refusal_does_not_slow_the_line():
    serve = fixed_window(10, 1, 1, work=4)

    def on_new_connections(run, attempt):
        seconds, outcome = serve(run, attempt)
        return seconds + 2 * (attempt.number == 1), outcome

    assert batch(on_new_connections, 100, 100).success == 1


def test_a_long_wait_at_one_endpoint_does_not_fail_a_call_that_was_told_a_short_one():
    def serve(run, attempt):
        refusal = Outcome("status", 429, wait=25 if run is search else 1)
        return 0.005, refusal if attempt.number == 1 else OK

    world, route = World(serve), route_of(Policy())
    search, other = world.call(route, 0, 40), world.call(route, 1, 10)
    assert world.play().success == 1 and other.seconds < 1.3 and search.seconds > 25


@pytest.mark.parametrize("rate_limit", [None, RateLimit()])
@pytest.mark.parametrize(("workers", "timeout"), [(1, 1), (4, 3)])
def test_a_few_workers_neither_run_out_of_budget_nor_starve_a_call(workers, timeout, rate_limit):
    bucket, refusal = Bucket(10, 1), Outcome("status", 429, wait=0.1)

    def serve(run, attempt):
        return (0.005, OK) if bucket.take(attempt.started) else (0.002, refusal)

    world = batch(serve, 200, workers, Policy(rate_limit=rate_limit), timeout)
    assert world.success == 1 and world.load <= 3


def test_a_loop_that_is_always_refused_does_run_out_of_budget():
    assert batch(lambda run, attempt: (0.002, Outcome("status", 429, wait=0.1)), 500, 1).load < 1.05


def test_different_rates_are_paced_apart():
    world = World(lambda run, attempt: (0.005, OK))
    for rate in (1, 50):
        route = route_of(Policy(rate_limit=RateLimit(rate=rate)))
        runs = [world.call(route, 0, 25) for _ in range(10)]
    assert world.play().success == 1 and max(run.seconds for run in runs) < 0.2


def test_one_tenants_rate_limit_never_delays_another():
    world, route = World(lambda run, attempt: (0.005, OK if run.tenant else LIMITED)), route_of(Policy())
    for number in range(1200):
        world.call(route, number / 150, 2.0, tenant=number % 2)
    assert world.play().load <= 1.1
    assert all(run.ok and run.seconds < 0.006 for run in world.runs if run.tenant)


def test_signed_requests_do_not_escape_the_budget():
    world, route = World(lambda run, attempt: (0.005, LIMITED)), route_of(Policy())
    for number in range(1000):
        world.call(route, number / 150, 9.0, tenant=number)
    assert world.play().load <= 1.02


def test_a_line_that_does_not_move_gives_up_as_one_call_does():
    world = batch(lambda run, attempt: (0.005, LIMITED), 100, 100)
    assert {run.engine.reason for run in world.runs} == {"attempts"}
    assert world.load <= 1.05 and all(2 < run.seconds < 5.1 and run.engine.last for run in world.runs)


def test_with_no_deadline_a_call_waits_max_wait_in_all():
    world = batch(quota(5), 100, 100, Policy(retry=Retry(max_wait=5)), timeout=float("inf"))
    assert 4 < max(run.seconds for run in world.runs) <= 5.1 and 0.2 <= world.success < 0.4


def test_handlers_do_not_pile_up_behind_a_vendors_quota():
    world = steady(quota(50), rate=100, seconds=60, timeout=30, in_handler=True)
    assert max(run.seconds for run in world.runs) < 4.5 and world.success >= 0.5


@pytest.mark.parametrize("options", [{"policy": Policy(retry=None)}, {"inherited": 1}])
def test_some_calls_never_join(options):
    assert max(run.seconds for run in steady(quota(50), **options).runs) < 0.01


def test_a_full_line_gives_the_last_answer_at_once(monkeypatch):
    monkeypatch.setattr("hedgerow._calling.waits.LONGEST_LINE", 10)
    turned_away = [run for run in batch(quota(20), 50, 50).runs if not run.ok]
    assert len(turned_away) == 20
    assert all(run.engine.reason == "line_full" and run.seconds < 0.01 for run in turned_away)
    assert all(run.engine.last.outcome is LIMITED for run in turned_away)


@pytest.mark.parametrize("safety", ["read", "write"])
@pytest.mark.parametrize(("back_at", "success", "load"), [(3, 0.995, 1.7), (99, 0, 1.11)])
def test_unlimited_attempts_ride_out_a_restart(safety, back_at, success, load):
    def serve(run, attempt):
        return (0.005, OK) if attempt.started > back_at else (0.0005, REFUSED)

    world = steady(serve, UNLIMITED, rate=50, seconds=6, timeout=6, safety=safety)
    assert world.success >= success and world.load <= load


def test_unlimited_attempts_are_no_storm_under_overload():
    bucket = Bucket(75, 3)
    world = steady(lambda run, attempt: (0.005, OK if bucket.take(attempt.started) else DOWN), UNLIMITED)
    assert world.success >= 0.5 and world.load <= 1.85


@pytest.mark.parametrize("budget", [Budget(), Budget(ratio=0, reserve=1), None])
def test_unlimited_attempts_with_no_deadline_end_at_max_wait(budget):
    policy = Policy(retry=Retry(attempts=None, max_wait=20), budget=budget)
    world = batch(lambda run, attempt: (0.001, DOWN), 30, 30, policy, timeout=float("inf"))
    assert all(17 < run.seconds <= 20.1 for run in world.runs)


AUTO = Policy(attempt_timeout="auto")


def test_a_learned_timeout_retries_hung_attempts_within_a_few_p99s(chance):
    def serve(run, attempt):
        return 99 if attempt.started > 2 and chance.random() < 0.005 else chance.uniform(0.01, 0.03), OK

    world = steady(serve, AUTO, seconds=30)
    assert world.success == 1 and world.load > 1 and max(run.seconds for run in world.runs) < 0.35


@pytest.mark.parametrize("usual", [0.005, 0.02, 0.1])
def test_a_learned_timeout_fails_no_call_when_all_become_ten_times_slower(chance, usual):
    def serve(run, attempt):
        return usual * chance.uniform(0.5, 1.5) * (10 if attempt.started > 4 else 1), OK

    world = steady(serve, Policy(attempt_timeout="auto", breaker=Breaker()), seconds=20)
    assert world.success == 1 and world.load <= 1.1


def test_with_every_breaker_open_one_is_probed_within_five_seconds():
    def serve(run, attempt):
        return 0.005, DOWN if attempt.started < 3 else OK

    world = steady(serve, Policy(breaker=Breaker(consecutive=2)), replicas=3, seconds=12)
    assert "breaker" in {run.engine.reason for run in world.runs}
    assert all(run.ok for run in world.runs if run.started > 7)


@pytest.mark.parametrize(
    "sickness", [(0.001, DOWN), (99, OK), (0.001, LIMITED), (0.001, Outcome("status", 404))]
)
@pytest.mark.parametrize(("rate", "work"), [(0.2, 0.02), (100, 0.3)])
def test_a_quiet_or_busy_client_sends_few_writes_to_the_sick_one_of_two(sickness, rate, work):
    def serve(run, attempt):
        return sickness if attempt.replica.address == "r0" else (work, OK)

    calls = 300 if rate < 1 else 1500
    assert steady(serve, replicas=2, rate=rate, seconds=calls / rate, safety="write").success >= 0.9


def test_a_404_that_every_replica_gives_counts_against_none(chance):
    world = steady(
        lambda run, attempt: (0.005, Outcome("status", 404) if chance.random() < 0.4 else OK), replicas=3
    )
    used = collections.Counter(run.engine.attempts[0].replica for run in world.runs)
    assert min(used.values()) > len(world.runs) / 4


def test_a_replica_with_a_long_poll_keeps_its_share():
    world, route = (
        World(lambda run, attempt: (5 if run is poll else 0.02, OK)),
        route_of(Policy(), replicas=3),
    )
    poll = world.call(route)
    runs = [world.call(route, number / 30) for number in range(300)]
    world.play()
    for half in (runs[:150], runs[150:]):
        assert sum(run.engine.last.replica is poll.engine.last.replica for run in half) > 35


@pytest.mark.parametrize("body", ["open", "broken"])
def test_a_stream_counts_against_its_replica_until_its_body_ends_whole(body):
    route, used = route_of(Policy(), replicas=3), collections.Counter()
    for now in range(120):
        engine = engine_of(route)
        attempt = engine.advance(now).attempt
        engine.report(attempt, OK, now + 0.03, streaming=True)
        used[attempt.replica.address] += 1
        if attempt.replica.address != "r0" or body == "broken":
            engine.body_ended(Outcome("lost") if attempt.replica.address == "r0" else OK)
    assert used["r0"] <= 10


def test_a_few_items_that_are_always_refused_do_not_sink_a_batch():
    serve = quota(100)
    world = World(lambda run, attempt: (0.005, LIMITED) if run in doomed else serve(run, attempt))
    route = route_of(Policy())
    doomed = {world.call(route, 0, 30) for _ in range(1000)} & set(world.runs[::20])
    assert all(run.ok for run in world.play().runs if run not in doomed) and world.load < 2.5


def test_a_declared_limiter_with_a_small_burst_loses_no_call(chance):
    bucket = Bucket(50, 5)
    world = World(lambda run, attempt: (0.02, OK if bucket.take(attempt.started) else LIMITED))
    route = route_of(Policy(rate_limit=RateLimit()))
    for _ in range(1200):
        world.call(route, chance.uniform(0, 30), 10)
    assert world.play().success == 1 and world.load < 1.1


def test_unlimited_attempts_outlast_small_bursts_and_many_errors(chance):
    bucket = Bucket(20, 2)
    world = batch(
        lambda run, attempt: (0.005, OK if bucket.take(attempt.started) else LIMITED), 300, 300, UNLIMITED
    )
    assert world.success == 1 and world.load < 2.6
    testing.reset()
    assert (
        steady(
            lambda run, attempt: (0.005, DOWN if chance.random() < 0.5 else OK), UNLIMITED, timeout=5
        ).success
        > 0.99
    )


def test_workers_that_share_a_quota_do_not_starve_those_in_line():
    world = batch(quota(20), 335, 30, timeout=5)
    assert sum(not run.ok for run in world.runs) <= 12


def test_a_replica_whose_attempts_always_lose_to_their_hedges_is_avoided():
    def serve(run, attempt):
        return 99 if attempt.replica.address == "r0" else 0.005, OK

    world = steady(serve, Policy(hedge=Hedge(delay=0.05), budget=None), replicas=2, rate=5, seconds=60)
    assert world.success == 1 and world.load < 1.06
