"""Puts a witness in front of the handlers of each kind of server."""

import asyncio
import math
import time

import grpc
from starlette.responses import Response

import hedgerow

# What a proxy says when its connection to the server breaks.
_LOST = grpc.StatusCode.UNAVAILABLE, "connection reset"


class BlockingInjector(grpc.ServerInterceptor):
    def __init__(self, witness, replica):
        self._witness = witness
        self._replica = replica

    def intercept_service(self, continuation, details):
        handler = continuation(details)

        def handle(item, context):
            with self._witness.arrival(item.sku, self._replica) as arrival:
                if status := self._witness.status_for(arrival, context):
                    context.abort(*status)
                if arrival.fault == "stall":
                    self._work(arrival, context)
                response = handler.unary_unary(item, context)
                if arrival.fault == "lose":
                    context.abort(*_LOST)
                return response

        return handler and handler._replace(unary_unary=handle)

    def _work(self, arrival, context):
        """Nothing can stop a thread, so long work looks up between its steps."""
        arrival.cut_short = True
        while time.monotonic() < arrival.started + self._witness.faults.seconds:
            if not context.is_active():
                context.abort(grpc.StatusCode.CANCELLED, "the caller left")
            hedgerow.check()
            time.sleep(0.005)
        arrival.cut_short = False


class AioInjector(grpc.aio.ServerInterceptor):
    def __init__(self, witness):
        self._witness = witness

    async def intercept_service(self, continuation, details):
        handler = await continuation(details)

        async def handle(item, context):
            with self._witness.arrival(item.sku) as arrival:
                if status := self._witness.status_for(arrival, context):
                    await context.abort(*status)
                if arrival.fault == "stall":
                    await asyncio.sleep(self._witness.faults.seconds)
                response = await handler.unary_unary(item, context)
                if arrival.fault == "lose":
                    await context.abort(*_LOST)
                return response

        return handler and handler._replace(unary_unary=handle)


class AsgiInjector:
    """`hang_up` breaks the connection of the client at an address, which ASGI has no way to do."""

    def __init__(self, app, witness, hang_up):
        self._app = app
        self._witness = witness
        self._hang_up = hang_up

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def lose(message):
            self._hang_up(scope["client"])
            await send(message)

        with self._witness.arrival(scope["path"].rpartition("/")[2]) as arrival:
            app = self._app
            if arrival.fault == "limit":
                app = Response(
                    status_code=429, headers={"retry-after": str(math.ceil(self._witness.faults.seconds))}
                )
            await app(scope, receive, lose if arrival.fault == "lose" else send)
