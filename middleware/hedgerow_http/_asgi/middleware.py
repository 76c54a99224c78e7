"""The ASGI middleware."""

import asyncio
from collections.abc import Collection
from typing import Unpack

from hedgerow import ConfigError, release_key
from hedgerow.adapter import ServerOptions
from hedgerow_http._asgi.messages import App, Receive, Scope, Send
from hedgerow_http._asgi.responder import Responder
from hedgerow_http._serving import HEALTH_PATHS, HttpServer, check_app, hear_framework_errors
from hedgerow_http._stopping import can_cancel

# What this middleware and IdempotencyMiddleware leave in the scope for the layers further in.
_RESPONDER, ADMITTED = "hedgerow.responder", "hedgerow.admitted"
WRONG_ORDER = (
    "HedgerowMiddleware must be outside IdempotencyMiddleware: "
    "with add_middleware, add IdempotencyMiddleware first"
)


class HedgerowMiddleware:
    """Gives an ASGI application's handlers their caller's deadline, passes hints back, and makes spans.

    A read is answered with 504 when its time is up. A write runs to its end, and gives its own answer.

    Args:
        app: The ASGI application.
        health_paths: The paths that are never shed.
        options: The keywords that every server takes, such as `timeout`.
    """

    def __init__(
        self, app: App, *, health_paths: Collection[str] = HEALTH_PATHS, **options: Unpack[ServerOptions]
    ) -> None:
        self.app = app
        self._server = HttpServer("HedgerowMiddleware", health_paths, options)
        check_app("HedgerowMiddleware", "ASGI", app, if_other="; give a WSGI application to WSGIMiddleware")
        hear_framework_errors()
        can_cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
        elif _RESPONDER in scope:  # a mounted application has the middleware too
            scope[_RESPONDER].shorten(self._server.inner_timeout())
            await self.app(scope, receive, send)
        elif ADMITTED in scope:
            release_key()  # its handler will not run
            raise ConfigError(WRONG_ORDER)
        elif type(asyncio.current_task()) is asyncio.Task:
            await self._serve(scope, receive, send)
        else:
            # granian can run requests in a hollow subclass, which cannot be cancelled or even inspected.
            await asyncio.create_task(self._serve(scope, receive, send))

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder = Responder(self._server, scope, receive, send)
        await responder.request.admit_on_loop()
        scope[_RESPONDER] = responder
        try:
            await responder.run(self.app)
        finally:
            scope.pop(_RESPONDER, None)
