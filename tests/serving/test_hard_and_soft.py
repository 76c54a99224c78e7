"""What arrives below a handler, through every client: hard from a read, and soft from a write."""

import asyncio
import contextlib
import time

import grpc
import pytest

import hedgerow
import hedgerow_grpc
from hedgerow import Policy
from hedgerow._base import wire
from hedgerow.adapter import Request, Server
from hedgerow.testing import virtual_clock
from protos.witness_pb2 import Note
from tests.support import Stopwatch, adapters, eventually
from tests.support.servers import ALL_KINDS, GRPC_KINDS, grpc_serving, serving
from tests.support.witness import HANG, Step

STREAMING = ("grpc-plain", "grpc-interceptor", "grpc-aio", "grpc-aio-interceptors")


def handler(safety, milliseconds, **options):
    return Request(Server("http", **options), {wire.TIMEOUT: str(milliseconds)}, declared=safety)


def told(arrival):
    """The hard and the soft timeout, in seconds."""
    headers = arrival.headers
    return tuple(
        int(headers[name]) / 1000 if name in headers else None for name in (wire.TIMEOUT, wire.SOFT_TIMEOUT)
    )


async def test_a_read_passes_its_deadline_on_as_hard_until_it_writes(connect, witness, spans):
    client = connect()
    with handler("read", 5000, tracer_provider=spans.provider):
        assert "soft" not in _explained(client)
        for call in (client.read, client.write, client.read):
            await call(headers={wire.SOFT_TIMEOUT: "1"})
        assert "s, soft, from the deadline of" in _explained(client) or "interceptor" in client.name
    (hard, no_soft), *later = map(told, witness.arrivals)
    assert 3 < hard < 4.98 and no_soft is None
    assert [no_hard for no_hard, _ in later] == [None, None] and hard >= later[0][1] >= later[1][1] > 1
    if client.name in adapters.GRPC:
        assert [arrival.native_timeout > 200 for arrival in witness.arrivals] == [False, True, True]
    kinds = [span.attributes["hedgerow.deadline.kind"] for span in spans.having("hedgerow.deadline.kind")]
    assert kinds == ["soft", "hard", "soft", "soft"]  # the request's span comes first


def _explained(client):
    read = "witness.Witness/Read" if client.name in adapters.GRPC else f"GET {client.origin}/read"
    return "" if "interceptor" in client.name else hedgerow.explain(client.client, read)


async def test_a_writes_calls_are_neither_cut_nor_refused(connect, witness, caplog):
    witness.script(Step(delay=0.4))
    client = connect()
    with handler("write", 200):
        assert [(await call()).answer for call in (client.read, client.write)] == ["ok", "ok"]
    assert told(witness.arrivals[1]) == (None, 0)
    assert caplog.text.count("has no time limit of its own") == 1 and "safety=" in caplog.text


async def test_a_limit_of_ones_own_is_hard_in_a_write_and_goes_beside_the_soft_one(connect, witness, caplog):
    witness.script(HANG)
    with handler("write", 100):
        reply = await connect(Policy(timeout=0.5)).write()
    hard, soft = told(witness.arrivals[0])
    assert isinstance(reply.error, hedgerow.DeadlineExceeded) and soft < 0.1 and soft < hard <= 0.5
    assert "no time limit" not in caplog.text


@pytest.mark.parametrize("adapter", ["grpc-aio", "requests"])
async def test_honest_work_may_take_minutes_when_nobody_set_a_limit(connect, witness, caplog):
    with virtual_clock() as clock:
        witness.script(then=lambda: clock.advance(290) or Step(delay=0.1))
        assert (await connect().write()).answer == "ok"
        assert "has no time limit of its own" in caplog.text


async def test_an_undeclared_method_that_is_cut_is_warned_of_once_and_may_be_cleaned_up(caplog):
    natives = []

    async def reserve(request, context):
        natives.append(context.time_remaining())
        await asyncio.sleep(float(request))
        return b""

    async with grpc_serving(
        "grpc-aio", {"Do": grpc.unary_unary_rpc_method_handler(reserve)}, bare=True
    ) as plain:
        await plain.channel_ready()
        call = hedgerow_grpc.aio.intercept_channel(plain).unary_unary("/test.Test/Do")
        for _ in range(2):
            with handler(None, 300):
                with pytest.raises(hedgerow.DeadlineExceeded):
                    await call(b"5")
                await call(b"0.2")
    assert [seconds > 200 for seconds in natives] == [False, True] * 2
    assert caplog.text.count("Policy(safety='write')") == 1


async def _download(client):
    """Open a stream, and give a function that reads what is left of it."""
    if "aio" in client.name:
        call = client.stub.Download(Note())
        await call.read()

        async def rest():
            count = 0
            while await call.read() is not grpc.aio.EOF:
                count += 1
            return count

        return rest
    call = client.stub.Download(Note())
    await asyncio.to_thread(next, call)
    return lambda: asyncio.to_thread(lambda: len(list(call)))


@pytest.mark.parametrize("adapter", STREAMING)
async def test_a_stream_that_an_http_handler_relays_outlives_its_deadline(connect, witness):
    witness.script(Step(messages=12, gap=0.1))
    client = connect()
    with handler("read", 1000) as request:
        rest = await _download(client)
        request.respond(200, [])
        assert await rest() == 11
    hard, soft = told(witness.arrivals[0])
    assert hard is None and 0 < soft < 1 and witness.arrivals[0].native_timeout > 1e6


@pytest.mark.parametrize("adapter", STREAMING)
@pytest.mark.parametrize("step", [HANG, Step(messages=100, gap=0.1)], ids=["silent", "flowing"])
async def test_one_that_it_reads_itself_is_cancelled_at_the_deadline(connect, witness, spans, step):
    witness.script(step)
    client, watch = connect(), Stopwatch()
    with handler("read", 600), pytest.raises(hedgerow.DeadlineExceeded) as caught:
        await (await _download(client))()
    assert 0.5 < watch.seconds < 4 and caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    await eventually(lambda: witness.arrivals[0].cancelled and spans.reasons == ["deadline"])


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("adapter", ["requests"])
async def test_a_slow_read_still_records_its_usage(kind, connect, witness):
    client = connect()

    def report():
        time.sleep(0.3)
        client.client.post(f"{client.origin}/usage")

    async with serving(kind, report) as ask:
        await ask([(wire.TIMEOUT, "150"), ("x-request-grace-ms", "10000")])
        await eventually(lambda: witness.count == 1)


@pytest.mark.parametrize("kind", ["asgi-inside", "asgi-around", "aiohttp"])
@pytest.mark.parametrize("bare", [False, True])
async def test_a_late_reads_caller_is_answered_on_time_and_its_handler_goes_on(kind, bare):
    answered, saved = asyncio.Event(), []

    async def verify():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(answered.wait(), 0.3 if bare else 5)
        await asyncio.sleep(0.1)
        saved.append(hedgerow.remaining())

    async with serving(kind, verify, bare=bare) as ask:
        seen = await ask([(wire.TIMEOUT, "150")])
        answered.set()
        await eventually(lambda: saved)
    expected = ("ok", None, [None]) if bare else ("deadline", "close", [0])
    assert (seen.answer, seen.headers.get("connection"), saved) == expected


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_a_soft_deadline_that_has_run_out_refuses_nothing(kind):
    seen = []
    async with serving(kind, lambda: seen.append(hedgerow.remaining()), shedding=hedgerow.Shedding()) as ask:
        assert (await ask([(wire.SOFT_TIMEOUT, "0")])).answer == "ok"
    assert seen == [0]


@pytest.mark.parametrize("adapter", ["grpc-future"])
@pytest.mark.parametrize("kind", sorted(set(ALL_KINDS) - set(GRPC_KINDS)))
async def test_futures_that_a_post_leaves_running_finish(kind, connect, witness):
    witness.script(Step(delay=0.5))
    client, futures = connect(), []
    async with serving(kind, lambda: futures.append(client.stub.Write.future(Note()))) as ask:
        assert (await ask([(wire.TIMEOUT, "300")], "POST")).answer == "ok"
        assert await asyncio.to_thread(futures[0].exception) is None
