"""The channel of each replica: which are ready, and when one is opened and closed."""

import abc
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, TypeAlias, TypeVar

import grpc

from hedgerow import ConfigError
from hedgerow.adapter import Attempt, Replicas, Resolver
from hedgerow.adapter._toolkit import Dns, call_later, in_thread
from hedgerow_grpc._internals import AnyChannel, Core, State, is_plain, is_understood, layers

Channel = TypeVar("Channel", bound=AnyChannel)
# One channel, one for each replica, or a function that opens one to an address.
Channels: TypeAlias = Channel | Sequence[Channel] | Callable[[str], Channel]

TWICE = "this channel is already intercepted by Hedgerow; a second layer would multiply its retries"

_BEST_FIRST = (State.READY, State.CONNECTING, State.IDLE, State.TRANSIENT_FAILURE, State.SHUTDOWN)
# The seconds after which a channel that could not be opened is tried again.
_OPEN_AGAIN = 2.0


class Ours:
    """Marks the channels and interceptors of this package."""


class NoChannel(Exception):
    """An attempt has nothing to be sent on."""


def undo_instrument(channel: AnyChannel) -> None:
    """A policy that is given by hand replaces that of `hedgerow.instrument`."""
    for layer in layers(channel):
        if undo := getattr(layer, "__dict__", {}).get("_hedgerow_undo"):
            undo(layer)


class Subchannel(Generic[Channel]):
    """One replica's channel."""

    def __init__(self, channel: Channel) -> None:
        if any(isinstance(layer, Ours) for layer in layers(channel)):
            raise ConfigError(TWICE)
        undo_instrument(channel)
        self.channel = channel
        self.core = Core(channel)
        self.attempts = 0  # that use it, counted only where replicas change
        if self.core.state() is State.SHUTDOWN:
            raise ConfigError("channel is closed")


class ChannelPool(Replicas, abc.ABC, Generic[Channel]):
    """Holds the channels that it was given, or opens one for each address of `replicas`."""

    kind: ClassVar[type[AnyChannel]]

    def __init__(self, channel: Channels[Channel], replicas: Sequence[str] | Resolver | None) -> None:
        is_understood(self.kind)
        self.lock = threading.RLock()
        self.current: dict[str, Subchannel[Channel]] = {}  # replaced, never changed
        self.closed = False
        self.has_inner_layers = False
        self._removed: set[Subchannel[Channel]] = set()  # and still in use
        self._leases: dict[Attempt, Subchannel[Channel]] = {}
        self._updating = threading.Lock()
        self._updated_to: tuple[str, ...] = ()
        self._open_problem: str | None = None
        self._open: Callable[[str], Channel] | None = None
        if callable(channel) and not isinstance(channel, self.kind):
            if replicas is None:
                raise ConfigError("channel is a function, so give replicas= with the addresses to open")
            if callable(replicas):
                self._open = channel
                self.name = f"{replicas.name}:{replicas.port}" if isinstance(replicas, Dns) else ""
                super().__init__(replicas)
                return
            super().__init__(replicas)
            self.current = {address: self._subchannel(channel(address)) for address in self.addresses}
        elif replicas is not None:
            raise ConfigError("with replicas=, channel must be a function from an address to a channel")
        else:
            given = channel if isinstance(channel, list | tuple) and channel else [channel]
            for position, each in enumerate(map(self._subchannel, given)):
                address = each.core.address() or ""  # two channels may have one address, or none
                unique = address and address not in self.current
                self.current[address if unique else f"{address}#{position}"] = each
            super().__init__(list(self.current))
        self.name = ",".join(sorted({address_of(each) for each in self.addresses} - {""}))
        self._updated_to = self.addresses

    def _subchannel(self, channel: object) -> Subchannel[Channel]:
        if not isinstance(channel, self.kind):
            wanted = "grpc.Channel" if self.kind is grpc.Channel else "grpc.aio.Channel"
            raise ConfigError(
                f"channel must be a {wanted}, a list with one for each replica, or a function that "
                f"gives one, not {channel!r}"
            )
        self.has_inner_layers |= not is_plain(channel)
        return Subchannel(channel)  # type: ignore[arg-type]

    @abc.abstractmethod
    def dispose(self, channel: Channel) -> None:
        """Close a channel that no attempt uses, without blocking."""

    def opened(self, channel: Channel) -> None:
        """A replica has been added. The lock is held."""

    # For the engine

    def is_ready(self, address: str) -> bool:
        if (subchannel := self.current.get(address)) is None:
            return False
        state = subchannel.core.state(True)
        # Once all are closed there is nothing to wait for, and an attempt gets grpcio's error.
        return state is State.READY or (state is State.SHUTDOWN and self.state() is State.SHUTDOWN)

    @property
    def pending(self) -> bool:
        """As under grpcio's round robin, a call waits while none is ready but one may be about to be."""
        if super().pending or self._updated_to is not self.addresses:
            return not self.closed
        return len(self.current) > 1 and self.state() in (State.IDLE, State.CONNECTING)

    def state(self, try_to_connect: bool = False) -> State:
        """That of the best replica."""
        if not self.current and not self.closed:
            # `current` is read again, since another thread may have just opened the first channels.
            return State.CONNECTING if self.pending or self.current else State.TRANSIENT_FAILURE
        best = State.SHUTDOWN
        for subchannel in self.current.values():
            if (state := subchannel.core.state(try_to_connect)) is State.READY:
                return state
            best = min(best, state, key=_BEST_FIRST.index)
        return best

    # For attempts

    def may_block(self) -> bool:
        return self.has_inner_layers

    def lease(self, attempt: Attempt) -> Subchannel[Channel]:
        """The channel to send on, which stays open until `release`."""
        if self._open is None:
            return self.current.get(attempt.replica) or next(iter(self.current.values()))
        if self._updated_to is not self.addresses and attempt.replica not in self.current:
            self.update()
        with self.lock:
            if not self.current:
                raise NoChannel("no replica's channel could be opened; the log says why")
            # Its replica may have been removed since the engine chose it.
            subchannel = self._leases[attempt] = self.current.get(attempt.replica) or min(
                self.current.values(), key=lambda each: _BEST_FIRST.index(each.core.state())
            )
            subchannel.attempts += 1
            return subchannel

    def release(self, attempt: Attempt) -> None:
        if attempt in self._leases:
            with self.lock:
                if (subchannel := self._leases.pop(attempt, None)) is not None:
                    subchannel.attempts -= 1
                    self._dispose_if_unused(subchannel)

    # Changes

    def changed(self) -> None:
        self.update()

    def update(self) -> None:
        """Open a channel for each new address, and let go of the others."""
        with self._updating:
            wanted = self.addresses
            added = self._open_all([each for each in wanted if each not in self.current and not self.closed])
            with self.lock:
                known = {**self.current, **added}
                kept = {address: known[address] for address in wanted if address in known}
                if kept and not self.closed:  # else the last good channels stand
                    self.current = kept
                self._updated_to = wanted
                for address, subchannel in known.items():
                    if address not in self.current:
                        self._removed.add(subchannel)
                        self._dispose_if_unused(subchannel)
                    elif address in added:
                        self.opened(subchannel.channel)

    def _open_all(self, addresses: list[str]) -> dict[str, Subchannel[Channel]]:
        assert self._open is not None
        opened, problem = {}, None
        for address in addresses:
            try:
                opened[address] = self._subchannel(self._open(address))
            except Exception as error:
                reason = error if isinstance(error, ConfigError) else f"it raised {type(error).__name__}"
                problem = f"{address}: {reason}"
        if problem not in (None, self._open_problem):
            logging.getLogger("hedgerow").error("a replica's channel could not be opened, %s", problem)
        self._open_problem = problem
        if problem is not None:
            changed = weakref.WeakMethod(self.changed)
            call_later(_OPEN_AGAIN, lambda: in_thread(changed() or tuple))
        return opened

    def _dispose_if_unused(self, subchannel: Subchannel[Channel]) -> None:
        if subchannel in self._removed and not subchannel.attempts:
            self._removed.remove(subchannel)
            self.dispose(subchannel.channel)

    def shut_down(self) -> list[Channel]:
        """Open no more, and give the channels for the caller to close."""
        self.close()
        with self.lock:
            self.closed = True
            removed, self._removed = self._removed, set()
            return [each.channel for each in (*self.current.values(), *removed)]


def address_of(replica: str) -> str:
    """Without the number that tells apart two channels to one address."""
    address, mark, position = replica.rpartition("#")
    return address if mark and position.isdigit() else replica
