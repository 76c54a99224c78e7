"""What the HTTP client adapters share: origins, replicas and each request's route."""

import functools
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

from hedgerow._base.errors import ConfigError
from hedgerow._calling.client import KEPT_ROUTES, Client, ClientOptions
from hedgerow._calling.route import Route, resolve_safety
from hedgerow._policy.patterns import Match, Policies
from hedgerow._policy.settings import Policy
from hedgerow._runtime.scope import current_scope
from hedgerow_http._methods import DECLARED_SAFETY, method_attributes, span_name

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @staticmethod
    @functools.lru_cache(KEPT_ROUTES)
    def of(scheme: str, host: str | None, port: int | None) -> "Origin":
        return Origin(scheme, host or "", port or _DEFAULT_PORTS.get(scheme, 0))

    @property
    def netloc(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS.get(self.scheme) else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc}"


def _replica(text: object, position: int) -> Origin:
    # The value is not echoed: it may hold a password.
    problem = (
        f"replicas[{position}] must be an origin such as 'https://a.internal:8443', with no path or user"
    )
    try:
        parts = urllib.parse.urlsplit(str(text))
        origin = Origin.of(parts.scheme, parts.hostname, parts.port)
    except ValueError:
        raise ConfigError(problem) from None
    extra = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
    if extra or parts.scheme not in _DEFAULT_PORTS or not origin.host:
        raise ConfigError(problem)
    return origin


class Destination(NamedTuple):
    name: str
    route: Route
    origins: Sequence[Origin]
    attributes: Sequence[dict[str, Any]]  # of a span, for each origin
    safety_fix: str | None


class HttpClient(Client):
    def __init__(
        self,
        policies: Policies,
        replicas: Sequence[str] | None,
        base: Origin | None,
        *,
        blocking: bool,
        **options: Unpack[ClientOptions],
    ) -> None:
        super().__init__(policies, blocking=blocking, **options)
        if replicas is not None and (not isinstance(replicas, list | tuple) or not replicas):
            raise ConfigError("replicas must be a list of one or more origins")
        self._replicas = [_replica(text, position) for position, text in enumerate(replicas or ())]
        # The origins whose requests are spread.
        self._spread = [base] if base and self._replicas else self._replicas
        if len({origin.scheme for origin in (*self._spread, *self._replicas)}) > 1:
            raise ConfigError("replicas must all have the same scheme, and that of the client's base_url")
        self._cached = functools.lru_cache(KEPT_ROUTES)(self._for_pattern)

    def policy(self, method: str, path: Callable[[], str]) -> Policy:
        table = self.table
        match = table.for_http(method, path().partition("?")[0]) if table.http_patterns else table.default
        changes = current_scope.get().changes
        return (self.overridden(match, changes, method) if changes else match).policy

    def destination(self, method: str, origin: Origin, path: str) -> Destination:
        match = self.table.for_http(method, path) if self.table.http_patterns else self.table.default
        if changes := current_scope.get().changes:
            return self._build(method, origin, self.overridden(match, changes, method))
        return self._cached(method, origin, match.pattern)

    def _for_pattern(self, method: str, origin: Origin, pattern: str) -> Destination:
        return self._build(method, origin, self.table.matches.get(pattern, self.table.default))

    def _build(self, method: str, origin: Origin, match: Match) -> Destination:
        spread = origin in self._spread
        origins = self._replicas if spread else [origin]
        target = self.target or str(self._spread[0] if spread else origin)
        policy = match.policy
        safety = resolve_safety(match, DECLARED_SAFETY.get(method, "write"))
        route = Route(policy, safety, target=target, name=match.pattern, replicas=list(map(str, origins)))
        fix = None
        if safety == "write" and policy.safety not in (None, "write"):
            fix = f"The pattern '*' never makes a write safe: name it, as in '{method} /orders/*'."
        attributes = [
            method_attributes(method)
            | {"server.address": each.host, "server.port": each.port, "url.full": str(each)}
            for each in origins
        ]
        return Destination(span_name(method), route, origins, attributes, fix)
