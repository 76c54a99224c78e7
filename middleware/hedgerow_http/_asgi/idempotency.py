"""The ASGI middleware that runs each keyed request once."""

import asyncio
import io
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import Unpack

from hedgerow import ConfigError
from hedgerow.adapter import _toolkit
from hedgerow.adapter._toolkit import Answer, IdempotencyOptions, Identity, KeyedRequest, Problem
from hedgerow_http._asgi import messages
from hedgerow_http._asgi.lifespan import run_lifespan
from hedgerow_http._asgi.messages import App, Message, Receive, Scope, Send, decoded, encoded
from hedgerow_http._asgi.middleware import ADMITTED, WRONG_ORDER, HedgerowMiddleware
from hedgerow_http._methods import DECLARED_SAFETY
from hedgerow_http._serving import check_app

# How long a streamed answer goes on without learning that its client has left. An endless one must stop.
_STREAM_SECONDS = 60.0

# These ways of answering would bypass the recording.
_UNRECORDED = ("http.response.pathsend", "http.response.zerocopysend", "http.response.trailers")


class IdempotencyMiddleware:
    """Runs a request that has an `Idempotency-Key` once, and gives its repeats the same answer.

    It goes inside authentication and `HedgerowMiddleware`.

    Args:
        app: The ASGI application.
        store: Where records are kept: "sqlite:///PATH", or a redis://, rediss:// or unix:// URL.
        caller: From the ASGI scope to the caller's identity, or None for an unknown caller. It may be
            async, and may raise Starlette's `HTTPException`. A replay skips every check further in.
        options: The keywords of every idempotency layer, such as `service` and `ttl`.
    """

    def __init__(
        self,
        app: App,
        *,
        store: str,
        caller: Callable[[Scope], Identity | Awaitable[Identity | None] | None],
        **options: Unpack[IdempotencyOptions],
    ) -> None:
        if isinstance(app, HedgerowMiddleware):
            raise ConfigError(WRONG_ORDER)
        self.app = app
        _toolkit.check_keywords("IdempotencyMiddleware", options, IdempotencyOptions)
        self._service = _toolkit.KeyedService("http", store=store, caller=caller, **options)
        check_app("IdempotencyMiddleware", "ASGI", app, if_other=", and has no form for WSGI")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await run_lifespan(
                self.app, scope, receive, send, before_shutdown=self._service.worker.drain
            )
        if scope["type"] != "http" or ADMITTED in scope:  # a mounted application may have the middleware too
            return await self.app(scope, receive, send)
        keys = _toolkit.idempotency_keys(decoded(scope["headers"]))
        if not keys or DECLARED_SAFETY.get(scope["method"]) == "read":
            with _toolkit.releasing(None):  # a keyed handler may be calling this application in process
                return await self.app(scope, receive, send)

        keyed = KeyedRequest(self._service, keys, scope["method"], scope["path"])
        if problem := await _identify(keyed, scope):
            return await _refuse(send, problem)
        body = await self._read_body(scope, receive)
        if not isinstance(body, bytes):
            return await _refuse(send, body) if body else None
        verdict = await keyed.admit([body], scope.get("query_string", b""))
        if verdict is None:
            await _Recorder(keyed, body, receive, send).run(self.app, scope)
        elif isinstance(verdict, Problem):
            await _refuse(send, verdict)
        else:
            await messages.send_whole(send, verdict.status, verdict.headers, verdict.body)

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes | Problem | None:
        """None if the client leaves first. Nothing is claimed by then, so its retry runs."""
        limit, declared = self._service.max_body, _content_length(scope["headers"])
        if declared is not None and declared > limit:
            return self._service.body_too_large
        body = io.BytesIO()
        while (message := await receive())["type"] == "http.request":
            body.write(message.get("body", b""))
            if body.tell() > limit:
                return self._service.body_too_large
            if not message.get("more_body"):
                return body.getvalue()
        return None


def _content_length(headers: Iterable[tuple[bytes, bytes]]) -> float | None:
    lengths = (value for name, value in headers if name.lower() == b"content-length" and value.isdigit())
    return next(map(float, lengths), None)


async def _identify(keyed: KeyedRequest[Scope], scope: Scope) -> Problem | None:
    try:
        return await keyed.identify(scope)
    except Exception as error:
        # The framework's own handler for this error is further in, and would never see it.
        starlette = sys.modules.get("starlette.exceptions")
        if starlette is None or not isinstance(error, starlette.HTTPException):
            raise
        return Problem(error.status_code, "UNKNOWN", error.detail, headers=[*(error.headers or {}).items()])


async def _refuse(send: Send, problem: Problem) -> None:
    await messages.send_problem(send, problem.http_status, problem.detail, problem.headers)


class _Recorder:
    """The one run of a keyed request.

    An answer of known length is held back until it is stored. A streamed one passes, all but its end.
    """

    def __init__(self, keyed: KeyedRequest[Scope], body: bytes, receive: Receive, send: Send) -> None:
        self._keyed = keyed
        self._unread: bytes | None = body
        self._receive = receive
        self._send = send
        self._start: Message = {}
        self._body = io.BytesIO()
        self._sent: int | None = None  # bytes of the body; None until the start has gone
        self._streamed = False
        self._may_be_a_crash = False  # the answer may be a framework's 500 for an error that it raises next
        self._complete = False
        self._recording = True
        self._may_see_client_leave = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, app: App, scope: Scope) -> None:
        # The scope is changed in place, because outer layers read what routing writes to it.
        added: Scope = {ADMITTED: True}
        if extensions := scope.get("extensions"):
            added["extensions"] = {name: extensions[name] for name in extensions if name not in _UNRECORDED}
        before = {name: scope[name] for name in added if name in scope}
        scope.update(added)
        try:
            with self._keyed.running():
                await app(scope, self._app_receives, self._app_sends)
        except Exception:
            await self._finish(None)
            raise
        else:
            await self._finish(self._answer() if self._complete and self._recording else None)
        finally:
            self._keyed.end()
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
            too_large = self._body.tell() > self._keyed.service.max_answer
            if too_large or (self._complete and not self._may_be_a_crash):
                await self._finish(self._answer())
            elif self._streamed and not self._complete:
                await self._flush()
        else:
            await self._deliver(message)

    def _begin(self, start: Message) -> None:
        headers = encoded(self._keyed.answer_headers(start["status"], decoded(start.get("headers", ()))))
        self._start = {**start, "headers": headers}
        self._streamed = _content_length(headers) is None
        self._may_be_a_crash = start["status"] == 500 and sys.exception() is not None
        if self._streamed:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_STREAM_SECONDS, self._may_see_client_leave.set)

    def _answer(self) -> Answer:
        return Answer(self._start["status"], self._body.getvalue(), decoded(self._start["headers"]))

    async def _finish(self, answer: Answer | None) -> None:
        if self._recording:
            self._recording = False
            await self._keyed.finish(answer)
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
