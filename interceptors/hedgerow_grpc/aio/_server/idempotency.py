"""The interceptor of an asyncio server that runs each keyed call once."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Unpack

import grpc

from hedgerow._serving.idempotency.answers import Problem
from hedgerow._serving.idempotency.gate import Caller, Gate, GateOptions, Visit
from hedgerow_grpc._server.handlers import Behavior
from hedgerow_grpc._server.idempotency import keyed_blocking
from hedgerow_grpc._server.keyed import KeyedCall, Recorder, Reply, keys_of
from hedgerow_grpc._server.served import behavior_of


class _AsyncRecorder(Recorder):
    _no_deadline = None

    async def send_initial_metadata(self, initial_metadata: Any) -> None:
        super().send_initial_metadata(initial_metadata)

    def abort(self, *args: Any, **kwargs: Any) -> Any:
        if self._aborted:  # here the first abort stands
            raise grpc.aio.UsageError("Abort already called!")
        super().abort(*args, **kwargs)

    def cancelled(self) -> bool:
        return False

    def done(self) -> bool:
        return not self.is_active()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self.add_callback(lambda: callback(self))


async def _run(call: KeyedCall, visit: Visit, behavior: Behavior, request: Any, context: Any) -> Reply:
    recorder, response = _AsyncRecorder(context, visit), None
    try:
        with recorder.running():
            response = await behavior(request, recorder)
        reply = recorder.reply(response)
        await visit.settle_async(call.record(reply))
        return reply
    except Exception:
        await visit.settle_async()
        raise
    finally:
        recorder.close()


async def _to_its_end(work: Coroutine[Any, Any, Reply], visit: Visit) -> Reply:
    """grpcio cancels an RPC whose caller has left. The layers outside keep what they hold until the end."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: visit.end())  # even if it is cancelled before it starts
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    reply = task.result()
    if cancelled is not None:
        raise cancelled
    return reply


async def _reply(call: KeyedCall, behavior: Behavior, request: Any, context: Any) -> Reply:
    visit = call.visit(context)
    if isinstance(visit, Problem):
        return call.reply_for(visit)
    if verdict := await visit.admit_async(call.target, call.bodies):
        return call.reply_for(verdict)
    return await _to_its_end(_run(call, visit, behavior, request, context), visit)


def _keyed_coroutine(call: KeyedCall, behavior: Behavior) -> Behavior:
    async def handle(request: Any, context: Any) -> Any:
        reply = await _reply(call, behavior, request, context)
        if reply.initial:
            await context.send_initial_metadata(reply.initial)
        context.set_trailing_metadata(reply.trailers)
        if reply.code is not grpc.StatusCode.OK:
            await context.abort(reply.code, reply.details)
        return reply.response

    return handle


class IdempotencyInterceptor(grpc.aio.ServerInterceptor):
    """As `hedgerow_grpc.IdempotencyInterceptor`. A keyed handler is not cancelled when its caller leaves."""

    def __init__(self, *, store: str, caller: Caller, **options: Unpack[GateOptions]) -> None:
        self._gate = Gate(store, caller, **options)

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if not (keys := keys_of(handler_call_details, handler)):
            return handler
        call, behavior = KeyedCall(self._gate, keys, handler_call_details, handler), behavior_of(handler)
        on_the_loop = inspect.iscoroutinefunction(behavior) or inspect.isasyncgenfunction(behavior)
        return call.handler((_keyed_coroutine if on_the_loop else keyed_blocking)(call, behavior))
