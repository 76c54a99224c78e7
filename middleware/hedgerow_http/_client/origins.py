"""Origins, and the replicas that stand for one."""

import functools
import inspect
import urllib.parse
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hedgerow import ConfigError
from hedgerow.adapter import Replicas, Resolver

DEFAULT_PORTS = {"http": 80, "https": 443}
KEPT_ORIGINS = 1024


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @staticmethod
    @functools.lru_cache(KEPT_ORIGINS)
    def of(scheme: str, host: str | None, port: int | None) -> "Origin":
        return Origin(scheme, host or "", port or DEFAULT_PORTS.get(scheme, 0))

    @staticmethod
    @functools.lru_cache(KEPT_ORIGINS)
    def parse(text: str) -> "Origin | None":
        """None unless `text` is "scheme://host[:port]", or "host:port", which has the scheme ""."""
        try:
            parts = urllib.parse.urlsplit(text if "://" in text else f"//{text}")
            origin = Origin.of(parts.scheme, parts.hostname, parts.port)
        except ValueError:
            return None
        extra = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        known = origin.scheme in ("", *DEFAULT_PORTS)
        return origin if known and origin.host and origin.port and not extra else None

    @property
    def netloc(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == DEFAULT_PORTS.get(self.scheme) else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc}"


class Endpoint(NamedTuple):
    """What a request asks for. `path` is as it is sent, with no query."""

    method: str
    origin: Origin
    path: str

    @staticmethod
    def of(method: str, url: str) -> "Endpoint":
        parts = urllib.parse.urlsplit(url)
        cached = Origin.parse(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
        origin = cached or Origin.of(parts.scheme, parts.hostname, parts.port)
        return Endpoint(method, origin, parts.path or "/")

    def decoded(self) -> "Endpoint":
        return self._replace(path=urllib.parse.unquote(self.path))


# The errors below leave the bad address out, since it may hold a password.


class ListedReplicas(Replicas):
    """Whole origins, each with a name of its own."""

    def normalize(self, address: object) -> str:
        origin = Origin.parse(str(address))
        if origin is None or not origin.scheme:
            raise ConfigError("replicas must be origins like 'https://a.internal:8443', with no path or user")
        return str(origin)


class ResolvedReplicas(Replicas):
    """The changing addresses of one name, which are looked up until the client is closed."""

    def __init__(self, resolver: Resolver, is_closed: Callable[[], bool]) -> None:
        def look_up() -> Iterable[str]:
            if is_closed():
                self.close()
                return ()
            return resolver()

        is_async = bool(inspect.iscoroutinefunction(resolver))  # passed on as it is, for `Replicas` to reject
        super().__init__(resolver if is_async else look_up)

    def normalize(self, address: object) -> str:
        origin = Origin.parse(str(address))
        if origin is None:
            raise ConfigError("replicas must give addresses like '10.0.0.7:8443', with no path or user")
        return origin._replace(scheme="").netloc
