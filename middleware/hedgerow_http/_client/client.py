"""One intercepted client: which dependency each of its requests is for."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hedgerow import ConfigError, Policy
from hedgerow.adapter import Client, Description, Operation, Policies, Replicas, Resolver
from hedgerow.adapter._toolkit import DEFAULT_TIMEOUT, ClientOptions, Dns
from hedgerow_http._client import origins
from hedgerow_http._client.origins import DEFAULT_PORTS, KEPT_ORIGINS, Endpoint, Origin
from hedgerow_http._methods import DECLARED_SAFETY, span_name

_REQUEST_LINE = re.compile(r"([A-Z]+) +((?:https?://[^/\s]|/)\S*)")


class Settings(NamedTuple):
    """The arguments of `intercept_client`."""

    policy: Policies
    replicas: Sequence[str] | Resolver | None
    target: str | None
    options: ClientOptions


class HttpClient:
    """`has_limits` says that the library has default timeouts of its own, so Hedgerow's is not needed."""

    def __init__(
        self,
        settings: Settings,
        *,
        blocking: bool,
        has_limits: bool,
        base_url: str | None = None,
        is_closed: Callable[[], bool] = bool,
    ) -> None:
        self.core = Client(settings.policy, blocking=blocking, target=settings.target, **settings.options)
        self._has_limits = has_limits
        base = Endpoint.of("GET", base_url).origin if base_url else None
        source = settings.replicas
        replicas: Replicas | None = None
        # The origins whose requests are spread over the replicas.
        spread: list[Origin] = []
        if callable(source):
            spread = [base] if base else _service_origins(source, settings.target)
            replicas = origins.ResolvedReplicas(source, is_closed)
        elif source is not None:
            replicas = origins.ListedReplicas(source)
            listed = [Endpoint.of("GET", address).origin for address in replicas.addresses]
            spread = [base] if base else listed
            if len({origin.scheme for origin in (*spread, *listed)}) > 1:
                raise ConfigError("replicas must all have the same scheme, and that of the client's base_url")
        # Whether TLS and `Host` use the name in the request's URL, whichever replica it goes to.
        self.keeps_name = callable(source)
        self._base_url = base_url or (str(spread[0]) if spread else None)
        self.operation = functools.lru_cache(KEPT_ORIGINS)(functools.partial(_operation, spread, replicas))

    def policy_for(self, endpoint: Endpoint) -> Policy:
        return self.core.policy_for(self.operation(endpoint.method, endpoint.origin), endpoint.path)

    def describe(self, text: str) -> tuple[Client, Description]:
        """For `hedgerow.explain`."""
        if not (isinstance(text, str) and (line := _REQUEST_LINE.fullmatch(text.strip()))):
            raise ConfigError("an HTTP call is named as 'GET /items/7' or 'GET https://catalog/items/7'")
        method, url = line.groups()
        if url.startswith("/"):
            if self._base_url is None:
                raise ConfigError("this client has no base_url, so give the call's whole URL")
            url = self._base_url.rstrip("/") + url
        try:
            endpoint = Endpoint.of(method, url)
        except ValueError:
            raise ConfigError("the call's URL has a host or port that cannot be used") from None
        default = None if self._has_limits else DEFAULT_TIMEOUT
        return self.core, Description(self.operation(method, endpoint.origin), endpoint.path, None, default)


def _service_origins(resolver: Resolver, target: str | None) -> list[Origin]:
    if (origin := Origin.parse(target or "")) and origin.scheme:
        return [origin]
    if not isinstance(resolver, Dns):
        raise ConfigError(
            "replicas is a function, so the service needs a name: give the client a base_url, "
            "or give its origin as target, like target='https://catalog.internal'"
        )
    name = resolver.name.lower()
    return [Origin.of(scheme, name, port) for port in (resolver.port, None) for scheme in DEFAULT_PORTS]


def _operation(spread: Sequence[Origin], replicas: Replicas | None, method: str, origin: Origin) -> Operation:
    if origin in spread:
        origin = next(each for each in spread if each.scheme == origin.scheme)
    else:
        replicas = None
    declared = DECLARED_SAFETY.get(method, "write")
    return Operation(method, str(origin), "http", declared, replicas, label=span_name(method))
