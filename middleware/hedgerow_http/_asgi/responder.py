"""One HTTP request on its way through the middleware."""

import asyncio
import contextlib
import enum
import math
import sys
from collections.abc import Mapping

from hedgerow.adapter import ErrorAnswer, read_headers
from hedgerow_http._asgi import messages
from hedgerow_http._asgi.disconnect import DisconnectWatch
from hedgerow_http._asgi.messages import App, Message, Receive, Scope, Send
from hedgerow_http._django.internals import calling_frames, djangos_route
from hedgerow_http._methods import DECLARED_SAFETY, span_name
from hedgerow_http._serving import CLIENT_LEFT, HttpServer
from hedgerow_http._stopping import stoppable
from hedgerow_http._stopping.internals import lost_its_route, suspended_frames

# Watching for a disconnect takes a task, which a request that ends sooner than this does not need.
_WATCH_AFTER = 0.05

# An application that listens for a disconnect stops its handler itself, if one reaches it within this time.
# Django must: it does not pass a cancellation on to its view.
_OWN_STOP = 1.0

_BODIES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")


class State(enum.Enum):
    """What becomes of the messages that the application sends. It starts as WAITING."""

    WAITING = enum.auto()  # no response has begun
    HOLDING = enum.auto()  # kept back: they are a 500, which is the framework's if the error comes next
    SENDING = enum.auto()  # passed on
    ANSWERED = enum.auto()  # dropped, since we have answered
    DISCONNECTED = enum.auto()  # dropped, since the client has left


def _has_body(scope: Scope, headers: Mapping[str, str]) -> bool:
    if "content-length" in headers:
        return headers["content-length"] != "0"
    # HTTP/2 needs no header to announce one.
    unannounced = scope.get("http_version") in ("2", "3") and DECLARED_SAFETY.get(scope["method"]) != "read"
    return unannounced or "transfer-encoding" in headers


def _has_error_page(app: object) -> bool:
    """Whether a Starlette application that we are inside has its own answer to an uncaught error."""
    handlers = getattr(app, "exception_handlers", ())
    return 500 in handlers or Exception in handlers or getattr(app, "debug", False) is True


class Responder:
    _state = State.WAITING
    _djangos_route: str | None = None
    _timer: asyncio.TimerHandle | None = None
    _late_answer: asyncio.Task[None] | None = None
    _stopping: asyncio.Task[None] | None = None
    _cancelled: asyncio.Task[object] | None = None

    def __init__(self, server: HttpServer, scope: Scope, receive: Receive, send: Send) -> None:
        headers = read_headers(scope["headers"])
        scheme, query = scope.get("scheme", "http"), scope.get("query_string", b"").decode("latin-1")
        method, path, raw = scope["method"], scope["path"], (scope.get("raw_path") or b"").decode("latin-1")
        prefix, has_body = scope.get("root_path", ""), _has_body(scope, headers)
        self.request = server.request(method, scheme, path, raw, query, headers, prefix, has_body)
        self._deadline = self.request.deadline
        self._scope = scope
        self._outer_app = scope.get("app")
        self._watch = DisconnectWatch(receive, self.request)
        self._send = send
        self._held: list[Message] = []

    async def run(self, app: App) -> None:
        with self.request as request:
            try:
                await (self._answer(request.refusal) if request.refusal else self._run_app(app))
            finally:
                self._note_route()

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
                self._deadline.end(interrupted=True)  # unless it has begun a response, however late
            if self._cancelled is task:
                task.uncancel()
            if self._late_answer is not None:
                await self._late_answer
        if self._state is State.DISCONNECTED:
            with contextlib.suppress(OSError):  # nobody reads it, but layers further out expect an answer
                await messages.send_whole(self._send, CLIENT_LEFT, (), b"")

    async def _handle(self, error: Exception) -> bool:
        """Answer for an error whose cause is known. False if it is to be raised on."""
        if self._cancelled is not None and lost_its_route(error):
            return True
        request = self.request
        absorbed = self._state is not State.SENDING and request.absorbs(error)
        if self._state is State.HOLDING:
            request.error = error
            await self._send_held(error)
        ours = self._state is State.WAITING and (absorbed or not _has_error_page(self._outer_app))
        if ours and (answer := request.answer_for(error)):
            await self._answer(answer, close=not absorbed)
        return absorbed

    def shorten(self, seconds: float) -> None:
        if self._state is State.WAITING:
            self._deadline.shorten(seconds)
            self._arm()

    def _body_ended(self) -> None:
        self.request.body_ended()
        self._arm()

    def _arm(self) -> None:
        """Look again at the cutoff, or when it is time to watch for the caller's leaving."""
        if self._state is not State.WAITING:
            return
        if self._timer is not None:
            self._timer.cancel()
        seconds = self._deadline.until_cutoff()
        if self._deadline.ends_when_caller_leaves and self._watch.task is None:
            seconds = min(seconds, _WATCH_AFTER)
        if seconds < math.inf:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._watch.stop()

    def _check(self) -> None:
        if self._deadline.until_cutoff() <= 0:
            self._give_up(State.ANSWERED)
            self._watch.answered_for = self._task
            # From another task, since the handler goes on.
            self._late_answer = asyncio.create_task(self._answer(self.request.answer_late(), close=True))
            return
        if self._deadline.ends_when_caller_leaves:
            self._watch.start(self._client_left)
        self._arm()

    def _client_left(self) -> None:
        if self._deadline.ends_when_caller_leaves:
            self.request.status = CLIENT_LEFT
            self._give_up(State.DISCONNECTED)

    def _give_up(self, state: State) -> None:
        self._state = state
        self._disarm()
        if self.request.observed:
            self._djangos_route = djangos_route(suspended_frames(self._task))
        self._stopping = asyncio.create_task(self._cancel_if_asked())

    async def _cancel_if_asked(self) -> None:
        if self._watch.app_listens and await stoppable(self._deadline, self._task):
            await asyncio.sleep(_OWN_STOP)
            if self._watch.app_was_told:  # it is cleaning up, which a cancellation would cut short
                return
        if handler := await stoppable(self._deadline, self._task):
            self._cancelled = handler
            handler.cancel()

    async def _app_sends(self, message: Message) -> None:
        if self._state is State.WAITING and message["type"] == "http.response.start":
            self._disarm()
            if self.request.observed:
                self._djangos_route = djangos_route(calling_frames())
            error = sys.exception()
            if message["status"] == 500 and error is not None and self.request.answers.for_error(error):
                self._state = State.HOLDING
        if self._state is State.HOLDING:
            self._held.append(message)
            if not _has_more(message):
                return
            await self._send_held(sys.exception())
        elif self._state in (State.WAITING, State.SENDING):
            await self._forward(message, sys.exception())
        elif message["type"] == "http.response.start":
            self._deadline.end(interrupted=(self.request.error or sys.exception()) is not None)
        elif _has_more(message) and self._scope.get("asgi", {}).get("spec_version", "2.0") >= "2.4":
            # From this version on, an endless stream learns only in this way that nobody reads it.
            raise ConnectionResetError("the request has already been answered")

    async def _send_held(self, error: BaseException | None) -> None:
        if self._state is State.HOLDING:
            for message in self._held:
                await self._forward(message, error)

    async def _forward(self, message: Message, error: BaseException | None) -> None:
        if message["type"] == "http.response.start":
            self._state, raw = State.SENDING, message.get("headers", ())
            own = messages.decoded(raw)
            status, headers = self.request.respond(message["status"], own, error)
            if headers is not own or not isinstance(raw, list | tuple):  # an iterator is now used up
                message = {**message, "status": status, "headers": messages.encoded(headers)}
        await self._send(message)
        if message["type"] in _BODIES and not _has_more(message):
            self._record()  # background tasks are no part of the request

    async def _answer(self, answer: ErrorAnswer, *, close: bool = False) -> None:
        """`close` is for when an error may follow: uvicorn then drops the connection, even one in use."""
        self._state, headers = State.ANSWERED, [*answer.headers]
        if close and self._scope.get("http_version", "1.1").startswith("1"):
            headers.append(("connection", "close"))
        await messages.send_problem(self._send, int(answer.status), answer.detail, headers)
        self._record()

    def _note_route(self) -> None:
        if self.request.observed and (route := self._djangos_route or messages.route_template(self._scope)):
            self.request.routed(route, span_name(self._scope["method"], route))

    def _record(self) -> None:
        self._note_route()
        self.request.record()


def _has_more(message: Message) -> bool:
    return bool(message.get("more_body"))
