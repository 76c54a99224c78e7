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
    """Stands in for the servicer context, to add our trailers to the handler's whichever way it ends.

    The handler, or each step of a streaming one, runs in a `with` block of this. The application's errors
    pass through it with their status set. If `answer` is set in it or after it, the RPC is to be aborted.
    """

    answer: ErrorAnswer | None = None

    def __init__(self, server: Server, details: grpc.HandlerCallDetails, handler: Handler) -> None:
        name = details.method.removeprefix("/")
        self._context: Any = None  # one of three classes that share no interface
        self._code: grpc.StatusCode | None = None
        self._trailers: Sequence[Pair] | None = None
        self._aborted = False
        self.hedgerow = Request(
            server,
            read_headers(details.invocation_metadata or ()),
            name=name,
            describe=lambda: {"rpc.system.name": "grpc", "rpc.method": name},
            path=details.method,
            declared=safety_of(name),
            stream=bool(handler.request_streaming or handler.response_streaming),
            sheddable=not details.method.startswith(_HEALTH),
        )
        self.hedgerow.keep_open = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def set_code(self, code: grpc.StatusCode) -> None:
        self._context.set_code(code)
        self._code = code

    def set_trailing_metadata(self, trailing_metadata: Iterable[Pair]) -> None:
        if isinstance(trailing_metadata, dict):  # its keys would pass for pairs, so grpcio is to judge it
            self._context.set_trailing_metadata(trailing_metadata)
        else:
            pairs = [(key, value) for key, value in trailing_metadata or ()]
            self._set_trailers(self.hedgerow.answers.own_headers(None, pairs))

    def _set_trailers(self, trailers: Sequence[Pair]) -> None:
        self._context.set_trailing_metadata(tuple(trailers))
        self._trailers = trailers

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

    def _set_status(self, answer: ErrorAnswer) -> None:
        self._context.set_code(self._take(answer))
        self._context.set_details(answer.detail)

    def abort_with_answer(self) -> Any:
        assert self.answer is not None
        return self._context.abort(self._take(self.answer), self.answer.detail)

    def abort_from_thread(self) -> None:
        assert self.answer is not None
        if hasattr(self._context, "is_active"):
            self.abort_with_answer()
        # Under asyncio an abort races the stream's last message, and the caller may then never get a status.
        self._set_status(self.answer)

    def _status(self, default: str) -> str:
        return self._code.name if isinstance(self._code, grpc.StatusCode) else default

    def _advise(self, error: BaseException | None) -> None:
        own = self._own_trailers()
        if (trailers := self.hedgerow.answers.own_headers(self._status("UNKNOWN"), own, error)) is not own:
            self._set_trailers(trailers)

    def attach(self, context: Any) -> None:
        """grpcio has called the handler, and only now shows the call's own deadline."""
        self._context, deadline = context, self.hedgerow.deadline
        seconds = context.time_remaining()
        if seconds is not None and seconds < _NO_DEADLINE:
            deadline.caller_allows(seconds)
        if deadline.ends_when_caller_leaves and hasattr(context, "is_active"):
            context.add_callback(deadline.caller_left)

    def __enter__(self) -> None:
        refusal = self.hedgerow.__enter__().refusal
        self.answer = self.answer or refusal

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        try:
            return isinstance(error, Exception) and self._absorbs(error)
        finally:
            self.hedgerow.__exit__(kind, error, traceback)

    def _absorbs(self, error: Exception) -> bool:
        request = self.hedgerow
        if request.absorbs(error):
            self.answer = self.answer or request.answer_for(error)
            return True
        if self._aborted:
            return False
        if self._code in (None, grpc.StatusCode.OK) and (answer := request.answer_for(error)):
            self._set_status(answer)
        else:
            self._code = self._code or grpc.StatusCode.UNKNOWN
            self._advise(error)
        return False

    def returned(self) -> None:
        if self._code is None:
            self._code = grpc.StatusCode.OK
        elif self._code is not grpc.StatusCode.OK and not self._aborted:
            self._advise(None)

    def end(self, *, rpc_is_over: bool = False) -> None:
        """With `rpc_is_over`, an inactive context does not mean that the caller left."""
        request, context = self.hedgerow, self._context
        left = not rpc_is_over and hasattr(context, "is_active") and not context.is_active()
        if request.status is None and (self._code is None or (left and not self._aborted)):
            request.status = "DEADLINE_EXCEEDED" if request.deadline.expired() else "CANCELLED"
        request.status = request.status or self._status("UNKNOWN")
        if self._code is None:
            request.deadline.end(interrupted=True)
        request.close()


grpc.ServicerContext.register(Served)
grpc.aio.ServicerContext.register(Served)
