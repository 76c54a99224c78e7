"""The WSGI middleware."""

from collections.abc import Collection, Iterable
from typing import Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from hedgerow import ConfigError
from hedgerow.adapter import ServerOptions
from hedgerow_http._serving import HEALTH_PATHS, HttpServer, check_app, hear_framework_errors
from hedgerow_http._wsgi.exchange import Exchange

_REQUEST = "hedgerow.request"


class WSGIMiddleware:
    """Gives a WSGI application's handlers their caller's deadline, passes hints back, and makes spans.

    A thread cannot be stopped, so a handler that is out of time runs on until its next call or `check()`.

    Args:
        app: The WSGI application, such as Flask's `app.wsgi_app` or Django's `get_wsgi_application()`.
        health_paths: The paths that are never shed.
        options: The keywords that every server takes, such as `timeout`.
    """

    def __init__(
        self,
        app: WSGIApplication,
        *,
        health_paths: Collection[str] = HEALTH_PATHS,
        **options: Unpack[ServerOptions],
    ) -> None:
        if options.get("cancel_on_disconnect"):
            raise ConfigError(
                "cancel_on_disconnect cannot work, as a WSGI server does not say when a client leaves"
            )
        self.app = app
        self._server = HttpServer("WSGIMiddleware", health_paths, options)
        check_app("WSGIMiddleware", "WSGI", app, if_other="; give an ASGI application to HedgerowMiddleware")
        hear_framework_errors()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if _REQUEST in environ:  # a mounted application has the middleware too
            environ[_REQUEST].shorten(self._server.inner_timeout())
            return self.app(environ, start_response)
        exchange = Exchange(self._server, environ, start_response)
        environ[_REQUEST] = exchange.request.deadline
        try:
            return exchange.run(self.app)
        finally:
            environ.pop(_REQUEST, None)
