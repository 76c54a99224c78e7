"""The middleware under real frameworks and servers. The rules on hints are in test_across_hops.py."""

import asyncio
import contextlib
import logging
import random
import subprocess
import sys
import threading

import fastapi
import httpx
import pytest
import wsproto
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from wsproto import events

import hedgerow
from hedgerow import Policy, Retry
from hedgerow_http import HedgerowMiddleware, intercept_client
from tests.http.asgi_apps import (
    FRAMEWORKS,
    SERVERS,
    STARLETTES,
    Reply,
    application,
    body_of,
    protected,
    running,
)
from tests.support import Stopwatch, eventually, free_port, needs, wait_for_port
from tests.support.witness import DOWN, HANG, Step

LIMIT = 0.25
SHORT = {"x-request-timeout-ms": str(int(LIMIT * 1000))}
# What a handler waits for something that ought to come at once.
PATIENCE = 3

starlettes = pytest.mark.parametrize("framework", STARLETTES)
places = pytest.mark.parametrize("place", ["inside", "around"])


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture(params=SERVERS)
def server(request):
    return request.param


@pytest.fixture
def adapter():
    return "httpx-async"


@pytest.fixture
def errors(caplog):
    """Errors that reached the server or the event loop. A test that expects some takes them."""
    found = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = found.append
    handler.addFilter(lambda record: record.name != "django.request")  # it logs every 5xx
    logging.root.addHandler(handler)
    yield found
    logging.root.removeHandler(handler)
    assert not found


@pytest.fixture
def host(server, errors):
    """Serves an application and gives a plain client. No task may outlast the server."""

    @contextlib.asynccontextmanager
    async def start(app):
        before = asyncio.all_tasks()
        async with running(server, app) as port:
            origin = f"http://127.0.0.1:{port}"
            async with httpx.AsyncClient(base_url=origin, verify=False, timeout=2 * PATIENCE) as client:
                yield client
        await asyncio.sleep(0.01)
        assert not [task.get_coro() for task in asyncio.all_tasks() - before]

    return start


@pytest.fixture
def serve(host, framework):
    return lambda handler, **options: host(application(framework, handler, **options))


@pytest.fixture
async def below(witness):
    """Makes an intercepted client of the witness."""
    async with contextlib.AsyncExitStack() as stack:

        def make(**settings):
            client = httpx.AsyncClient(base_url=witness.address, verify=False)
            stack.push_async_callback(client.aclose)
            return intercept_client(client, Policy(retry=Retry(initial_backoff=0.001), **settings))

        yield make


@contextlib.asynccontextmanager
async def raw_connection(client, sent):
    reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    with contextlib.closing(writer):
        writer.write(sent)
        yield reader, writer


def head(method, length=0, more=""):
    return f"{method} / HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {length}\r\n{more}\r\n".encode()


STATED = "x-request-timeout-ms: 60000\r\n"


class Sleeper:
    def __init__(self, seconds=PATIENCE):
        self._seconds = seconds
        self.state = "new"

    async def handle(self):
        self.state = "running"
        try:
            await asyncio.sleep(self._seconds)
        except asyncio.CancelledError:
            self.state = "cancelled"
            raise
        self.state = "finished"

    async def fate(self):
        await eventually(lambda: self.state in ("cancelled", "finished"))
        return self.state


async def leave_midway(client, method, sleeper, more=STATED):
    async with raw_connection(client, head(method, more=more)):
        await eventually(lambda: sleeper.state != "new")


@pytest.mark.parametrize(("method", "options"), [("GET", {}), ("POST", {"cancel_writes": True})])
async def test_an_async_route_is_cancelled_at_the_deadline(serve, method, options):
    sleeper = Sleeper()
    async with serve(sleeper.handle, timeout=LIMIT, **options) as client:
        watch = Stopwatch()
        response = await client.request(method, "/")
        assert 0.9 * LIMIT <= watch.seconds < PATIENCE
        assert (response.status_code, response.json()["status"]) == (504, 504)
        assert await sleeper.fate() == "cancelled"


async def test_our_504_does_not_get_a_route_cancelled(serve):
    sleeper = Sleeper(3 * LIMIT)
    async with serve(sleeper.handle) as client:
        assert (await client.get("/", headers=SHORT)).status_code == 504
        assert await sleeper.fate() == "finished"


async def test_cancelling_waits_for_a_detached_block(serve):
    audit, rest = Sleeper(3 * LIMIT), Sleeper()

    async def handler():
        with hedgerow.detached():
            await audit.handle()
        await rest.handle()

    async with serve(handler, timeout=LIMIT) as client:
        assert (await client.get("/")).status_code == 504
        assert (await audit.fate(), await rest.fate()) == ("finished", "cancelled")


async def test_a_def_route_cannot_delay_its_504_or_other_requests(serve):
    answered, seen = threading.Event(), []

    def handler():
        if hedgerow.remaining() is not None:
            seen.append((answered.wait(PATIENCE), hedgerow.remaining()))

    async with serve(handler) as client:
        statuses = [(await client.get("/", headers=headers)).status_code for headers in (SHORT, {})]
        answered.set()
        await eventually(lambda: seen)
    assert (statuses, seen) == ([504, 200], [(True, 0)])


@pytest.mark.parametrize(
    ("method", "options"), [("GET", {"cancel_on_disconnect": True}), ("POST", {"cancel_writes": True})]
)
async def test_a_route_is_cancelled_when_its_client_leaves(serve, method, options):
    sleeper = Sleeper()
    async with serve(sleeper.handle, **options) as client:
        await leave_midway(client, method, sleeper)
        assert await sleeper.fate() == "cancelled"


async def test_a_def_route_runs_out_of_time_when_its_client_leaves(serve):
    seen = []

    def handler():
        watch = Stopwatch()
        while watch.seconds < PATIENCE and 0 not in seen:
            seen.append(hedgerow.remaining())
            threading.Event().wait(0.01)

    async with serve(handler) as client:
        async with raw_connection(client, head("GET", more=STATED)):
            await eventually(lambda: seen)
        await eventually(lambda: 0 in seen, PATIENCE)


async def test_a_write_runs_on_when_its_client_leaves(serve):
    """Left to itself, Django cancels the view."""
    sleeper = Sleeper(2 * LIMIT)
    async with serve(sleeper.handle) as client:
        await leave_midway(client, "POST", sleeper)
        assert await sleeper.fate() == "finished"


async def test_a_writes_calls_end_a_grace_after_the_timeout_unless_detached(serve, below, witness):
    dependency = below()

    async def handler():
        await asyncio.sleep(1.5 * LIMIT)
        await dependency.post("/late")
        await asyncio.sleep(3 * LIMIT)
        with pytest.raises(hedgerow.DeadlineExceeded):
            await dependency.post("/too-late")
        with hedgerow.detached():
            await dependency.post("/audit")
        return Reply("stored", 201)

    async with serve(handler, timeout=LIMIT, grace=3 * LIMIT) as client:
        response = await client.post("/")
    assert (response.status_code, response.text) == (201, "stored")
    assert [arrival.method for arrival in witness.arrivals] == ["POST /late", "POST /audit"]


@starlettes
async def test_a_write_that_asks_is_told_at_once_that_its_client_has_left(serve):
    sleeper = Sleeper()

    async def handler(request):
        sleeper.state = "running"
        while (await request.receive())["type"] != "http.disconnect":
            pass
        sleeper.state = "finished"

    async with serve(handler) as client:
        await leave_midway(client, "POST", sleeper)
        assert await sleeper.fate() == "finished"


@starlettes
async def test_a_background_task_outlives_the_deadline_and_the_client(serve, below, witness):
    dependency, seen = below(), []

    async def later():
        await asyncio.sleep(2 * LIMIT)
        seen.append((hedgerow.remaining(), (await dependency.post("/")).status_code))

    async with serve(lambda: Reply(background=later), timeout=LIMIT) as client:
        assert (await client.get("/", headers={"connection": "close"})).status_code == 200
        await eventually(lambda: seen)
    assert (seen, witness.count) == ([(None, 200)], 1)


async def test_a_task_that_a_route_leaves_behind_inherits_nothing(serve, below, witness):
    witness.script(DOWN)
    dependency, tasks = below(), []

    async def later():
        await asyncio.sleep(2 * LIMIT)
        return await dependency.get("/")

    async def handler():
        tasks.append(asyncio.create_task(later()))

    async with serve(handler, timeout=LIMIT) as client:
        await client.get("/", headers={"x-previous-attempts": "1"})
        assert (await tasks[0]).status_code == 200


# Starlette's `@app.middleware("http")` ends such a stream cleanly by itself.
@pytest.mark.parametrize("framework", [name for name in FRAMEWORKS if "layered" not in name])
@pytest.mark.parametrize("kind", [RuntimeError, hedgerow.DeadlineExceeded])
async def test_a_streamed_200_that_fails_gets_no_clean_ending(serve, errors, kind):
    async def chunks():
        yield b"one"
        yield b"two"
        raise kind("broken")

    async with serve(lambda: Reply(chunks())) as client, raw_connection(client, head("GET")) as (reader, _):
        received = await asyncio.wait_for(reader.read(), PATIENCE)
    assert received.startswith(b"HTTP/1.1 200") and received.count(b"HTTP/1.1") == 1
    assert received.endswith(b"two\r\n")
    assert errors.pop().exc_info


async def test_a_download_outlives_the_deadline(serve):
    async def chunks():
        for _ in range(3):
            await asyncio.sleep(LIMIT / 2)
            yield f"{hedgerow.remaining()} "

    async with serve(lambda: Reply(chunks()), timeout=LIMIT) as client:
        assert (await client.get("/")).text == "None None None "


async def test_a_proxied_event_stream_outlives_the_deadline(serve, below, witness):
    witness.script(Step(messages=6, gap=0.1))
    dependency = below()

    async def handler():
        upstream = await dependency.send(dependency.build_request("GET", "/"), stream=True)
        return Reply(upstream.aiter_raw())

    async with serve(handler, timeout=0.4) as client:
        assert (await client.get("/")).text == "xxxxxx"


@needs("django", "5.0", "it does not hear that a client has left")
async def test_an_endless_stream_stops_when_its_client_leaves(serve):
    sleeper = Sleeper()

    async def chunks():
        await asyncio.sleep(0)
        yield b"first"
        await sleeper.handle()

    async def handler():
        await asyncio.sleep(0.1)  # long enough for the middleware to be watching for a disconnect
        return Reply(chunks())

    async with serve(handler) as client:
        await leave_midway(client, "GET", sleeper)
        assert await sleeper.fate() == "cancelled"


async def test_a_route_that_reads_late_gets_the_whole_body(serve):
    body, seen = random.Random(1).randbytes(1_000_000), []

    async def handler(request):
        await asyncio.sleep(0.1)
        seen.append(await body_of(request))

    async with serve(handler, cancel_writes=True) as client:
        assert (await client.post("/", content=body)).status_code == 200
    assert seen == [body]


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_the_body_comes_once_and_then_the_real_disconnect(host, method):
    messages = []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await asyncio.sleep(0.1)
            while not messages or messages[-1].get("more_body"):
                messages.append(await receive())
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"open", "more_body": True})
            messages.append(await receive())

    async with host(HedgerowMiddleware(app)) as client:
        async with raw_connection(client, head(method, 9)) as (reader, writer):
            for part in (b"abc", b"def", b"ghi"):
                writer.write(part)
                await asyncio.sleep(0.04)
            await reader.readuntil(b"open")
            await asyncio.sleep(0.1)
            assert {message["type"] for message in messages} == {"http.request"}
        await eventually(lambda: messages[-1]["type"] == "http.disconnect")
    assert b"".join(message["body"] for message in messages[:-1]) == b"abcdefghi"


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_uncaught_give_ups_become_answers(serve, below, witness, method, framework, errors):
    witness.script(then=HANG)
    dependency = below(timeout=1)

    async def handler():
        (await dependency.get("/")).raise_for_status()

    async with serve(handler) as client:
        late = await client.request(method, "/", headers={"x-request-timeout-ms": "500"})
        witness.script(then=DOWN)
        down = await client.request(method, "/")
    assert (late.status_code, down.status_code) == (504, 503 if method == "GET" else 500)
    assert ("x-should-retry" in late.headers, down.headers["x-should-retry"]) == (method == "POST", "false")
    # The caller's deadline caused the read's first error. All the others are the application's.
    assert len(errors) == (0 if framework == "django-around" else 1 if method == "GET" else 2)
    errors.clear()


async def test_any_other_error_stays_the_frameworks(serve, framework, errors):
    async with serve(lambda: 1 / 0) as client:
        response = await client.get("/")
    assert response.status_code == 500 and "json" not in response.headers["content-type"]
    assert framework == "django-around" or errors.pop().exc_info


@pytest.mark.parametrize("status", [200, 500])
async def test_an_applications_own_handler_keeps_its_answer(serve, below, witness, status):
    witness.script(then=DOWN)
    dependency = below()

    async def handler():
        (await dependency.get("/")).raise_for_status()

    async with serve(handler, catching={httpx.HTTPError: Reply("ours", status)}) as client:
        response = await client.get("/")
    assert (response.status_code, response.text) == (status, "ours")


@starlettes
async def test_an_error_handlers_500_does_not_wait_for_its_background_task(serve):
    answered, waits = threading.Event(), []
    reply = Reply("ours", 500, background=lambda: waits.append(answered.wait(PATIENCE)))
    async with serve(lambda: 1 / 0, catching={ZeroDivisionError: reply}) as client:
        assert (await client.get("/")).text == "ours"
        answered.set()
        await eventually(lambda: waits)
    assert waits == [True]


async def test_a_fallback_served_at_the_deadline_still_arrives(serve, below, witness):
    witness.script(then=HANG)
    dependency = below(fallback=lambda error: httpx.Response(200, text="stale"))

    async def handler():
        return Reply((await dependency.get("/")).text)

    async with serve(handler, timeout=0.25) as client:
        # The margin is a few milliseconds, which a busy machine can take away now and then.
        for _ in range(5):
            if (response := await client.get("/")).status_code != 504:
                break
    assert response.text == "stale"


async def test_a_kept_connection_carries_nothing_over(serve, below, witness):
    witness.script(DOWN, DOWN, DOWN, DOWN, DOWN)
    dependency, seen = below(), []

    async def handler(request):
        seen.append(hedgerow.remaining())
        if "x-call" in request.headers:
            await dependency.get("/")
        return Reply(status=503)

    async with serve(handler) as client:
        responses = [
            await client.get("/", headers=headers)
            for headers in (
                {"x-call": "1"},
                {},
                {"x-call": "1", "x-previous-attempts": "2"},
                {"x-request-timeout-ms": "5000"},
                {"x-call": "1"},
            )
        ]
    assert len({response.extensions["network_stream"] for response in responses}) == 1
    assert [response.status_code for response in responses] == [503] * 5
    assert [seconds is None for seconds in seen] == [True, True, True, False, True]
    assert ["x-should-retry" in response.headers for response in responses[:2]] == [True, False]
    assert [arrival.headers.get("x-previous-attempts") for arrival in witness.arrivals[3:]] == [
        "2",
        None,
        "1",
    ]


@places
async def test_lifespan_and_websockets_are_left_alone(host, place, spans):
    seen = []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        seen.append(hedgerow.remaining())
        yield {"greeting": "hello"}
        seen.append("stopped")

    app = fastapi.FastAPI(lifespan=lifespan)

    @app.websocket("/")
    async def talk(socket: fastapi.WebSocket):
        await asyncio.sleep(2 * LIMIT)
        await socket.accept()
        await socket.send_text(f"{socket.state.greeting} {hedgerow.remaining()}")
        await socket.receive()

    peer, received = wsproto.WSConnection(wsproto.ConnectionType.CLIENT), []
    handshake = peer.send(events.Request("127.0.0.1", "/"))
    app = protected(app, place, timeout=LIMIT, tracer_provider=spans.provider)
    async with host(app) as client, raw_connection(client, handshake) as (reader, _):
        while len(received) < 2:
            peer.receive_data(await reader.read(4096) or None)
            received += peer.events()
    assert (received[1].data, seen, spans.started) == ("hello None", [None, "stopped"], [])


@places
@pytest.mark.parametrize(("outer", "inner"), [(30, LIMIT), (LIMIT, 30)])
async def test_a_mounted_application_may_have_the_middleware_too(host, place, spans, outer, inner):
    sleeper, app = Sleeper(), fastapi.FastAPI()
    options = {"tracer_provider": spans.provider}
    app.mount("/inner", application(f"fastapi-{place}", sleeper.handle, timeout=inner, **options))
    app.add_route("/", lambda request: Response(str(round(hedgerow.remaining()))))
    async with host(protected(app, place, timeout=outer, **options)) as client:
        assert (await client.get("/inner/")).status_code == 504
        assert (await client.get("/")).text == str(round(outer))
    assert (sleeper.state, len(spans.started), spans.all_ended()) == ("cancelled", 2, True)


only_uvicorn = pytest.mark.parametrize("server", ["uvicorn"])


@only_uvicorn
@pytest.mark.parametrize("place", ["inside", "layered", None])
async def test_a_dependency_is_not_closed_under_a_def_route(host, place):
    """anyio protects a thread from asyncio's cancellation only since 4.17."""
    events, answered, app = [], threading.Event(), fastapi.FastAPI()

    def session():
        try:
            yield
        finally:
            events.append("closed")

    @app.get("/", dependencies=[fastapi.Depends(session)])
    def route():
        answered.wait(PATIENCE if place else LIMIT)
        threading.Event().wait(0.1)
        events.append("used")

    async with host(protected(app, place) if place else app) as client:
        assert (await client.get("/", headers=SHORT)).status_code == (504 if place else 200)
        answered.set()
        await eventually(lambda: len(events) == 2)
    assert events == ["used", "closed"]


@only_uvicorn
@starlettes
async def test_an_error_after_the_504_reaches_the_server_and_spares_the_next_request(serve, errors):
    writing = threading.Event()

    def handler(request):
        if request.method == "GET":
            writing.wait(PATIENCE)
            raise ValueError
        writing.set()
        threading.Event().wait(LIMIT)

    async with serve(handler) as client:
        responses = [await client.get("/", headers=SHORT), await client.post("/")]
        await eventually(lambda: errors)
    assert errors.pop().exc_info[0] is ValueError
    assert [response.status_code for response in responses] == [504, 200]
    assert responses[0].headers["connection"] == "close"


@only_uvicorn
@pytest.mark.parametrize("framework", ["django-around"])
async def test_django_still_sees_the_error_of_a_def_view_that_outlives_the_timeout(serve, caplog):
    answered = threading.Event()

    def handler():
        answered.wait(PATIENCE)
        threading.Event().wait(LIMIT)
        raise KeyError

    async with serve(handler, timeout=LIMIT) as client:
        assert (await client.get("/")).status_code == 504
        answered.set()
        await eventually(lambda: "KeyError" in caplog.text)


@only_uvicorn
@starlettes
async def test_a_read_that_answers_too_late_keeps_its_background_tasks(serve, below, witness):
    dependency, answered = below(), threading.Event()

    async def later():
        await dependency.post("/mail")
        await asyncio.sleep(2 * LIMIT)
        await dependency.post("/audit")

    def handler():
        answered.wait(PATIENCE)
        return Reply(background=later)

    async with serve(handler, grace=LIMIT) as client:
        assert (await client.get("/", headers=SHORT)).status_code == 504
        answered.set()
        await eventually(lambda: witness.count == 2)


@only_uvicorn
@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])
async def test_an_endless_stream_that_starts_after_the_504_is_stopped(host, errors, spec_version):
    answered, ended = asyncio.Event(), []

    async def chunks():
        try:
            while True:
                yield b"x"
                await asyncio.sleep(0.01)
        finally:
            ended.append(True)

    async def handler():
        await answered.wait()
        return Reply(chunks())

    app = application("starlette-around", handler)

    async def versioned(scope, receive, send):
        with contextlib.suppress(ClientDisconnect):
            await app({**scope, "asgi": {"version": "3.0", "spec_version": spec_version}}, receive, send)

    async with host(versioned) as client:
        assert (await client.get("/", headers=SHORT)).status_code == 504
        answered.set()
        await eventually(lambda: ended)


@only_uvicorn
async def test_a_cancelled_routes_clean_up_may_wait(serve):
    sleeper, clean_up = Sleeper(), Sleeper(0.05)

    async def handler():
        try:
            await sleeper.handle()
        finally:
            await clean_up.handle()

    async with serve(handler, timeout=LIMIT) as client:
        assert (await client.get("/")).status_code == 504
        assert (await sleeper.fate(), await clean_up.fate()) == ("cancelled", "finished")


@only_uvicorn
@pytest.mark.parametrize("framework", ["django-around"])
async def test_djangos_spans_have_a_route_whoever_answers(serve, spans):
    async def handler(request):
        if "late" in request.GET:
            raise hedgerow.DeadlineExceeded
        if hedgerow.remaining():
            await asyncio.sleep(PATIENCE)

    async with serve(handler, safety={"GET /": "read"}, tracer_provider=spans.provider) as client:
        for path, headers in (("/", {}), ("/?late", {}), ("/", SHORT), ("/missing", {})):
            await client.get(path, headers=headers)
    assert sorted(
        (span.attributes["http.response.status_code"], span.attributes.get("http.route"))
        for span in spans.ended
    ) == [(200, "/"), (404, None), (504, "/"), (504, "/")]


@only_uvicorn
async def test_a_browser_can_read_our_504_when_cors_is_added_after_us(host):
    app = application("fastapi-inside", Sleeper().handle, timeout=LIMIT)
    app.add_middleware(CORSMiddleware, allow_origins=["https://shop.test"])
    async with host(app) as client:
        response = await client.get("/", headers={"origin": "https://shop.test"})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (
        504,
        "https://shop.test",
    )


@only_uvicorn
@pytest.mark.parametrize("framework", ["fastapi-inside"])
async def test_a_post_that_safety_calls_a_read_is_cancelled(serve):
    sleeper = Sleeper()
    async with serve(sleeper.handle, safety={"POST /": "read"}) as client:
        response = await client.post("/", headers=SHORT)
        assert (response.status_code, await sleeper.fate()) == (504, "cancelled")
    assert "x-should-retry" not in response.headers


async def test_repeats_of_a_header_are_read_up_to_a_limit_and_all_reach_the_application():
    seen = []

    async def app(scope, receive, send):
        seen.append((len(scope["headers"]), round(hedgerow.remaining())))

    headers = [(b"x-request-timeout-ms", b"9000")] * 40_000 + [(b"x-request-timeout-ms", b"1000")]
    await HedgerowMiddleware(app)(
        {"type": "http", "method": "GET", "path": "/", "headers": headers}, None, None
    )
    assert seen == [(40_001, 9)]


def sleepy_site():
    sleeper = Sleeper()

    async def handler():
        return await sleeper.handle() if sleeper.state == "new" else Reply(await sleeper.fate())

    return application("starlette-inside", handler, safety={"GET /": "read"})


def test_a_route_is_cancelled_under_granians_own_task_type():
    port = free_port()
    command = [sys.executable, "-m", "granian", "--interface=asginl", "--task-impl=rust", "--host=127.0.0.1"]
    command += [f"--port={port}", "--no-log", "--factory", f"{__name__}:sleepy_site"]
    with subprocess.Popen(command) as granian:
        try:
            wait_for_port(port)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", verify=False, timeout=60) as client:
                assert client.get("/", headers=SHORT).status_code == 504
                assert client.get("/").text == "cancelled"
        finally:
            granian.terminate()
