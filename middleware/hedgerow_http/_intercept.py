"""`intercept_client`: finds the adapter for a client without importing any library that is not in use."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack

from hedgerow import ConfigError
from hedgerow.adapter import Policies
from hedgerow.adapter._toolkit import ClientOptions, check_keywords, repairs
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
    **options: Unpack[ClientOptions],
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
        options: The keywords that every client takes, such as `tracer_provider`.

    Raises:
        ConfigError: A setting cannot be used, or the client or its library's version is not supported.
    """
    check_keywords("intercept_client", options, ClientOptions)
    if undo := getattr(client, "__dict__", {}).get("_hedgerow_undo"):  # of `hedgerow.instrument`
        undo(client)
    if _DESCRIBE in getattr(client, "__dict__", ()):
        raise ConfigError("this client is already intercepted; a second layer would multiply its retries")
    settings = Settings(policy, replicas, target, options)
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
