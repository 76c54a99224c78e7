"""What is particular to aiohttp's server. The rules that every server shares are in tests/serving."""

import asyncio
import contextlib
import subprocess
import sys

import httpx
import pytest
from aiohttp import web

import hedgerow
from hedgerow_http import aiohttp_middleware
from tests.support import eventually
from tests.support.servers import aiohttp_serving

pytestmark = pytest.mark.usefixtures("no_stray_logs")


@contextlib.asynccontextmanager
async def client_of(handler, mounts=(), inner=(), **options):
    app = web.Application(middlewares=[aiohttp_middleware(**options), *inner])
    app.router.add_route("*", "/", handler)
    for prefix, mounted in mounts:
        app.add_subapp(prefix, mounted)
    async with aiohttp_serving(app) as origin, httpx.AsyncClient(base_url=origin, verify=False) as client:
        yield client


async def left(request):
    return web.Response(text=str(round(hedgerow.remaining())))


@web.middleware
async def cloning(request, handler):
    return await handler(request.clone(scheme="https"))


async def test_a_span_ends_with_the_response_that_aiohttp_goes_on_to_send(spans):
    async def chunks():
        yield b"x"
        await asyncio.sleep(0.2)
        yield str(len(spans.ended)).encode()

    async def handler(request):
        return (
            web.FileResponse(f"{__file__}.missing")
            if "file" in request.query
            else web.Response(body=chunks())
        )

    async with client_of(handler, tracer_provider=spans.provider) as client:
        assert (await client.get("/")).text == "x0"
        assert (await client.get("/?file")).status_code == 404
        await eventually(lambda: len(spans.ended) == 2)
    assert [span.attributes["http.response.status_code"] for span in spans.ended] == [200, 404]


@pytest.mark.parametrize("inner", [[], [cloning]], ids=["plain", "cloned"])
async def test_a_stream_outlives_the_deadline(spans, inner):
    async def events(request):
        response = web.StreamResponse(headers={"x-request-unprocessed": "true"})
        await response.prepare(request)
        await asyncio.sleep(0.3)
        await response.write(str(hedgerow.remaining()).encode())
        return response

    async with client_of(events, inner=inner, timeout=0.2, tracer_provider=spans.provider) as client:
        response = await client.get("/")
        await eventually(lambda: spans.ended)
    assert response.text == "None" and "x-request-unprocessed" not in response.headers
    assert [span.attributes["http.response.status_code"] for span in spans.ended] == [200]


async def test_a_handler_that_was_answered_for_cannot_write_to_the_connection():
    answered, errors = asyncio.Event(), []

    async def handler(request):
        if "quick" in request.query:
            return web.Response(text="mine")
        with hedgerow.detached():
            await answered.wait()
            try:
                await web.StreamResponse().prepare(request)
            except ConnectionError as error:
                errors.append(error)

    async with client_of(handler, timeout=0.1) as client:
        assert (await client.get("/")).status_code == 504
        answered.set()
        await eventually(lambda: errors)
        assert (await client.get("/?quick")).text == "mine"


async def test_a_graceful_stop_waits_for_a_read_that_outlives_its_504():
    events = []

    async def handler(request):
        with hedgerow.detached():
            await asyncio.sleep(0.4)
            events.append("written")
        return web.Response()

    async with client_of(handler, timeout=0.05) as client:
        response = await client.get("/")
        assert response.status_code == 504
    assert (events, response.headers.get("connection")) == (["written"], "close")


async def test_a_raised_answer_is_the_handlers_own(spans):
    async def handler(request):
        raise web.HTTPServiceUnavailable(headers={"x-request-unprocessed": "true"})

    async with client_of(handler, timeout=5, tracer_provider=spans.provider) as client:
        raised, unrouted = await client.get("/"), await client.get("/nowhere")
    assert (raised.status_code, unrouted.status_code) == (503, 404)
    assert "x-request-unprocessed" not in raised.headers
    assert [span.name for span in spans.ended] == ["GET /", "GET"]


async def test_envoys_timeout_counts_from_the_end_of_the_body():
    async def parts():
        yield b"abc"
        await asyncio.sleep(0.4)
        yield b"def"

    async def upload(request):
        await request.read()
        return web.Response(text=str(hedgerow.remaining()))

    async with client_of(upload) as client:
        response = await client.post("/", content=parts(), headers={"x-envoy-expected-rq-timeout-ms": "300"})
    assert 0 < float(response.text) < 0.3


async def test_a_sub_application_may_have_the_middleware_too(spans):
    inner = web.Application(middlewares=[aiohttp_middleware(timeout=2, tracer_provider=spans.provider)])
    inner.router.add_get("/", left)
    async with client_of(left, [("/inner", inner)], timeout=9, tracer_provider=spans.provider) as client:
        assert [(await client.get(path)).text for path in ("/inner/", "/")] == ["2", "9"]
    assert len(spans.ended) == 2


def test_only_calling_it_needs_aiohttp():
    code = "import sys; sys.modules['aiohttp'] = None; import hedgerow_http; print(1)"
    code += "; hedgerow_http.aiohttp_middleware()"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.stdout == "1\n" and "hedgerow[aiohttp]" in ran.stderr
