"""What the ASGI, WSGI and aiohttp servers share."""

import http
import inspect
import json
import math
import sys
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import unquote

from hedgerow import ConfigError
from hedgerow.adapter import Request, Server, ServerOptions, current_request
from hedgerow.adapter._toolkit import check_keywords, wire
from hedgerow_http._methods import DECLARED_SAFETY, method_attributes, redacted, redacted_path, span_name

HEALTH_PATHS = ("/health", "/healthz", "/healthcheck", "/live", "/livez", "/ready", "/readyz", "/ping")

# For a request that was stopped because its client left. The number is nginx's.
CLIENT_LEFT = 499


class HttpServer(Server):
    """The settings of one middleware. `health_paths` are never shed."""

    def __init__(self, entry_point: str, health_paths: Collection[str], options: ServerOptions) -> None:
        check_keywords(entry_point, options, ServerOptions)
        if isinstance(health_paths, str) or not all(str(path).startswith("/") for path in health_paths):
            raise ConfigError(f"health_paths must be a list of paths such as '/health', not {health_paths!r}")
        super().__init__("http", **options)
        self._health_paths = frozenset(path.rstrip("/") for path in health_paths)

    def request(
        self,
        method: str,
        scheme: str,
        path: str,
        raw_path: str,
        query: str,
        headers: wire.Headers,
        prefix: str,
        has_body: bool,
    ) -> Request:
        """`path` is decoded, and `prefix` is the start of it that the application is served under."""
        return Request(
            self,
            headers,
            name=span_name(method),
            describe=lambda: _describe(method, scheme, path, raw_path, query),
            method=method,
            path=path,
            prefix=prefix,
            declared=DECLARED_SAFETY.get(method, "write"),
            has_body=has_body,
            sheddable=self.limiter is not None and not self._is_health_check(path.rstrip("/"), prefix),
        )

    def _is_health_check(self, path: str, prefix: str) -> bool:
        return path in self._health_paths or path.removeprefix(prefix) in self._health_paths

    def inner_timeout(self) -> float:
        """A middleware inside another one only shortens the request's time, to this."""
        if self.limiter is not None:
            raise ConfigError("shedding must be set on the outermost of Hedgerow's middlewares")
        return self.timeout or math.inf


def _takes(app: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(app, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a compiled callable need not have a signature
        pass
    return True


def check_app(middleware: str, protocol: str, app: Callable[..., object], *, if_other: str) -> None:
    """Refuse what would fail on every request. `if_other` ends the error for the other protocol's kind."""
    own, other = (3, 2) if protocol == "ASGI" else (2, 3)
    if _takes(app, own):
        return
    if _takes(app, other):
        raise ConfigError(f"{middleware} is for {protocol}{if_other}")
    if any(kind.__module__.startswith("aiohttp.") for kind in type(app).__mro__):
        raise ConfigError(f"{middleware} is for {protocol}; aiohttp has aiohttp_middleware")
    raise ConfigError(
        f"{middleware} needs an application that takes {protocol}'s {own} arguments, not {type(app).__name__}"
    )


def _remember_error(sender: object, **signal: object) -> None:
    if request := current_request():
        request.error = sys.exception()


def hear_framework_errors() -> None:
    """Django and Flask turn every error into a 500 before we can see it. These signals are its only trace."""
    if "django" in sys.modules:
        import django.core.signals

        django.core.signals.got_request_exception.connect(_remember_error)
    if "flask" in sys.modules:
        import flask

        flask.got_request_exception.connect(_remember_error)


def _describe(method: str, scheme: str, path: str, raw_path: str, query: str) -> dict[str, Any]:
    raw = raw_path.partition("?")[0]
    # Decoding would cut a token that has an escaped slash into pieces that look harmless.
    shown = unquote(redacted_path(raw)) if "%2f" in raw.lower() else redacted_path(path)
    attributes = {**method_attributes(method), "url.path": shown, "url.scheme": scheme}
    if query:
        attributes["url.query"] = redacted(query)
    return attributes


def problem(status: int, detail: str) -> tuple[list[tuple[str, str]], bytes]:
    """The headers and body of an RFC 9457 problem."""
    body = json.dumps({"title": http.HTTPStatus(status).phrase, "status": status, "detail": detail}).encode()
    return [("content-type", "application/problem+json"), ("content-length", str(len(body)))], body
