"""Promises 2, 3 and 4, through every client adapter: writes, budgets and hints."""

import asyncio
import logging

import pytest

import hedgerow
from hedgerow import Budget, Policy, Retry
from hedgerow.testing import virtual_clock
from tests.support import Stopwatch, adapters, eventually
from tests.support.adapters import pattern
from tests.support.witness import DOWN, HANG, OK, Step

FAST = Retry(initial_backoff=0.001)


async def test_a_read_is_retried_and_counts_its_attempts(connect, witness):
    witness.script(DOWN, DOWN)
    reply = await connect().read("hello", headers={"x-mine": "kept", "x-previous-attempts": "7"})
    assert (reply.answer, reply.text) == ("ok", "hello")
    assert [arrival.headers.get("x-previous-attempts") for arrival in witness.arrivals] == [None, "1", "2"]
    assert all(arrival.headers["x-mine"] == "kept" for arrival in witness.arrivals)


@pytest.mark.parametrize(
    ("kind", "step", "arrivals", "reason"),
    [
        ("read", DOWN, 3, "attempts"),
        ("put", DOWN, 3, "attempts"),
        ("read", Step("not_found"), 1, "not_retryable"),
        ("read", Step("internal", wait=0.001), 1, "not_retryable"),
        ("read", Step("conflict", wait=0.001), 1, "not_retryable"),
        ("read", Step("rate_limited", wait=0.001), 3, "attempts"),
        ("read", Step("unavailable", stop=True), 1, "server_stop"),
        ("read", Step("unavailable", wait=61), 1, "deadline"),
        ("write", DOWN, 1, "unsafe"),
        ("write", Step("unavailable", wait=0.001), 1, "unsafe"),
        ("write", Step("unavailable", unprocessed=True), 3, "attempts"),
        ("write", Step("rate_limited", stop=True), 1, "server_stop"),
    ],
)
async def test_what_is_retried(connect, witness, spans, kind, step, arrivals, reason):
    witness.script(then=step)
    reply = await connect(Policy(timeout=60, retry=FAST)).call(kind, "")
    assert (reply.answer, witness.count, spans.reasons) == (step.answer, arrivals, [reason])


async def test_on_replaces_the_retried_statuses(connect, witness):
    witness.script(Step("internal"), DOWN)
    assert (await connect(Policy(retry=Retry(on=["internal", 500]))).read()).answer == "unavailable"
    assert witness.count == 2


async def test_retries_can_be_turned_off(connect, witness):
    witness.script(DOWN)
    assert (await connect(Policy(retry=None)).read()).answer == "unavailable"


async def test_a_write_whose_answer_is_lost_runs_once(connect, witness, spans):
    witness.script(HANG)
    policy = Policy(attempt_timeout=0.2)
    assert isinstance((await connect(policy).write()).error, hedgerow.DeadlineExceeded)
    assert (witness.count, spans.reasons) == (1, ["unsafe"])


async def test_a_refusal_is_no_earlier_attempt(connect, witness):
    witness.script(Step("unavailable", unprocessed=True))
    assert (await connect().write()).answer == "ok"
    assert "x-previous-attempts" not in witness.arrivals[1].headers


@pytest.mark.parametrize("safety", ["read", "idempotent", "keyed"])
async def test_only_a_pattern_that_names_a_write_makes_it_safe(adapter, connect, witness, caplog, safety):
    witness.script(then=DOWN)
    policy = Policy(safety=safety, retry=FAST)
    for _ in range(2):
        await connect(policy).write(headers={"idempotency-key": "proves-nothing"})
    assert witness.count == 2
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert sum("is not retried, because nothing says that it is safe" in each for each in warnings) == 1
    await connect({pattern(adapter, "write"): policy}).write()
    assert witness.count == 5


async def test_a_keyed_call_has_one_key_and_waits_for_its_first_run(adapter, connect, witness):
    witness.script(DOWN, Step("conflict", wait=0.01), OK, OK, DOWN)
    client = connect({pattern(adapter, "write"): Policy(safety="keyed")})
    for headers in ({}, {}, {"idempotency-key": "mine"}):
        assert (await client.write(headers=headers)).answer == "ok"
    keys = [
        value for arrival in witness.arrivals for name, value in arrival.pairs if name == "idempotency-key"
    ]
    assert keys[0] == keys[1] == keys[2] != keys[3]
    assert keys[4:] == ["mine", "mine"]


async def test_an_override_lasts_for_its_block_only(connect, witness):
    witness.script(then=DOWN)
    client, left = connect(), asyncio.Event()

    async def write_later():
        await left.wait()
        await client.write()

    with hedgerow.override(safety="idempotent", timeout=4), hedgerow.override(retry=Retry(attempts=2)):
        await client.write()
        later = asyncio.create_task(write_later())
    assert witness.count == 2 and 3 < witness.arrivals[0].timeout <= 4
    left.set()
    await later
    assert witness.count == 3


async def test_a_hint_is_waited_out(connect, witness):
    witness.script(Step("unavailable", wait=0.2))
    assert (await connect(Policy(timeout=5)).read()).answer == "ok"
    assert witness.arrivals[1].at - witness.arrivals[0].at >= 0.2


async def test_a_hint_that_does_not_fit_is_not_slept(connect, witness):
    witness.script(Step("unavailable", wait=20))
    watch = Stopwatch()
    assert (await connect(Policy(timeout=10)).read()).answer == "unavailable"
    assert watch.seconds < 5 and witness.count == 1


async def test_a_long_hint_is_waited_out_when_the_user_gave_the_time(connect, witness):
    witness.script(Step("rate_limited", wait=45))
    with virtual_clock() as clock, hedgerow.deadline(3600):
        assert (await connect().read()).answer == "ok"
    assert sum(clock.waits) > 44 and witness.count == 2


@pytest.mark.parametrize("answer", ["unavailable", "rate_limited"])
async def test_with_no_time_given_a_long_hint_comes_back_as_it_is(adapter, connect, witness, answer):
    witness.script(Step(answer, wait=0.01), Step(answer, wait=45))
    reply = await connect().read(headers={"x-stainless-retry-count": "0"})
    assert (reply.answer, witness.count) == (answer, 2)
    assert adapter in adapters.GRPC or "x-should-retry" not in reply.response.headers


@pytest.mark.parametrize("adapter", ["httpx", "requests"])
async def test_a_call_with_a_short_timeout_does_not_sleep_for_a_long_hint(connect, witness):
    witness.script(Step("unavailable", wait=20))
    client = connect().client
    assert (await asyncio.to_thread(client.get, witness.address, timeout=4)).status_code == 503


@pytest.mark.parametrize("adapter", adapters.HTTP)
async def test_a_repeat_that_is_not_authorized_gives_the_first_answer(connect, witness):
    witness.script(DOWN, Step(401))
    assert ((await connect().read()).answer, witness.count) == ("unavailable", 2)


async def test_the_reserve_covers_a_few_errors_and_the_budget_an_outage(connect, witness):
    client = connect(Policy(retry=Retry(initial_backoff=0.2, jitter="equal"), budget=Budget(window=600)))
    witness.script(*[Step("unavailable", delay=0.2)] * 6)
    assert {reply.answer for reply in await asyncio.gather(*(client.read() for _ in range(6)))} == {"ok"}
    witness.script(then=DOWN)
    witness.arrivals.clear()
    for _ in range(20):
        await asyncio.gather(*(client.read() for _ in range(10)))
    assert 200 + 4 <= witness.count <= 200 + 10 + 10  # the reserve, and the credit of ten calls in flight


async def test_clients_built_for_each_request_share_the_budget(connect, witness):
    witness.script(then=DOWN)
    policy = Policy(retry=FAST, budget=Budget(ratio=0, reserve=3, window=60))
    with virtual_clock() as clock:
        for _ in range(5):
            await connect(policy).read()
        assert witness.count == 5 + 3
        await connect(policy, target="another").read()
        assert witness.count == 8 + 3
        clock.advance(64)
        await connect(policy).read()
        assert witness.count == 11 + 3


@pytest.mark.parametrize("adapter", adapters.ASYNC)
@pytest.mark.parametrize("step", [HANG, Step("unavailable", wait=1)], ids=["in an attempt", "in a wait"])
async def test_cancelling_leaves_nothing_behind(connect, witness, spans, step):
    witness.script(step)
    client, before = connect(), asyncio.all_tasks()
    call = asyncio.create_task(client.read())
    await eventually(lambda: witness.count if step is HANG else spans.attempts)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call, 0.01)
    await (eventually(lambda: witness.arrivals[0].cancelled) if step is HANG else asyncio.sleep(1.3))
    assert witness.count == 1 and witness.arrivals[0].cancelled == (step is HANG)
    assert spans.all_ended() and spans.reasons == ["cancelled"]
    assert asyncio.all_tasks() == before


async def test_an_override_ends_also_beneath_a_later_one(connect, witness):
    witness.script(then=DOWN)
    client, left = connect(), asyncio.Event()

    async def write_later():
        with hedgerow.override(timeout=5):
            await left.wait()
            await client.write()

    with hedgerow.override(safety="read"):
        later = asyncio.create_task(write_later())
        await asyncio.sleep(0)
    left.set()
    await later
    assert witness.count == 1


@pytest.mark.parametrize("first_may_have_run", [True, False])
async def test_unprocessed_reaches_the_caller_only_if_true_of_every_attempt(
    adapter, connect, witness, first_may_have_run
):
    witness.script(
        *[DOWN] * first_may_have_run, then=Step("unavailable", unprocessed=True, headers=[("x-own", "1")])
    )
    reply = await connect({pattern(adapter, "write"): Policy(safety="keyed", retry=FAST)}).write()
    headers = dict(tuple(reply.error.trailing_metadata())) if reply.error else reply.response.headers
    assert (reply.answer, headers["x-own"]) == ("unavailable", "1")
    assert ("x-request-unprocessed" in headers) != first_may_have_run
