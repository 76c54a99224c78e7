"""One handler, served through each framework, server and place for the middleware."""

import asyncio
import contextlib
import dataclasses
import inspect
import logging
import socket
import types
from collections.abc import Callable

import django.conf
import django.core.asgi
import django.http
import django.test
import django.urls
import fastapi
import hypercorn.asyncio
import uvicorn
from django.utils.deprecation import MiddlewareMixin
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

from hedgerow_http import HedgerowMiddleware
from tests.support import eventually
from tests.support.servers import configure_django

SERVERS = ("uvicorn", "hypercorn")
# Django has no place for ASGI middleware inside. "layered" is between two `@app.middleware("http")`.
STARLETTES = ("starlette-inside", "starlette-around", "fastapi-inside", "fastapi-around", "fastapi-layered")
FRAMEWORKS = (*STARLETTES, "django-around")


@dataclasses.dataclass
class Reply:
    """`content` is text, or an async iterator to stream."""

    content: object = ""
    status: int = 200
    background: Callable | None = None


def application(framework, handler, catching=None, **options):
    """`handler` takes nothing, or the request, and may give a `Reply`. `catching` maps errors to replies."""
    name, place = framework.split("-")
    if name == "django":
        return HedgerowMiddleware(_django(handler, catching or {}), **options)
    app = fastapi.FastAPI() if name == "fastapi" else Starlette()
    add_route = app.add_api_route if name == "fastapi" else app.add_route
    add_route("/", _view(handler, _starlette_response), methods=["GET", "POST", "PUT"])
    for kind, reply in (catching or {}).items():
        app.add_exception_handler(kind, lambda request, error, reply=reply: _starlette_response(reply))
    return protected(app, place, **options)


def protected(app, place, **options):
    if place == "around":
        return HedgerowMiddleware(app, **options)
    if place == "layered":
        app.middleware("http")(_pass_on)
    app.add_middleware(HedgerowMiddleware, **options)
    if place == "layered":
        app.middleware("http")(_pass_on)
    return app


async def _pass_on(request, call_next):
    return await call_next(request)


def _view(handler, respond):
    wanted = len(inspect.signature(handler).parameters)

    def blocking(request: fastapi.Request):
        return respond(handler(*[request][:wanted]) or Reply())

    async def awaiting(request: fastapi.Request):
        return respond(await handler(*[request][:wanted]) or Reply())

    return awaiting if inspect.iscoroutinefunction(handler) else blocking


def _starlette_response(reply):
    kind = Response if isinstance(reply.content, str) else StreamingResponse
    return kind(reply.content, reply.status, background=reply.background and BackgroundTask(reply.background))


def _django_response(reply):
    kind = django.http.HttpResponse if isinstance(reply.content, str) else django.http.StreamingHttpResponse
    return kind(reply.content, status=reply.status)


class DjangoRouting(MiddlewareMixin):
    """Gives each test's application its own view and error handlers, which Django keeps in its settings."""

    def __init__(self, get_response):
        super().__init__(get_response)
        self._urls, self._catching = django.conf.settings.TEST_SITE

    async def __acall__(self, request):
        request.urlconf = self._urls
        return await self.get_response(request)

    def process_exception(self, request, error):
        replies = (reply for kind, reply in self._catching.items() if isinstance(error, kind))
        return next(map(_django_response, replies), None)


def _django(handler, catching):
    configure_django()
    urls = types.ModuleType("urls")
    urls.urlpatterns = [django.urls.path("", _view(handler, _django_response))]
    with django.test.override_settings(MIDDLEWARE=[f"{__name__}.DjangoRouting"], TEST_SITE=(urls, catching)):
        return django.core.asgi.get_asgi_application()


async def body_of(request):
    return request.body if isinstance(request, django.http.HttpRequest) else await request.body()


@contextlib.asynccontextmanager
async def running(server, app):
    """Gives the port, once the lifespan has started."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    async with (_uvicorn if server == "uvicorn" else _hypercorn)(app, listener):
        yield port


@contextlib.asynccontextmanager
async def _uvicorn(app, listener):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2))
    server.capture_signals = contextlib.nullcontext
    task = asyncio.create_task(server.serve([listener]))
    await eventually(lambda: server.started)
    try:
        yield
    finally:
        server.should_exit = True
        await task


@contextlib.asynccontextmanager
async def _hypercorn(app, listener):
    config = hypercorn.Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.errorlog = logging.getLogger("hypercorn.error")
    config.graceful_timeout = 2
    started, stop = asyncio.Event(), asyncio.Event()

    async def until_stopped():
        started.set()
        await stop.wait()

    task = asyncio.create_task(hypercorn.asyncio.serve(app, config, shutdown_trigger=until_stopped))
    await eventually(started.is_set)
    try:
        yield
    finally:
        stop.set()
        await task
