"""The interceptor of a blocking server that runs each keyed call once."""

import asyncio
import functools
from collections.abc import Callable
from typing import Unpack

import grpc

from hedgerow.adapter._toolkit import IdempotencyOptions, Identity, KeyedService, check_keywords, finish
from hedgerow_grpc._server.keyed import Context, Handler, KeyedCall, Recorder, Reply, keys_of
from hedgerow_grpc._server.methods import Behavior


def reply_blocking(
    call: KeyedCall, request: object, context: Context, loop: asyncio.AbstractEventLoop | None = None
) -> Reply:
    if isinstance(keyed := finish(call.admit(context, blocks=True, loop=loop)), Reply):
        return keyed
    recorder, response = Recorder(context, keyed), None
    try:
        with recorder.answering():
            response = call.behavior(request, recorder)
        reply = recorder.reply(response)
        finish(keyed.finish(call.record(reply)))
        return reply
    finally:
        finish(keyed.finish())
        recorder.close()


def keyed_blocking(behavior: Behavior, reply_to: Callable[[object, Context], Reply]) -> Behavior:
    """For a handler that runs on a thread: that of a blocking server, or a `def` one under asyncio."""

    def handle(request: object, context: Context) -> object:
        reply = reply_to(request, context)
        if reply.initial:
            context.send_initial_metadata(reply.initial)
        context.set_trailing_metadata(reply.trailers)
        if reply.code is not grpc.StatusCode.OK:
            return context.abort(reply.code, reply.details)
        return reply.response

    if hasattr(behavior, "experimental_thread_pool"):
        vars(handle)["experimental_thread_pool"] = behavior.experimental_thread_pool
    return handle


class IdempotencyInterceptor(grpc.ServerInterceptor):
    """Runs a unary call that has an `idempotency-key` once, and gives its repeats the same answer.

    It goes after authentication and `ServerInterceptor`.

    Args:
        store: Where records are kept: "sqlite:///PATH", or a redis://, rediss:// or unix:// URL.
        caller: From the servicer context to the caller's identity, or None for an unknown caller. A replay
            skips every check further in.
        options: The keywords of every idempotency layer, such as `service` and `ttl`.
    """

    def __init__(
        self,
        *,
        store: str,
        caller: Callable[[grpc.ServicerContext], Identity | None],
        **options: Unpack[IdempotencyOptions],
    ) -> None:
        check_keywords("IdempotencyInterceptor", options, IdempotencyOptions)
        self._service = KeyedService("grpc", store=store, caller=caller, blocking=True, **options)

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], "Handler | None"],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "Handler | None":
        handler = continuation(handler_call_details)
        if handler is None or not (keys := keys_of(handler_call_details, handler)):
            return handler
        call = KeyedCall(self._service, keys, handler_call_details.method, handler)
        return call.handler(keyed_blocking(call.behavior, functools.partial(reply_blocking, call)))
