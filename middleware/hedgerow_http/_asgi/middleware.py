"""The ASGI middleware."""

import asyncio
from collections.abc import Collection, Mapping

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow import Shedding
from hedgerow.adapter import Safety, Server
from hedgerow_http._asgi.messages import App, Receive, Scope, Send
from hedgerow_http._asgi.responder import Responder
from hedgerow_http._serving import HEALTH_PATHS, HealthPaths, check_app, hear_framework_errors, inner_timeout
from hedgerow_http._stopping import can_cancel

RESPONDER = "hedgerow.responder"


class HedgerowMiddleware:
    """Gives an ASGI application's handlers their caller's deadline, passes hints back, and makes spans.

    A read is answered with 504 when its time is up. A write runs to its end, and gives its own answer.

    Args:
        app: The ASGI application.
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

    def __init__(
        self,
        app: App,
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
    ) -> None:
        self.app = app
        self._health_paths = HealthPaths(health_paths)
        self._server = Server(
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
        check_app("HedgerowMiddleware", "ASGI", app, if_other="; give a WSGI application to WSGIMiddleware")
        hear_framework_errors()
        can_cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
        elif RESPONDER in scope:  # a mounted application has the middleware too
            scope[RESPONDER].shorten(inner_timeout(self._server))
            await self.app(scope, receive, send)
        elif type(asyncio.current_task()) is asyncio.Task:
            await self._serve(scope, receive, send)
        else:
            # granian can run requests in a hollow subclass, which cannot be cancelled or even inspected.
            await asyncio.create_task(self._serve(scope, receive, send))

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        sheddable = self._server.limiter is not None
        sheddable = sheddable and not self._health_paths.match(scope["path"], scope.get("root_path", ""))
        responder = Responder(self._server, scope, receive, send, sheddable)
        await responder.request.admit_on_loop()
        scope[RESPONDER] = responder
        try:
            await responder.run(self.app)
        finally:
            scope.pop(RESPONDER, None)
