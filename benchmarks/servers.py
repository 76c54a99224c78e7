"""The servers that the benchmarks call. Each runs in a process of its own."""

import asyncio
import random
import socket
import time

import grpc
import uvicorn
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from benchmarks.support import sdk
from hedgerow_http import HedgerowMiddleware
from protos import witness_pb2_grpc
from protos.witness_pb2 import Note


class _Leaf(witness_pb2_grpc.WitnessServicer):
    def __init__(self, work, stall_rate, seed):
        self._work, self._stall_rate = work, stall_rate
        self._chance = random.Random(seed)
        self._arrivals = 0

    async def Read(self, request, context):
        self._arrivals += 1
        if self._work:
            await asyncio.sleep(0.2 if self._chance.random() < self._stall_rate else self._work)
        return request

    async def Write(self, request, context):
        """Tells how many reads have arrived since it was last asked."""
        arrivals, self._arrivals = self._arrivals, 0
        return Note(text=str(arrivals))


class _Limiting(_Leaf):
    """Asks the first `count` reads to wait."""

    def __init__(self, count, wait):
        super().__init__(0, 0, 0)
        self._to_refuse, self._pushback = count, str(round(wait * 1000))

    async def Read(self, request, context):
        self._to_refuse -= 1
        if self._to_refuse >= 0:
            context.set_trailing_metadata((("grpc-retry-pushback-ms", self._pushback),))
            context.set_code(grpc.StatusCode.RESOURCE_EXHAUSTED)
        return await super().Read(request, context)


def grpc_leaf(report, work=0, stall_rate=0, seed=0):
    _serve(report, _Leaf(work, stall_rate, seed))


def limiting_leaf(report, count, wait):
    _serve(report, _Limiting(count, wait))


def _serve(report, servicer):
    async def serve():
        server = grpc.aio.server(options=[("grpc.server.max_pending_requests", 10_000)])
        witness_pb2_grpc.add_WitnessServicer_to_server(servicer, server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        report(port)
        await server.wait_for_termination()

    asyncio.run(serve())


def arrivals(*addresses):
    total = 0
    for address in addresses:
        with grpc.insecure_channel(address) as channel:
            total += int(witness_pb2_grpc.WitnessStub(channel).Write(Note(), timeout=10).text)
    return total


def asgi_variants(report):
    """One app behind each middleware. The first path segment picks it, and `/cpu` tells the CPU time used."""

    async def item(request):
        return PlainTextResponse("ok")

    app, provider = Starlette(routes=[Route("/{variant}/{item}", item)]), sdk()
    variants = {
        "bare": app,
        "hedgerow": HedgerowMiddleware(app, timeout=5, tracer_provider=provider),
        "peer": OpenTelemetryMiddleware(app, tracer_provider=provider),
        "lean-peer": OpenTelemetryMiddleware(
            app, tracer_provider=provider, exclude_spans=["receive", "send"]
        ),
    }

    async def dispatch(scope, receive, send):
        chosen = variants.get(scope["path"].split("/")[1]) or PlainTextResponse(str(time.process_time()))
        await chosen(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    report(listener.getsockname()[1])
    config = uvicorn.Config(dispatch, log_level="error", lifespan="off", timeout_keep_alive=600)
    uvicorn.Server(config).run([listener])
