"""One aiohttp request on its way through the middleware."""

import asyncio
import contextlib
import math
import sys

from aiohttp import web
from aiohttp.typedefs import Handler

from hedgerow.adapter import ErrorAnswer, Request, Server, current_request, read_headers
from hedgerow_http._aiohttp_server.internals import before_response, calls_back, stop_calling_back
from hedgerow_http._methods import DECLARED_SAFETY, span_name
from hedgerow_http._serving import CLIENT_LEFT, HealthPaths, describe, inner_timeout, problem
from hedgerow_http._stopping import stop_delay, stoppable

# aiohttp has no event for a client that leaves, or a body that ends, that a middleware could wait for.
_POLL = 0.05

# The event loop holds tasks only weakly, and these outlive their requests.
_stopping: set[asyncio.Task[None]] = set()


async def serve(
    server: Server, health: HealthPaths, incoming: web.Request, handler: Handler
) -> web.StreamResponse:
    if calls_back(incoming) and (outer := current_request()):  # a sub-application has the middleware too
        outer.shorten(inner_timeout(server))
        return await handler(incoming)
    exchange = _Exchange(server, incoming)
    if not health.match(incoming.path):
        await exchange.request.admit_on_loop()
    return await exchange.run(handler)


class _Exchange:
    _status: int | None = None
    _stand_in: web.StreamResponse | None = None  # our answer, if it was given while the handler ran

    def __init__(self, server: Server, incoming: web.Request) -> None:
        self._incoming = incoming
        self.request = Request(
            server,
            read_headers(incoming.raw_headers),
            method=incoming.method,
            path=incoming.path,
            declared=DECLARED_SAFETY.get(incoming.method, "write"),
            has_body=not incoming.content.is_eof(),
        )
        if self.request.awaits_body:
            incoming.content.on_eof(self.request.body_ended)

    async def run(self, handler: Handler) -> web.StreamResponse:
        incoming, request = self._incoming, self.request
        query = incoming.rel_url.raw_query_string
        request.begin(
            span_name(incoming.method),
            lambda: describe(incoming.method, incoming.scheme, incoming.path, query),
        )
        try:
            limited = request.until_cutoff() < math.inf or request.awaits_body
            may_run = not (request.refusal or request.expired())
            if may_run and request.is_read and (limited or request.stops_when_caller_leaves):
                return await self._supervise(asyncio.create_task(self._call(handler)))
            return await self._call(handler)
        finally:
            request.leave()

    async def _supervise(self, task: asyncio.Task[web.StreamResponse]) -> web.StreamResponse:
        """Wait for a read, and answer in its place at the cutoff or when its caller leaves."""
        request, answer = self.request, None
        try:
            while answer is None and not task.done() and self._status is None:
                transport = self._incoming.transport
                if request.stops_when_caller_leaves and (transport is None or transport.is_closing()):
                    request.caller_left()
                    answer = ErrorAnswer(CLIENT_LEFT, "", ())
                elif (seconds := request.until_cutoff()) <= 0:
                    answer = request.answer_late()
                else:
                    await asyncio.wait([task], timeout=min(seconds, _POLL))
        except asyncio.CancelledError:  # the server is stopping, or has `handler_cancellation`
            task.cancel()
        return await (task if answer is None else self._give_up(task, answer))

    async def _give_up(
        self, task: asyncio.Task[web.StreamResponse], answer: ErrorAnswer
    ) -> web.StreamResponse:
        self._stand_in = response = self._answer(answer)
        stopping = asyncio.create_task(self._stop(task))
        _stopping.add(stopping)
        stopping.add_done_callback(_stopping.discard)
        if stop_delay(self.request, task):
            # A graceful stop waits for the handler only if we do. Meanwhile the connection serves nobody.
            response.force_close()
            with contextlib.suppress(ConnectionError):
                await response.prepare(self._incoming)
                await response.write_eof()
            await asyncio.wait([stopping])
        return response

    async def _stop(self, task: asyncio.Task[web.StreamResponse]) -> None:
        allowed = asyncio.create_task(stoppable(self.request, task))
        await asyncio.wait([task, allowed], return_when=asyncio.FIRST_COMPLETED)
        allowed.cancel()
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, web.HTTPException):
            self.request.log_unheard(error)

    async def _call(self, handler: Handler) -> web.StreamResponse:
        request, failure, cancelled = self.request, None, False
        before_response(self._incoming, self._streaming)
        try:
            if refusal := request.start():
                return self._answer(refusal)
            response = await handler(self._incoming)
            self._respond(response, None)
            return response
        except web.HTTPException as raised:
            self._respond(raised, raised)
            raise
        except Exception as error:
            if self._status is None and (answer := request.answer_for(error)):
                return self._answer(answer)
            failure = error
            raise
        except asyncio.CancelledError:
            cancelled = True
            raise
        finally:
            stop_calling_back(self._incoming)
            self._record(failure)
            request.end(self._status, cancelled=cancelled or self._stand_in is not None)

    def _streaming(self, response: web.StreamResponse) -> None:
        if (
            self._stand_in is not None
            and response is not self._stand_in
            and current_request() is self.request
        ):
            raise ConnectionResetError("the request has already been answered")
        self._respond(response, sys.exception())

    def _respond(self, response: web.StreamResponse, error: BaseException | None) -> None:
        if self._status is not None or not isinstance(response, web.StreamResponse):
            return
        self._status = response.status
        self.request.responding(own=True)
        own = list(response.headers.items())
        if (headers := self.request.answer_headers(response.status, own, error)) is not own:
            response.headers.clear()
            response.headers.extend(headers)

    def _answer(self, answer: ErrorAnswer) -> web.StreamResponse:
        self._status = status = int(answer.status)
        self.request.responding(own=False)
        self._record(None)
        if status == CLIENT_LEFT:
            return web.Response(status=status)
        headers, body = problem(status, answer.detail)
        return web.Response(status=status, body=body, headers=[*headers, *answer.headers])

    def _record(self, error: Exception | None) -> None:
        if self.request.observed:
            resource = self._incoming.match_info.route.resource
            route = None if resource is None else resource.canonical
            self.request.record(self._status, error, route, route and span_name(self._incoming.method, route))
