"""Every use of the private parts of aiohttp's client: its minimum, and the repairs named "aiohttp ...".

A session cannot be given a middleware once it exists, and a request's `middlewares=` replaces the session's.
Nor can a middleware make a response.
"""

import asyncio
import contextlib
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.base_protocol import BaseProtocol
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from hedgerow.adapter._toolkit import mixed, repairs, wrap

_POLL_SECONDS = 0.01


def take_over(
    session: aiohttp.ClientSession, request: Callable[..., Any], trace: aiohttp.TraceConfig
) -> None:
    wrap(session, "_request", request)
    repairs.works("aiohttp fallback")
    if repairs.works("aiohttp pool"):
        # The public `trace_configs` is the caller's own list, which other sessions may share.
        session._trace_configs = [*session.trace_configs, trace]
    if repairs.works("aiohttp retry"):
        # Its own second try after a lost connection would double our attempts, and repeat an unsafe GET:
        # https://github.com/aio-libs/aiohttp/issues/10790
        session._retry_connection = False


def base_url(session: aiohttp.ClientSession) -> URL | None:
    return session._base_url if repairs.works("aiohttp base URL") else None


def middlewares(session: aiohttp.ClientSession) -> Sequence[aiohttp.ClientMiddlewareType]:
    return session._middlewares or ()


def close_idle_connections(request: aiohttp.ClientRequest) -> None:
    for protocol, _ in getattr(request.session.connector, "_conns", {}).pop(request.connection_key, ()):
        protocol.close()


async def fill_buffer(content: aiohttp.StreamReader) -> None:
    """Wait until the body has arrived whole, or as much of it as aiohttp buffers."""
    while not (content.is_eof() or content.exception()):
        if content.total_bytes > content.get_read_buffer_limits()[0]:
            return
        with contextlib.suppress(TimeoutError):  # aiohttp has no event for a full buffer
            async with asyncio.timeout(_POLL_SECONDS):
                await content.wait_eof()
    if error := content.exception():
        raise error


class _EditedResponse:
    """Hides aiohttp's read-only properties, so that the instance's own attributes are found."""

    headers = raw_headers = None


def set_headers(response: aiohttp.ClientResponse, headers: CIMultiDict[str]) -> None:
    if not isinstance(response, _EditedResponse):
        kind: type = type(response)
        response.__class__ = mixed(_EditedResponse, kind)
    raw = tuple((name.encode(), value.encode(errors="surrogateescape")) for name, value in headers.items())
    vars(response).update(headers=CIMultiDictProxy(headers), raw_headers=raw)


def made_up(request: aiohttp.ClientRequest, answer: web.Response) -> aiohttp.ClientResponse:
    """A fallback's answer, as if it had come from the server."""
    loop = asyncio.get_running_loop()
    offered: Mapping[str, Any] = {
        **dict.fromkeys(("writer", "continue100", "timer")),
        "request_info": request.request_info,
        "traces": [],
        "loop": loop,
        "session": request.session,
        "stream_writer": types.SimpleNamespace(output_size=0),  # from 3.14
    }
    wanted = inspect.signature(aiohttp.ClientResponse).parameters
    arguments = {name: value for name, value in offered.items() if name in wanted}
    response = request.response_class(request.method, request.original_url, **arguments)
    response.version, response.status, response.reason = request.version, answer.status, answer.reason
    set_headers(response, CIMultiDict(answer.headers))
    response._headers = response.headers  # which `content_type` reads
    body = answer.body or b""
    if not isinstance(body, bytes | bytearray):
        raise TypeError("Policy.fallback must return an aiohttp.web.Response whose body is text or bytes")
    response.content = aiohttp.StreamReader(BaseProtocol(loop), max(len(body), 2**16), loop=loop)
    response.content.feed_data(bytes(body))
    response.content.feed_eof()
    return response
