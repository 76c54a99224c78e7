"""Shedding on real servers. How well the limit adapts is in test_limiter.py and the benchmark."""

import asyncio
import contextlib
import gc
import threading
import time

import grpc
import httpx
import pytest

import hedgerow
import hedgerow_grpc
from hedgerow import Shedding
from hedgerow._serving import server as server_module
from hedgerow._serving.shedding.loop import LoopWatch
from hedgerow_http import HedgerowMiddleware
from tests.support import eventually
from tests.support.servers import KINDS, grpc_serving, serving, uvicorn_serving

ONE = Shedding(max_concurrent=1)
PATIENCE = 10
every_kind = pytest.mark.parametrize("kind", KINDS)
grpc_kinds = pytest.mark.parametrize("kind", ["grpc", "grpc-aio"])
pytestmark = pytest.mark.usefixtures("no_stray_logs")


class Blocker:
    """Work that waits until the block ends, or until `open` is set."""

    def __init__(self):
        self.open = threading.Event()
        self.runs = []

    def __call__(self, *_):
        self.runs.append(None)
        self.open.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open.set()

    def handler(self):
        return grpc.unary_unary_rpc_method_handler(lambda request, context: self() or b"")


@pytest.fixture
def limiters(monkeypatch):
    """The limiters of the servers that the test starts. No collector runs, so none can cover for a leak."""
    made, shared = [], server_module.shared
    monkeypatch.setattr(
        server_module, "shared", lambda *args, **kw: made.append(shared(*args, **kw)) or made[-1]
    )
    gc.disable()
    yield made
    gc.enable()


def places(limiter):
    return len(limiter.places)


def unprocessed(seen):
    return seen.answer == "unavailable" and seen.headers.get("x-request-unprocessed") == "true"


async def respond(send, *, more_body=False):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"x", "more_body": more_body})


@contextlib.asynccontextmanager
async def asgi_client(app, **options):
    async with (
        uvicorn_serving(HedgerowMiddleware(app, **options)) as origin,
        httpx.AsyncClient(base_url=origin, verify=False) as client,
    ):
        yield client


@every_kind
async def test_the_excess_is_refused_unprocessed_with_a_jittered_hint(kind, spans):
    work, options = Blocker(), {"shedding": Shedding(max_concurrent=2), "tracer_provider": spans.provider}
    async with serving(kind, work, **options) as ask:
        with work:
            running = asyncio.gather(ask(), ask())
            await eventually(lambda: len(work.runs) == 2)
            refused = [await ask() for _ in range(6)]
            assert all(map(unprocessed, refused)) and len(work.runs) == 2
        assert [seen.answer for seen in (*await running, await ask())] == ["ok"] * 3
    waits = {seen.wait for seen in refused}
    assert len(waits) > 2 and all(0.1 <= wait <= 0.3 for wait in waits)
    assert len(spans.having("hedgerow.request.shed")) == 6 and spans.all_ended()


@every_kind
async def test_repeats_are_refused_first(kind):
    first, rest = Blocker(), Blocker()
    steps = iter([first, rest, dict])
    async with serving(kind, lambda: next(steps)(), shedding=Shedding(max_concurrent=2)) as ask:
        with rest:
            with first:
                running = [asyncio.create_task(ask())]
                await eventually(lambda: first.runs)
                running.append(asyncio.create_task(ask()))
                await eventually(lambda: rest.runs)
                assert unprocessed(await ask())
            await running[0]
            assert unprocessed(await ask([("x-previous-attempts", "1")]))
            assert (await ask()).answer == "ok"
        await running[1]


@every_kind
@pytest.mark.parametrize("shedding", [ONE, Shedding()])
async def test_every_exit_gives_back_its_place(kind, shedding, limiters):
    def expire():
        time.sleep(0.15)
        hedgerow.check()

    steps = iter([lambda: ("not_found", {}), expire, expire, dict])
    async with serving(kind, lambda: next(steps)(), shedding=shedding) as ask:
        for headers in ([], [("x-request-timeout-ms", "0")], [("x-request-timeout-ms", "100")]):
            assert not unprocessed(await ask(headers))
            await eventually(lambda: places(limiters[0]) == 0)
        leaving = asyncio.create_task(ask())
        await eventually(lambda: places(limiters[0]) or leaving.done())
        leaving.cancel()
        await eventually(lambda: places(limiters[0]) == 0)


@grpc_kinds
async def test_a_call_that_is_dropped_from_the_pools_queue_gives_back_its_place(kind, limiters):
    work = Blocker()
    async with grpc_serving(kind, {"Work": work.handler()}, shedding=Shedding(max_concurrent=8)) as channel:
        with work:
            running = [channel.unary_unary("/test.Test/Work")(b"") for _ in range(4)]
            await eventually(lambda: len(work.runs) == 4)
            queued = [channel.unary_unary("/test.Test/Work")(b"") for _ in range(4)]
            await eventually(lambda: places(limiters[0]) == 8)
            assert all(call.cancel() for call in queued)
            await asyncio.sleep(0.2)
        await asyncio.gather(*running)
        await eventually(lambda: places(limiters[0]) == 0)


@grpc_kinds
async def test_a_call_whose_message_never_comes_gives_back_its_place(kind, limiters):
    async with grpc_serving(kind, {"Work": Blocker().handler()}, shedding=ONE) as channel:
        call = channel.stream_unary("/test.Test/Work")()
        await eventually(lambda: places(limiters[0]) == 1)
        call.cancel()
        await eventually(lambda: places(limiters[0]) == 0)


@grpc_kinds
@pytest.mark.parametrize("shape", ["unary_unary", "unary_stream", "stream_unary", "stream_stream"])
async def test_a_refusal_does_not_wait_for_a_full_pool(kind, shape):
    work = Blocker()
    handlers = {"Work": work.handler(), "Other": getattr(grpc, f"{shape}_rpc_method_handler")(work)}
    async with grpc_serving(kind, handlers, shedding=Shedding(max_concurrent=4)) as channel:
        with work:
            running = [channel.unary_unary("/test.Test/Work")(b"") for _ in range(4)]
            await eventually(lambda: len(work.runs) == 4)
            call = getattr(channel, shape)("/test.Test/Other")(b"" if shape.startswith("unary") else None)
            assert (await call.trailing_metadata()).get("x-request-unprocessed") == "true"
            assert not any(call.done() for call in running) and len(work.runs) == 4
        await asyncio.gather(*running)


@grpc_kinds
async def test_grpc_health_checks_and_open_streams_take_no_place(kind, monkeypatch):
    work = Blocker()

    def stream(request, context):
        yield b"first"
        work()

    handlers = {"Work": work.handler(), "Watch": grpc.unary_stream_rpc_method_handler(stream)}
    service = grpc.method_handlers_generic_handler
    health = {"Check": grpc.unary_unary_rpc_method_handler(lambda request, context: b"serving")}

    class Both(grpc.GenericRpcHandler):
        def service(self, details):
            services = (service("test.Test", handlers), service("grpc.health.v1.Health", health))
            return services["Health" in details.method].service(details)

    monkeypatch.setattr(grpc, "method_handlers_generic_handler", lambda *_: Both())
    async with grpc_serving(kind, handlers, shedding=ONE) as channel:
        with work:
            watch = channel.unary_stream("/test.Test/Watch")(b"")
            assert await watch.read() == b"first"
            running = channel.unary_unary("/test.Test/Work")(b"")
            await eventually(lambda: len(work.runs) == 2)
            assert await channel.unary_unary("/test.Test/Work")(b"").code() is grpc.StatusCode.UNAVAILABLE
            assert await channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"serving"
        await running
        await watch.code()


@pytest.mark.parametrize(("options", "path"), [({}, "/healthz/"), ({"health_paths": ["/up"]}, "/up")])
async def test_http_health_checks_and_downloads_take_no_place(options, path):
    finish, paths = asyncio.Event(), []

    async def app(scope, receive, send):
        paths.append(scope["path"])
        if scope["path"] == "/work":
            await finish.wait()
        await respond(send, more_body=scope["path"] == "/download")
        if scope["path"] == "/download":
            await finish.wait()
            await send({"type": "http.response.body"})

    async with asgi_client(app, shedding=ONE, **options) as client, client.stream("GET", "/download"):
        running = asyncio.create_task(client.get("/work"))
        await eventually(lambda: "/work" in paths)
        assert [(await client.get(url)).status_code for url in ("/other", path)] == [503, 200]
        finish.set()
        await running


async def test_a_refused_write_is_sent_again_and_runs_once():
    work = Blocker()
    async with grpc_serving("grpc", {"Work": work.handler()}, shedding=ONE) as channel:
        running = channel.unary_unary("/test.Test/Work")(b"")
        await eventually(lambda: work.runs)
        policy = hedgerow.Policy(retry=hedgerow.Retry(attempts=10))
        with hedgerow.testing.record_attempts() as attempts:
            write = hedgerow_grpc.aio.intercept_channel(channel, policy).unary_unary("/test.Test/Work")(b"")
            await asyncio.sleep(0.3)
            work.open.set()
            await asyncio.gather(running, write)
    assert len(attempts) > 1 and len(work.runs) == 2


async def offer(ask, rate, seconds=15):
    """Open-loop load, until there are some refusals."""
    answers, began = [], time.monotonic()

    async def send():
        answers.append(await ask())

    async with asyncio.TaskGroup() as tasks:
        for i in range(rate * seconds):
            if answers.count("shed") >= 10:
                break
            await asyncio.sleep(began + i / rate - time.monotonic())
            tasks.create_task(send())
    return answers


@pytest.mark.parametrize("kind", ["grpc", "grpc-aio", "grpc-aio-def"])
async def test_with_no_tuning_a_grpc_server_sheds_only_under_overload(kind, limiters):
    semaphore, runs = asyncio.Semaphore(4), []

    async def awaiting(request, context):
        runs.append(None)
        async with semaphore:
            return await asyncio.sleep(0.2, b"")

    def blocking(request, context):
        return runs.append(None) or time.sleep(0.2) or b""

    handler = grpc.unary_unary_rpc_method_handler(awaiting if kind == "grpc-aio" else blocking)
    async with grpc_serving(kind, {"Work": handler}, shedding=Shedding()) as channel:

        async def ask():
            trailers = await channel.unary_unary("/test.Test/Work")(b"", timeout=1).trailing_metadata()
            return "shed" if trailers.get("x-request-unprocessed") else "other"

        assert "shed" not in await offer(ask, 10, seconds=1)
        answers = await offer(ask, 60)
        assert answers.count("shed") >= 10 and len(runs) <= 10 + answers.count("other")
        await eventually(lambda: places(limiters[0]) == 0)


async def call_directly(app):
    sent = []

    async def send(message):
        sent.append(message)

    headers = [(b"x-request-timeout-ms", b"1000")]
    await app({"type": "http", "method": "POST", "path": "/", "headers": headers}, None, send)
    return "shed" if sent[0]["status"] == 503 else "other"


def hog(seconds):
    async def app(scope, receive, send):
        time.sleep(seconds)
        await respond(send)

    return HedgerowMiddleware(app, shedding=Shedding())


async def test_a_loop_bound_application_sheds_and_leaves_nothing_running(limiters):
    app = hog(0.02)
    assert "shed" in await offer(lambda: call_directly(app), 150)
    await eventually(lambda: not limiters[0]._loops.watch.watching)
    assert places(limiters[0]) == 0


async def test_a_few_callers_that_keep_the_loop_busy_are_not_refused():
    app = hog(0.005)

    async def caller():
        return [await asyncio.create_task(call_directly(app)) for _ in range(60)]

    assert {
        answer for answers in await asyncio.gather(*(caller() for _ in range(8))) for answer in answers
    } == {"other"}


async def test_a_held_request_may_be_cancelled():
    watch = LoopWatch(asyncio.get_running_loop())
    assert watch.arrive(0.5) is None
    time.sleep(0.11)
    staying, leaving = watch.arrive(0.5), watch.arrive(0.5)
    leaving.turn.cancel()
    await asyncio.wait_for(staying.turn, 5)
    await eventually(lambda: not watch.watching)
