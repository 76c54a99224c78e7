"""The line under real drivers. `tests/calling/test_troubles.py` has its decisions, in virtual time."""

import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hedgerow
from hedgerow import Policy, RateLimit, Retry
from hedgerow._targets.line import Line
from hedgerow._targets.target import target_named
from hedgerow.adapter import AsyncSender, Call, Client, Description, Operation, Outcome, Reply, run_async
from tests.support import adapters, eventually
from tests.support.witness import DOWN, HANG, OK, Step


def waiting(target):
    return sum(len(line.tickets) for line in list(target_named(target).lines.open.values()))


async def test_a_batch_that_is_rate_limited_once_all_succeeds(connect, witness):
    # The answers are slow, so that every first attempt has arrived before a retry does.
    witness.script(*[Step("rate_limited", wait=0.5, delay=0.2)] * 24)
    client = connect(Policy(timeout=20))
    replies = await asyncio.gather(*(client.read() for _ in range(24)))
    assert {reply.answer for reply in replies} == {"ok"} and witness.count == 48


async def test_a_call_whose_turn_never_comes_gives_the_last_real_answer(connect, witness, spans):
    witness.script(then=Step("rate_limited", wait=0.05))
    client = connect(Policy(timeout=20), target="vendor")
    replies = await asyncio.gather(*(client.read("why") for _ in range(8)))
    assert {reply.answer for reply in replies} == {"rate_limited"} and set(spans.reasons) == {"attempts"}
    assert witness.count < 3 * 8 and waiting("vendor") == 0


async def test_each_credential_has_its_own_line(connect, witness):
    client = connect(Policy(timeout=5, rate_limit=RateLimit(rate=0.1)))
    answers = [(await client.read(headers={"x-api-key": key})).answer for key in ("ash", "elm", "ash")]
    assert answers[:2] == ["ok", "ok"] and witness.count == 2


async def test_a_known_rate_is_paced(connect, witness):
    client = connect(Policy(rate_limit=RateLimit(rate=20)))
    started = time.monotonic()
    assert {reply.answer for reply in await asyncio.gather(*(client.read() for _ in range(6)))} == {"ok"}
    assert witness.arrivals[-1].at - started >= 5 / 20


async def test_unlimited_attempts_outlast_the_budget(connect, witness):
    witness.script(*[DOWN] * 4)
    policy = Policy(timeout=20, retry=Retry(attempts=None), budget=hedgerow.Budget(reserve=0))
    assert (await connect(policy).read()).answer == "ok" and witness.count == 5


async def test_a_learned_timeout_retries_a_hung_attempt(connect, witness):
    client = connect(Policy(timeout=25, attempt_timeout="auto"), target="stock")
    await client.read()
    for latency in target_named("stock")._latencies.values():
        for _ in range(100):
            latency.answered(0.05)
    witness.script(HANG, then=OK)
    assert (await client.read()).answer == "ok"
    assert witness.arrivals[-1].at - witness.arrivals[1].at < 5


@pytest.mark.parametrize("adapter", adapters.ASYNC)
async def test_a_cancelled_call_leaves_the_line(connect, witness):
    witness.script(Step("rate_limited", wait=9))
    call = asyncio.create_task(connect(target="vendor").read())
    await eventually(lambda: waiting("vendor") == 1)
    call.cancel()
    await eventually(lambda: waiting("vendor") == 0)


class Throttled(Exception):
    pass


def throttled_once(hint, **options):
    """A sync and an async function of one target, which refuse the first call with each argument."""
    seen = set()

    def blocking(name):
        if name not in seen:
            seen.add(name)
            raise Throttled
        return name

    async def awaiting(name):
        return blocking(name)

    protect = hedgerow.protect(
        Policy(timeout=60), on=Throttled, safety="read", wait_hint=lambda _: hint, target="vendor"
    )
    return protect(blocking), protect(awaiting)


def test_one_line_serves_threads_and_event_loops():
    blocking, awaiting = throttled_once(0.2)

    async def many(prefix):
        return await asyncio.gather(*(awaiting((prefix, number)) for number in range(20)))

    with ThreadPoolExecutor(22) as pool:
        loops = [pool.submit(asyncio.run, many(prefix)) for prefix in "ab"]
        assert list(pool.map(blocking, range(20))) == list(range(20))
    assert [len(loop.result()) for loop in loops] == [20, 20]


@pytest.mark.parametrize("fate", ["stopped", "closed"])
def test_a_loop_that_no_longer_runs_holds_up_nobody(fate):
    blocking, awaiting = throttled_once(0.1)
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    tasks = [loop.create_task(awaiting(number)) for number in range(500)]
    loop.call_soon(loop.stop)
    loop.run_forever()
    assert waiting("vendor") > 400
    if fate == "closed":
        loop.close()
    with hedgerow.deadline(10):
        assert blocking("behind them") == "behind them"
    if fate == "stopped":
        assert loop.run_until_complete(asyncio.gather(*tasks)) == list(range(500))
        loop.close()
    del tasks
    gc.collect()
    lines = target_named("vendor").lines.open
    asyncio.run(eventually(lambda: not any(line.tickets for line in list(lines.values()))))


async def test_closing_a_client_ends_its_async_calls_that_wait():
    class Refused(AsyncSender):
        async def send(self, attempt):
            return Reply(Outcome("status", 429, wait=20), None)

        def classify(self, attempt, error):
            raise error

    client, description = Client(blocking=False), Description(Operation("get", "vendor", declared="read"))
    call = asyncio.create_task(run_async(Call(client, description, Refused())))
    await eventually(lambda: waiting("vendor") == 1)
    client.close(lambda: RuntimeError("closed"))
    with pytest.raises(RuntimeError, match="closed"):
        await asyncio.wait_for(call, 10)
    assert waiting("vendor") == 0


async def test_waiting_calls_take_no_thread_and_are_not_polled(monkeypatch):
    polls, poll = [], Line.poll
    monkeypatch.setattr(Line, "poll", lambda *args: polls.append(1) or poll(*args))
    _, awaiting = throttled_once(25)
    threads = threading.active_count()
    calls = [asyncio.create_task(awaiting(number)) for number in range(2000)]
    await eventually(lambda: waiting("vendor") == 2000, 20)
    await asyncio.sleep(0.2)
    assert len(polls) <= 2 * 2000 and threading.active_count() <= threads
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    gc.collect(1)
    assert waiting("vendor") == 0
