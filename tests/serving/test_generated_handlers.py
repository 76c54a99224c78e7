"""Generated handlers in chains of mixed protocols, each run with and without Hedgerow.

A plan is a list of steps, which travels in the request's body. Every effect has a name of its own, and is
seen by a server without Hedgerow, by PostgreSQL, or in a list that stands for a store that Hedgerow cannot
see. Set HEDGEROW_SEEDS to run more seeds.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import flask
import grpc
import httpx
import pytest
import requests
import sqlalchemy as sa
from aiohttp import web
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import hedgerow
import hedgerow_grpc
import hedgerow_http
from hedgerow._base import wire
from hedgerow.sqlalchemy import intercept_engine
from tests.support import eventually
from tests.support.servers import aiohttp_serving, gunicorn_serving, uvicorn_serving
from tests.test_sqlalchemy import postgres  # noqa: F401

KINDS = ("asgi", "aiohttp", "wsgi", "grpc", "grpc-aio")
EFFECTS = ("write", "undeclared", "commit", "unseen")
# The HTTP method and the gRPC method of each kind of handler. HTTP has no undeclared method.
METHODS = {"read": ("GET", "Read"), "write": ("POST", "Write"), "unknown": ("GET", "Unknown")}
CASES = 20


def new_plan(chance, names, depth):
    steps = []
    for _ in range(chance.randint(2, 4)):
        step = chance.choice([*EFFECTS, "read", "sleep", "background", *["call"] * 3 * (depth < 3)])
        if step == "call":
            target = chance.choice(KINDS), chance.choice(list(METHODS))
            steps.append([step, target, new_plan(chance, names, depth + 1)])
        elif step == "background":
            later = [
                ["sleep", 0, chance.uniform(0, 0.2)],
                ["read", 0, 0],
                [chance.choice(EFFECTS), next(names), 0.05],
            ]
            steps.append([step, 0, later])
        else:
            steps.append([step, next(names), chance.uniform(0, 0.15)])
    return steps


def new_case(chance, names):
    """The first handler is a write, or begins with one. Its caller's time runs out at any point."""
    kind, safety, plan = chance.choice(KINDS), chance.choice(["write", *METHODS]), new_plan(chance, names, 1)
    if safety != "write":
        # Without Hedgerow too, grpc.aio cancels a handler that is still waiting for its commit.
        first = "write" if kind == "grpc-aio" else chance.choice(["write", "commit"])
        plan.insert(0, [first, next(names), chance.uniform(0, 0.15)])
    return (kind, safety), [["start", next(names), 0], *plan], chance.uniform(0.05, 0.5)


def effects_of(plan):
    for step, name, detail in plan:
        if step in ("call", "background"):
            yield from effects_of(detail)
        elif step in EFFECTS:
            yield name


class System:
    """A server of every kind, and their handlers' clients. With no `options`, none has Hedgerow."""

    def __init__(self, database, options):
        self.options, self.database = options, database
        self.effects, self.started, self.busy, self.addresses = [], set(), [], {}
        self.pool, self.tasks = hedgerow.ThreadPoolExecutor(64), set()

    async def open(self, stack):
        on = self.options is not None
        self.engine = sa.create_engine(f"postgresql+psycopg://{self.database.address}", pool_size=20)
        self.session, self.client = requests.Session(), httpx.AsyncClient(verify=False, timeout=None)
        stack.callback(self.engine.dispose)
        stack.callback(self.pool.shutdown)
        stack.enter_context(self.session)
        await stack.enter_async_context(self.client)
        if on:
            intercept_engine(self.engine)
            hedgerow_http.intercept_client(self.session)
            hedgerow_http.intercept_client(self.client)
        await self._open_witnesses(stack)
        await self._open_http(stack, on)
        for kind in ("grpc", "grpc-aio"):
            await self._open_grpc(stack, kind, on)
        self.channels, self.aio_channels = {}, {}
        policy = {
            "test.Hop/Read": hedgerow.Policy(safety="read"),
            "test.Hop/Write": hedgerow.Policy(safety="write"),
        }
        for kind in ("grpc", "grpc-aio", "grpc-witness"):
            channel, aio = (
                grpc.insecure_channel(self.addresses[kind]),
                grpc.aio.insecure_channel(self.addresses[kind]),
            )
            self.channels[kind] = stack.enter_context(
                hedgerow_grpc.intercept_channel(channel, policy) if on else channel
            )
            aio = hedgerow_grpc.aio.intercept_channel(aio, policy) if on else aio
            self.aio_channels[kind] = await stack.enter_async_context(aio)

    async def _open_witnesses(self, stack):
        """Both do their work only if their caller is still there when it is due."""

        async def over_http(request):
            name, seconds = await request.json()
            await asyncio.sleep(seconds)
            if request.method == "POST" and request.transport is not None:
                self.effects.append(name)
            return web.Response()

        async def over_grpc(request, context):
            name, seconds = json.loads(request)
            await asyncio.sleep(seconds)
            self.effects.append(name)
            return b""

        app = web.Application()
        app.router.add_route("*", "/", over_http)
        self.addresses["witness"] = await stack.enter_async_context(aiohttp_serving(app))
        await self._start_grpc(stack, "grpc-witness", grpc.aio.server(), over_grpc)

    async def _open_http(self, stack, on):
        async def asgi(request):
            await self.run_async(await request.json())
            return Response()

        async def aiohttp(request):
            await self.run_async(await request.json())
            return web.Response()

        starlette, wsgi = Starlette(routes=[Route("/", asgi, methods=["GET", "POST"])]), flask.Flask(__name__)
        wsgi.route("/", methods=["GET", "POST"])(lambda: self.run(json.loads(flask.request.data)) or "")
        third = web.Application(middlewares=[hedgerow_http.aiohttp_middleware(**self.options)] if on else [])
        third.router.add_route("*", "/", aiohttp)
        if on:
            starlette.add_middleware(hedgerow_http.HedgerowMiddleware, **self.options)
            wsgi = hedgerow_http.WSGIMiddleware(wsgi, **self.options)
        servers = uvicorn_serving(starlette), aiohttp_serving(third), gunicorn_serving(wsgi, threads=64)
        for kind, server in zip(KINDS, servers, strict=False):
            self.addresses[kind] = await stack.enter_async_context(server)

    async def _open_grpc(self, stack, kind, on):
        async def awaiting(request, context):
            await self.run_async(json.loads(request))
            return b""

        api, ours = (grpc, hedgerow_grpc) if kind == "grpc" else (grpc.aio, hedgerow_grpc.aio)
        safety = {"test.Hop/Read": "read", "test.Hop/Write": "write"}
        server = api.server(
            stack.enter_context(ThreadPoolExecutor(64)),
            interceptors=[ours.ServerInterceptor(safety=safety, **self.options)] if on else [],
        )
        handler = (
            (lambda request, context: self.run(json.loads(request)) or b"") if kind == "grpc" else awaiting
        )
        await self._start_grpc(stack, kind, server, handler)

    async def _start_grpc(self, stack, kind, server, handler):
        handlers = {name: grpc.unary_unary_rpc_method_handler(handler) for _, name in METHODS.values()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Hop", handlers)])
        self.addresses[kind] = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        if kind == "grpc":
            server.start()
            stack.callback(server.stop, 0)
        else:
            await server.start()
            stack.push_async_callback(server.stop, 0)

    def _request(self, step, name, detail):
        """The server, the kind of method and the body of a step that is a call."""
        if step == "call":
            return *name, json.dumps(detail).encode()
        kind, safety = ("grpc-witness", "unknown") if step == "undeclared" else ("witness", step)
        return kind, safety, json.dumps([name, detail]).encode()

    def _do_locally(self, step, name, seconds):
        if step == "commit":
            with self.engine.begin() as connection:
                insert = sa.text("INSERT INTO notes (n) SELECT :name FROM pg_sleep(:seconds)")
                connection.execute(insert, {"name": name, "seconds": seconds})
        elif step == "unseen":
            self.effects.append(name)
        elif step == "start":
            self.started.add(name)

    @contextlib.contextmanager
    def _working(self):
        self.busy.append(None)
        try:
            yield
        finally:
            self.busy.pop()

    def run(self, plan):
        with self._working():
            for step, name, detail in plan:
                if step == "sleep":
                    time.sleep(detail)
                elif step == "background":
                    self.busy.append(None)
                    self.pool.submit(self.run, detail).add_done_callback(lambda _: self.busy.pop())
                elif step in ("call", "read", "write", "undeclared"):
                    kind, safety, body = self._request(step, name, detail)
                    if "grpc" in kind:
                        self.channels[kind].unary_unary(f"/test.Hop/{METHODS[safety][1]}")(body)
                    else:
                        self.session.request(
                            METHODS[safety][0], self.addresses[kind], data=body
                        ).raise_for_status()
                else:
                    self._do_locally(step, name, detail)

    async def run_async(self, plan):
        with self._working():
            for step, name, detail in plan:
                if step == "sleep":
                    await asyncio.sleep(detail)
                elif step == "background":
                    self.busy.append(None)
                    self.tasks.add(task := asyncio.create_task(self.run_async(detail)))
                    task.add_done_callback(lambda task: (task.exception(), self.busy.pop()))
                elif step in ("call", "read", "write", "undeclared"):
                    kind, safety, body = self._request(step, name, detail)
                    if "grpc" in kind:
                        await self.aio_channels[kind].unary_unary(f"/test.Hop/{METHODS[safety][1]}")(body)
                    else:
                        response = await self.client.request(
                            METHODS[safety][0], self.addresses[kind], content=body
                        )
                        response.raise_for_status()
                elif step == "commit":
                    await asyncio.wrap_future(self.pool.submit(self._do_locally, step, name, detail))
                else:
                    self._do_locally(step, name, detail)


async def ask(system, caller, target, plan, seconds):
    (kind, safety), body = target, json.dumps(plan).encode()
    with contextlib.suppress(grpc.RpcError, httpx.TimeoutException):
        if "grpc" in kind:
            # The control gets no deadline on grpc.aio, which would cancel even a write.
            timeout = None if kind == "grpc-aio" and system.options is None else seconds
            async with grpc.aio.insecure_channel(system.addresses[kind]) as channel:
                await channel.channel_ready()
                await channel.unary_unary(f"/test.Hop/{METHODS[safety][1]}")(body, timeout=timeout)
        else:
            options = {
                "headers": {wire.TIMEOUT: str(int(seconds * 1000))},
                "timeout": httpx.Timeout(5, read=seconds),
            }
            await caller.request(METHODS[safety][0], system.addresses[kind], content=body, **options)


async def run_cases(database, cases, options):
    """Give the effects that were seen, and the cases whose first handler started."""
    database.ask("TRUNCATE notes")
    async with contextlib.AsyncExitStack() as stack:
        await (system := System(database, options)).open(stack)
        caller, asking = await stack.enter_async_context(httpx.AsyncClient(verify=False)), []
        for case in cases:
            asking.append(asyncio.create_task(ask(system, caller, *case)))
            await asyncio.sleep(0.04)
        await asyncio.gather(*asking)
        await asyncio.sleep(0.3)
        await eventually(lambda: not system.busy, 30)
    return sorted([*system.effects, *(database.ask("SELECT array_agg(n) FROM notes") or ())]), system.started


def generate(seed):
    chance, names = random.Random(seed), itertools.count(1)
    return [new_case(chance, names) for _ in range(CASES)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("HEDGEROW_SEEDS", 2))))
async def test_a_write_has_the_same_effects_with_and_without_hedgerow(postgres, seed):  # noqa: F811
    cases = generate(seed)
    control, started_in_control = await run_cases(postgres, cases, None)
    ours, started = await run_cases(postgres, cases, {})
    # On a stalled machine a caller can give up before its request is even read.
    compared = [plan for _, plan, _ in cases if plan[0][1] in started & started_in_control]
    names = {name for plan in compared for name in effects_of(plan)}
    assert len(compared) > CASES / 2
    assert (
        [name for name in ours if name in names]
        == [name for name in control if name in names]
        == sorted(names)
    )


async def test_the_same_handlers_lose_writes_if_deadlines_stay_hard(postgres):  # noqa: F811
    cases = generate(0)
    seen, started = await run_cases(postgres, cases, {"cancel_writes": True})
    assert {name for _, plan, _ in cases if plan[0][1] in started for name in effects_of(plan)} > set(seen)
