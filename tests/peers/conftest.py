import asyncio
import contextlib
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import hedgerow
import hedgerow_grpc
from hedgerow_http import HedgerowMiddleware
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub
from tests.support.servers import uvicorn_serving


@pytest.fixture
def launch():
    """Starts a program, which is killed when the test ends."""
    with contextlib.ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(process.kill)
            return process

        yield start


class Service:
    """A handler that fails its first `own_failures` runs by itself, and otherwise calls the witness."""

    def __init__(self, channel):
        self._stub = WitnessStub(channel)
        self.own_failures = 0
        self.port = None
        self.starts = []
        self.time_left = []

    def run(self):
        self.starts.append(time.monotonic())
        self.time_left.append(hedgerow.remaining())
        return len(self.starts) > self.own_failures and self._stub.Read(Note()) is not None

    def blocking(self, request, context):
        return b"" if self.run() else context.abort(grpc.StatusCode.UNAVAILABLE, "not yet")

    async def awaiting(self, request, context):
        if not await asyncio.to_thread(self.run):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "not yet")
        return b""

    def route(self, request):
        return Response(status_code=200 if self.run() else 503)


@pytest.fixture
async def service(kind, witness):
    """A Hedgerow server of the test's `kind`, in front of a gRPC witness."""
    policy = hedgerow.Policy(retry=hedgerow.Retry(initial_backoff=0.001, max_wait=0.1))
    with hedgerow_grpc.intercept_channel(grpc.insecure_channel(witness.address), policy) as channel:
        service = Service(channel)
        async with (_asgi_serving if kind == "asgi" else _grpc_serving)(kind, service) as service.port:
            yield service


@contextlib.asynccontextmanager
async def _asgi_serving(kind, service):
    async with uvicorn_serving(
        HedgerowMiddleware(Starlette(routes=[Route("/read", service.route)]))
    ) as origin:
        yield int(origin.rpartition(":")[2])


@contextlib.asynccontextmanager
async def _grpc_serving(kind, service):
    blocking = kind == "grpc"
    handlers = {
        "Read": grpc.unary_unary_rpc_method_handler(service.blocking if blocking else service.awaiting)
    }
    api, ours = (grpc, hedgerow_grpc) if blocking else (grpc.aio, hedgerow_grpc.aio)
    with ThreadPoolExecutor(4) as pool:
        server = api.server(
            pool,
            [grpc.method_handlers_generic_handler("witness.Witness", handlers)],
            [ours.ServerInterceptor()],
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start() if blocking else await server.start()
        try:
            yield port
        finally:
            await (asyncio.to_thread(server.stop(0).wait) if blocking else server.stop(0))
