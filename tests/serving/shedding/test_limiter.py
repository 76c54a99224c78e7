"""The limiter in virtual time. Unless a test says otherwise, a server can carry 200 requests a second."""

import functools
import math
import os

import pytest

from hedgerow import Shedding
from hedgerow._serving.request import Server
from hedgerow._serving.shedding.lanes import KEPT_ROUTES
from hedgerow._serving.shedding.limiter import Limiter
from tests.serving.shedding.simulated import burst, count, goodput, serve_on_loop, serve_with_workers, traffic

# Each server, and the work of a request that gives it that capacity.
SERVERS = {
    "semaphore": (functools.partial(serve_with_workers, workers=10), 0.05),
    "threads": (functools.partial(serve_with_workers, workers=10, threads=True), 0.05),
    "asgi-loop": (functools.partial(serve_on_loop, one_by_one=False, overhead=0.0001), 0.0049),
    "grpc-loop": (functools.partial(serve_on_loop, one_by_one=True, overhead=0.0001), 0.0049),
}
every_server = pytest.mark.parametrize(("serve", "work"), SERVERS.values(), ids=SERVERS)
unlimited = functools.partial(serve_with_workers, workers=math.inf)


def exponential(mean):
    return lambda chance, now: chance.expovariate(1 / mean)


def changing(before, at, after):
    return lambda chance, now: (before if now < at else after) * chance.uniform(0.9, 1.1)


@every_server
@pytest.mark.parametrize("rate", [250, 600])
@pytest.mark.parametrize("varied", [False, True])
def test_a_cold_server_under_overload_answers_in_time(serve, work, rate, varied):
    visits = serve(traffic(rate, 0, 10, exponential(work) if varied else work, timeout=0.5))
    assert goodput(visits, 0, 10) >= 170


def test_without_a_limit_that_binds_the_same_server_collapses():
    visits = traffic(600, 0, 5, 0.05, timeout=0.5)
    assert goodput(serve_with_workers(visits, 10, settings=Shedding(max_concurrent=10_000)), 1, 5) < 20


@every_server
def test_callers_need_no_deadline(serve, work):
    assert goodput(serve(traffic(600, 0, 12, work)), 7, 12) >= 170


@every_server
def test_it_stops_with_the_overload_and_later_lets_a_burst_through(serve, work):
    calm = traffic(100, 0, 3, work) + traffic(100, 8, 16, work) + burst(100, 14, work)
    visits = serve(calm + traffic(600, 3, 8, work, timeout=0.5))
    assert count(visits, "shed", 3, 8) > 1000 and count(visits, "shed", 8.5) == 0


@every_server
@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1)])
def test_it_follows_a_lasting_change_of_latency_under_overload(serve, work, before, after):
    visits = serve(traffic(600, 0, 15, changing(work * before, 5, work * after), timeout=0.5))
    assert goodput(visits, 10, 15) >= 170 / after


@every_server
def test_repeats_are_refused_first(serve, work):
    visits = serve(traffic(600, 0, 8, work, timeout=0.5, repeats=0.5))
    repeats, firsts = ([visit for visit in visits if visit.repeat is kind] for kind in (True, False))
    assert count(repeats, "ok", 3) < 0.2 * count(firsts, "ok", 3)


@every_server
@pytest.mark.parametrize("seed", range(3))
def test_half_capacity_and_short_bursts_shed_nothing(serve, work, seed):
    visits = traffic(100, 0, 30, exponential(work), repeats=0.1, seed=seed)
    # Each brings half a second's worth of work.
    visits += burst(100, 10, work) + traffic(500, 20, 20.2, work, seed=seed)
    assert count(serve(visits), "shed") == 0


@pytest.mark.parametrize("threads", [False, True])
def test_a_few_slow_workers_at_half_capacity_shed_nothing(threads):
    assert count(serve_with_workers(traffic(2, 0, 2000, exponential(1)), 4, threads=threads), "shed") == 0


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_pause_of_the_loop_sheds_nothing(one_by_one):
    visits = traffic(100, 0, 10, 0.005) + burst(1, 5, 0.7)
    assert count(serve_on_loop(visits, one_by_one=one_by_one), "shed") == 0


def test_a_loop_that_is_busy_with_other_work_sheds_nothing():
    assert count(serve_on_loop(traffic(100, 0, 30, 0.0005), one_by_one=False, background=0.03), "shed") == 0


HEALTHY = {
    "fast and slow": lambda chance, now: chance.choice([0.005, 0.005, 0.3, 2, 10]),
    "a long tail": lambda chance, now: chance.lognormvariate(0, 1.5),
    "all slow": exponential(3),
    "suddenly slower": changing(0.02, 10, 0.8),
    "a stall": lambda chance, now: 0.05 + (11 - now if 10 < now < 11 else 0),
}


@pytest.mark.parametrize("work", HEALTHY.values(), ids=HEALTHY)
@pytest.mark.parametrize("rate", [20, 200])
def test_slow_is_not_overloaded(work, rate):
    assert count(unlimited(traffic(rate, 0, 40, work)), "shed") == 0


def test_a_gradual_slowdown_costs_only_a_brief_experiment():
    visits = unlimited(traffic(200, 0, 40, lambda chance, now: min(0.05 + max(now - 10, 0) / 20, 0.8)))
    assert count(visits, "shed") < 300 and count(visits, "shed", 27) == 0


def test_other_routes_neither_hide_an_overloaded_one_nor_pay_for_it():
    pooled = traffic(600, 0, 12, 0.05, timeout=0.5)
    others = [
        visit
        for rate, work in ((500, 0.002), (300, 0.02), (100, 3))
        for visit in traffic(rate, 0, 12, work, route=f"/{work}", limited=False)
    ]
    serve_with_workers(pooled + others, 10)
    assert goodput(pooled, 5, 12) >= 170 and count(others, "shed", 5) == 0


def test_routes_that_share_a_pool_share_a_limit():
    routes = [traffic(30, 0, 10, 0.02 + 0.06 * i / 19, route=f"/{i}", timeout=0.5) for i in range(20)]
    assert goodput(serve_with_workers([visit for route in routes for visit in route], 10), 0, 10) >= 170


def test_a_hung_route_is_refused_alone_until_it_answers_again():
    healthy = traffic(100, 0, 30, 0.03)
    hung = traffic(200, 5, 30, changing(99, 15, 0.03), route="/hung", timeout=1)
    unlimited(healthy + hung)
    assert count(hung, "shed", 10, 15) > 900 and count(hung, "shed", 22) == count(healthy, "shed") == 0


def uniform(low, high):
    return lambda chance, now: chance.uniform(low, high)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("healthy", "rate", "doomed", "timeout"),
    [
        (0.1, 15, 99, 1),
        (changing(0.1, 4, 0.15), 15, 99, 1),
        (0.02, 5, 99, 1),
        (uniform(0.05, 0.5), 24, 0.5, 0.3),
    ],
    ids=["a tenant hangs", "the rest slow a little", "nearly all hang", "too little time"],
)
def test_timeouts_beside_prompt_answers_are_no_queue(healthy, rate, doomed, timeout, seed):
    visits = traffic(100, 0, 4, healthy, seed=seed) + traffic(rate, 4, 60, healthy, seed=seed)
    assert count(unlimited(visits + traffic(90, 4.01, 60, doomed, timeout=timeout, seed=seed)), "shed") == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_slower_service_that_most_callers_give_up_on_costs_only_an_experiment(seed):
    patient = traffic(100, 0, 4, 0.05, seed=seed) + traffic(25, 4, 60, 0.5, seed=seed)
    unlimited(patient + traffic(100, 4.01, 60, 0.5, timeout=0.3, seed=seed))
    assert count(patient, "shed", 15) == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("work", "timeout", "outage"), [(0.05, 1, 3), (0.5, 2, 6), (0.05, 10, 12)])
def test_refusals_end_with_a_dependencys_outage(work, timeout, outage, seed):
    end = 10 + outage
    visits = traffic(100, 0, 40, lambda _, now: 99 if 10 < now < end else work, timeout=timeout, seed=seed)
    assert count(unlimited(visits), "shed", 10, end) > 0
    assert count(visits, "shed", end + outage / 8 + 2 * work + 0.1) <= 2


@pytest.mark.parametrize("seed", range(3))
def test_a_limit_goes_when_an_outage_becomes_partial(seed):
    healthy = traffic(100, 0, 4, 0.05, seed=seed) + traffic(25, 8, 40, 0.05, seed=seed)
    unlimited(healthy + traffic(80, 4, 40, 99, timeout=1, seed=seed))
    assert count(healthy, "shed", 16) == 0


@pytest.mark.parametrize(("workers", "after", "share"), [(10, 0.05, 0.85), (2, 0.3, 0.5)])
def test_an_overload_that_outlasts_an_outage_is_still_limited(workers, after, share):
    """Probes must not swamp a small pool, where one place too many already causes timeouts."""
    visits = traffic(600, 0, 30, lambda _, now: 0.05 if now < 5 else 99 if now < 8 else after, timeout=0.5)
    assert goodput(serve_with_workers(visits, workers), 15, 30) >= share * workers / after


def test_impatient_callers_cause_no_shedding():
    visits = traffic(100, 0, 10, 0.2) + traffic(1000, 2, 10, 0.2, timeout=0.03)
    assert count(unlimited(visits), "shed") == 0


def test_a_fixed_limit_is_exact_and_holds_repeats_to_half_after_a_refusal():
    limiter = Limiter(Shedding(max_concurrent=4))
    permits = [limiter.admit(0, "/", repeat=True) for _ in range(4)]
    assert all(permits) and limiter.admit(0, "/", repeat=False) is None
    permits[0].release(0)
    assert limiter.admit(0.5, "/", repeat=True) is None
    limiter.admit(0.5, "/", repeat=False).release(0.5)
    assert limiter.admit(2, "/", repeat=True)


def test_a_pool_that_dropped_its_whole_queue_is_tried_again():
    limiter = Limiter(Shedding())
    admitted = [bool(limiter.admit(i / 100, None, repeat=False, pooled=True)) for i in range(150)]
    assert admitted[0] and not admitted[-1]
    assert limiter.admit(2.5, None, repeat=False, pooled=True).start(2.5)
    assert limiter.admit(2.5, None, repeat=False, pooled=True)


def test_the_table_of_routes_is_bounded():
    limiter = Limiter(Shedding())
    for i in range(3 * KEPT_ROUTES):
        permit = limiter.admit(i, f"/{i}", repeat=False)
        permit.start(i)
        permit.release(i + 0.02)
    assert len(limiter.lanes._habits) == KEPT_ROUTES


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_inherits_no_place_and_no_lock():
    limiter = Server("http", shedding=Shedding(max_concurrent=1)).limiter
    permit = limiter.admit(0, "/", repeat=False)
    with limiter.lock:
        if (child := os.fork()) == 0:
            os._exit(0 if not limiter.lock.locked() and limiter.admit(0, "/", repeat=False) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert permit and limiter.admit(0, "/", repeat=False) is None
