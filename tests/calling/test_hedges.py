"""Hedges and replicas, through every client adapter that has them."""

import asyncio

import pytest

from hedgerow import Budget, Hedge, Policy, Retry, testing
from tests.support import Stopwatch, adapters, eventually
from tests.support.witness import DOWN, HANG, OK, Step, Witness

hedging = pytest.mark.parametrize("adapter", adapters.HEDGING)
replicated = pytest.mark.parametrize("adapter", adapters.REPLICATED)

HEDGED = Policy(timeout=10, hedge=Hedge(delay=0.1))


@pytest.fixture(autouse=True)
def first_attempts_arrive_first(monkeypatch):
    monkeypatch.setattr(Witness, "in_order", True)


def outcomes(spans):
    return [
        (s.attributes["hedgerow.attempt.kind"], s.attributes["hedgerow.attempt.outcome"])
        for s in spans.attempts
    ]


@hedging
async def test_a_slow_read_is_hedged_and_the_loser_cancelled(adapter, connect, witness, spans):
    witness.script(HANG)
    watch = Stopwatch()
    assert (await connect(HEDGED).read("a")).text == "a"
    assert watch.seconds < 5
    assert outcomes(spans) == [("first", "cancelled"), ("hedge", "ok")]
    assert all(span.status.is_ok for span in spans.ended) and spans.all_ended()
    if adapter not in ("httpx", "httpx2"):
        await eventually(lambda: witness.arrivals[0].cancelled)


@pytest.mark.parametrize("adapter", ["httpx", "httpx2"])
async def test_a_blocked_loser_is_closed_when_it_returns(connect, witness):
    witness.script(Step(delay=0.4, messages=1000, gap=0.02))
    assert (await connect(HEDGED).read()).answer == "ok"
    await eventually(lambda: witness.arrivals[0].cancelled)


@pytest.mark.parametrize("adapter", ["httpx", "requests"])
async def test_blocking_calls_past_the_pool_run_unhedged(connect, witness, monkeypatch):
    monkeypatch.setattr("hedgerow._targets.target.THREADED_RACES", 1)
    testing.reset()
    witness.script(then=Step(delay=0.5))
    client = connect(HEDGED)
    assert {reply.answer for reply in await asyncio.gather(client.read(), client.read())} == {"ok"}
    assert witness.count == 3
    await asyncio.sleep(0.4)
    await client.read()
    assert witness.count == 5


@hedging
@pytest.mark.parametrize("kind", ["put", "write"])
async def test_only_reads_are_hedged(connect, witness, kind):
    witness.script(Step(delay=0.3))
    assert (await connect(HEDGED).call(kind, "")).answer == "ok"
    assert witness.count == 1


@hedging
@pytest.mark.parametrize(
    "failure", [DOWN, Step("not_found"), Step("rate_limited", wait=1), Step("unavailable", stop=True)]
)
async def test_a_hedge_that_fails_never_beats_a_running_attempt(connect, witness, spans, failure):
    witness.script(Step(delay=0.5), failure)
    assert (await connect(HEDGED).read()).answer == "ok"
    assert outcomes(spans) == [("first", "ok"), ("hedge", "failed")]


@hedging
async def test_the_first_attempts_own_answer_is_final(connect, witness):
    witness.script(Step("not_found", delay=0.5), HANG)
    assert (await connect(HEDGED).read()).answer == "not_found"


@hedging
async def test_an_empty_budget_skips_only_the_hedge(connect, witness):
    witness.script(Step(delay=0.3))
    assert (await connect(Policy(hedge=Hedge(delay=0.01), budget=Budget(reserve=0))).read()).answer == "ok"
    assert witness.count == 1


@hedging
async def test_a_hint_holds_back_new_hedges(connect, witness):
    witness.script(HANG, Step("unavailable", wait=1))
    assert (await connect(Policy(timeout=9, hedge=Hedge(delay=0.7, attempts=3))).read()).answer == "ok"
    assert witness.arrivals[2].at - witness.arrivals[1].at >= 1


@hedging
async def test_the_larger_attempts_caps_the_total(connect, witness):
    witness.script(then=Step("unavailable", delay=0.2))
    await connect(Policy(retry=Retry(attempts=4), hedge=Hedge(delay=0.02))).read()
    assert witness.count == 4


@hedging
async def test_the_delay_is_learned(connect, witness):
    client = connect(Policy(timeout=10, hedge=Hedge(percentile=50)))
    witness.script(Step(delay=0.3))
    for _ in range(20):
        await client.read()
    assert witness.count == 20
    witness.script(HANG)
    assert (await client.read()).answer == "ok"


@replicated
async def test_first_attempts_are_spread(connect, witness, new_witness):
    replicas = [witness, new_witness(), new_witness()]
    for replica in replicas:
        replica.script(then=Step(delay=0.3))
    client = connect(to=[replica.address for replica in replicas])
    await client.read()  # a burst on new channels would all go to the one that connects first
    await asyncio.gather(*(client.read() for _ in range(24)))
    assert all(replica.count >= 2 for replica in replicas)


@replicated
@pytest.mark.parametrize("step", [DOWN, Step(delay=1)], ids=["retry", "hedge"])
async def test_a_repeat_goes_to_another_replica(connect, witness, new_witness, step, first_replica_first):
    healthy = new_witness()
    witness.script(then=step)
    healthy.script(then=OK)
    client = connect(HEDGED, to=[witness.address, healthy.address])
    for _ in range(4):
        assert (await client.read()).answer == "ok"
    assert healthy.count == 4 and witness.count >= 1


@pytest.mark.parametrize("adapter", adapters.HTTP)
async def test_a_connect_failure_makes_a_write_safe_on_http(
    connect, witness, dead_address, first_replica_first, spans
):
    reply = await connect(Policy(retry=None), to=[dead_address, witness.address]).write()
    assert (reply.answer, witness.count, len(spans.attempts)) == ("ok", 1, 2)


@pytest.mark.parametrize("adapter", adapters.GRPC)
async def test_a_connect_failure_proves_nothing_on_grpc(connect, dead_address, spans):
    assert (await connect(to=[dead_address]).write()).answer == "unavailable"
    assert spans.reasons == ["unsafe"]


@pytest.mark.parametrize("adapter", ["httpx", "requests"])
async def test_one_targets_blocked_losers_leave_others_their_hedges(
    connect, witness, new_witness, monkeypatch
):
    monkeypatch.setattr("hedgerow._targets.target.THREADED_RACES", 1)
    other = new_witness()
    witness.script(then=HANG)
    other.script(HANG)
    stuck = asyncio.create_task(connect(Policy(timeout=1, hedge=Hedge(delay=0.01))).read())
    await eventually(lambda: witness.count == 2)
    assert (await connect(HEDGED, to=[other.address]).read()).answer == "ok"
    await stuck


@hedging
async def test_every_attempt_that_may_be_hedged_states_a_timeout(connect, witness):
    await connect(Policy(hedge=Hedge())).read()
    assert witness.arrivals[0].timeout > 25


@replicated
async def test_a_replica_that_says_wait_is_left_alone(connect, witness, new_witness, first_replica_first):
    healthy = new_witness()
    witness.script(then=Step("unavailable", wait=120))
    client = connect(Policy(timeout=9), to=[witness.address, healthy.address])
    assert {(await client.read()).answer for _ in range(12)} == {"ok"} and witness.count <= 1
