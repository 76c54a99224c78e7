"""One incoming RPC, as both servers see it."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import grpc

from hedgerow.adapter import ErrorAnswer, Request, Server, read_headers
from hedgerow_grpc._server.methods import Handler, safety_of

Pair = tuple[str, str | bytes]

_HEALTH = "/grpc.health.v1.Health/"
# The blocking server reports no deadline as a very distant one.
_NO_DEADLINE = 1e9


class Served:
    """Stands in for the servicer context, to add our trailers to the handler's whichever way it ends."""

    def __init__(self, server: Server, details: grpc.HandlerCallDetails, handler: Handler) -> None:
        self._name = details.method.removeprefix("/")
        self._context: Any = None  # one of three classes that share no interface
        self._code: grpc.StatusCode | None = None
        self._trailers: Sequence[Pair] | None = None
        self._aborted = False
        self.hedgerow = Request(
            server,
            read_headers(details.invocation_metadata or ()),
            path=details.method,
            declared=safety_of(self._name),
            stream=bool(handler.request_streaming or handler.response_streaming),
        )
        self.sheddable = server.limiter is not None and not details.method.startswith(_HEALTH)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def set_code(self, code: grpc.StatusCode) -> None:
        self._context.set_code(code)
        self._code = code

    def set_trailing_metadata(self, trailing_metadata: Iterable[Pair]) -> None:
        pairs = [(key, value) for key, value in trailing_metadata or ()]
        self._set_trailers(self.hedgerow.answer_headers(None, pairs))

    def _set_trailers(self, trailers: Sequence[Pair]) -> None:
        self._trailers = trailers
        self._context.set_trailing_metadata(tuple(trailers))

    def _own_trailers(self) -> Sequence[Pair]:
        if self._trailers is not None:
            return self._trailers
        # An interceptor further out may have set some.
        return tuple(getattr(self._context, "trailing_metadata", tuple)() or ())

    def abort(self, code: grpc.StatusCode, details: str = "", trailing_metadata: Iterable[Pair] = ()) -> Any:
        if trailing_metadata:
            self.set_trailing_metadata(trailing_metadata)
        self._code, self._aborted = code, True
        self._advise(sys.exception())
        return self._context.abort(code, details)

    def abort_with_status(self, status: grpc.Status) -> Any:
        self.set_trailing_metadata(status.trailing_metadata)
        return self.abort(status.code, status.details)

    def _take(self, answer: ErrorAnswer) -> grpc.StatusCode:
        ours = dict(answer.headers)
        self._set_trailers([*(pair for pair in self._own_trailers() if pair[0] not in ours), *answer.headers])
        self._code, self._aborted = grpc.StatusCode[str(answer.status)], True
        return self._code

    def abort_with(self, answer: ErrorAnswer) -> Any:
        return self._context.abort(self._take(answer), answer.detail)

    def fail_with(self, answer: ErrorAnswer) -> None:
        """Abort from a handler's thread."""
        if hasattr(self._context, "is_active"):
            self.abort_with(answer)
            return
        # Under asyncio an abort races the stream's last message, and the caller may then never get a status.
        self._context.set_code(self._take(answer))
        self._context.set_details(answer.detail)

    def _status(self, default: str) -> str:
        return self._code.name if isinstance(self._code, grpc.StatusCode) else default

    def _advise(self, error: BaseException | None) -> None:
        own = self._own_trailers()
        if (trailers := self.hedgerow.answer_headers(self._status("UNKNOWN"), own, error)) is not own:
            self._set_trailers(trailers)

    def begin(self, context: Any) -> None:
        """Make the request ambient."""
        self._context, request = context, self.hedgerow
        seconds = context.time_remaining()
        if seconds is not None and seconds < _NO_DEADLINE:
            request.caller_allows(seconds)
        request.begin(self._name, lambda: {"rpc.system.name": "grpc", "rpc.method": self._name})

    def answer_for(self, error: Exception) -> ErrorAnswer | None:
        """What to abort with in place of the handler's error. None means to raise it."""
        if self._aborted:
            return None
        answer = self.hedgerow.answer_for(error)
        if answer is None:
            self._code = self._code or grpc.StatusCode.UNKNOWN
            self._advise(error)
        return answer

    def failed_unheard(self, error: BaseException) -> None:
        """The handler failed after its RPC was over, so grpcio will not log that."""
        if not isinstance(error, grpc.aio.BaseError):
            self.hedgerow.log_unheard(error)

    def returned(self) -> None:
        if self._code is None:
            self._code = grpc.StatusCode.OK
        elif self._code is not grpc.StatusCode.OK and not self._aborted:
            self._advise(None)

    def end(self, *, caller_left: bool = False) -> None:
        request, cancelled = self.hedgerow, self._code is None
        status = self._status("CANCELLED")
        request.responding(own=False)
        if (caller_left or cancelled) and not self._aborted:
            request.record("DEADLINE_EXCEEDED" if request.expired() else "CANCELLED")
        else:
            request.record(status)
        request.end(status, cancelled=cancelled)


grpc.ServicerContext.register(Served)
grpc.aio.ServicerContext.register(Served)
