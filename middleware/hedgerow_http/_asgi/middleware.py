"""The ASGI middleware."""

import sys
from collections.abc import Collection
from typing import Unpack

from hedgerow._base.errors import ConfigError
from hedgerow._base.validation import check_flag
from hedgerow._serving.request import Server, ServerOptions, current_request
from hedgerow_http._asgi.messages import App, Receive, Scope, Send
from hedgerow_http._asgi.responder import Responder
from hedgerow_http._methods import DECLARED_SAFETY

HEALTH_PATHS = ("/health", "/healthz", "/healthcheck", "/live", "/livez", "/ready", "/readyz", "/ping")

RESPONDER = "hedgerow.responder"


def _remember_django_error(**signal: object) -> None:
    if request := current_request():
        request.error = sys.exception()


class HedgerowMiddleware:
    """Gives handlers their caller's deadline, passes hints back, and makes a span for each request.

    `timeout` caps a request's time until its response starts. A handler of a safe method is cancelled then,
    or when its client leaves; others are only with `cancel_writes=True`. `shedding` refuses what the
    server cannot carry, except on `health_paths`. `trust_headers=False` ignores the timeouts and attempt
    counts that callers send.
    """

    def __init__(
        self,
        app: App,
        *,
        cancel_writes: bool = False,
        health_paths: Collection[str] = HEALTH_PATHS,
        **options: Unpack[ServerOptions],
    ) -> None:
        check_flag("cancel_writes", cancel_writes)
        if isinstance(health_paths, str) or not all(str(path).startswith("/") for path in health_paths):
            raise ConfigError(f"health_paths must be a list of paths such as '/health', not {health_paths!r}")
        self.app = app
        self._server = Server("http", **options)
        self._cancel_writes = cancel_writes
        self._health_paths = frozenset(path.rstrip("/") for path in health_paths)
        if "django" in sys.modules:
            # Django turns every error into a 500 before we can see it. This signal is its only trace.
            from django.core.signals import got_request_exception

            got_request_exception.connect(_remember_django_error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
        elif RESPONDER in scope:  # a mounted application has the middleware too
            if self._server.limiter is not None:
                raise ConfigError("shedding must be set on the outermost HedgerowMiddleware")
            scope[RESPONDER].shorten(self._server.timeout)
            await self.app(scope, receive, send)
        else:
            safe = DECLARED_SAFETY.get(scope["method"]) == "read"
            responder = Responder(self._server, scope, receive, send, cancellable=safe or self._cancel_writes)
            if self._server.limiter is not None and not self._is_health_check(scope):
                await responder.request.admit_on_loop(f"{scope['method']} {scope['path']}")
            scope[RESPONDER] = responder
            try:
                await responder.run(self.app)
            finally:
                scope.pop(RESPONDER, None)

    def _is_health_check(self, scope: Scope) -> bool:
        path = scope["path"].rstrip("/")
        return (
            path in self._health_paths or path.removeprefix(scope.get("root_path", "")) in self._health_paths
        )
