"""Every kind of Hedgerow server behind one interface. Each runs a blocking function of the test's."""

import asyncio
import contextlib
import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import hedgerow_grpc
from hedgerow_http import HedgerowMiddleware
from tests.support import eventually
from tests.support.witness import ANSWERS

KINDS = ("grpc", "grpc-aio", "grpc-aio-def", "asgi-inside", "asgi-around")

_ANSWER_OF = {status: answer for answer, statuses in ANSWERS.items() for status in statuses}
_ANSWER_OF["UNKNOWN"] = "internal"


@dataclasses.dataclass
class Seen:
    """What a plain client saw."""

    answer: str
    headers: dict

    @property
    def stop(self):
        return (
            self.headers.get("grpc-retry-pushback-ms") == "-1"
            or self.headers.get("x-should-retry") == "false"
        )

    @property
    def wait(self):
        milliseconds = int(
            self.headers.get("grpc-retry-pushback-ms") or self.headers.get("retry-after-ms", -1)
        )
        return milliseconds / 1000 if milliseconds >= 0 else None


@contextlib.asynccontextmanager
async def uvicorn_serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=2)
        server = uvicorn.Server(config)
        server.capture_signals = contextlib.nullcontext
        task = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


@contextlib.asynccontextmanager
async def grpc_serving(kind, handlers, **options):
    """Serves the service `test.Test`, and gives a plain channel to it."""
    with ThreadPoolExecutor(4) as pool:
        if kind == "grpc":
            server = grpc.server(pool, interceptors=[hedgerow_grpc.ServerInterceptor(**options)])
        else:
            server = grpc.aio.server(pool, interceptors=[hedgerow_grpc.aio.ServerInterceptor(**options)])
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Test", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start() if kind == "grpc" else await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
                yield channel
        finally:
            await (asyncio.to_thread(server.stop(0).wait) if kind == "grpc" else server.stop(0))


@contextlib.asynccontextmanager
async def serving(kind, work, **options):
    """`work()` gives None, or an answer and its headers. Yields `ask(headers)`, a plain client's request."""
    async with (_grpc if kind.startswith("grpc") else _asgi)(kind, work, options) as ask:
        yield ask


@contextlib.asynccontextmanager
async def _grpc(kind, work, options):
    def finish(context, result):
        answer, headers = result or ("ok", {})
        context.set_trailing_metadata((("x-own", "kept"), *headers.items()))
        return answer != "ok" and context.abort(grpc.StatusCode[ANSWERS[answer][1]], "handled")

    def blocking(request, context):
        finish(context, work())
        return b""

    async def awaiting(request, context):
        if aborting := finish(context, await asyncio.to_thread(work)):
            await aborting
        return b""

    handler = grpc.unary_unary_rpc_method_handler(awaiting if kind == "grpc-aio" else blocking)
    options = {"safety": {"test.Test/Work": "read"}, **options}
    async with grpc_serving(kind, {"Work": handler, "Change": handler}, **options) as channel:

        async def ask(headers=(), method="GET"):
            name = "Work" if method == "GET" else "Change"
            call = channel.unary_unary(f"/test.Test/{name}")(b"", metadata=list(headers))
            return Seen(_ANSWER_OF[(await call.code()).name], dict(tuple(await call.trailing_metadata())))

        yield ask


@contextlib.asynccontextmanager
async def _asgi(kind, work, options):
    def route(request):
        answer, headers = work() or ("ok", {})
        return Response(status_code=ANSWERS[answer][0], headers={"x-own": "kept", **headers})

    app = Starlette(routes=[Route("/work/{name}", route, methods=["GET", "POST"])])
    if kind == "asgi-inside":
        app.add_middleware(HedgerowMiddleware, **options)
    else:
        app = HedgerowMiddleware(app, **options)
    async with uvicorn_serving(app) as origin, httpx.AsyncClient(base_url=origin, verify=False) as client:

        async def ask(headers=(), method="GET"):
            response = await client.request(method, "/work/1?token=secret", headers=list(headers))
            return Seen(_ANSWER_OF[response.status_code], dict(response.headers))

        yield ask
