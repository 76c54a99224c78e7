"""The entry point. It imports aiohttp only when it is called."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Unpack

from hedgerow.adapter import ServerOptions
from hedgerow.adapter._toolkit import needs_extra
from hedgerow_http._serving import HEALTH_PATHS, HttpServer
from hedgerow_http._stopping import can_cancel

if TYPE_CHECKING:
    from aiohttp.typedefs import Handler, Middleware


def aiohttp_middleware(
    *, health_paths: Collection[str] = HEALTH_PATHS, **options: Unpack[ServerOptions]
) -> "Middleware":
    """A middleware that gives aiohttp's handlers their caller's deadline, passes hints back, and makes spans.

    A read is answered with 504 when its time is up. A write runs to its end, and gives its own answer.

    Args:
        health_paths: The paths that are never shed.
        options: The keywords that every server takes, such as `timeout`.
    """
    with needs_extra("aiohttp"):
        from aiohttp import web

        from hedgerow_http._aiohttp_server import exchange

    can_cancel()
    server = HttpServer("aiohttp_middleware", health_paths, options)

    @web.middleware
    async def hedgerow(request: web.Request, handler: "Handler") -> web.StreamResponse:
        outermost = hedgerow in request.match_info.apps[0].middlewares[:1]
        return await exchange.serve(server, request, handler, outermost=outermost)

    return hedgerow
