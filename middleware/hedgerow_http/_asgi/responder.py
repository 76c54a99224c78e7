"""One HTTP request on its way through the middleware."""

import asyncio
import contextlib
import sys
from typing import Any

from hedgerow._base import clock, wire
from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._base.outcome import GiveUp, Trouble
from hedgerow._serving.request import Request, Server, uncaught
from hedgerow_http._asgi.disconnect import DisconnectWatch
from hedgerow_http._asgi.messages import (
    App,
    Message,
    Receive,
    Scope,
    Send,
    as_headers,
    encoded,
    route_template,
    send_problem,
)
from hedgerow_http._methods import DECLARED_SAFETY, method_attributes, redacted, span_name

# Watching for a disconnect takes a task, which a request that ends sooner than this is spared.
_WATCH_AFTER = 0.05

# An application that listens for a disconnect stops its handler itself, if one reaches it within this time.
# Django must: it does not pass a cancellation on to its view.
_OWN_STOP = 1.0

_ANSWERS: dict[Trouble | None, tuple[int, str]] = {
    "deadline": (504, "The deadline passed."),
    "unavailable": (503, "A dependency is unavailable."),
}
_UNPROCESSED = wire.UNPROCESSED.encode()
_SHOULD_RETRY = wire.SHOULD_RETRY.encode()
_HINTS = (wire.RETRY_AFTER.encode(), wire.RETRY_AFTER_MS.encode())
_BODIES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")


class Responder:
    def __init__(
        self, server: Server, scope: Scope, receive: Receive, send: Send, *, cancellable: bool
    ) -> None:
        self.request = Request(server, as_headers(scope["headers"]))
        self._scope = scope
        self._send = send
        self._watch = DisconnectWatch(receive, self.request) if cancellable else None
        self._receive = receive if self._watch is None else self._watch.receive
        self._timer: asyncio.TimerHandle | None = None
        self._watching = False
        self._cancelled = False
        self._status: int | None = None
        self._silenced = False  # we have answered, or nobody is left to answer
        self._held: list[Message] | None = None
        self._late_answer: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None

    async def run(self, app: App) -> None:
        request, error = self.request, None
        request.enter(span_name(self._scope["method"]), self._describe() if request.observed() else None)
        try:
            if refusal := request.refusal():
                await self._refuse(refusal)
            else:
                await self._run_app(app)
        except Exception as raised:
            error = raised
            raise
        finally:
            self._end(error)
            request.leave()

    async def _run_app(self, app: App) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, cancelling = task, task.cancelling()
        self._arm()
        try:
            await app(self._scope, self._receive, self._app_sends)
        except asyncio.CancelledError:
            if not self._cancelled or task.cancelling() > cancelling + 1:
                raise
        except Exception as error:
            self._disarm()
            trouble = uncaught(error)
            if trouble is None or (self._status is not None and not self._silenced):
                await self._send_held(error)
                raise
            if not self._silenced:
                await self._answer(trouble, error)
        else:
            if self._held:
                await self._send_held(None)
        finally:
            self._disarm()
            if self._stopping is not None:
                self._stopping.cancel()
            if self._cancelled:
                task.uncancel()
            if self._late_answer is not None:
                await self._late_answer
        if self._status is None and self._silenced:
            # Nobody reads it, but layers further out expect an answer. The number is nginx's for this.
            self._status = 499
            with contextlib.suppress(OSError):
                await self._send({"type": "http.response.start", "status": 499, "headers": []})
                await self._send({"type": "http.response.body"})

    def shorten(self, seconds: float) -> None:
        if self._status is None and not (self.request.lifted or self._silenced):
            self.request.shorten(seconds, clock.now())
            self._arm()

    def _arm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        seconds = min(self.request.cutoff - clock.now(), NEVER if self._watching else _WATCH_AFTER)
        if self._watch is not None and seconds < NEVER:
            self._timer = self._task.get_loop().call_later(min(seconds, LONGEST), self._check)

    def _disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._watch is not None:
            self._watch.stop()

    def _check(self) -> None:
        if self.request.cutoff <= clock.now():
            # From another task, since a handler that waits for a thread may be slow to unwind.
            self._silenced = True
            self._late_answer = asyncio.create_task(self._answer("deadline", None))
            self._cancel()
            return
        if self._watch is not None and not self._watching:
            self._watching = True
            self._watch.start(self._client_left)
        self._arm()

    def _client_left(self) -> None:
        if not self.request.lifted:
            self._silenced = True
            self.request.deadline = clock.now()  # a thread cannot be cancelled, but its next call can fail
            self._cancel()

    def _cancel(self) -> None:
        self._disarm()
        self._stopping = asyncio.create_task(self._cancel_when_allowed())

    async def _cancel_when_allowed(self) -> None:
        if self._watch is not None and self._watch.app_listens:
            await self.request.detached_work()
            await asyncio.sleep(_OWN_STOP)
            if self._watch.app_was_told:  # it is cleaning up, which a cancellation would cut short
                return
        await self.request.detached_work()
        self._cancelled = True
        self._task.cancel()

    async def _app_sends(self, message: Message) -> None:
        if self._silenced:
            return
        if message["type"] == "http.response.start":
            self._disarm()
            if message["status"] == 500:
                error = self.request.error
                if error is not None and (trouble := uncaught(error)):
                    await self._answer(trouble, error)
                    return
                if (error := sys.exception()) is not None and uncaught(error):
                    # A framework that we wrap sends its 500, then raises the error if nothing handled it.
                    self._held = []
        if self._held is None:
            await self._forward(message, sys.exception())
        else:
            self._held.append(message)
            if message.get("more_body"):
                await self._send_held(sys.exception())

    async def _send_held(self, error: BaseException | None) -> None:
        held, self._held = self._held, None
        for message in held or ():
            await self._forward(message, error)

    async def _forward(self, message: Message, error: BaseException | None) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            self._status = message["status"]
            self.request.mark_span()
            self.request.release()
            self.request.lapse()
            if message["status"] >= 400:
                message = {**message, "headers": self._with_advice(message, self.request.error or error)}
            elif not isinstance(headers := message.get("headers", ()), list | tuple) or any(
                name.lower() == _UNPROCESSED for name, _ in headers
            ):
                message = {**message, "headers": self._own_headers(message)}
        await self._send(message)
        if kind in _BODIES and not message.get("more_body"):
            self._end(None)  # background tasks are no part of the request

    def _own_headers(self, start: Message) -> list[tuple[bytes, bytes]]:
        """A refusal further down says nothing of what this handler has done."""
        headers = start.get("headers", ())
        return [
            (name, value) for name, value in headers if self.request.refused or name.lower() != _UNPROCESSED
        ]

    def _with_advice(self, start: Message, error: BaseException | None) -> list[tuple[bytes, bytes]]:
        request, status, headers = self.request, start["status"], self._own_headers(start)
        names = {name.lower() for name, _ in headers}
        wait, stop = request.advice(status, error) if names.isdisjoint(_HINTS) else (None, False)
        advice = wire.http_advice(wait, stop and _SHOULD_RETRY not in names)
        if status == 429 and request.rate_limited and self._scope["method"] not in DECLARED_SAFETY:
            # Callers take a 429 to mean that nothing was done, but this handler has run.
            headers = [(name, value) for name, value in headers if name.lower() != _SHOULD_RETRY]
            advice = wire.http_advice(wait, False) + wire.http_advice(None, True)
        return headers + encoded(advice)

    async def _refuse(self, refusal: GiveUp) -> None:
        self._status, detail = _ANSWERS[refusal.trouble]
        self.request.mark_span()
        headers = wire.http_advice(refusal.wait, False)
        if self.request.shed:
            detail = "The server is overloaded."
            headers.append((wire.UNPROCESSED, "true"))
        await send_problem(self._send, self._status, detail, headers)

    async def _answer(self, trouble: Trouble, error: BaseException | None) -> None:
        request = self.request
        self._silenced = True
        self._status, detail = _ANSWERS[trouble]
        if not request.expired():
            request.lapse()
        advice = wire.http_advice(*request.advice(self._status, error))
        await send_problem(self._send, self._status, detail, advice)
        self._end(None)

    def _describe(self) -> dict[str, Any]:
        scope = self._scope
        attributes = method_attributes(scope["method"])
        attributes["url.path"] = scope["path"]
        attributes["url.scheme"] = scope.get("scheme", "http")
        if query := scope.get("query_string"):
            attributes["url.query"] = redacted(query.decode("latin-1"))
        return attributes

    def _end(self, error: Exception | None) -> None:
        request = self.request
        if self._status is None and not self._silenced:
            request.lapse()
        if request.observed() and (route := route_template(self._scope)):
            request.end(self._status, error, route, span_name(self._scope["method"], route))
        else:
            request.end(self._status, error)
