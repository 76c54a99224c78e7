"""The entry point. It imports aiohttp only when it is called."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow import Shedding
from hedgerow.adapter import Safety, Server, needs_extra
from hedgerow_http._serving import HEALTH_PATHS, HealthPaths
from hedgerow_http._stopping import can_cancel

if TYPE_CHECKING:
    from aiohttp.typedefs import Handler, Middleware


def aiohttp_middleware(
    *,
    timeout: float | None = None,
    grace: float = 10.0,
    safety: Mapping[str, Safety] | None = None,
    cancel_writes: bool = False,
    cancel_on_disconnect: bool = False,
    shedding: Shedding | None = None,
    health_paths: Collection[str] = HEALTH_PATHS,
    trust_headers: bool = True,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> "Middleware":
    """A middleware that gives aiohttp's handlers their caller's deadline, passes hints back, and makes spans.

    A read is answered with 504 when its time is up. A write runs to its end, and gives its own answer.

    Args:
        timeout: A cap in seconds on the time until the response starts, and the limit if there is no other.
        grace: How many seconds past `timeout` the calls of a write, and clean-up, may run.
        safety: Maps a pattern such as "POST /search" to its handlers' level, in place of their method's.
        cancel_writes: Keep hard deadlines hard for writes too, and cancel any handler whose time is up.
        cancel_on_disconnect: Stop a read whose client leaves, even if that client stated no timeout.
        shedding: Refuse the requests that the server cannot carry.
        health_paths: The paths that are never shed.
        trust_headers: False ignores what callers' headers say of time, attempts and safety.
        tracer_provider: Makes the spans. None uses the global one.
        meter_provider: Makes the metrics. None uses the global one.
    """
    with needs_extra("aiohttp"):
        from aiohttp import web

        from hedgerow_http._aiohttp_server import exchange

    can_cancel()
    health = HealthPaths(health_paths)
    server = Server(
        "http",
        timeout=timeout,
        grace=grace,
        safety=safety,
        cancel_writes=cancel_writes,
        cancel_on_disconnect=cancel_on_disconnect,
        shedding=shedding,
        trust_headers=trust_headers,
        tracer_provider=tracer_provider,
        meter_provider=meter_provider,
    )

    @web.middleware
    async def hedgerow(request: web.Request, handler: "Handler") -> web.StreamResponse:
        outermost = hedgerow in request.match_info.apps[0].middlewares[:1]
        return await exchange.serve(server, health, request, handler, outermost=outermost)

    return hedgerow
