"""A few generated workloads of each kind, through the real middleware. `benchmarks.shedding` runs more."""

import pytest

from tests.serving.shedding.simulated import count, serve_through_middleware, serve_with_workers
from tests.serving.shedding.workloads import (
    generate,
    healthy,
    hung_route,
    mixed_deadlines,
    no_queue,
    one_deadline,
    tiny_deadlines,
)


@pytest.mark.parametrize("kind", [healthy, hung_route, tiny_deadlines])
@pytest.mark.parametrize("seed", range(1, 4))
def test_no_healthy_request_is_refused(kind, seed):
    visits = [visit for visit in generate(kind, seed).run(serve_through_middleware) if visit.healthy]
    assert count(visits, "ok") == len(visits) > 0


@pytest.mark.parametrize(("serve", "seeds"), [(serve_through_middleware, 3), (serve_with_workers, 100)])
def test_a_tail_of_late_answers_is_not_taken_for_a_queue(serve, seeds):
    visits = [visit for seed in range(seeds) for visit in generate(no_queue, seed).run(serve)]
    assert count(visits, "late") > 0 and count(visits, "shed") == 0


@pytest.mark.parametrize(("kind", "least"), [(one_deadline, 0.8), (mixed_deadlines, 0.5)])
@pytest.mark.parametrize("seed", range(2))
def test_an_overloaded_pool_works_on_answers_that_come_in_time(kind, least, seed):
    workload = generate(kind, seed)
    served = workload.run(serve_through_middleware)
    bare = generate(kind, seed).run(serve_with_workers, shedding=None)
    assert workload.goodput(served) >= max(least, workload.goodput(bare))
    assert workload.first_refusal(served) <= 2.5
