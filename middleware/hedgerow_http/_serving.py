"""What the ASGI, WSGI and aiohttp servers share."""

import http
import inspect
import json
import sys
from collections.abc import Callable, Collection

from opentelemetry.util.types import AttributeValue

from hedgerow import ConfigError
from hedgerow.adapter import Server, current_request
from hedgerow_http._methods import method_attributes, redacted, redacted_path

HEALTH_PATHS = ("/health", "/healthz", "/healthcheck", "/live", "/livez", "/ready", "/readyz", "/ping")

# For a request that was stopped because its client left. The number is nginx's.
CLIENT_LEFT = 499


class HealthPaths:
    """The paths that are never shed."""

    def __init__(self, paths: Collection[str]) -> None:
        if isinstance(paths, str) or not all(str(path).startswith("/") for path in paths):
            raise ConfigError(f"health_paths must be a list of paths such as '/health', not {paths!r}")
        self._paths = frozenset(path.rstrip("/") for path in paths)

    def match(self, path: str, prefix: str = "") -> bool:
        path = path.rstrip("/")
        return path in self._paths or path.removeprefix(prefix) in self._paths


def inner_timeout(server: Server) -> float:
    """All that a middleware inside another one does is to shorten the time."""
    if server.limiter is not None:
        raise ConfigError("shedding must be set on the outermost of Hedgerow's middlewares")
    return server.timeout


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


def describe(method: str, scheme: str, path: str, query: str) -> dict[str, AttributeValue]:
    attributes = {**method_attributes(method), "url.path": redacted_path(path), "url.scheme": scheme}
    if query:
        attributes["url.query"] = redacted(query)
    return attributes  # type: ignore[return-value]


def problem(status: int, detail: str) -> tuple[list[tuple[str, str]], bytes]:
    """The headers and body of an RFC 9457 problem."""
    body = json.dumps({"title": http.HTTPStatus(status).phrase, "status": status, "detail": detail}).encode()
    return [("content-type", "application/problem+json"), ("content-length", str(len(body)))], body
