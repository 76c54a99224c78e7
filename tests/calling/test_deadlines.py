"""Promise 1, through every client adapter: time only shrinks."""

import math
import pickle

import pytest

import hedgerow
from hedgerow import Hedge, Policy, Retry
from tests.support import Stopwatch, adapters, eventually
from tests.support.witness import DOWN, HANG, Step


async def test_a_retry_carries_one_header_with_what_is_left(connect, witness):
    witness.script(Step("unavailable", delay=0.3))
    client = connect(Policy(timeout=1, retry=Retry(initial_backoff=0.125, jitter="grpc")))
    assert (await client.read(headers={"x-request-timeout-ms": "99000"})).answer == "ok"
    first, second = witness.arrivals
    assert 0.6 < first.timeout <= 1 and second.timeout <= 0.6
    assert [name for name, _ in second.pairs].count("x-request-timeout-ms") == 1


@pytest.mark.parametrize("adapter", adapters.HEDGING)
async def test_a_hedge_carries_what_is_left(connect, witness):
    witness.script(HANG)
    assert (await connect(Policy(timeout=1, hedge=Hedge(delay=0.4))).read()).answer == "ok"
    assert witness.arrivals[1].timeout <= 0.6


async def test_the_shortest_limit_wins(connect, witness):
    client = connect(Policy(timeout=5))
    with hedgerow.deadline(2), hedgerow.deadline(60):
        await client.read()
    with hedgerow.deadline(60):
        await client.read()
    assert [round(arrival.timeout + 0.45) for arrival in witness.arrivals] == [2, 5]


async def test_there_is_no_minimum_timeout(connect, witness):
    client = connect()
    await client.read()
    for _ in range(5):
        with hedgerow.deadline(0.019):
            await client.read()
    await eventually(lambda: witness.count > 1)
    assert all(arrival.timeout <= 0.019 for arrival in witness.arrivals[1:])


async def test_a_hung_server_gives_a_deadline_error_of_both_types(connect, witness, spans):
    witness.script(HANG)
    client, watch = connect(Policy(timeout=0.3)), Stopwatch()
    error = (await client.read()).error
    assert 0.25 < watch.seconds < 2
    assert isinstance(error, hedgerow.DeadlineExceeded) and isinstance(error, client.library_error)
    assert "(deadline)" in error.__notes__[0]
    await eventually(lambda: witness.arrivals[0].cancelled)
    assert (witness.count, spans.reasons) == (1, ["deadline"])


async def test_nothing_starts_after_the_deadline(connect, witness, spans):
    client = connect()
    with hedgerow.deadline(0):
        error = (await client.read()).error
    assert isinstance(error, hedgerow.DeadlineExceeded) and isinstance(error, client.library_error)
    assert (witness.count, spans.reasons, spans.attempts) == (0, ["deadline"], [])
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


async def test_a_wait_that_does_not_fit_returns_the_real_failure_and_spends_nothing(connect, witness, spans):
    witness.script(DOWN, DOWN)
    budget = hedgerow.Budget(ratio=0, reserve=1)
    slow = Retry(initial_backoff=20, max_backoff=20, jitter="equal")
    assert (await connect(Policy(timeout=5, retry=slow, budget=budget)).read()).answer == "unavailable"
    assert (await connect(Policy(budget=budget)).read()).answer == "ok"
    assert spans.reasons == ["deadline", "ok"]


async def test_an_attempt_timeout_is_retried(connect, witness):
    witness.script(HANG)
    watch = Stopwatch()
    assert (await connect(Policy(timeout=5, attempt_timeout=0.3)).read()).answer == "ok"
    assert 0.28 < watch.seconds < 2 and witness.count == 2
    assert all(arrival.timeout <= 0.3 for arrival in witness.arrivals)


async def test_a_servers_own_timeout_at_the_end_of_an_attempt_counts_as_ours(connect, witness, spans):
    late = Step("deadline", delay=0.42)
    witness.script(late, Step(), late)
    assert (await connect(Policy(attempt_timeout=0.5)).read()).answer == "ok"
    assert (await connect(Policy(timeout=0.5)).read()).answer in ("deadline", "error")
    assert (witness.count, spans.reasons) == (3, ["ok", "deadline"])


@pytest.mark.parametrize("adapter", [*adapters.GRPC, "requests"])
async def test_a_call_with_no_limit_at_all_still_ends(connect, witness, monkeypatch):
    monkeypatch.setattr("hedgerow_grpc._client.call.DEFAULT_TIMEOUT", 0.3)
    monkeypatch.setattr("hedgerow_http._client.sender.DEFAULT_TIMEOUT", 0.3)
    witness.script(HANG, then=Step(delay=0.5))
    error = (await connect().read()).error
    assert isinstance(error, hedgerow.DeadlineExceeded) and "default limit of 5 minutes" in error.__notes__[0]
    assert (await connect(Policy(timeout=math.inf)).read()).answer == "ok"
    assert (await connect().read(timeout=5)).answer == "ok"
    assert witness.count == 3


async def test_a_huge_timeout_is_usable(connect, witness):
    assert (await connect(Policy(timeout=1e18)).read()).answer == "ok"
    assert witness.arrivals[0].timeout > 1e6


async def test_detached_work_has_no_deadline(connect):
    client = connect()
    with hedgerow.deadline(0), hedgerow.detached():
        assert (await client.read()).answer == "ok"
