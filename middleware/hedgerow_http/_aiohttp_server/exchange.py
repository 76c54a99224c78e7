"""One aiohttp request on its way through the middleware."""

import asyncio
import contextlib
import math
import sys

from aiohttp import web
from aiohttp.typedefs import Handler
from multidict import CIMultiDict

from hedgerow.adapter import ErrorAnswer, current_request, read_headers
from hedgerow_http._methods import span_name
from hedgerow_http._serving import CLIENT_LEFT, HttpServer, problem
from hedgerow_http._stopping import stoppable

# aiohttp has no event for a client that leaves, or a body that ends, that a middleware could wait for.
_POLL = 0.05


async def serve(
    server: HttpServer, incoming: web.Request, handler: Handler, *, outermost: bool
) -> web.StreamResponse:
    if "write_headers" in vars(incoming.writer) and (outer := current_request()):
        outer.deadline.shorten(server.inner_timeout())  # a sub-application has the middleware too
        return await handler(incoming)
    exchange = _Exchange(server, incoming, outermost)
    await exchange.request.admit_on_loop()
    return await exchange.run(handler)


class _Exchange:
    _stand_in: web.StreamResponse | None = None  # our answer, if it was given while the handler ran

    def __init__(self, server: HttpServer, incoming: web.Request, outermost: bool) -> None:
        self._incoming = incoming
        self._outermost = outermost
        url = incoming.scheme, incoming.path, incoming.rel_url.raw_path, incoming.rel_url.raw_query_string
        headers, has_body = read_headers(incoming.raw_headers), not incoming.content.is_eof()
        self.request = server.request(incoming.method, *url, headers, "", has_body)
        if self.request.awaits_body:
            incoming.content.on_eof(self.request.body_ended)

    async def run(self, handler: Handler) -> web.StreamResponse:
        request, deadline, task = self.request, self.request.deadline, asyncio.current_task()
        assert task is not None
        # aiohttp sends what the handler returns in this same task, so the request ends with the task.
        request.keep_open = True
        task.add_done_callback(self._close)
        # Every response passes through the writer, which the clones of a request share. The signal
        # `on_response_prepare` would do, but it is frozen before a middleware first sees its application.
        self._write_headers = self._incoming.writer.write_headers
        vars(self._incoming.writer)["write_headers"] = self._response_begins
        limited = (
            deadline.until_cutoff() < math.inf or request.awaits_body or deadline.ends_when_caller_leaves
        )
        if limited and not (deadline.is_write or request.refusal or deadline.is_too_late()):
            return await self._supervise(asyncio.create_task(self._call(handler)))
        return await self._call(handler)

    def _close(self, task: object) -> None:
        vars(self._incoming.writer).pop("write_headers", None)
        self.request.close()

    async def _supervise(self, task: asyncio.Task[web.StreamResponse]) -> web.StreamResponse:
        """Wait for a read, and answer in its place at the cutoff or when its caller leaves."""
        request, deadline, answer = self.request, self.request.deadline, None
        try:
            while answer is None and not task.done() and request.status is None and not deadline.is_write:
                transport = self._incoming.transport
                if deadline.ends_when_caller_leaves and (transport is None or transport.is_closing()):
                    deadline.caller_left()
                    request.status, answer = CLIENT_LEFT, ErrorAnswer(CLIENT_LEFT, "", ())
                elif (seconds := deadline.until_cutoff()) <= 0:
                    answer = request.answer_late()
                else:
                    await asyncio.wait([task], timeout=min(seconds, _POLL))
            if answer is not None:
                self._stand_in = _response(answer)
                await self._send(self._stand_in)
                await self._cancel_if_asked(task)
                if not task.cancelled():
                    with contextlib.suppress(web.HTTPException, _AlreadyAnswered):
                        task.result()
                return self._stand_in
        except asyncio.CancelledError:  # the server is stopping, or has `handler_cancellation`
            task.cancel()
        return await task

    async def _cancel_if_asked(self, task: asyncio.Task[web.StreamResponse]) -> None:
        """It returns when the handler has ended, since a graceful stop waits for that only if we do."""

        async def cancel() -> None:
            if await stoppable(self.request.deadline, task):
                task.cancel()

        cancelling = asyncio.create_task(cancel())
        task.add_done_callback(lambda _: cancelling.cancel())
        await asyncio.wait([task])

    async def _send(self, response: web.StreamResponse) -> None:
        """Answer now, though the handler goes on or its error follows, and so close the connection."""
        response.force_close()
        with contextlib.suppress(ConnectionError):
            await response.prepare(self._incoming)
            await response.write_eof()
        self.request.record()

    async def _call(self, handler: Handler) -> web.StreamResponse:
        with self.request as request:
            if request.observed and (resource := self._incoming.match_info.route.resource) is not None:
                request.routed(resource.canonical, span_name(self._incoming.method, resource.canonical))
            if request.refusal:
                return _response(request.refusal)
            try:
                response = await handler(self._incoming)
            except web.HTTPException as raised:
                self._respond(raised.status, raised.headers, raised)
                response = raised
            except Exception as error:
                if (own := await self._handle(error)) is None:
                    raise
                return own
            else:
                if isinstance(response, web.StreamResponse):
                    self._respond(response.status, response.headers, None)
                return response
        raise response  # an answer, and no failure of the block

    async def _handle(self, error: Exception) -> web.StreamResponse | None:
        """Answer for an error whose cause is known. None if it is to be raised on."""
        request = self.request
        if self._stand_in is not None:
            return self._stand_in if request.absorbs(error) else None
        if request.status is not None:
            return None
        absorbed = request.absorbs(error)
        # A middleware further out may make the application's own error page.
        if (absorbed or self._outermost) and (answer := request.answer_for(error)):
            if absorbed:
                return _response(answer)
            await self._send(_response(answer))
        return None

    async def _response_begins(self, status_line: str, headers: CIMultiDict[str]) -> None:
        request, status = self.request, int(status_line.split()[1])
        if self._stand_in is not None and headers is not self._stand_in.headers:
            request.deadline.end(interrupted=False)
            raise _AlreadyAnswered("the request has already been answered")
        self._respond(status, headers, sys.exception())
        request.status = status  # a file that is missing is found to be so only now
        await self._write_headers(status_line, headers)

    def _respond(self, status: int, headers: CIMultiDict[str], error: BaseException | None) -> None:
        if self.request.status is None:
            own = list(headers.items())
            if (sent := self.request.respond(status, own, error)[1]) is not own:
                headers.clear()
                headers.extend(sent)
        elif self._stand_in is not None and headers is not self._stand_in.headers:
            self.request.deadline.end(interrupted=False)


class _AlreadyAnswered(ConnectionResetError):
    """What a handler gets for starting a response too late: the error of a connection that has closed."""


def _response(answer: ErrorAnswer) -> web.StreamResponse:
    if answer.status == CLIENT_LEFT:
        return web.Response(status=CLIENT_LEFT)
    headers, body = problem(int(answer.status), answer.detail)
    return web.Response(status=int(answer.status), body=body, headers=[*headers, *answer.headers])
