"""One incoming RPC, as both servers see it."""

import sys
from collections.abc import Callable
from typing import Any

import grpc

from hedgerow._base import clock, wire
from hedgerow._base.errors import ConfigError
from hedgerow._base.outcome import GiveUp, Trouble
from hedgerow._serving.idempotency.release import current_release
from hedgerow._serving.request import Request, Server, uncaught
from hedgerow_grpc._status import Pairs, as_headers

_HEALTH = "/grpc.health.v1.Health/"
# The blocking server reports no deadline as a very distant one.
_NO_DEADLINE = 1e9
_ANSWERS: dict[Trouble | None, tuple[grpc.StatusCode, str]] = {
    "deadline": (grpc.StatusCode.DEADLINE_EXCEEDED, "The deadline passed."),
    "unavailable": (grpc.StatusCode.UNAVAILABLE, "A dependency is unavailable."),
}
_SHAPES: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


def behavior_of(handler: Any) -> Any:
    return getattr(handler, _SHAPES[handler.request_streaming, handler.response_streaming][0])


def with_behavior(handler: Any, behavior: Callable[..., Any]) -> Any:
    make = _SHAPES[handler.request_streaming, handler.response_streaming][1]
    return make(behavior, handler.request_deserializer, handler.response_serializer)


class Served:
    """Stands in for the servicer context, to add our trailers to the handler's whichever way it ends."""

    def __init__(self, server: Server, details: Any, handler: Any) -> None:
        self._name = details.method.removeprefix("/")
        self._stream = handler.request_streaming or handler.response_streaming
        self._context: Any = None
        self._code: grpc.StatusCode | None = None
        self._trailers: tuple[Any, ...] | None = None
        self._aborted = False
        self.hedgerow = Request(server, as_headers(details.invocation_metadata), stream=self._stream)
        self.sheddable = server.limiter is not None and not details.method.startswith(_HEALTH)
        self.route = None if self._stream else self._name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def set_code(self, code: grpc.StatusCode) -> None:
        self._context.set_code(code)
        self._code = code

    def set_trailing_metadata(self, trailing_metadata: Pairs) -> None:
        # A refusal further down says nothing of what this handler has done.
        trailers = (tuple(pair) for pair in trailing_metadata or ())
        self._trailers = tuple(
            pair for pair in trailers if self.hedgerow.refused or pair[0] != wire.UNPROCESSED
        )
        self._context.set_trailing_metadata(self._trailers)

    def abort(self, code: grpc.StatusCode, details: str = "", trailing_metadata: Pairs = ()) -> Any:
        if trailing_metadata:
            self.set_trailing_metadata(trailing_metadata)
        self._code, self._aborted = code, True
        self._advise(sys.exception())
        return self._context.abort(code, details)

    def abort_with_status(self, status: Any) -> Any:
        self.set_trailing_metadata(status.trailing_metadata)
        return self.abort(status.code, status.details)

    def fail(self, code: grpc.StatusCode, details: str) -> None:
        """Abort from a handler's thread."""
        if hasattr(self._context, "is_active"):
            self.abort(code, details)
            return
        # Under asyncio an abort races the stream's last message, and the caller may then never get a status.
        self.set_code(code)
        self._context.set_details(details)
        self._aborted = True
        self._advise(sys.exception())

    def _status(self, default: str) -> str:
        return self._code.name if isinstance(self._code, grpc.StatusCode) else default

    def _advise(self, error: BaseException | None) -> None:
        advice = wire.grpc_advice(*self.hedgerow.advice(self._status("UNKNOWN"), error))
        if not advice:
            return
        trailers = self._trailers
        if trailers is None:
            trailers = tuple(getattr(self._context, "trailing_metadata", tuple)() or ())
        if all(key != wire.PUSHBACK for key, _ in trailers):
            self.set_trailing_metadata((*trailers, *advice))

    def begin(self, context: Any) -> GiveUp | None:
        """Make the request ambient. Give the reason to refuse it, if there is one."""
        self._context, request = context, self.hedgerow
        if release_key := current_release.get():  # set only while a keyed handler runs
            release_key()
            raise ConfigError("IdempotencyInterceptor must be after ServerInterceptor")
        seconds = context.time_remaining()
        if seconds is not None and seconds < _NO_DEADLINE:
            request.shorten(seconds, clock.now())
        attributes = {"rpc.system.name": "grpc", "rpc.method": self._name} if request.observed() else None
        request.enter(self._name, attributes)
        refusal = request.refusal()
        if self._stream:
            request.release()
        return refusal

    def refuse(self, refusal: GiveUp) -> Any:
        code, details = _ANSWERS[refusal.trouble]
        trailers = wire.grpc_advice(refusal.wait, False)
        if self.hedgerow.shed:
            details = "The server is overloaded."
            trailers.append((wire.UNPROCESSED, "true"))
        return self.abort(code, details, trailers)

    def answer_for(self, error: Exception) -> tuple[grpc.StatusCode, str] | None:
        """What to abort with in place of the handler's error. None means to raise it."""
        if self._aborted:
            return None
        answer = _ANSWERS.get(uncaught(error))
        if answer is None:
            self._code = self._code or grpc.StatusCode.UNKNOWN
            self._advise(error)
        return answer

    def returned(self) -> None:
        if self._code is None:
            self._code = grpc.StatusCode.OK
        elif self._code is not grpc.StatusCode.OK and not self._aborted:
            self._advise(None)

    def end(self, *, caller_left: bool = False) -> None:
        request = self.hedgerow
        status = self._status("CANCELLED")
        if (caller_left or self._code is None) and not self._aborted:
            status = "DEADLINE_EXCEEDED" if request.expired() else "CANCELLED"
        # A thread that a cancelled or timed-out handler left running must keep its deadline.
        if self._code is not None and not (status == "DEADLINE_EXCEEDED" and request.expired()):
            request.lapse()
        request.mark_span()
        request.end(status)


grpc.ServicerContext.register(Served)
grpc.aio.ServicerContext.register(Served)
