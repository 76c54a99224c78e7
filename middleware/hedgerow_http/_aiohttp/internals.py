"""Every use of the private parts of aiohttp's client, 3.13 and later.

A session cannot be given a middleware once it exists, and a request's `middlewares=` replaces the session's.
Nor can a middleware make a response, change one's headers, or wait for its body without taking it.
"""

import asyncio
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.base_protocol import BaseProtocol
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from hedgerow_http._client.patching import require, wrap

_VERSIONS = "3.13 or a later 3.x"
_SESSION_PARTS = (
    "_request",
    "_build_url",
    "_base_url",
    "_middlewares",
    "_retry_connection",
    "_trace_configs",
)


def probe(session: aiohttp.ClientSession) -> None:
    require("aiohttp", _VERSIONS, session, *_SESSION_PARTS)
    require("aiohttp", _VERSIONS, aiohttp.StreamReader, "_wait")
    require("aiohttp", _VERSIONS, aiohttp.ClientResponse, "_headers", "_raw_headers")
    require("aiohttp", _VERSIONS, aiohttp.Payload, "consumed")


def take_over(
    session: aiohttp.ClientSession, request: Callable[..., Any], trace: aiohttp.TraceConfig
) -> None:
    wrap(session, "_request", request)
    session._trace_configs = [*session._trace_configs, trace]
    # Its own second try after a lost connection would double our attempts, and knows of no unsafe GET.
    session._retry_connection = False


def base_url(session: aiohttp.ClientSession) -> URL | None:
    return session._base_url


def full_url(session: aiohttp.ClientSession, url: str | URL) -> URL:
    return session._build_url(url)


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
        await content._wait("read")
    if error := content.exception():
        raise error


def set_headers(response: aiohttp.ClientResponse, headers: CIMultiDict[str]) -> None:
    response._headers = CIMultiDictProxy(headers)
    response._raw_headers = tuple(
        (name.encode(), value.encode(errors="surrogateescape")) for name, value in headers.items()
    )
    for name in ("headers", "raw_headers"):
        response._cache.pop(name, None)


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
    body = answer.body or b""
    if not isinstance(body, bytes | bytearray):
        raise TypeError("Policy.fallback must return an aiohttp.web.Response whose body is text or bytes")
    response.content = aiohttp.StreamReader(BaseProtocol(loop), max(len(body), 2**16), loop=loop)
    response.content.feed_data(bytes(body))
    response.content.feed_eof()
    return response
