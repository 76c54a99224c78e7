"""What is particular to HTTP."""

import asyncio
import gzip

import httpx
import pytest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Mount, Route

import hedgerow
from hedgerow_http import HedgerowMiddleware, IdempotencyMiddleware
from hedgerow_http._asgi import idempotency
from tests.serving.idempotency.servers import http_serving
from tests.serving.idempotency.test_protocol import settled
from tests.support import eventually

KEY = {"idempotency-key": "k"}


@pytest.fixture
def runs():
    return []


@pytest.fixture
def keyed(store):
    return lambda app, **options: IdempotencyMiddleware(
        app, store=store.url, service="shop", caller=lambda _: 1, **options
    )


@pytest.fixture
def app_of(runs):
    def make(respond):
        async def route(request):
            runs.append(await request.body())
            response = respond()
            return await response if asyncio.iscoroutine(response) else response

        return Starlette(routes=[Route("/write", route, methods=["GET", "POST"])])

    return make


@pytest.fixture
def serve(stack, keyed, app_of):
    def start(respond, outer=HedgerowMiddleware, **options):
        return stack.enter_async_context(http_serving(outer(keyed(app_of(respond), **options))))

    return start


async def test_the_routers_redirect_does_not_spend_the_key(serve, runs):
    client = (await serve(lambda: Response("placed"))).client
    for path in ("/write/", "/write"):
        response = await client.post(path, content="tea", headers=KEY, follow_redirects=True)
        assert response.text == "placed"
    assert runs == [b"tea"]


async def test_a_permanent_redirect_does_not_spend_the_key(serve, runs):
    responses = iter([RedirectResponse("/write?moved", 308), Response("placed")])
    client = (await serve(lambda: next(responses))).client
    assert (await client.post("/write", headers=KEY, follow_redirects=True)).text == "placed"


async def test_a_handler_that_writes_and_then_redirects_runs_once(serve, runs):
    client = (await serve(lambda: RedirectResponse("/receipt"))).client
    statuses = [(await client.post("/write", content="tea", headers=KEY)).status_code for _ in range(2)]
    assert (statuses, runs) == ([307, 307], [b"tea"])


async def test_an_upload_that_outlasts_the_deadline_claims_nothing(serve, runs):
    async def slowly():
        yield b"t"
        await asyncio.sleep(0.4)
        yield b"ea"

    client = (await serve(Response)).client
    late = await client.post("/write", content=slowly(), headers=KEY | {"x-request-timeout-ms": "100"})
    assert (late.status_code, runs) == (504, [])
    assert (await client.post("/write", content="tea", headers=KEY)).status_code == 200


def with_cookies():
    response = Response(b"\xff\x00\n" * 10, 201, {"x-name": "é"})
    response.set_cookie("a", "1")
    response.set_cookie("b", "2")
    return response


@pytest.mark.parametrize(
    "respond",
    [
        with_cookies,
        lambda: Response(status_code=204),
        lambda: RedirectResponse("/orders/1", 303),
        lambda: StreamingResponse(iter([b"a", b"b"])),
        lambda: FileResponse(__file__),
    ],
)
async def test_a_repeat_has_the_same_status_headers_and_body(serve, runs, respond):
    def seen(response):
        headers = [pair for pair in response.headers.raw if pair[0] not in (b"date", b"idempotent-replayed")]
        return response.status_code, headers, response.content

    client = (await serve(respond)).client
    first, again = [await client.post("/write", headers=KEY) for _ in range(2)]
    assert seen(first) == seen(again) and again.headers["idempotent-replayed"] == "true"
    assert (await client.post("/write?x=1", headers=KEY)).status_code == 422
    assert (await client.patch("/write", headers=KEY)).status_code == 422
    assert len(runs) == 1


async def test_what_an_outer_layer_does_to_an_answer_is_not_stored(serve):
    server = await serve(lambda: StreamingResponse(iter([b"x" * 1000] * 2)), outer=GZipMiddleware)
    async with server.client.stream("POST", "/write", headers=KEY) as first:
        assert gzip.decompress(b"".join([chunk async for chunk in first.aiter_raw()])) == b"x" * 2000
    again = await server.client.post("/write", headers=KEY | {"accept-encoding": "identity"})
    assert again.content == b"x" * 2000


async def test_a_key_on_a_safe_method_is_ignored(serve, runs):
    client = (await serve(Response)).client
    assert [(await client.get("/write", headers=KEY)).status_code for _ in range(2)] == [200, 200]
    assert len(runs) == 2


async def test_a_chunked_body_arrives_whole_and_has_the_limit_too(serve, runs):
    async def chunks(count):
        for _ in range(count):
            yield b"0123456789"
            await asyncio.sleep(0.005)

    client = (await serve(Response, max_body=30)).client
    assert (await client.post("/write", content=chunks(4), headers=KEY)).status_code == 413
    assert (await client.post("/write", content=chunks(3), headers=KEY)).status_code == 200
    assert runs == [b"0123456789" * 3]


async def test_a_client_that_leaves_mid_body_claims_nothing(serve, runs):
    server = await serve(Response)
    _, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(server.address).port)
    writer.write(b"POST /write HTTP/1.1\r\nhost: a\r\nidempotency-key: k\r\ncontent-length: 3\r\n\r\nte")
    await asyncio.sleep(0.05)
    writer.close()
    await asyncio.sleep(0.05)
    assert (await server.ask()).means("ok") and runs == [b"tea"]


async def leave_after_first_chunk(server):
    async with server.client.stream("POST", "/write", content="tea", headers=KEY) as response:
        return await anext(response.aiter_raw())


async def test_a_client_that_leaves_mid_response_finds_it_whole(serve, runs):
    left = asyncio.Event()

    async def chunks():
        yield b"a"
        await left.wait()
        await asyncio.sleep(0.1)
        yield b"b"

    server = await serve(lambda: StreamingResponse(chunks()))
    assert await leave_after_first_chunk(server) == b"a"
    left.set()
    assert (await settled(server)).text == "ab" and len(runs) == 1


async def test_an_endless_stream_stops_some_time_after_its_client_leaves(serve, runs, monkeypatch):
    async def chunks():
        for _ in range(3000):
            yield b"."
            await asyncio.sleep(0.01)

    monkeypatch.setattr(idempotency, "_STREAM_SECONDS", 0.2)
    server = await serve(lambda: StreamingResponse(chunks()))
    await leave_after_first_chunk(server)
    assert (await settled(server)).outcome_unknown and len(runs) == 1


async def test_a_stream_that_fails_has_no_clean_ending(serve):
    async def chunks():
        yield b"a"
        raise RuntimeError

    server = await serve(lambda: StreamingResponse(chunks()))
    with pytest.raises(httpx.RemoteProtocolError):
        await server.ask()
    assert (await server.ask()).outcome_unknown


async def test_a_stream_too_large_to_store_is_delivered_whole(serve):
    server = await serve(lambda: StreamingResponse(iter([b"abc"] * 5)), max_answer=7)
    assert (await server.ask()).text == "abc" * 5
    assert "too large" in (await server.ask()).text


async def test_a_background_task_neither_delays_nor_undoes_the_answer(serve, runs):
    proceed, ended = asyncio.Event(), []

    async def afterwards():
        await proceed.wait()
        hedgerow.release_key()
        ended.append(True)
        raise RuntimeError

    server = await serve(lambda: Response("done", background=BackgroundTask(afterwards)))
    async with httpx.AsyncClient(base_url=server.address, verify=False) as client:
        assert (await client.post("/write", content="tea", headers=KEY)).text == "done"
    proceed.set()
    await eventually(lambda: ended)
    assert (await server.ask()).text == "done" and len(runs) == 1


async def test_cancel_writes_spares_a_keyed_handler(serve):
    async def slow():
        await asyncio.sleep(0.5)
        return Response("done")

    server = await serve(slow, lambda app: HedgerowMiddleware(app, timeout=0.3, cancel_writes=True))
    assert (await server.ask(None)).means("deadline")
    assert (await server.ask()).text == "done"


async def test_a_mounted_application_may_have_both_middlewares_too(stack, keyed, app_of, runs):
    inner = HedgerowMiddleware(keyed(app_of(Response)))
    app = HedgerowMiddleware(keyed(Starlette(routes=[Mount("/", inner)])))
    server = await stack.enter_async_context(http_serving(app))
    assert (await server.ask()).means("ok") and (await server.ask()).replayed and len(runs) == 1


async def test_the_wrong_order_is_an_error(keyed, app_of, runs, store):
    inner = HedgerowMiddleware(app_of(Response))
    with pytest.raises(hedgerow.ConfigError, match="must be outside"):
        keyed(inner)
    transport = httpx.ASGITransport(keyed(GZipMiddleware(inner)))
    async with httpx.AsyncClient(transport=transport) as client:
        with pytest.raises(hedgerow.ConfigError, match="must be outside"):
            await client.post("http://app/write", headers=KEY)
    assert (runs, store.count()) == ([], 0)


async def test_an_unkeyed_request_in_process_cannot_release_its_callers_key(serve, keyed, app_of):
    inner = keyed(app_of(lambda: hedgerow.release_key() or Response()))

    async def relay():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(inner)) as client:
            return Response(status_code=(await client.post("http://app/write")).status_code)

    server = await serve(relay)
    assert (await server.ask()).means("ok") and (await server.ask()).replayed
