"""Deadlines, hedges and cancellations must leave a client's connections as good as they found them."""

import asyncio
import contextlib
import functools
import importlib.metadata
import socket
import ssl
import time
import types

import anyio
import httpx
import pytest
import requests
import trustme

import hedgerow
import hedgerow.testing
from hedgerow import Breaker, Hedge, Policy
from hedgerow_http import intercept_client
from hedgerow_http._httpx.internals.http2 import cancelled_only_in_waits
from tests.support import Stopwatch, adapters, eventually
from tests.support.adapters import pooled_http_client
from tests.support.pools import PoolServer, churn, pooled
from tests.support.witness import Step

ASYNC_HTTPX = ["httpx-async", "httpx2-async"]
on_httpx = pytest.mark.parametrize("adapter", adapters.HTTPX)


@pytest.fixture(params=adapters.HTTP)
def adapter(request):
    return request.param


@pytest.fixture
def server():
    with PoolServer(streams=4) as server:
        yield server


@pytest.mark.parametrize(
    ("adapter", "http2"),
    [*((name, False) for name in adapters.HTTP), *((name, True) for name in adapters.HTTPX)],
)
async def test_the_whole_pool_serves_after_timeouts_hedges_and_cancellations(adapter, connect, http2):
    results = await churn(adapter, 4, 0.5, http2)
    assert results["whole pool"] == 4 and results["timed out"]
    assert set(+results) <= {"answered", "timed out", "cancelled", "whole pool"}


@pytest.mark.parametrize("kind", ["lock", "semaphore"])
@pytest.mark.parametrize("guarded", [True, False], ids=["hedgerow", "control"])
async def test_a_cancelled_waiter_strands_nobody_on_a_connections_lock(kind, guarded):
    """The control shows which versions of anyio need the workaround."""
    lock = anyio.Lock() if kind == "lock" else anyio.Semaphore(1)
    connection = types.SimpleNamespace(part=types.SimpleNamespace(**{f"_anyio_{kind}": lock}))

    async def wait():
        await (cancelled_only_in_waits(lambda: connection, lock.acquire()) if guarded else lock.acquire())

    await lock.acquire()
    cancelled = asyncio.create_task(wait())
    await asyncio.sleep(0)
    newcomer = asyncio.create_task(lock.acquire())
    cancelled.cancel()
    lock.release()
    for _ in range(10):
        await asyncio.sleep(0)
    fixed = tuple(map(int, importlib.metadata.version("anyio").split(".")[:2])) >= (4, 14)
    assert cancelled.cancelled() and newcomer.done() == (guarded or fixed)
    newcomer.cancel()


async def cancel_after(steps, coroutine):
    request = asyncio.create_task(coroutine)
    for _ in range(steps):
        await asyncio.sleep(0)
    request.cancel()
    await asyncio.gather(request, return_exceptions=True)


class Wrapper(httpx.AsyncBaseTransport):
    """A user's own, which does something with the response before it hands it on."""

    def __init__(self, inner):
        self.anything = [inner]

    async def handle_async_request(self, request):
        response = await self.anything[0].handle_async_request(request)
        await asyncio.sleep(0)
        return response

    async def aclose(self):
        await self.anything[0].aclose()


@pytest.mark.parametrize("adapter", ASYNC_HTTPX)
@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped"])
async def test_a_request_that_is_cancelled_at_any_step_gives_back_its_connection(
    adapter, connect, server, wrapped
):
    library = adapters.library_of(adapter)
    limits = library.Limits(max_connections=1, max_keepalive_connections=0)
    transport = library.AsyncHTTPTransport(verify=False, limits=limits)
    plain = library.AsyncClient(transport=Wrapper(transport) if wrapped else transport)
    client = connect(to=[server.address], client=plain)
    for steps in range(60):
        await cancel_after(steps, client.read())
        assert (await client.read()).answer == "ok", f"after a cancel at step {steps}"


@pytest.mark.parametrize("adapter", ASYNC_HTTPX)
async def test_a_cancel_at_any_step_harms_no_write_on_the_same_connection(adapter, connect, server):
    client = connect(to=[server.address], client=pooled(adapter, 1, http2=True))
    write = asyncio.create_task(client.write(path="/meet/2", headers={"x-text": "mine"}))
    await eventually(lambda: server.paths)
    for steps in range(40):
        await cancel_after(steps, client.read(path="/hang", headers={"x-text": f"step {steps}"}))
    assert (await client.write(path="/meet/2", headers={"x-text": "step 39"})).text == "step 39"
    assert ((await write).text, server.connections) == ("mine", 1)


@on_httpx
async def test_a_timeout_resets_its_stream_and_spares_the_others(adapter, connect, server):
    client = connect({"GET /hang": Policy(timeout=0.3)}, [server.address], client=pooled(adapter, 1, True))
    reader = asyncio.create_task(client.read(path="/hang"))
    await eventually(lambda: server.paths)
    write = asyncio.create_task(client.write(path="/meet/2"))
    errors = [(await reader).error, *[(await client.read(path="/hang")).error for _ in range(5)]]
    assert all(isinstance(error, hedgerow.DeadlineExceeded) for error in errors)
    assert [(await client.write(path="/meet/2")).answer, (await write).answer] == ["ok", "ok"]
    assert server.resets


@on_httpx
async def test_a_hedge_wins_on_the_same_connection(adapter, connect, server):
    client = connect(
        Policy(timeout=5, hedge=Hedge(delay=0.05)), [server.address], client=pooled(adapter, 1, True)
    )
    assert ((await client.read(path="/meet/2")).answer, server.connections) == ("ok", 1)


@on_httpx
async def test_http2_over_tls_goes_on_after_a_timeout(adapter, connect):
    authority, serving = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    serving.set_alpn_protocols(["h2"])
    with PoolServer(tls=serving) as server:
        plain = adapters.plain_http_client(adapter, http2=True)
        client = connect({"GET /hang": Policy(timeout=0.3)}, [server.address], client=plain)
        write = asyncio.create_task(client.write(path="/meet/2"))
        await eventually(lambda: server.paths)
        assert isinstance((await client.read(path="/hang")).error, hedgerow.DeadlineExceeded)
        long = {"x-text": "long" * 4000}
        assert (await client.write(path="/meet/2", headers=long)).text == long["x-text"]
        assert (await write).response.http_version == "HTTP/2"


@on_httpx
async def test_a_silent_http2_connection_is_replaced(adapter, connect, server):
    client = connect(Policy(attempt_timeout=0.3), [server.address], client=pooled(adapter, 1, True))
    await client.write()
    server.break_connections("silent")
    assert ((await client.read()).answer, server.connections) == ("ok", 2)


@pytest.mark.parametrize("how", ["closed", "silent"])
async def test_a_read_gets_past_a_pool_of_stale_connections(adapter, connect, server, how):
    client = connect(
        {"GET /*": Policy(attempt_timeout=0.3)}, [server.address], client=pooled(adapter, 5, False)
    )
    await asyncio.gather(*(client.write(path="/meet/5") for _ in range(5)))
    server.break_connections(how)
    assert (await client.read()).answer == "ok"


async def test_the_server_is_told_the_time_left_after_the_wait_for_a_connection(adapter, connect, witness):
    witness.script(Step(delay=0.4))
    client = connect(Policy(timeout=5), client=pooled_http_client(adapter, 1))
    first = asyncio.create_task(client.read())
    await eventually(lambda: witness.count)
    started = time.monotonic()
    await asyncio.gather(first, client.write())
    arrival = witness.arrivals[1]
    assert arrival.timeout == pytest.approx(5 - (arrival.at - started), abs=0.2)


async def test_a_wait_for_a_connection_opens_no_breaker_and_sends_nothing(adapter, connect, witness):
    witness.script(Step(messages=1_000_000, gap=0.05))
    policy = {"* /read": Policy(timeout=0.2, breaker=Breaker(consecutive=1))}
    client = connect(policy, client=pooled_http_client(adapter, 1))
    holder = await client.open()
    assert isinstance((await client.read()).error, hedgerow.DeadlineExceeded)
    await client.shut(holder)
    assert ((await client.read()).answer, witness.count) == ("ok", 2)


@pytest.mark.parametrize("adapter", ["requests"])
async def test_a_wait_for_a_connection_is_outside_the_default_limit(adapter, connect, witness, monkeypatch):
    monkeypatch.setattr("hedgerow_http._client.sender.DEFAULT_TIMEOUT", 0.4)
    witness.script(Step(delay=0.8))
    client = connect(client=pooled_http_client(adapter, 1))
    first = asyncio.create_task(client.read(timeout=5))
    await eventually(lambda: witness.count)
    assert [(await client.read()).answer, (await first).answer] == ["ok", "ok"]


@pytest.mark.parametrize("adapter", ["requests"])
@pytest.mark.parametrize("how", ["get", "send"])
def test_an_explicit_none_lifts_the_default_limit(adapter, witness, monkeypatch, how):
    monkeypatch.setattr("hedgerow_http._client.sender.DEFAULT_TIMEOUT", 0.1)
    witness.script(Step(302, headers=[("location", "/next")]), then=Step(delay=0.4))
    with intercept_client(requests.Session()) as session:
        request = requests.Request("GET", witness.address).prepare()
        get = functools.partial(
            *((session.get, witness.address) if how == "get" else (session.send, request))
        )
        assert get(timeout=None).status_code == 200
        with pytest.raises(hedgerow.DeadlineExceeded):
            get()


@pytest.mark.parametrize("adapter", ["httpx"])
@pytest.mark.parametrize(
    ("settings", "status"), [({}, 200), ({"timeout": 5.0}, 503)], ids=["default", "given"]
)
def test_only_a_timeout_that_the_user_gave_limits_the_waits(adapter, witness, settings, status):
    witness.script(Step("unavailable", wait=8))
    with hedgerow.testing.virtual_clock(), intercept_client(httpx.Client(verify=False, **settings)) as client:
        assert client.get(witness.address).status_code == status


@pytest.fixture
def unanswered_port():
    """The kernel ignores connections to a listener whose queue is full."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        with contextlib.suppress(TimeoutError):
            for _ in range(8):
                stack.enter_context(socket.create_connection(listener.getsockname(), timeout=0.05))
        yield listener.getsockname()[1]


@pytest.mark.parametrize("adapter", ["httpx", "httpx2", "requests"])
async def test_one_limit_covers_all_the_addresses_of_a_name(connect, witness, unanswered_port, monkeypatch):
    ports = [*[unanswered_port] * 7, witness.port]
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port)) for port in ports]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: found)
    client, watch = connect(Policy(timeout=0.2), to=[f"http://localhost:{witness.port}"]), Stopwatch()
    assert isinstance((await client.write()).error, hedgerow.DeadlineExceeded) and watch.seconds < 1.2
    await asyncio.sleep(1.7 - watch.seconds)
    assert witness.count == 0


# When one of these fails, the library has been mended, and that part of its `internals` can go.


async def test_httpcore_still_loses_a_place_to_a_cancellation(server):
    limits = httpx.Limits(max_connections=1, max_keepalive_connections=0)
    async with httpx.AsyncClient(verify=False, limits=limits, timeout=httpx.Timeout(5, pool=0.1)) as bare:
        with pytest.raises(httpx.PoolTimeout):
            for steps in range(60):
                await cancel_after(steps, bare.get(server.address))
                await bare.get(server.address)


@pytest.mark.parametrize("adapter", ASYNC_HTTPX)
async def test_httpcore_still_resets_no_stream(adapter, server):
    async with pooled(adapter, 1, http2=True) as bare:
        request = asyncio.create_task(bare.get(f"{server.address}/hang"))
        await eventually(lambda: server.paths)
        request.cancel()
        await asyncio.wait([request])
        await bare.get(server.address)
    assert (server.connections, server.resets) == (1, 0)


@pytest.mark.parametrize("adapter", ["httpx", "httpx2"])
async def test_httpcore_still_fails_every_stream_when_one_times_out(adapter, server):
    timeout = adapters.library_of(adapter).ReadTimeout
    with pooled(adapter, 1, http2=True) as bare:
        bare.get(server.address)
        hasty = asyncio.create_task(asyncio.to_thread(bare.get, f"{server.address}/hang", timeout=0.5))
        await eventually(lambda: server.paths["/hang"])
        with pytest.raises(timeout):
            await asyncio.to_thread(bare.get, f"{server.address}/after/3000", timeout=30)
        with pytest.raises(timeout):
            await hasty


@pytest.mark.parametrize("adapter", ["httpx", "httpx2", "requests"])
def test_blocking_libraries_still_give_each_address_the_whole_limit(adapter, unanswered_port, monkeypatch):
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", unanswered_port))] * 4
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: found)
    with (
        adapters.plain_http_client(adapter) as bare,
        pytest.raises(adapters.library_of(adapter).ConnectTimeout),
    ):
        watch = Stopwatch()
        bare.get(f"http://localhost:{unanswered_port}", timeout=0.05)
    assert watch.seconds >= 0.2


@pytest.mark.parametrize("adapter", ["aiohttp"])
async def test_aiohttp_still_tries_a_second_time_by_itself(adapter, witness):
    witness.script(Step(raw=b""))
    async with adapters.plain_http_client(adapter) as bare, bare.put(witness.address) as response:
        assert (response.status, witness.count) == (200, 2)
