"""Every kind of keyed server behind one interface. Each runs the blocking function that a test gives it."""

import asyncio
import contextlib
import dataclasses
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import hedgerow_grpc
from hedgerow_http import HedgerowMiddleware, IdempotencyMiddleware
from protos.witness_pb2 import Note
from tests.support.adapters import GrpcAdapter, HttpAdapter
from tests.support.servers import Seen
from tests.support.witness import ANSWERS

KINDS = ("asgi", "asgi-around", "grpc", "grpc-aio", "grpc-aio-def")
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

STATUSES = ANSWERS | {
    "bad_key": (400, "INVALID_ARGUMENT"),
    "no_caller": (403, "UNAUTHENTICATED"),
    "unauthenticated": (401, "UNAUTHENTICATED"),
    "forbidden": (403, "PERMISSION_DENIED"),
    "too_large": (413, "RESOURCE_EXHAUSTED"),
    "reused": (422, "INVALID_ARGUMENT"),
    "unknown": (500, "UNKNOWN"),
}


@dataclasses.dataclass
class Got(Seen):
    """`answer` is the status as the protocol has it. `text` is the body, or the details of an error."""

    text: str

    def means(self, answer):
        return self.answer in STATUSES[answer]

    @property
    def replayed(self):
        return self.headers.get("idempotent-replayed") == "true"

    @property
    def unprocessed(self):
        return self.headers.get("x-request-unprocessed") == "true"

    @property
    def outcome_unknown(self):
        return self.means("unknown") and self.stop and "outcome unknown" in self.text


@dataclasses.dataclass
class Failing:
    answer: str
    headers: dict = dataclasses.field(default_factory=dict)


def _headers(key, user, headers):
    keys = [] if key is None else key if isinstance(key, list) else [key]
    return [*(("idempotency-key", key) for key in keys), *([("user", user)] if user else []), *headers]


def http_caller(scope):
    return dict(scope["headers"]).get(b"user")


def grpc_caller(context):
    return dict(context.invocation_metadata()).get("user")


class Http:
    def __init__(self, address, client):
        self.address, self.client = address, client

    async def ask(self, key="k", text="tea", *, user="ann", method="write", headers=(), timeout=30):
        response = await self.client.post(
            f"/{method}", content=text, headers=_headers(key, user, headers), timeout=timeout
        )
        return Got(response.status_code, dict(response.headers), response.text)


class Grpc:
    def __init__(self, address, channel):
        self.address, self.channel = address, channel

    async def ask(self, key="k", text="tea", *, user="ann", method="write", headers=(), timeout=30):
        path = f"/witness.Witness/{method.title()}"
        stub = self.channel.unary_unary(path, Note.SerializeToString, Note.FromString)
        call = stub(Note(text=text), metadata=_headers(key, user, headers), timeout=timeout)
        try:
            text = (await call).text
        except grpc.RpcError as error:
            text = error.details()
        metadata = [*await call.initial_metadata(), *await call.trailing_metadata()]
        return Got((await call.code()).name, dict(metadata), text)


def hedgerow_client(kind, addresses, policy):
    if kind.startswith("grpc"):
        return GrpcAdapter("grpc-aio", addresses, {"witness.Witness/Write": policy})
    return HttpAdapter("httpx-async", addresses, {"POST /write": policy})


@contextlib.asynccontextmanager
async def http_serving(app):
    """Without uvicorn's main loop and its shutdown, which sleep for longer than most of these tests take."""
    config = uvicorn.Config(app, host="127.0.0.1", port=0, log_config=None, lifespan="off", ws="none")
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup()
    origin = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    try:
        async with httpx.AsyncClient(base_url=origin, verify=_NO_TLS) as client:
            yield Http(origin, client)
    finally:
        server.servers[0].close()
        for connection in list(server.server_state.connections):
            connection.shutdown()
        async with asyncio.timeout(30):
            await asyncio.gather(*server.server_state.tasks)


@contextlib.asynccontextmanager
async def grpc_serving(kind, handlers, interceptors, service="witness.Witness"):
    with ThreadPoolExecutor(32) as pool:
        server = (grpc if kind == "grpc" else grpc.aio).server(pool, interceptors=interceptors)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start() if kind == "grpc" else await server.start()
        try:
            async with grpc.aio.insecure_channel(address) as channel:
                yield Grpc(address, channel)
        finally:
            await (asyncio.to_thread(server.stop(0).wait) if kind == "grpc" else server.stop(0))


def grpc_package(kind):
    return hedgerow_grpc if kind == "grpc" else hedgerow_grpc.aio


def serving(kind, work, *, outer=(), **options):
    """`work(text)` gives a text or a `Failing`. `outer` is the options of Hedgerow's layer, or None."""
    return (_grpc if kind.startswith("grpc") else _asgi)(kind, work, outer, {"service": "shop"} | options)


def _asgi(kind, work, outer, options):
    async def route(request):
        result = await asyncio.to_thread(work, (await request.body()).decode())
        if isinstance(result, Failing):
            return Response("failed", STATUSES[result.answer][0], {"x-own": "kept", **result.headers})
        return Response(result, headers={"x-own": "kept"})

    app = Starlette(routes=[Route("/{name}", route, methods=["POST"])])
    layers = [(IdempotencyMiddleware, {"caller": http_caller} | options)]
    if outer is not None:
        layers.append((HedgerowMiddleware, dict(outer)))
    for layer, settings in layers:
        if kind == "asgi":
            app.add_middleware(layer, **settings)
        else:
            app = layer(app, **settings)
    if kind == "asgi":
        app.middleware_stack = app.build_middleware_stack()  # as the lifespan event would
    return http_serving(app)


def _grpc(kind, work, outer, options):
    def finish(context, result):
        failed = isinstance(result, Failing)
        context.set_trailing_metadata((("x-own", "kept"), *(result.headers.items() if failed else ())))
        if failed:
            return context.abort(grpc.StatusCode[STATUSES[result.answer][1]], "failed")
        return Note(text=result)

    def blocking(request, context):
        return finish(context, work(request.text))

    async def awaiting(request, context):
        response = finish(context, await asyncio.to_thread(work, request.text))
        return response if isinstance(response, Note) else await response

    handler = grpc.unary_unary_rpc_method_handler(
        awaiting if kind == "grpc-aio" else blocking, Note.FromString, Note.SerializeToString
    )
    package = grpc_package(kind)
    interceptors = [] if outer is None else [package.ServerInterceptor(**dict(outer))]
    interceptors.append(package.IdempotencyInterceptor(**{"caller": grpc_caller} | options))
    return grpc_serving(kind, dict.fromkeys(("Write", "Put", "Read"), handler), interceptors)
