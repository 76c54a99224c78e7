"""The ASGI middleware that runs each keyed request once."""

import asyncio
import io
import sys
from collections.abc import Iterable
from typing import Unpack

from hedgerow._base import wire
from hedgerow._base.errors import ConfigError
from hedgerow._serving.idempotency.answers import NO_ANSWER, OVERSIZED, Answer, Problem
from hedgerow._serving.idempotency.gate import Caller, Gate, GateOptions, Visit
from hedgerow._serving.idempotency.release import releasing
from hedgerow._serving.request import current_request
from hedgerow_http._asgi.messages import App, Message, Receive, Scope, Send, encoded, send_problem
from hedgerow_http._asgi.middleware import RESPONDER, HedgerowMiddleware
from hedgerow_http._methods import DECLARED_SAFETY

# How long a streamed answer goes on without learning that its client has left. An endless one must stop.
STREAM_PATIENCE = 60.0

_KEY = wire.IDEMPOTENCY_KEY.encode()
_ADMITTED = "hedgerow.admitted"
# These ways of answering would bypass the recording.
_UNRECORDED = ("http.response.pathsend", "http.response.zerocopysend", "http.response.trailers")
_WRONG_ORDER = (
    "HedgerowMiddleware must be outside IdempotencyMiddleware: "
    "with add_middleware, add IdempotencyMiddleware first"
)


class IdempotencyMiddleware:
    """Runs a request that has an `Idempotency-Key` once, and gives its repeats the same answer.

    It goes inside authentication and `HedgerowMiddleware`. `store` is "sqlite:///PATH" or "redis://...".
    `caller` maps the ASGI scope to the caller's identity. Answers are kept for `ttl` seconds, and a worker
    that is silent for `lease` seconds counts as dead. `max_body` and `max_answer` are in bytes.
    """

    def __init__(self, app: App, *, store: str, caller: Caller, **options: Unpack[GateOptions]) -> None:
        if isinstance(app, HedgerowMiddleware):
            raise ConfigError(_WRONG_ORDER)
        self.app = app
        self._gate = Gate(store, caller, **options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _ADMITTED in scope:  # a mounted application may have the middleware too
            return await self.app(scope, receive, send)
        keys = [value.decode("latin-1") for name, value in scope["headers"] if name.lower() == _KEY]
        if not keys or DECLARED_SAFETY.get(scope["method"]) == "read":
            with releasing(None):  # a keyed handler may be calling this application in process
                return await self.app(scope, receive, send)

        visit = self._gate.visit(keys, scope)
        if isinstance(visit, Problem):
            return await _refuse(send, visit)
        body = await self._read_body(scope, receive)
        if not isinstance(body, bytes):
            return await _refuse(send, body) if body else None
        target = (scope["method"], scope["path"], scope.get("query_string", b""))
        verdict = await visit.admit_async(target, [body])
        if verdict is None:
            await _Recorder(visit, body, receive, send).run(self.app, scope)
        elif isinstance(verdict, Problem):
            await _refuse(send, verdict)
        else:
            await _replay(send, verdict)

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | Problem | None:
        """None if the client leaves first. Nothing is claimed by then, so its retry runs."""
        limit, declared = self._gate.max_body, _content_length(scope["headers"])
        if declared is not None and declared > limit:
            return self._gate.body_too_large
        body = io.BytesIO()
        while (message := await receive())["type"] == "http.request":
            body.write(message.get("body", b""))
            if body.tell() > limit:
                return self._gate.body_too_large
            if not message.get("more_body"):
                return body.getvalue()
        return None


def _content_length(headers: Iterable[tuple[bytes, bytes]]) -> float | None:
    lengths = (value for name, value in headers if name.lower() == b"content-length" and value.isdigit())
    return next(map(float, lengths), None)


async def _refuse(send: Send, problem: Problem) -> None:
    headers = wire.http_advice(problem.wait, problem.stop)
    if problem.unprocessed:
        headers.append((wire.UNPROCESSED, "true"))
    await send_problem(send, problem.http_status, problem.detail, headers)


async def _replay(send: Send, answer: Answer) -> None:
    pairs = [*answer.headers, (wire.REPLAYED, "true")]
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in pairs]
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    await send({"type": "http.response.body", "body": answer.body})


class _Misplaced:
    """Stands where a `HedgerowMiddleware` further in looks for one further out, and stops it."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit

    def shorten(self, seconds: float) -> None:
        self._visit.release()
        raise ConfigError(_WRONG_ORDER)


class _Recorder:
    """The one run of a keyed request.

    An answer of known length is held back until it is stored. A streamed one passes, all but its end.
    """

    def __init__(self, visit: Visit, body: bytes, receive: Receive, send: Send) -> None:
        self._visit = visit
        self._unread: bytes | None = body
        self._receive = receive
        self._send = send
        self._start: Message = {}
        self._body = io.BytesIO()
        self._sent: int | None = None  # bytes of the body; None until the start has gone
        self._streamed = False
        self._in_doubt = False  # the answer may be a framework's report of an error that it will raise next
        self._complete = False
        self._recording = True
        self._may_see_client_leave = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, app: App, scope: Scope) -> None:
        # The scope is changed in place, because outer layers read what routing writes to it.
        added = {_ADMITTED: True, RESPONDER: scope.get(RESPONDER) or _Misplaced(self._visit)}
        if extensions := scope.get("extensions"):
            added["extensions"] = {name: extensions[name] for name in extensions if name not in _UNRECORDED}
        before = {name: scope[name] for name in added if name in scope}
        scope.update(added)
        try:
            with releasing(self._visit.release):
                await app(scope, self._app_receives, self._app_sends)
        except Exception:
            await self._finish(NO_ANSWER)
            raise
        else:
            await self._finish(self._answer() if self._complete and self._recording else NO_ANSWER)
        finally:
            self._visit.end()
            self._stop_recording()
            for name in added:
                scope.pop(name, None)
            scope.update(before)

    async def _app_receives(self) -> Message:
        if self._unread is not None:
            body, self._unread = self._unread, None
            return {"type": "http.request", "body": body, "more_body": False}
        # Frameworks cancel a handler whose client has left.
        await self._may_see_client_leave.wait()
        return await self._receive()

    async def _app_sends(self, message: Message) -> None:
        if self._recording and message["type"] == "http.response.start":
            self._begin(message)
        elif self._recording and message["type"] == "http.response.body" and self._start:
            self._body.write(message.get("body", b""))
            self._complete = not message.get("more_body")
            if self._body.tell() > self._visit.gate.max_answer:
                await self._finish(OVERSIZED)
            elif self._complete and not self._in_doubt:
                await self._finish(self._answer())
            elif self._streamed and not self._complete:
                await self._flush()
        else:
            await self._deliver(message)

    def _begin(self, start: Message) -> None:
        # A refusal further down says nothing of what this handler has done.
        unwanted, own = {wire.UNPROCESSED.encode(), wire.REPLAYED.encode()}, []
        if self._visit.says_stop(start["status"]):
            own = encoded(wire.http_advice(None, True))
            unwanted.add(wire.SHOULD_RETRY.encode())
        headers = [(name, value) for name, value in start.get("headers", ()) if name.lower() not in unwanted]
        self._start = {**start, "headers": headers + own}
        self._streamed = _content_length(headers) is None
        self._in_doubt = start["status"] == 500 and sys.exception() is not None
        if self._streamed:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(STREAM_PATIENCE, self._may_see_client_leave.set)

    def _answer(self) -> Answer | bytes:
        status, request = self._start["status"], current_request()
        if status == 500 and request is not None and request.error is not None:
            return NO_ANSWER  # the handler raised, and Django caught it
        headers = [(key.decode("latin-1"), value.decode("latin-1")) for key, value in self._start["headers"]]
        return Answer(status, self._body.getvalue(), headers)

    async def _finish(self, outcome: Answer | bytes) -> None:
        if self._recording:
            self._recording = False
            await self._visit.settle_async(outcome)
            if self._start:
                await self._flush()
            self._stop_recording()

    def _stop_recording(self) -> None:
        self._recording = False
        self._body = io.BytesIO()
        self._may_see_client_leave.set()
        if self._timer is not None:
            self._timer.cancel()

    async def _flush(self) -> None:
        if self._sent is None:
            self._sent = 0
            # A copy, since outer layers edit the headers in place, and do so again for a replay.
            await self._deliver({**self._start, "headers": list(self._start["headers"])})
        self._body.seek(self._sent)
        chunk = self._body.read()
        self._sent += len(chunk)
        await self._deliver({"type": "http.response.body", "body": chunk, "more_body": not self._complete})

    async def _deliver(self, message: Message) -> None:
        try:
            await self._send(message)
        except OSError:  # how some servers say that the client has left
            if self._may_see_client_leave.is_set():
                raise
