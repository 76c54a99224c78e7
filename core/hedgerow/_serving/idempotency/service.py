"""The settings and the store that one middleware or interceptor shares between its requests."""

import dataclasses
import re
from collections.abc import Awaitable, Callable
from typing import Generic, TypedDict, TypeVar

from hedgerow._base.clock import LONGEST
from hedgerow._base.errors import ConfigError, needs_extra
from hedgerow._base.validation import check_count, check_flag, check_number
from hedgerow._policy.patterns import is_async
from hedgerow._serving.idempotency.answers import Problem
from hedgerow._serving.idempotency.identity import Identity
from hedgerow._serving.idempotency.store import Store
from hedgerow._serving.idempotency.worker import StoreWorker
from hedgerow._telemetry.providers import Protocol

Source = TypeVar("Source")

_LONGEST_TTL = 100 * LONGEST
_SERVICE = re.compile(r"[A-Za-z0-9_./:-]{1,100}")


def open_store(url: object, service: str | None = None, accept_loss: bool = False) -> Store:
    if service is not None and not (isinstance(service, str) and _SERVICE.fullmatch(service)):
        raise ConfigError(f"service must be 1 to 100 ASCII letters, digits or any of _./:-, not {service!r}")
    check_flag("accept_loss", accept_loss)
    if isinstance(url, str) and url.startswith("sqlite:///"):
        from hedgerow._serving.idempotency.sqlite import SqliteStore

        return SqliteStore(url.removeprefix("sqlite:///"), service or "")
    if isinstance(url, str) and url.startswith(("redis://", "rediss://", "unix://")):
        with needs_extra("redis"):
            from hedgerow._serving.idempotency.redis import RedisStore
        return RedisStore(url, service or "", accept_loss)
    # The value is not shown, since it may hold a password.
    raise ConfigError("store must be a URL that starts with sqlite:///, redis://, rediss:// or unix://")


class IdempotencyOptions(TypedDict, total=False):
    """The keywords that every idempotency middleware and interceptor takes.

    Args:
        service: A name that keeps this service's records apart from others in the store. Redis needs one.
        accept_loss: Allow a Redis that can forget keys, which then run again.
        ttl: Seconds that a record is kept after its request ends.
        lease: Seconds of silence after which a worker counts as dead.
        max_body: The largest keyed request, in bytes.
        max_answer: The largest answer that is stored, in bytes.
    """

    service: str | None
    accept_loss: bool
    ttl: float
    lease: float
    max_body: int
    max_answer: int


@dataclasses.dataclass(eq=False, repr=False)  # the URL of a store may hold a password
class KeyedService(Generic[Source]):
    """What the keyed requests of one server share, on any thread. A `blocking` one has no event loop."""

    protocol: Protocol
    store: str
    caller: Callable[[Source], Identity | Awaitable[Identity | None] | None]
    service: str | None = None
    accept_loss: bool = False
    ttl: float = 86400
    lease: float = 10.0
    max_body: int = 10 * 2**20
    max_answer: int = 10 * 2**20
    blocking: bool = False

    def __post_init__(self) -> None:
        if not callable(self.caller):
            raise ConfigError("caller must be a function that gives the identity of a request's caller")
        if self.blocking and is_async(self.caller):
            raise ConfigError("caller is async, but this server is not; give a plain function")
        check_number("ttl", self.ttl, above=True, most=_LONGEST_TTL)
        check_number("lease", self.lease, above=True, most=LONGEST)
        check_count("max_body", self.max_body, least=0)
        check_count("max_answer", self.max_answer, least=0)
        too_large = f"A request with an idempotency key may have at most {self.max_body} bytes."
        self.body_too_large = Problem(413, "RESOURCE_EXHAUSTED", too_large)
        self.worker = StoreWorker(open_store(self.store, self.service, self.accept_loss))
