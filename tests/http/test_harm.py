"""Under default settings, an intercepted HTTP client loses no write, repeats none and leaks nothing."""

import asyncio
import contextvars
import ssl

import httpx
import pytest
import trustme

import hedgerow
from hedgerow import Policy
from hedgerow.adapter._toolkit import wire
from hedgerow.testing import virtual_clock
from tests.support import adapters, eventually
from tests.support.adapters import plain_http_client, pooled_http_client
from tests.support.servers import serving
from tests.support.witness import DOWN, OK, Step


@pytest.fixture(params=adapters.HTTP)
def adapter(request):
    return request.param


def redirect(status, location):
    return Step(status, headers=[("location", location)])


@pytest.mark.parametrize("waits_for", ["the response", "the body", "a connection"])
async def test_a_write_that_outlives_its_handler_finishes(adapter, connect, witness, waits_for):
    client, loop = connect(client=pooled_http_client(adapter, 1)), asyncio.get_running_loop()
    witness.script(Step(messages=2, gap=0.45) if waits_for == "the body" else Step(delay=0.9))
    writes = [asyncio.create_task(client.write())] if waits_for == "a connection" else []
    await eventually(lambda: witness.count == len(writes))

    async def start(context):
        writes.append(asyncio.create_task(client.write("order"), context=context))
        await asyncio.sleep(0.1)

    def handler():
        asyncio.run_coroutine_threadsafe(start(contextvars.copy_context()), loop).result()

    async with serving("asgi-inside", handler, grace=0) as ask:
        assert (await ask([(wire.TIMEOUT, "600")])).answer == "ok"
        assert {reply.answer for reply in await asyncio.gather(*writes)} == {"ok"}
    assert witness.count == len(writes)


@pytest.mark.parametrize("adapter", [*adapters.HTTPX, "aiohttp"])
async def test_a_library_with_limits_of_its_own_gets_no_default_one(connect, witness):
    with virtual_clock() as clock:
        witness.script(lambda: clock.advance(31) or redirect(303, "/done"))
        assert (await connect().read()).answer == "ok"


async def test_an_override_of_safety_follows_the_callers_request_through_a_307(connect, witness):
    witness.script(redirect(307, "/moved here?a=b"), DOWN)
    with hedgerow.override(safety="read"):
        assert (await connect().write("a")).text == "a"
    assert witness.count == 3


def with_token_flow(adapter, url):
    """A client that posts to `url` for a token before each request to anywhere else."""
    plain = plain_http_client(adapter)

    class Flow(getattr(adapters.library_of(adapter), "Auth", object)):
        def auth_flow(self, request):
            yield type(request)("POST", url)
            yield request

    def auth(request):
        plain.post(url, auth=lambda same: same)
        return request

    async def middleware(request, handler):
        (await plain.post(url, middlewares=())).release()
        return await handler(request)

    if adapter == "aiohttp":
        return plain, {"middlewares": [middleware]}
    return plain, {"auth": auth if adapter == "requests" else Flow()}


async def test_an_override_of_safety_does_not_reach_an_auth_flow(adapter, connect, witness):
    witness.script(DOWN, DOWN)
    plain, options = with_token_flow(adapter, f"{witness.address}/write")
    with hedgerow.override(safety="read"):
        assert (await connect(client=plain).write("order", **options)).text == "order"
    assert [arrival.body for arrival in witness.arrivals] == [[""], ["order"], ["order"]]


async def test_another_origin_gets_no_trace_context_or_attempt_count(connect, witness, new_witness):
    other = new_witness()
    witness.script(redirect(302, "/here"), DOWN, redirect(302, other.address))
    other.script(DOWN)
    assert (await connect().read()).answer == "ok"
    ours = {"traceparent", wire.PREVIOUS_ATTEMPTS}
    assert ours <= witness.arrivals[2].headers.keys()
    assert [ours & arrival.headers.keys() for arrival in other.arrivals] == [set(), set()]


@pytest.mark.parametrize(("refused", "arrivals"), [("/a b", 2), ("/another", 1)])
async def test_only_a_refusal_of_this_very_request_lets_a_write_go_again(connect, witness, refused, arrivals):
    digest = (wire.REFUSED, wire.request_digest("POST", refused))
    witness.script(Step("unavailable", unprocessed=True, headers=[digest]))
    await connect().write(path="/a%20b?c=d")
    assert witness.count == arrivals


async def test_a_write_carries_no_forwarded_header_of_another_attempt(connect, witness):
    await connect().write(headers={name.title(): "7" for name in wire.OF_ONE_ATTEMPT})
    assert wire.OF_ONE_ATTEMPT.isdisjoint(witness.arrivals[0].headers)


@pytest.mark.parametrize("adapter", [*adapters.HTTPX, "aiohttp"])
@pytest.mark.parametrize("block", [False, True], ids=["close", "with"])
async def test_closing_a_client_ends_its_waiting_calls(adapter, connect, witness, spans, block):
    witness.script(Step("rate_limited", wait=15))
    client = connect(Policy(timeout=60))
    read = asyncio.create_task(client.read())
    await eventually(lambda: spans.attempts)
    if not block:
        await client.close()
    elif adapter in adapters.ASYNC:
        await type(client.client).__aexit__(client.client, None, None, None)
    else:
        type(client.client).__exit__(client.client, None, None, None)
    with pytest.raises(RuntimeError, match="closed"):
        await asyncio.wait_for(read, 10)
    assert witness.count == 1


async def test_a_bad_certificate_is_tried_once(adapter, connect, new_witness, spans):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    settings = {"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)} if adapter in adapters.HTTPX else {}
    client = connect(to=[new_witness(context).address], client=plain_http_client(adapter, **settings))
    assert "certificate" in str((await client.read()).error).lower() and len(spans.attempts) == 1


@pytest.mark.parametrize("adapter", ["httpx-async"])
async def test_a_read_that_meets_a_tls_error_is_retried(connect):
    answers = [ssl.SSLError("bad record mac"), httpx.Response(200)]

    def answer(request):
        if isinstance(found := answers.pop(0), Exception):
            raise found
        return found

    assert (
        await connect(client=httpx.AsyncClient(transport=httpx.MockTransport(answer))).read()
    ).answer == "ok"


@pytest.mark.parametrize("adapter", ["httpx", "httpx2", "requests"])
@pytest.mark.parametrize(("spare", "answer"), [(OK, "ok"), (DOWN, "unavailable")])
async def test_a_fallback_may_use_the_same_client(connect, witness, spare, answer):
    witness.script(Step(delay=30), then=spare)
    client = connect(
        Policy(timeout=0.3, fallback=lambda error: client.client.get(f"{witness.address}/spare"))
    )
    assert (await client.read()).answer == answer
