"""The addresses that one client may send to, and how they are kept current."""

import dataclasses
import inspect
import itertools
import logging
import socket
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence

from hedgerow._base import clock
from hedgerow._base.errors import ConfigError
from hedgerow._base.shared import notice_fork, start_in_each_process
from hedgerow._base.validation import check_count
from hedgerow._runtime import timers, workers
from hedgerow._targets.target import MOST_REPLICAS

Resolver = Callable[[], Iterable[str]]
"""A function that gives the current addresses of the replicas."""

# The seconds between two lookups.
REFRESH = 2.0
# How long calls wait for the very first answer, and in a forked child, whose addresses may be old.
_FIRST_ANSWER, _FIRST_IN_CHILD = 5.0, 0.25
# A lookup that hangs keeps its thread. Others go on beside it, up to this many.
_MOST_LOOKUPS = 4


class Replicas:
    """The replicas of one client. An adapter that keeps a connection to each subclasses it.

    Its `addresses` are the current ones. Make it once for each client, and not for each call.

    Args:
        source: The addresses, or a function that gives the current ones. A function is asked every 2 s, on
            a thread of Hedgerow's, and its last good answer stands when it fails.
    """

    def __init__(self, source: Sequence[str] | Resolver) -> None:
        self.addresses: tuple[str, ...] = ()
        self.fixed = not callable(source)
        self._resolver: Resolver | None = None
        self._first_answer_by = 0.0
        # The one address that stands for them all, if there is one.
        self.known_as = f"{source.name}:{source.port}" if isinstance(source, Dns) else None
        if not callable(source):
            self.addresses = self._checked(source)
            self.known_as = None if self.addresses[1:] else self.addresses[0]
            return
        if inspect.iscoroutinefunction(source):
            raise ConfigError("replicas must be a list or a plain function, since it is asked on a thread")
        self._resolver = source
        start_in_each_process(self._begin)

    def normalize(self, address: object) -> str:
        """The address as attempts will get it. Raise `ConfigError` for one that cannot be used."""
        if not (isinstance(address, str) and address and address.isprintable()):
            raise ConfigError("replicas must be addresses, each a string")
        return address

    def is_ready(self, address: str) -> bool:
        """False while the connection to this replica is known to be down. It must not block."""
        return not self._first_answer_by or clock.real_now() >= self._first_answer_by

    def changed(self) -> None:
        """Called on a lookup's thread, after `addresses` has been replaced."""

    def close(self) -> None:
        """Stop asking for addresses. Dropping the object does so too."""
        self._resolver = None

    @property
    def pending(self) -> bool:
        """Whether a call that finds no replica ready is to wait: for the first answer, or a connection."""
        notice_fork()
        return self._resolver is not None and clock.real_now() < self._first_answer_by

    def _checked(self, addresses: Iterable[str]) -> tuple[str, ...]:
        if isinstance(addresses, str | bytes) or not isinstance(addresses, Iterable):
            raise ConfigError("replicas must be a list of addresses, or a function that gives one")
        given = [self.normalize(address) for address in itertools.islice(addresses, MOST_REPLICAS + 1)]
        if not 0 < len(given) <= MOST_REPLICAS:
            raise ConfigError(f"replicas must hold from 1 to {MOST_REPLICAS} addresses")
        return tuple(dict.fromkeys(given))

    def _begin(self) -> None:
        self._first_answer_by = clock.real_now() + (_FIRST_IN_CHILD if self.addresses else _FIRST_ANSWER)
        self._lock = threading.Lock()
        self._lookups = self._asked = self._heard = 0
        self._problem: str | None = None
        _tick(weakref.ref(self))

    def _look_up(self) -> None:
        with self._lock:
            if (resolver := self._resolver) is None:
                return
            if self._lookups >= _MOST_LOOKUPS:
                self._report(f"it hangs, and is not asked again until one of {_MOST_LOOKUPS} lookups ends")
                return
            self._lookups += 1
            self._asked = number = self._asked + 1
        addresses, problem = self.addresses, None
        try:
            addresses = self._checked(resolver())
        except BaseException as error:  # its message may hold a registry's URL, with a token in it
            problem = str(error) if isinstance(error, ConfigError) else f"it raised {type(error).__name__}"
        with self._lock:
            self._lookups -= 1
            if number < self._heard or self._resolver is None:
                return
            self._heard = number
            self._report(problem)
            if problem is None and set(addresses) != set(self.addresses):
                self.addresses = addresses
                self.changed()
            self._first_answer_by = 0.0

    def _report(self, problem: str | None) -> None:
        if problem not in (None, self._problem):
            logging.getLogger("hedgerow").error(
                "the lookup of replicas failed, and the last %d stand: %s", len(self.addresses), problem
            )
        self._problem = problem


def _tick(reference: "weakref.ref[Replicas]") -> None:
    if (replicas := reference()) is not None and replicas._resolver is not None:
        timers.call_later(REFRESH, lambda: _tick(reference))
        workers.submit(replicas._look_up)


@dataclasses.dataclass(frozen=True)
class Dns:
    """What `dns` gives: a resolver that knows its service's name."""

    name: str
    port: int

    def __call__(self) -> list[str]:
        found = socket.getaddrinfo(self.name, self.port, type=socket.SOCK_STREAM)
        hosts = sorted({str(entry[4][0]) for entry in found})
        return [f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}" for host in hosts]


def dns(name: str, port: int) -> Dns:
    """For `replicas=`: every address that a name resolves to, such as a headless Kubernetes service's.

    Args:
        name: The host name, with no scheme or port.
        port: The port of each replica.
    """
    if not isinstance(name, str) or not name or not set(name).isdisjoint(":/ "):
        raise ConfigError(f"dns: name must be a host name, with no scheme or port, not {name!r}")
    check_count("dns: port", port, least=1)
    if port > 65535:
        raise ConfigError(f"dns: port must be at most 65535, not {port}")
    return Dns(name, port)
