"""Breakers and fallbacks, through every client adapter."""

import asyncio
import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hedgerow
from hedgerow import Breaker, Policy, Retry
from hedgerow._calling.engine import Send
from hedgerow.adapter import Outcome, Replicas
from hedgerow.testing import virtual_clock
from tests.support import adapters, eventually
from tests.support.adapters import fallback_value
from tests.support.engines import World, engine_of, route_of
from tests.support.witness import DOWN, HANG, Step

GUARDED = Policy(timeout=10, retry=None, breaker=Breaker(consecutive=3))


async def fail(client, times):
    for _ in range(times):
        assert (await client.read()).answer != "ok"


async def test_it_opens_refuses_and_closes_after_one_probe(adapter, connect, witness, spans):
    witness.script(then=DOWN)
    client = connect(GUARDED)
    with virtual_clock() as clock:
        await fail(client, 3)
        refused = await client.read()
        assert isinstance(refused.error, hedgerow.CircuitOpen) and isinstance(
            refused.error, client.library_error
        )
        assert refused.answer == ("unavailable" if adapter in adapters.GRPC else "error")
        assert (witness.count, spans.reasons[-1]) == (3, "breaker")

        clock.advance(30)
        await fail(client, 3)
        assert witness.count == 4

        clock.advance(30)
        witness.script(Step(delay=0.4))
        replies = await asyncio.gather(*(client.read() for _ in range(5)))
        assert [reply.answer for reply in replies].count("ok") == 1 and witness.count == 5
        assert (await client.read()).answer == "ok"


async def test_a_dead_dependency_opens_it(connect, dead_address):
    client = connect(GUARDED, to=[dead_address])
    await fail(client, 3)
    assert isinstance((await client.read()).error, hedgerow.CircuitOpen)


async def test_it_counts_the_last_attempt_of_each_call_and_no_client_error(connect, witness):
    witness.script(*[DOWN, DOWN, Step()] * 2, *[Step("not_found")] * 3)
    client = connect(Policy(retry=Retry(initial_backoff=0), breaker=Breaker(consecutive=1)))
    answers = [(await client.read()).answer for _ in range(6)]
    assert answers == ["ok"] * 2 + ["not_found"] * 3 + ["ok"]


async def test_a_server_that_sheds_does_not_open_it(connect, witness):
    witness.script(*[Step("unavailable", unprocessed=True, wait=0.1)] * 5)
    client = connect(GUARDED)
    await fail(client, 5)
    assert (await client.read()).answer == "ok"


async def test_impatient_callers_cannot_open_it(connect, witness):
    witness.script(then=Step(delay=0.05))
    client = connect(Policy(breaker=Breaker(consecutive=3)))
    for _ in range(50):
        with hedgerow.deadline(0.001):
            assert not isinstance((await client.read()).error, hedgerow.CircuitOpen)
    assert (await client.read()).answer == "ok"


async def test_timeouts_open_it_when_the_attempt_had_its_time(connect, witness):
    witness.script(then=HANG)
    client = connect(Policy(timeout=0.4, breaker=Breaker(consecutive=2)))
    await fail(client, 2)
    assert isinstance((await client.read()).error, hedgerow.CircuitOpen)


async def test_no_lock_is_held_during_a_call(connect, witness):
    witness.script(then=Step(delay=1))
    client = connect(GUARDED)
    await asyncio.gather(*(client.read() for _ in range(10)))
    assert witness.count == 10 and witness.arrivals[-1].at - witness.arrivals[0].at < 1


async def test_calls_from_before_it_opened_cause_no_transition(connect, witness):
    witness.script(*[Step("unavailable", delay=1)] * 3, *[DOWN] * 3)
    client = connect(Policy(retry=None, breaker=Breaker(consecutive=3, cooldown=0.05)))
    stale = asyncio.gather(*(client.read() for _ in range(3)))
    await eventually(lambda: witness.count == 3)
    await fail(client, 3)
    await asyncio.sleep(0.06)
    assert (await client.read()).answer == "ok"
    await stale
    assert (await client.read()).answer == "ok"


@pytest.mark.parametrize("adapter", adapters.REPLICATED)
async def test_hosts_and_replicas_have_their_own(connect, witness, new_witness):
    healthy = new_witness()
    witness.script(then=DOWN)
    await fail(connect(GUARDED), 4)
    assert (await connect(GUARDED, to=[healthy.address]).read()).answer == "ok"
    both = connect(GUARDED, to=[witness.address, healthy.address], target="both")
    answers = [(await both.read()).answer for _ in range(16)]
    assert witness.count <= 3 + 3 and answers.count("ok") >= 13


async def test_the_fallback_serves_failures_timeouts_and_refusals(adapter, connect, witness, spans, caplog):
    errors = []

    def fallback(error):
        errors.append(error)
        return fallback_value(adapter, "cached")

    witness.script(Step("not_found"), DOWN, HANG)
    client = connect(Policy(timeout=0.4, retry=None, breaker=Breaker(consecutive=2), fallback=fallback))
    assert (await client.read()).answer == "not_found"
    assert [(await client.read()).text for _ in range(3)] == ["cached"] * 3
    assert all(isinstance(error, client.library_error) for error in errors)
    assert isinstance(errors[1], hedgerow.DeadlineExceeded) and isinstance(errors[2], hedgerow.CircuitOpen)
    assert ["hedgerow.call.fallback" in span.attributes for span in spans.calls] == [False, True, True, True]
    assert caplog.text.count("served the fallback") == 1 and spans.all_ended()


async def test_a_fallback_that_raises_keeps_the_original_as_context(connect, witness, spans):
    witness.script(DOWN)
    client = connect(Policy(retry=None, fallback=lambda error: 1 / 0))
    with pytest.raises(ZeroDivisionError) as raised:
        await client.read()
    assert isinstance(raised.value.__context__, client.library_error) and spans.all_ended()


async def test_an_async_fallback_is_for_async_calls_only(adapter, connect, witness):
    async def fallback(error):
        return fallback_value(adapter, "cached")

    witness.script(DOWN)
    refused = pytest.raises(hedgerow.ConfigError, match="fallback is async")
    with contextlib.nullcontext() if adapter in adapters.ASYNC else refused:
        client = connect(Policy(retry=None, fallback=fallback))
    if adapter in adapters.ASYNC:
        assert (await client.read()).text == "cached"


@pytest.mark.parametrize("adapter", adapters.ASYNC)
async def test_a_timeout_inside_a_cancelling_block_still_counts(connect, witness):
    witness.script(then=HANG)
    client = connect(Policy(timeout=0.4, breaker=Breaker(consecutive=1)))
    with contextlib.suppress(hedgerow.DeadlineExceeded):
        async with hedgerow.deadline(0.35):
            await client.read()
    await asyncio.sleep(0.01)
    assert isinstance((await client.read()).error, hedgerow.CircuitOpen)


@pytest.mark.parametrize("kind", ["put", "write"])
async def test_a_fallback_covers_a_write_only_from_a_pattern_that_names_it(adapter, connect, witness, kind):
    witness.script(then=DOWN)
    policy = Policy(retry=None, fallback=lambda error: fallback_value(adapter, "queued"))
    assert (await connect(policy).call(kind, "")).answer == "unavailable"
    assert (await connect({adapters.pattern(adapter, kind): policy}).call(kind, "")).text == "queued"


def test_a_fault_that_arrives_as_an_impatient_callers_time_runs_out_is_not_counted():
    route = route_of(Policy(timeout=5, breaker=Breaker(consecutive=3)))
    world = World(lambda run, attempt: (0.16, Outcome("status", 502)))
    for number in range(20):
        world.call(route, number, timeout=0.18)
    patient = [world.call(route, 30 + number, timeout=5) for number in range(4)]
    world.play()
    assert [run.engine.reason == "breaker" for run in (world.runs[19], patient[0], patient[-1])] == [
        False,
        False,
        True,
    ]


def test_threads_that_race_for_a_probe_all_find_the_healthy_replica():
    settings = Breaker(consecutive=1, cooldown=1e-6)
    route = route_of(Policy(retry=None, breaker=settings), replicas=2)

    def call(_):
        engine = engine_of(route)
        if isinstance(step := engine.advance(time.monotonic()), Send):
            attempt = step.attempt
            sick = attempt.replica.address == "r0"
            engine.report(attempt, Outcome("status", 503) if sick else Outcome("ok"), time.monotonic())
        return engine.reason

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            reasons = set(pool.map(call, range(2000)))
    finally:
        sys.setswitchinterval(interval)
    assert reasons == {"ok", "not_retryable"}


def test_it_probes_at_once_when_its_channel_turns_ready():
    class Channel(Replicas):
        def is_ready(self, address):
            return world.now > 2

    world = World(lambda run, attempt: (0.001, Outcome("ok") if world.now > 2 else Outcome("status", 503)))
    route = route_of(GUARDED, replicas=Channel(["r0"]))
    for number in range(40):
        world.call(route, number / 10)
    assert [run.engine.reason for run in world.play().runs[20:22]] == ["breaker", "ok"]
