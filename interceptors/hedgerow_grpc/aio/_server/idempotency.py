"""The interceptor of an asyncio server that runs each keyed call once."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import NoReturn, Unpack

import grpc

from hedgerow.adapter._toolkit import IdempotencyOptions, Identity, KeyedService, check_keywords
from hedgerow_grpc._server.idempotency import keyed_blocking, reply_blocking
from hedgerow_grpc._server.keyed import Context, Handler, Keyed, KeyedCall, Recorder, Reply, keys_of
from hedgerow_grpc._server.methods import Behavior
from hedgerow_grpc._status import Pairs
from hedgerow_grpc.aio._server.internals import delaying_stop, patch_stop


class _AsyncRecorder(Recorder):
    _no_deadline = None

    async def send_initial_metadata(self, initial_metadata: Pairs) -> None:
        super().send_initial_metadata(initial_metadata)

    def abort(self, code: grpc.StatusCode, details: str = "", trailing_metadata: Pairs = ()) -> NoReturn:
        if self.aborted:  # here the first abort stands
            raise grpc.aio.UsageError("Abort already called!")
        super().abort(code, details, trailing_metadata)

    def cancelled(self) -> bool:
        return False

    def done(self) -> bool:
        return not self.is_active()

    def add_done_callback(self, callback: Callable[[Context], object]) -> None:
        self.add_callback(lambda: callback(self))


async def _run(call: KeyedCall, keyed: Keyed, request: object, context: Context) -> Reply:
    recorder, response = _AsyncRecorder(context, keyed), None
    try:
        with recorder.answering():
            response = await call.behavior(request, recorder)
        reply = recorder.reply(response)
        await keyed.finish(call.record(reply))
        return reply
    except Exception:
        await keyed.finish()
        raise
    finally:
        keyed.end()
        recorder.close()


async def _uncancelled(work: Coroutine[object, None, Reply], keyed: Keyed) -> Reply:
    """grpcio cancels an RPC whose caller has left. This puts that off until `work` is done."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: keyed.end())  # even if it is cancelled before it starts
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


def _keyed_coroutine(call: KeyedCall) -> Behavior:
    async def handle(request: object, context: Context) -> object:
        with delaying_stop(asyncio.get_running_loop()):
            if isinstance(keyed := await call.admit(context, blocks=False), Reply):
                reply = keyed
            else:
                reply = await _uncancelled(_run(call, keyed, request, context), keyed)
        if reply.initial:
            await context.send_initial_metadata(reply.initial)
        context.set_trailing_metadata(reply.trailers)
        if reply.code is not grpc.StatusCode.OK:
            await context.abort(reply.code, reply.details)
        return reply.response

    return handle


def _keyed_on_thread(call: KeyedCall) -> Behavior:
    loop = asyncio.get_running_loop()

    def reply_to(request: object, context: Context) -> Reply:
        with delaying_stop(loop):
            return reply_blocking(call, request, context, loop)

    return keyed_blocking(call.behavior, reply_to)


class IdempotencyInterceptor(grpc.aio.ServerInterceptor):
    """Runs a unary call that has an `idempotency-key` once, and gives its repeats the same answer.

    It goes after authentication and `ServerInterceptor`. A keyed handler is not cancelled when its caller
    leaves, and `server.stop(grace)` waits for it.

    Args:
        store: Where records are kept: "sqlite:///PATH", or a redis://, rediss:// or unix:// URL.
        caller: From the servicer context to the caller's identity, or None for an unknown caller. It may be
            async. A replay skips every check further in.
        options: The keywords of every idempotency layer, such as `service` and `ttl`.
    """

    def __init__(
        self,
        *,
        store: str,
        caller: Callable[[Context], Identity | Awaitable[Identity | None] | None],
        **options: Unpack[IdempotencyOptions],
    ) -> None:
        check_keywords("IdempotencyInterceptor", options, IdempotencyOptions)
        self._service = KeyedService("grpc", store=store, caller=caller, **options)
        patch_stop()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable["Handler | None"]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "Handler | None":
        handler = await continuation(handler_call_details)
        if handler is None or not (keys := keys_of(handler_call_details, handler)):
            return handler
        call = KeyedCall(self._service, keys, handler_call_details.method, handler)
        on_the_loop = inspect.iscoroutinefunction(call.behavior) or inspect.isasyncgenfunction(call.behavior)
        return call.handler((_keyed_coroutine if on_the_loop else _keyed_on_thread)(call))
