"""The same shop without Hedgerow: each layer has the retry loop that people usually write."""

import asyncio
import collections
import contextlib
import functools
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
from starlette.applications import Starlette
from starlette.responses import JSONResponse

from examples.shop import edge, inventory, orders
from protos import shop_pb2_grpc

ATTEMPTS = 3
TIMEOUT = 5.0
_Code = grpc.StatusCode
# By method. The caller counts them, since a dead server cannot.
failed_attempts = collections.Counter()


def _transient(error):
    if isinstance(error, grpc.RpcError):
        return error.code() in (_Code.UNAVAILABLE, _Code.RESOURCE_EXHAUSTED, _Code.DEADLINE_EXCEEDED)
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in (429, 502, 503, 504)
    return isinstance(error, httpx.TransportError)


async def with_retries(call, *args):
    """The attempts and the jittered backoff are the same as Hedgerow's defaults."""
    for attempt in range(ATTEMPTS):
        try:
            return await call(*args, timeout=TIMEOUT)
        except Exception as error:
            if attempt == ATTEMPTS - 1 or not _transient(error):
                raise
        await asyncio.sleep(random.uniform(0, 0.05 * 2**attempt))


class Client(httpx.AsyncClient):
    async def request(self, method, url):
        async def attempt(timeout):
            return (await httpx.AsyncClient.request(self, method, url, timeout=timeout)).raise_for_status()

        return await with_retries(attempt)


class _RetryingStub:
    """Its attempts go to each replica in turn."""

    def __init__(self, *stubs):
        self._turns = itertools.cycle(stubs)
        for name in vars(stubs[0]):
            setattr(self, name, functools.partial(with_retries, functools.partial(self._attempt, name)))

    async def _attempt(self, name, request, timeout):
        try:
            return await getattr(next(self._turns), name)(request, timeout=timeout)
        except grpc.RpcError:
            failed_attempts[name] += 1
            raise


class _RelayErrors(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation, details):
        handler = await continuation(details)

        async def handle(request, context):
            try:
                return await handler.unary_unary(request, context)
            except grpc.RpcError as error:
                await context.abort(error.code(), error.details())

        return handler and handler._replace(unary_unary=handle)


def create_client(edge_url):
    return Client(base_url=edge_url, trust_env=False)


def create_edge(orders_address, middleware):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with grpc.aio.insecure_channel(orders_address) as channel:
            yield {"orders": _RetryingStub(shop_pb2_grpc.OrdersStub(channel))}

    async def unavailable(request, error):
        return JSONResponse({"error": error.code().name}, 503)

    handlers = {grpc.RpcError: unavailable}
    return Starlette(
        routes=edge.ROUTES, lifespan=lifespan, middleware=middleware, exception_handlers=handlers
    )


def create_orders(inventory_addresses, interceptors):
    stub = _RetryingStub(
        *map(shop_pb2_grpc.InventoryStub, map(grpc.aio.insecure_channel, inventory_addresses))
    )
    server = grpc.aio.server(interceptors=[*interceptors, _RelayErrors()])
    shop_pb2_grpc.add_OrdersServicer_to_server(orders.Orders(stub), server)
    return server


def create_inventory(stock, interceptors):
    server = grpc.server(ThreadPoolExecutor(inventory.THREADS), interceptors=interceptors)
    shop_pb2_grpc.add_InventoryServicer_to_server(stock, server)
    return server
