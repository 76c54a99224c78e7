"""One HTTP request on its way through the middleware."""

import asyncio
import contextlib
import enum
import math
import sys
from collections.abc import Mapping

from opentelemetry.util.types import AttributeValue

from hedgerow.adapter import ErrorAnswer, Request, Server, read_headers
from hedgerow_http._asgi.disconnect import DisconnectWatch
from hedgerow_http._asgi.messages import (
    App,
    Message,
    Receive,
    Scope,
    Send,
    encoded,
    route_template,
    send_problem,
)
from hedgerow_http._django.internals import calling_frames, djangos_route
from hedgerow_http._methods import DECLARED_SAFETY, span_name
from hedgerow_http._serving import CLIENT_LEFT, describe
from hedgerow_http._stopping import stoppable
from hedgerow_http._stopping.internals import lost_its_route, suspended_frames

# Watching for a disconnect takes a task, which a request that ends sooner than this is spared.
_WATCH_AFTER = 0.05

# An application that listens for a disconnect stops its handler itself, if one reaches it within this time.
# Django must: it does not pass a cancellation on to its view.
_OWN_STOP = 1.0

# How long a response that nobody will read may take to end. It could be an endless stream.
_UNHEARD_BODY = 1.0

_BODIES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")


class State(enum.Enum):
    """What becomes of the messages that the application sends. It starts as WAITING."""

    WAITING = enum.auto()  # no response has begun
    HOLDING = enum.auto()  # kept back: they are a framework's 500, and the error itself may come next
    SENDING = enum.auto()  # passed on
    ANSWERED = enum.auto()  # dropped, since we have answered
    DESERTED = enum.auto()  # dropped, since the client has left


def _has_body(scope: Scope, headers: Mapping[str, str]) -> bool:
    if "content-length" in headers:
        return headers["content-length"] != "0"
    # HTTP/2 needs no header to announce one.
    unannounced = scope.get("http_version") in ("2", "3") and DECLARED_SAFETY.get(scope["method"]) != "read"
    return unannounced or "transfer-encoding" in headers


def _ends_response(message: Message) -> bool:
    return message["type"] in _BODIES and not message.get("more_body")


class Responder:
    _state = State.WAITING
    _status: int | None = None
    _djangos_route: str | None = None
    _timer: asyncio.TimerHandle | None = None
    _late_answer: asyncio.Task[None] | None = None
    _stopping: asyncio.Task[None] | None = None
    _cancelled: asyncio.Task[object] | None = None

    def __init__(self, server: Server, scope: Scope, receive: Receive, send: Send) -> None:
        headers = read_headers(scope["headers"])
        self.request = Request(
            server,
            headers,
            method=scope["method"],
            path=scope["path"],
            prefix=scope.get("root_path", ""),
            declared=DECLARED_SAFETY.get(scope["method"], "write"),
            has_body=_has_body(scope, headers),
        )
        self._scope = scope
        self._watch = DisconnectWatch(receive, self.request)
        self._send = send
        self._held: list[Message] = []

    async def run(self, app: App) -> None:
        request, error, cancelled = self.request, None, False
        request.begin(span_name(self._scope["method"]), self._describe)
        try:
            if refusal := request.start():
                await self._answer(refusal)
            else:
                await self._run_app(app)
        except Exception as raised:
            error = raised
            raise
        except asyncio.CancelledError:
            cancelled = True
            raise
        finally:
            self._record(error)
            request.end(self._status, cancelled=cancelled or self._state is State.DESERTED)
            request.leave()

    async def _run_app(self, app: App) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, cancelling = task, task.cancelling()
        self._watch.on_body_end = self._body_ended
        self._arm()
        try:
            await app(self._scope, self._watch.receive, self._app_sends)
        except asyncio.CancelledError:
            if self._cancelled is None or task.cancelling() > cancelling + (self._cancelled is task):
                raise
        except Exception as error:
            self._disarm()
            if not await self._handle(error):
                raise
        else:
            await self._send_held(None)
        finally:
            self._disarm()
            self._watch.on_body_end = None
            if self._stopping is not None:
                self._stopping.cancel()
            if self._cancelled is task:
                task.uncancel()
            if self._late_answer is not None:
                await self._late_answer
        if self._state is State.DESERTED:
            self._status = CLIENT_LEFT
            with contextlib.suppress(OSError):  # nobody reads it, but layers further out expect an answer
                await self._send({"type": "http.response.start", "status": CLIENT_LEFT, "headers": []})
                await self._send({"type": "http.response.body"})

    async def _handle(self, error: Exception) -> bool:
        """False if the error is the server's to deal with."""
        if self._cancelled is not None and lost_its_route(error):
            return True
        answer = None if self._state is State.SENDING else self.request.answer_for(error)
        if answer is None and self._state is State.ANSWERED:
            # uvicorn would close the connection, which by now may be carrying another request.
            self.request.log_unheard(error)
            return True
        if answer is None:
            await self._send_held(error)
        elif self._state in (State.WAITING, State.HOLDING):
            await self._answer(answer)
        return answer is not None

    def shorten(self, seconds: float) -> None:
        if self._state is State.WAITING:
            self.request.shorten(seconds)
            self._arm()

    def _body_ended(self) -> None:
        self.request.body_ended()
        self._arm()

    def _arm(self) -> None:
        """Only a read is stopped: at its cutoff, or when its caller leaves."""
        request = self.request
        if not request.is_read or self._state is not State.WAITING:
            return
        if self._timer is not None:
            self._timer.cancel()
        seconds = request.until_cutoff()
        if request.stops_when_caller_leaves and not self._watch.started:
            seconds = min(seconds, _WATCH_AFTER)
        if seconds < math.inf:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._watch.stop()

    def _check(self) -> None:
        if self.request.until_cutoff() <= 0:
            self._state = State.ANSWERED
            # From another task, since the handler may be slow to unwind.
            self._late_answer = asyncio.create_task(self._answer(self.request.answer_late()))
            self._stop()
            return
        if self.request.stops_when_caller_leaves:
            self._watch.start(self._client_left)
        self._arm()

    def _client_left(self) -> None:
        if self.request.stops_when_caller_leaves:
            self._state = State.DESERTED
            self._stop()

    def _stop(self) -> None:
        self._disarm()
        if self.request.observed:
            self._djangos_route = djangos_route(suspended_frames(self._task))
        self._stopping = asyncio.create_task(self._cancel_when_allowed())

    async def _cancel_when_allowed(self, after: float = 0.0) -> None:
        if after:
            await asyncio.sleep(after)
        if self._watch.app_listens:
            await stoppable(self.request, self._task)
            await asyncio.sleep(_OWN_STOP)
            if self._watch.app_was_told:  # it is cleaning up, which a cancellation would cut short
                return
        self._cancelled = await stoppable(self.request, self._task)
        self._cancelled.cancel()

    async def _app_sends(self, message: Message) -> None:
        if self._state is State.WAITING and message["type"] == "http.response.start":
            self._disarm()
            if self.request.observed:
                self._djangos_route = djangos_route(calling_frames())
            if message["status"] == 500:
                if self.request.error and (answer := self.request.answer_for(self.request.error)):
                    await self._answer(answer)
                elif (error := sys.exception()) is not None and self.request.recognizes(error):
                    # A framework that we wrap sends its 500, then raises the error if nothing handled it.
                    self._state = State.HOLDING
        if self._state is State.HOLDING:
            self._held.append(message)
            if message.get("more_body"):
                await self._send_held(sys.exception())
        elif self._state in (State.WAITING, State.SENDING):
            await self._forward(message, sys.exception())
        else:
            self._drop(message)

    def _drop(self, message: Message) -> None:
        """A handler that answers too late is over all the same, and its background tasks are left alone."""
        if self._stopping is None or self._cancelled is not None:
            return
        if message["type"] == "http.response.start":
            self.request.end(self._status, cancelled=True)
            self._stopping.cancel()
            self._stopping = asyncio.create_task(self._cancel_when_allowed(after=_UNHEARD_BODY))
        elif _ends_response(message):
            self._stopping.cancel()

    async def _send_held(self, error: BaseException | None) -> None:
        if self._state is State.HOLDING:
            for message in self._held:
                await self._forward(message, error)

    async def _forward(self, message: Message, error: BaseException | None) -> None:
        if message["type"] == "http.response.start":
            self._state, self._status = State.SENDING, message["status"]
            self.request.responding(own=True)
            raw = message.get("headers", ())
            own = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in raw]
            headers = self.request.answer_headers(self._status, own, error)
            if headers is not own or not isinstance(raw, list | tuple):  # an iterator is now used up
                message = {**message, "headers": encoded(headers)}
        await self._send(message)
        if _ends_response(message):
            self._record(None)  # background tasks are no part of the request

    async def _answer(self, answer: ErrorAnswer) -> None:
        self._state, self._status = State.ANSWERED, int(answer.status)
        self.request.responding(own=False)
        await send_problem(self._send, self._status, answer.detail, answer.headers)
        self._record(None)

    def _describe(self) -> dict[str, AttributeValue]:
        scope = self._scope
        query = scope.get("query_string", b"").decode("latin-1")
        return describe(scope["method"], scope.get("scheme", "http"), scope["path"], query)

    def _record(self, error: Exception | None) -> None:
        if self.request.observed:
            route = self._djangos_route or route_template(self._scope)
            self.request.record(self._status, error, route, route and span_name(self._scope["method"], route))
