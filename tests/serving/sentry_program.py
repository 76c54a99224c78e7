"""Serves applications whose dependency is down, with and without Hedgerow, and prints what was seen, as JSON.

It is a process of its own because `sentry_sdk.init` patches the frameworks for good. No event leaves it.
"""

import asyncio
import json
import logging

import django.http
import django.urls
import fastapi
import flask
import grpc
import httpx
import sentry_sdk
from aiohttp import web
from sentry_sdk.integrations.aiohttp import AioHttpIntegration
from sentry_sdk.integrations.django import DjangoIntegration
from sentry_sdk.integrations.fastapi import FastApiIntegration
from sentry_sdk.integrations.flask import FlaskIntegration
from sentry_sdk.integrations.grpc import GRPCIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.integrations.starlette import StarletteIntegration
from sentry_sdk.transport import Transport

import hedgerow_http
from tests.support import servers

REQUESTS = 10
HEADERS = {"access-control-allow-origin": "https://shop.test", "strict-transport-security": "max-age=1"}
events, handled = [], []


class InMemory(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            events.append(event.get("exception", {"values": [{"type": "message"}]})["values"][-1]["type"])


def fastapi_site(work, on, *, page=True, wrapped=False):
    app = fastapi.FastAPI()
    app.get("/")(work)
    if page:

        @app.exception_handler(Exception)
        def sorry(request, error):
            handled.append(error)
            return fastapi.Response("sorry", 500, HEADERS)

    if on and not wrapped:
        app.add_middleware(hedgerow_http.HedgerowMiddleware)
    return servers.uvicorn_serving(hedgerow_http.HedgerowMiddleware(app) if on and wrapped else app)


def flask_site(work, on):
    app = flask.Flask(__name__)
    app.get("/")(work)
    app.errorhandler(500)(lambda error: handled.append(error) or ("sorry", 500, HEADERS))
    if on:
        app.wsgi_app = hedgerow_http.WSGIMiddleware(app.wsgi_app)
    return servers.gunicorn_serving(app)


def django_site(work, on):
    app = servers.django_wsgi(django.urls.path("", lambda request: work()))
    app.request_class.urlconf.handler500 = lambda request: (
        handled.append(request) or django.http.HttpResponse("sorry", status=500, headers=HEADERS)
    )
    return servers.gunicorn_serving(hedgerow_http.WSGIMiddleware(app) if on else app)


def aiohttp_site(work, on, *, page=True):
    @web.middleware
    async def sorry(request, handler):
        try:
            return await handler(request)
        except Exception as error:
            handled.append(sentry_sdk.capture_exception(error))
            return web.Response(text="sorry", status=500, headers=HEADERS)

    async def view(request):
        work()

    app = web.Application(middlewares=[hedgerow_http.aiohttp_middleware()] * on + [sorry] * page)
    app.router.add_get("/", view)
    return servers.aiohttp_serving(app)


SITES = {
    "fastapi": fastapi_site,
    "fastapi-wrapped": lambda work, on: fastapi_site(work, on, wrapped=True),
    "fastapi-no-page": lambda work, on: fastapi_site(work, on, page=False),
    "flask": flask_site,
    "django": django_site,
    "aiohttp": aiohttp_site,
    "aiohttp-no-page": lambda work, on: aiohttp_site(work, on, page=False),
}


async def visit_http(name, work, on):
    async with SITES[name](work, on) as origin:
        for _ in range(REQUESTS):
            async with httpx.AsyncClient(verify=False) as caller:
                response = await caller.get(origin)
    kept = response.text == "sorry" and all(
        response.headers.get(name) == value for name, value in HEADERS.items()
    )
    return {"status": response.status_code, "page": kept, "stop": "x-should-retry" in response.headers}


async def visit_grpc(kind, work, on):
    async def awaiting(request, context):
        work()

    handler = grpc.unary_unary_rpc_method_handler(awaiting if kind == "grpc-aio" else lambda *_: work())
    async with servers.grpc_serving(kind, {"Get": handler}, bare=not on, safety={"*": "read"}) as channel:
        for _ in range(REQUESTS):
            code = await (call := channel.unary_unary("/test.Test/Get")(b"")).code()
        return {
            "status": code.name,
            "page": False,
            "stop": "grpc-retry-pushback-ms" in await call.trailing_metadata(),
        }


async def visit(name, on):
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(503)))
    if on:
        hedgerow_http.intercept_client(client)

    def work():
        client.get("http://payments.test/").raise_for_status()

    events.clear()
    handled.clear()
    seen = await (visit_http if name in SITES else visit_grpc)(name, work, on)
    sentry_sdk.flush()
    return seen | {"events": sorted(events), "handled": len(handled)}


async def main():
    return {name: [await visit(name, on) for on in (False, True)] for name in (*SITES, "grpc", "grpc-aio")}


if __name__ == "__main__":
    servers.configure_django()
    logging.root.addHandler(logging.NullHandler())
    frameworks = (
        AioHttpIntegration,
        DjangoIntegration,
        FastApiIntegration,
        FlaskIntegration,
        GRPCIntegration,
        StarletteIntegration,
    )
    sentry_sdk.init(
        "http://key@127.0.0.1:1/1",
        transport=InMemory,
        integrations=[LoggingIntegration(event_level=logging.ERROR), *(each() for each in frameworks)],
        auto_enabling_integrations=False,
    )
    print(json.dumps(asyncio.run(main())))
