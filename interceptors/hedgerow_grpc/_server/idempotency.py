"""The interceptor of a blocking server that runs each keyed call once."""

from typing import Any, Unpack

import grpc

from hedgerow._serving.idempotency.answers import Problem
from hedgerow._serving.idempotency.gate import Caller, Gate, GateOptions
from hedgerow_grpc._server.handlers import Behavior
from hedgerow_grpc._server.keyed import KeyedCall, Recorder, Reply, keys_of
from hedgerow_grpc._server.served import behavior_of


def _reply(call: KeyedCall, behavior: Behavior, request: Any, context: Any) -> Reply:
    visit = call.visit(context)
    if isinstance(visit, Problem):
        return call.reply_for(visit)
    if verdict := visit.admit(call.target, call.bodies):
        return call.reply_for(verdict)
    recorder, response = Recorder(context, visit), None
    try:
        with recorder.running():
            response = behavior(request, recorder)
        reply = recorder.reply(response)
        visit.settle(call.record(reply))
        return reply
    finally:
        visit.settle()
        recorder.close()


def keyed_blocking(call: KeyedCall, behavior: Behavior) -> Behavior:
    """For a handler that runs on a thread: that of a blocking server, or a `def` one under asyncio."""

    def handle(request: Any, context: Any) -> Any:
        reply = _reply(call, behavior, request, context)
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

    It goes after authentication and `ServerInterceptor`. `caller` maps the servicer context to the caller's
    identity. The other settings are those of `hedgerow_http.IdempotencyMiddleware`.
    """

    def __init__(self, *, store: str, caller: Caller, **options: Unpack[GateOptions]) -> None:
        self._gate = Gate(store, caller, **options)

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if not (keys := keys_of(handler_call_details, handler)):
            return handler
        call = KeyedCall(self._gate, keys, handler_call_details, handler)
        return call.handler(keyed_blocking(call, behavior_of(handler)))
