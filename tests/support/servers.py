"""Every kind of Hedgerow server behind one interface. Each runs a blocking function of the test's."""

import asyncio
import contextlib
import dataclasses
import inspect
import logging
import os
import socket
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import django.conf
import django.core.wsgi
import django.http
import django.urls
import flask
import grpc
import gunicorn.config
import gunicorn.glogging
import gunicorn.workers.gthread
import httpx
import uvicorn
from aiohttp import web
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import hedgerow_grpc
from hedgerow_http import HedgerowMiddleware, WSGIMiddleware, aiohttp_middleware
from tests.support import eventually
from tests.support.witness import ANSWERS

GRPC_KINDS = ("grpc", "grpc-aio", "grpc-aio-def")
KINDS = (*GRPC_KINDS, "asgi-inside", "asgi-around")
ALL_KINDS = (*KINDS, "aiohttp", "flask", "django")
# These can also run an async function as their handler.
ASYNC_KINDS = ("grpc-aio", "asgi-inside", "aiohttp")

# Where the servers and frameworks log a handler's error.
ERROR_LOGS = (
    "django.request",
    __name__,
    "uvicorn.error",
    "aiohttp.server",
    "grpc._server",
    "grpc._cython.cygrpc",
)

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
async def aiohttp_serving(app):
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class _GunicornLog(gunicorn.glogging.Logger):
    def __init__(self, config):
        """Its own set-up would take its records away from pytest."""
        self.cfg, self.error_log, self.access_log = config, logging.getLogger("gunicorn"), logging.root


class _GunicornWorker(gunicorn.workers.gthread.ThreadWorker):
    def init_signals(self):
        """It runs on a thread of this process, so that it can serve a test's own functions."""


@contextlib.asynccontextmanager
async def gunicorn_serving(app, threads=4):
    config = gunicorn.config.Config()
    config.set("threads", threads)
    config.set("keepalive", 0)
    listener, site = socket.create_server(("127.0.0.1", 0)), types.SimpleNamespace(wsgi=lambda: app)
    worker = _GunicornWorker(0, os.getppid(), [listener], site, 30, config, _GunicornLog(config))
    thread = threading.Thread(target=worker.init_process)
    thread.start()
    await eventually(lambda: worker.booted)
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        worker.handle_exit(None, None)
        await asyncio.to_thread(thread.join)
        worker.tmp.close()
        for end in worker.PIPE:
            os.close(end)


def configure_django():
    if not django.conf.settings.configured:
        django.conf.settings.configure(
            ALLOWED_HOSTS=["127.0.0.1"], LOGGING_CONFIG=None, ROOT_URLCONF=None, SECRET_KEY="test"
        )


def django_wsgi(*paths):
    configure_django()
    urls, app = types.ModuleType("urls"), django.core.wsgi.get_wsgi_application()
    urls.urlpatterns = list(paths)
    app.request_class = type("Request", (app.request_class,), {"urlconf": urls})
    return app


@contextlib.asynccontextmanager
async def grpc_serving(kind, handlers, *, bare=False, **options):
    """Serves the service `test.Test`, and gives a plain channel to it. `bare` leaves Hedgerow out."""
    api, ours = (grpc, hedgerow_grpc) if kind == "grpc" else (grpc.aio, hedgerow_grpc.aio)
    with ThreadPoolExecutor(4) as pool:
        server = api.server(pool, interceptors=[] if bare else [ours.ServerInterceptor(**options)])
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Test", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start() if kind == "grpc" else await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
                channel.address = f"127.0.0.1:{port}"
                yield channel
        finally:
            await (asyncio.to_thread(server.stop(0).wait) if kind == "grpc" else server.stop(0))


@contextlib.asynccontextmanager
async def serving(kind, work, *, bare=False, **options):
    """`work()` gives None, or an answer and its headers. `bare` leaves Hedgerow out.

    Yields `ask(headers, method, timeout)`, a plain client's request, with the server's `ask.address`.
    On gRPC, GET calls a read, and POST a method of which nothing is known. `timeout` is the library's own.
    """
    async with (_grpc if kind in GRPC_KINDS else _http)(kind, work, bare, options) as ask:
        yield ask


def _awaitable(work):
    return work() if inspect.iscoroutinefunction(work) else asyncio.to_thread(work)


@contextlib.asynccontextmanager
async def _grpc(kind, work, bare, options):
    def finish(context, result):
        answer, headers = result or ("ok", {})
        context.set_trailing_metadata((("x-own", "kept"), *headers.items()))
        return answer != "ok" and context.abort(grpc.StatusCode[ANSWERS[answer][1]], "handled")

    def blocking(request, context):
        finish(context, work())
        return b""

    async def awaiting(request, context):
        if aborting := finish(context, await _awaitable(work)):
            await aborting
        return b""

    handler = grpc.unary_unary_rpc_method_handler(awaiting if kind == "grpc-aio" else blocking)
    options = {"safety": {"test.Test/Work": "read"}, **options}
    async with grpc_serving(kind, {"Work": handler, "Change": handler}, bare=bare, **options) as channel:

        async def ask(headers=(), method="GET", timeout=None):
            name = "Work" if method == "GET" else "Change"
            call = channel.unary_unary(f"/test.Test/{name}")(b"", metadata=list(headers), timeout=timeout)
            return Seen(_ANSWER_OF[(await call.code()).name], dict(tuple(await call.trailing_metadata())))

        ask.address = channel.address
        await channel.channel_ready()
        yield ask


def _reply(result):
    answer, headers = result or ("ok", {})
    return ANSWERS[answer][0], {"x-own": "kept", **headers}


def _asgi(kind, work, bare, options):
    def blocking(request):
        return Response(None, *_reply(work()))

    async def awaiting(request):
        return Response(None, *_reply(await work()))

    route = awaiting if inspect.iscoroutinefunction(work) else blocking
    app = Starlette(routes=[Route("/work/{name}", route, methods=["GET", "POST"])])
    if not bare and kind == "asgi-inside":
        app.add_middleware(HedgerowMiddleware, **options)
    elif not bare:
        app = HedgerowMiddleware(app, **options)
    return uvicorn_serving(app)


def _aiohttp(kind, work, bare, options):
    async def route(request):
        status, headers = _reply(await _awaitable(work))
        return web.Response(status=status, headers=headers)

    app = web.Application(middlewares=[] if bare else [aiohttp_middleware(**options)])
    app.router.add_route("*", "/work/{name}", route)
    return aiohttp_serving(app)


def _wsgi(kind, work, bare, options):
    def view(request, name):
        status, headers = _reply(work())
        return django.http.HttpResponse(status=status, headers=headers)

    if kind == "flask":
        app = flask.Flask(__name__)
        app.route("/work/<name>", methods=["GET", "POST"])(lambda name: ("", *_reply(work())))
    else:
        app = django_wsgi(django.urls.path("work/<name>", view))
    return gunicorn_serving(app if bare else WSGIMiddleware(app, **options))


@contextlib.asynccontextmanager
async def _http(kind, work, bare, options):
    start = {"aiohttp": _aiohttp, "flask": _wsgi, "django": _wsgi}.get(kind, _asgi)
    async with start(kind, work, bare, options) as origin, httpx.AsyncClient(verify=False) as client:

        async def ask(headers=(), method="GET", timeout=5):
            url = f"{origin}/work/1?token=secret"
            try:
                response = await client.request(method, url, headers=list(headers), timeout=timeout)
            except httpx.ReadTimeout:
                return Seen("left", {})
            return Seen(_ANSWER_OF[response.status_code], dict(response.headers))

        ask.address = origin
        yield ask
