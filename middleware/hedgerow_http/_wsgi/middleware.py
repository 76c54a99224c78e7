"""The WSGI middleware."""

from collections.abc import Collection, Iterable, Mapping
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow import Shedding
from hedgerow.adapter import Safety, Server
from hedgerow_http._serving import HEALTH_PATHS, HealthPaths, check_app, hear_framework_errors, inner_timeout
from hedgerow_http._wsgi.exchange import Exchange

_REQUEST = "hedgerow.request"


class WSGIMiddleware:
    """Gives a WSGI application's handlers their caller's deadline, passes hints back, and makes spans.

    A thread cannot be stopped, so a handler that is out of time runs on until its next call or `check()`.

    Args:
        app: The WSGI application, such as Flask's `app.wsgi_app` or Django's `get_wsgi_application()`.
        timeout: A cap in seconds on the time until the response starts, and the limit if there is no other.
        grace: How many seconds past `timeout` the calls of a write, and clean-up, may run.
        safety: Maps a pattern such as "POST /search" to its handlers' level, in place of their method's.
        shedding: Refuse the requests that the server cannot carry.
        health_paths: The paths that are never shed.
        trust_headers: False ignores what callers' headers say of time, attempts and safety.
        tracer_provider: Makes the spans. None uses the global one.
        meter_provider: Makes the metrics. None uses the global one.
    """

    def __init__(
        self,
        app: WSGIApplication,
        *,
        timeout: float | None = None,
        grace: float = 10.0,
        safety: Mapping[str, Safety] | None = None,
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
            shedding=shedding,
            trust_headers=trust_headers,
            tracer_provider=tracer_provider,
            meter_provider=meter_provider,
        )
        check_app("WSGIMiddleware", "WSGI", app, if_other="; give an ASGI application to HedgerowMiddleware")
        hear_framework_errors()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if _REQUEST in environ:  # a mounted application has the middleware too
            environ[_REQUEST].shorten(inner_timeout(self._server))
            return self.app(environ, start_response)
        exchange = Exchange(self._server, self._health_paths, environ, start_response)
        environ[_REQUEST] = exchange.request.deadline
        try:
            return exchange.run(self.app)
        finally:
            environ.pop(_REQUEST, None)
