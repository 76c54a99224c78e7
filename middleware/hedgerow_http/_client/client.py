"""What the HTTP client adapters share: origins, replicas and each request's route."""

import functools
import urllib.parse
from collections.abc import Sequence
from typing import NamedTuple

from hedgerow import ConfigError
from hedgerow.adapter import Client, Operation, Replicas
from hedgerow_http._methods import DECLARED_SAFETY, span_name

_DEFAULT_PORTS = {"http": 80, "https": 443}
_KEPT_ORIGINS = 1024


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @staticmethod
    @functools.lru_cache(_KEPT_ORIGINS)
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


class HttpClient:
    def __init__(self, client: Client, replicas: Sequence[str] | None, base: Origin | None) -> None:
        if replicas is not None and (not isinstance(replicas, list | tuple) or not replicas):
            raise ConfigError("replicas must be a list of one or more origins")
        self.client = client
        origins = [_replica(text, position) for position, text in enumerate(replicas or ())]
        self.origins = {str(origin): origin for origin in origins}
        # The origins whose requests are spread.
        spread = [base] if base and origins else origins
        if len({origin.scheme for origin in (*spread, *origins)}) > 1:
            raise ConfigError("replicas must all have the same scheme, and that of the client's base_url")
        operation = functools.partial(_operation, spread, Replicas(list(self.origins)) if origins else None)
        self.operation = functools.lru_cache(_KEPT_ORIGINS)(operation)


def _operation(spread: Sequence[Origin], replicas: Replicas | None, method: str, origin: Origin) -> Operation:
    target, declared = spread[0] if origin in spread else origin, DECLARED_SAFETY.get(method, "write")
    return Operation(
        method, str(target), "http", declared, replicas if origin in spread else None, label=span_name(method)
    )
