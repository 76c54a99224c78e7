"""The limiter in virtual time. Unless a test says otherwise, a server can carry 200 requests a second."""

import functools
import math
import os
import random
import string

import pytest

from hedgerow import Shedding
from hedgerow._serving.request import Request, Server
from hedgerow._serving.shedding.limiter import Limiter
from hedgerow._serving.shedding.paths import KEPT_PATHS
from tests.serving.shedding.simulated import (
    Visit,
    burst,
    count,
    goodput,
    serve_on_loop,
    serve_through_middleware,
    serve_with_workers,
    traffic,
)
from tests.serving.shedding.workloads import Flow

# Each server, and the work of a request that gives it that capacity.
SERVERS = {
    "semaphore": (functools.partial(serve_with_workers, workers=10), 0.05),
    "threads": (functools.partial(serve_with_workers, workers=10, threads=True), 0.05),
    "threads-stock": (functools.partial(serve_with_workers, workers=10, threads=True, stated=False), 0.05),
    "asgi-loop": (functools.partial(serve_on_loop, like_grpc=False), 0.0049),
    "grpc-loop": (functools.partial(serve_on_loop, like_grpc=True), 0.0049),
}
every_server = pytest.mark.parametrize(("serve", "work"), SERVERS.values(), ids=SERVERS)
unlimited = functools.partial(serve_with_workers, workers=math.inf)


def exponential(mean):
    return lambda chance, now: chance.expovariate(1 / mean)


def uniform(low, high):
    return lambda chance, now: chance.uniform(low, high)


def changing(before, at, after):
    return lambda chance, now: (before if now < at else after) * chance.uniform(0.9, 1.1)


def named(parent):
    return lambda chance, now: parent + "".join(chance.choices(string.ascii_lowercase, k=8))


@every_server
@pytest.mark.parametrize(("rate", "varied"), [(250, True), (600, False)])
def test_a_cold_server_under_overload_answers_in_time(serve, work, rate, varied):
    visits = serve(traffic(rate, 0, 8, exponential(work) if varied else work, timeout=0.5))
    assert goodput(visits, 0, 8) >= 160 and goodput(visits, 4, 8) >= 175


def test_without_shedding_the_same_server_collapses():
    assert goodput(serve_with_workers(traffic(600, 0, 5, 0.05, timeout=0.5), 10, shedding=None), 1, 5) < 20


@pytest.mark.parametrize("kind", ["semaphore", "threads", "asgi-loop"])
def test_callers_who_state_no_deadline_are_taken_to_have_a_minute(kind):
    serve, work = SERVERS[kind]
    visits = serve(traffic(6, 0, 500, 100 * work))
    assert min(visit.ended for visit in visits if visit.end == "shed") > 60
    answered = [visit for visit in visits if visit.end == "ok" and 300 < visit.sent < 440]
    assert len(answered) > 0.85 * 2 * 140 and max(visit.ended - visit.sent for visit in answered) < 40


@every_server
def test_it_stops_with_the_overload_and_later_lets_a_slow_burst_through(serve, work):
    calm = traffic(100, 0, 9, work, timeout=0.5) + burst(70, 10, work, timeout=0.5)
    visits = serve(calm + traffic(600, 1, 4, work, timeout=0.5))
    assert count(visits, "shed", 1, 4) > 800 and count(visits, "shed", 4.5) == 0


@every_server
@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1)])
def test_it_follows_a_lasting_change_of_latency_under_overload(serve, work, before, after):
    visits = serve(traffic(400, 0, 9, changing(work * before, 3, work * after), timeout=0.5))
    assert goodput(visits, 6, 9) >= 170 / after


@every_server
def test_repeats_are_refused_first(serve, work):
    visits = serve(traffic(600, 0, 5, work, timeout=0.5, repeats=0.5))
    repeats, firsts = ([visit for visit in visits if visit.repeat is kind] for kind in (True, False))
    assert count(repeats, "ok", 2) < 0.2 * count(firsts, "ok", 2)


@every_server
def test_a_queue_that_loses_no_deadline_sheds_nothing(serve, work):
    visits = traffic(100, 0, 15, exponential(work), timeout=5, repeats=0.1) + burst(700, 2, work, timeout=5)
    assert count(serve(visits), "ok") == len(visits)


@every_server
def test_callers_with_no_deadline_are_served_and_do_not_hide_the_misses_of_the_rest(serve, work):
    unhurried = traffic(80, 0, 4, work)
    visits = serve(unhurried + traffic(500, 0, 4, work, timeout=0.5))
    assert goodput(visits, 2, 4) >= 170 and count(unhurried, "ok") == len(unhurried)


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("timeout", [5, 0.3])
def test_callers_that_each_wait_for_their_answer_are_not_refused(threads, timeout):
    """64 of them keep a queue standing before 16 workers, and every answer takes 0.2 s."""
    callers = Flow("/", timeout, 0.05, "constant").closed_loop(random.Random(0), 64, 0, 0, 8)
    visits = serve_with_workers(list(callers), 16, threads=threads, stated=False)
    assert count(visits, "ok") == len(visits) > 2500


@pytest.mark.parametrize("threads", [False, True])
def test_a_few_slow_workers_at_half_capacity_shed_nothing(threads):
    assert count(serve_with_workers(traffic(2, 0, 2000, exponential(1)), 4, threads=threads), "shed") == 0


@pytest.mark.parametrize("like_grpc", [False, True])
def test_a_pause_of_the_loop_sheds_nothing(like_grpc):
    visits = traffic(100, 0, 4, 0.005, timeout=1) + burst(1, 1, 0.7)
    assert count(serve_on_loop(visits, like_grpc=like_grpc), "ok") == len(visits)


@pytest.mark.parametrize("like_grpc", [False, True])
@pytest.mark.parametrize("rate", [150, 500])
def test_a_loop_whose_handlers_await_before_they_compute_answers_in_time(like_grpc, rate):
    visits = serve_on_loop(traffic(rate, 0, 6, 0.02, timeout=0.5), like_grpc=like_grpc, awaits=2)
    assert goodput(visits, 3, 6) >= 0.85 * 50


def test_a_loop_that_is_busy_with_other_work_sheds_nothing():
    visits = traffic(100, 0, 10, 0.0005, timeout=0.5)
    assert count(serve_on_loop(visits, like_grpc=False, background=0.03), "ok") == len(visits)


HEALTHY = {
    "fast and slow": lambda chance, now: chance.choice([0.005, 0.005, 0.3, 2, 10]),
    "a long tail": lambda chance, now: chance.lognormvariate(0, 1.5),
    "all slow": exponential(3),
    "ten times slower": lambda chance, now: (0.3 if now < 12 else 3) * chance.lognormvariate(0, 0.5),
    "steadily slower": lambda chance, now: 0.05 + max(now - 10, 0) / 5,
    "long polls go quiet": lambda chance, now: min(chance.expovariate(2 if now < 10 else 0.05), 20),
    "a stall": lambda chance, now: 0.05 + (11 - now if 10 < now < 11 else 0),
}


@pytest.mark.parametrize("work", HEALTHY.values(), ids=HEALTHY)
def test_slow_is_not_overloaded(work):
    assert count(serve_through_middleware(traffic(30, 0, 60, work, timeout=30), math.inf), "shed") == 0


@pytest.mark.parametrize("hits", [0.1, 0.5, 0.9])
def test_cache_hits_do_not_hide_a_queue(hits):
    misses = traffic(25, 0, 3, 0.1, timeout=1) + traffic(150, 3, 12, 0.1, timeout=1)
    cached = traffic(150 * hits / (1 - hits), 0, 12, 0.001, timeout=1, limited=False, seed=1)
    (serve_through_middleware if hits == 0.1 else serve_with_workers)(misses + cached, 5)
    assert goodput(misses, 7, 12) >= 0.85 * 50


def test_other_routes_neither_hide_an_overloaded_one_nor_pay_for_it():
    pooled = traffic(600, 0, 8, 0.05, route="/a", timeout=0.5)
    others = traffic(100, 0, 8, 3, route="/poll", limited=False)
    for rate, route in ((500, "/b"), (20, named("/u/")), (2, named("/v/")), (2, "/rare")):
        others += traffic(rate, 0, 8, 0.002, route=route, timeout=0.5, limited=False)
    serve_with_workers(pooled + others, 10)
    assert goodput(pooled, 2, 8) >= 170 and count(others, "ok") == len(others)


def test_names_in_a_path_share_a_limit_that_spares_a_prompt_sibling():
    pooled = traffic(600, 0, 8, 0.05, route=named("/u/"), timeout=0.5)
    sibling = traffic(8, 0, 8, 0.002, route="/u/me", timeout=0.5, limited=False)
    serve_with_workers(pooled + sibling, 10)
    assert goodput(pooled, 2, 8) >= 170 and count(sibling, "shed", 3) == 0


@pytest.mark.parametrize("rate", [30, 100])
def test_many_routes_share_a_pool(rate):
    visits = []
    for i, letter in enumerate(string.ascii_lowercase[:20]):
        visits += traffic(rate, 0, 8, 0.02 + 0.06 * i / 19, route=f"/{letter}", timeout=0.5)
    assert goodput(serve_with_workers(visits, 10), 3, 8) >= 170


@pytest.mark.parametrize(("work", "timeout", "outage"), [(0.05, 1, 3), (0.5, 2, 6), (0.05, 10, 12)])
def test_a_hang_is_no_queue(work, timeout, outage):
    visits = traffic(100, 0, 30, lambda _, now: 99 if 10 < now < 10 + outage else work, timeout=timeout)
    assert count(unlimited(visits), "late") > 100 and count(visits, "shed") == 0


@pytest.mark.parametrize(
    ("healthy", "rate", "doomed", "timeout"),
    [
        (0.1, 15, 99, 1),
        (changing(0.1, 4, 0.15), 15, 99, 1),
        (0.02, 0.5, 99, 1),
        (uniform(0.05, 0.5), 24, 0.5, 0.3),
        (0.2, 100, uniform(0.01, 0.2), 0.03),
    ],
    ids=["a tenant hangs", "the rest slow a little", "nearly all hang", "too little time", "tiny deadlines"],
)
def test_timeouts_beside_prompt_answers_cost_those_nothing(healthy, rate, doomed, timeout):
    visits = traffic(100, 0, 4, healthy, timeout=1) + traffic(rate, 4, 20, healthy, timeout=1)
    unlimited(visits + traffic(300, 4, 20, doomed, timeout=timeout))
    assert count(visits, "ok") == len(visits)


@pytest.mark.parametrize(("rate", "timeout"), [(150, 0.002), (300, 0.02)])
def test_a_flood_of_writes_with_tiny_deadlines_is_refused_before_it_costs_the_rest_anything(rate, timeout):
    healthy, flood = traffic(100, 0, 8, 0.05, timeout=1), traffic(rate, 2, 7, 0.05, timeout=timeout)
    serve_through_middleware(healthy + flood, 10, cancels=False, checks=False)
    assert count(healthy, "ok") == len(healthy) and count(flood, "shed") > len(flood) / 2


@pytest.mark.parametrize("median", [0.5, 0.8, 1.2])
@pytest.mark.parametrize("rate", [10, 60])
def test_a_slowdown_that_loses_deadlines_without_a_queue_costs_only_a_trial(median, rate):
    def work(chance, now):
        return (0.1 if now < 4 else median) * chance.lognormvariate(0, 0.4)

    bare = unlimited(traffic(rate, 0, 100, work, timeout=1), shedding=None)
    visits = unlimited(traffic(rate, 0, 100, work, timeout=1))
    assert count(bare, "ok") - count(visits, "ok") < 0.1 * len(visits)


@pytest.mark.parametrize(("longest", "trial"), [(55, 0), (120, 500)])
def test_long_polls_with_no_deadline_cost_at_most_one_trial(longest, trial):
    visits = unlimited(traffic(2, 0, 4000, lambda chance, now: min(chance.expovariate(0.002), longest)))
    first = min((visit.sent for visit in visits if visit.end == "shed"), default=0)
    assert count(visits, "shed", first + trial) == 0


@pytest.mark.parametrize("cancels", [False, True])
@pytest.mark.parametrize("slow", [0.03, 0.3])
def test_an_idle_server_with_some_slow_requests_refuses_none(slow, cancels):
    def work(chance, now):
        return chance.uniform(0.6, 1.4) if chance.random() < slow else 0.02

    visits = unlimited(traffic(50, 0, 300, work, timeout=1), cancels=cancels)
    assert count(visits, "late") > 100 and count(visits, "shed") == 0


def test_refusals_end_when_an_overload_gives_way_to_a_partial_hang():
    healthy = traffic(25, 4, 40, 0.05, timeout=1)
    hung = traffic(80, 4, 40, 99, timeout=1, limited=False)
    visits = serve_with_workers(traffic(600, 0, 4, 0.05, timeout=1) + healthy + hung, 10)
    assert count(visits, "shed", 0, 4) > 1000 and count(healthy, "shed", 12) == 0


def test_handlers_that_never_end_do_not_keep_a_route_shut():
    visits = traffic(600, 0, 4, 0.05, timeout=1) + traffic(100, 6, 20, 0.05, timeout=1)
    stuck = traffic(600, 4, 6, 999, timeout=1, limited=False)
    serve_with_workers(visits + stuck, 10, cancels=False)
    assert count(stuck, "late") > 50 and count(visits, "shed", 9) == 0


def test_refusals_end_soon_after_an_outage_that_began_under_overload():
    visits = traffic(600, 0, 4, 0.05, timeout=1) + traffic(100, 4, 20, changing(99, 12, 0.05), timeout=1)
    assert count(serve_with_workers(visits, 10), "shed", 14) == 0


@pytest.mark.parametrize(("workers", "after", "share"), [(10, 0.05, 0.85), (2, 0.32, 0.45), (10, 0.32, 0.5)])
def test_an_overload_that_outlasts_an_outage_is_still_limited(workers, after, share):
    visits = traffic(600, 0, 30, lambda _, now: 0.05 if now < 5 else 99 if now < 8 else after, timeout=0.5)
    assert goodput(serve_with_workers(visits, workers), 15, 30) >= share * workers / after


def test_it_copes_with_handlers_that_are_not_cancelled():
    visits = serve_with_workers(traffic(600, 0, 10, 0.05, timeout=0.5), 10, cancels=False)
    assert goodput(visits, 2, 10) >= 170


def test_an_earlier_burst_with_no_deadline_does_not_hide_an_overload():
    visits = burst(100, 0, 0.2) + traffic(35, 6, 26, 0.2, timeout=1)
    assert goodput(serve_through_middleware(visits, 4, cancels=False), 18, 26) >= 17  # of 20


def test_callers_with_no_deadline_who_fill_most_of_a_pool_do_not_hide_an_overload():
    hurried = [Visit(i / 25, 0.2, timeout=1) for i in range(1000)]
    unhurried = [Visit(i / 12, 0.2) for i in range(480)]
    serve_through_middleware(hurried + unhurried, 4, cancels=False)
    assert (
        count(unhurried, "ok") == len(unhurried) and goodput(hurried, 10, 40) >= 6
    )  # of the 8 that are left


def test_a_fixed_limit_is_exact_and_holds_repeats_to_half_after_a_refusal():
    limiter = Limiter(Shedding(max_concurrent=4))
    permits = [limiter.admit(0, "/", repeat=True) for _ in range(4)]
    assert all(permits) and limiter.admit(0, "/", repeat=False) is None
    permits[0].release(0)
    assert limiter.admit(0.5, "/", repeat=True) is None
    limiter.admit(0.5, "/", repeat=False).release(0.5)
    assert limiter.admit(2, "/", repeat=True)


def test_a_server_counts_as_refusing_for_a_moment_after_a_refusal():
    limiter = Limiter(Shedding(max_concurrent=1))
    permit = limiter.admit(0, "/", repeat=False)
    assert permit and not limiter.refusing(0)
    assert limiter.admit(1, "/", repeat=False) is None
    assert limiter.refusing(1.5) and not limiter.refusing(5)


def test_a_soft_deadline_that_runs_out_in_the_queue_counts_as_not_stated():
    permit = Limiter(Shedding()).admit(0, "/", repeat=False, pooled=True, deadline=0.001)
    assert permit.start(0.002, 0.001)


@pytest.mark.parametrize("late_by", [-0.01, 0.01])
def test_a_call_that_starts_late_does_not_end_the_refusals_before_the_pool(late_by):
    limiter = Limiter(Shedding())

    def admit(now):  # gRPC shows a call's deadline only once it has a thread
        return limiter.admit(now, "shop.Stock/Get", repeat=False, pooled=True)

    queued = [admit(0) for _ in range(100)]
    assert queued[0].start(0.1, 0.5) and queued[1].start(0.2, 0.5)
    limiter.waiting.note_miss(0.49, 0.49)
    queued[2].start(0.5 + late_by, 0.5)
    admit(0.6)  # the first after a lull always goes in, to see whether the pool is free
    assert admit(0.61) is None


def test_a_pool_that_dropped_its_whole_queue_is_tried_again():
    limiter = Limiter(Shedding())

    def admit(now):
        return limiter.admit(now, None, repeat=False, pooled=True, deadline=now + 1)

    queued = [admit(0) for _ in range(100)]
    assert queued[0].start(0.5, 1) and queued[1].start(1, 1)
    admitted = [bool(admit(1 + i / 100)) for i in range(500)]
    assert admitted[0] and not admitted[1] and any(admitted[2:100])


def test_the_table_of_paths_is_bounded():
    limiter = Limiter(Shedding())
    for i in range(3 * KEPT_PATHS):
        permit = limiter.admit(i, f"/service/Method{i}", repeat=False)
        permit.start(i)
        permit.release(i + 0.02)
    assert limiter.paths.by_hash.cache_info().currsize == KEPT_PATHS


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_inherits_no_place_and_no_lock():
    limiter = Server("http", shedding=Shedding(max_concurrent=1)).limiter
    permit = limiter.admit(0, "/", repeat=False)
    with limiter.lock:
        if (child := os.fork()) == 0:
            os._exit(0 if not limiter.lock.locked() and limiter.admit(0, "/", repeat=False) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert permit and limiter.admit(0, "/", repeat=False) is None


def test_a_refusal_leaves_a_programs_seeded_random_numbers_alone():
    server, before = Server("http", shedding=Shedding(max_concurrent=1)), random.getstate()
    with Request(server, {}), Request(server, {}) as second:
        assert second.refusal.status == 503
    assert random.getstate() == before
