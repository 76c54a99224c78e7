"""`intercept_client`: finds the adapter for a client without importing any library that is not in use."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow import ConfigError
from hedgerow.adapter import Policies, repairs
from hedgerow_http._client.client import HttpClient, Settings

AnyClient = TypeVar("AnyClient")

# `hedgerow.explain` looks for it.
_DESCRIBE = "_hedgerow_describe"


def intercept_client(
    client: AnyClient,
    policy: Policies = None,
    *,
    replicas: Sequence[str] | Callable[[], Iterable[str]] | None = None,
    target: str | None = None,
    call_spans: bool = True,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> AnyClient:
    """Apply a policy to every request of an HTTP client, which is changed in place and returned.

    Args:
        client: A `Client` or `AsyncClient` of httpx or httpx2, a `requests.Session` or an
            `aiohttp.ClientSession`. It keeps all its settings.
        policy: One `Policy`, or a mapping from a pattern such as "GET /items/*" to a `Policy`.
        replicas: Where requests to the client's `base_url` go. A list holds origins, each with its own name;
            without a `base_url`, each stands for them all. A function, such as `hedgerow.dns(name, port)`,
            gives the current "host:port" addresses, and TLS and `Host` keep the service's name.
        target: The dependency's name, in place of each request's origin. For a client with no `base_url`,
            it is also the origin that a `replicas` function stands for.
        call_spans: False leaves out the span around each call's attempts.
        tracer_provider: In place of the global one.
        meter_provider: In place of the global one.

    Raises:
        ConfigError: A setting cannot be used, or the client or its library's version is not supported.
    """
    if undo := getattr(client, "__dict__", {}).get("_hedgerow_undo"):  # of `hedgerow.instrument`
        undo(client)
    if _DESCRIBE in getattr(client, "__dict__", ()):
        raise ConfigError("this client is already intercepted; a second layer would multiply its retries")
    settings = Settings(policy, replicas, target, call_spans, tracer_provider, meter_provider)
    vars(client)[_DESCRIBE] = _intercept(client, settings).describe
    return client


def _is(client: object, library: str, *classes: str) -> bool:
    return any(isinstance(client, getattr(sys.modules.get(library), name, ())) for name in classes)


def _intercept(client: Any, settings: Settings) -> HttpClient:
    if _is(client, "requests", "Session"):
        from hedgerow_http._requests import session

        return session.intercept(client, settings)
    for library in ("httpx", "httpx2"):
        if _is(client, library, "Client", "AsyncClient"):
            repairs.require(library, client)
            from hedgerow_http._httpx import transport

            return transport.intercept(sys.modules[library], client, settings)
    if _is(client, "aiohttp", "ClientSession"):
        repairs.require("aiohttp", client)
        from hedgerow_http._aiohttp import middleware

        return middleware.intercept(client, settings)
    raise ConfigError(
        "client must be an httpx or httpx2 client, a requests.Session or an aiohttp.ClientSession, "
        f"not {type(client).__name__}"
    )
