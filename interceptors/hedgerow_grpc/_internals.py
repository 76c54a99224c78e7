"""Every use that the clients make of grpcio's private parts. Each belongs to a repair named "grpc ..."."""

import abc
import asyncio
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from hedgerow.adapter._toolkit import repairs

State = grpc.ChannelConnectivity
AnyChannel = grpc.Channel | grpc.aio.Channel

_STATES = {state.value[0]: state for state in State}
_SHAPES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
_INTERCEPTOR_LISTS = tuple(f"_{shape}_interceptors" for shape in _SHAPES)
_PLAIN_MODULES = ("grpc._channel", "grpc.aio._channel")

# What grpcio raises, with no class of its own, for a call on a closed channel.
CLOSED_BLOCKING = "Cannot invoke RPC on closed channel!"
CLOSED_ASYNC = "Channel is closed."


def means_closed(error: Exception) -> bool:
    return isinstance(error, ValueError) and str(error).startswith("Cannot invoke RPC")


def is_understood(kind: type) -> bool:
    """Whether channels of this kind are built as we expect."""
    return repairs.works("grpc.aio channel" if issubclass(kind, grpc.aio.Channel) else "grpc channel")


def _wrappers(channel: object) -> Iterator[object]:
    while channel is not None:
        yield channel
        channel = getattr(channel, "_channel", None)


def layers(channel: AnyChannel) -> Iterator[object]:
    """The wrappers and interceptors that a call passes. Hedgerow must not be among them already."""
    for wrapper in _wrappers(channel):
        yield wrapper
        yield getattr(wrapper, "_interceptor", None)
        for name in _INTERCEPTOR_LISTS:
            yield from getattr(wrapper, name, ())


def holds_interceptors(channel: object) -> bool:
    """An asyncio channel keeps them in lists of its own, where a blocking one is wrapped."""
    return any(getattr(channel, name, None) for name in _INTERCEPTOR_LISTS)


def is_plain(channel: AnyChannel) -> bool:
    """Whether only grpcio's own code runs when a call is started on it."""
    kind = type(channel)
    return is_understood(kind) and kind.__module__ in _PLAIN_MODULES and not holds_interceptors(channel)


class Core:
    """The C channel under a channel. A channel that grpcio did not make has none, and counts as ready."""

    def __init__(self, channel: object) -> None:
        wrappers = {type(each).__module__: each for each in _wrappers(channel)}
        self._core: Any = wrappers.get("grpc._cython.cygrpc") if is_understood(type(channel)) else None
        self._aio: Any = next((each for name, each in wrappers.items() if name.startswith("grpc.aio")), None)

    def state(self, try_to_connect: bool = False) -> State:
        """A blocking channel tells its state only to subscribers, at the cost of a thread."""
        if self._aio is not None:
            return State(self._aio.get_state(try_to_connect))
        if self._core is None:
            return State.READY
        try:
            return _STATES[self._core.check_connectivity_state(try_to_connect)]
        except ValueError:
            return State.SHUTDOWN

    def address(self) -> str | None:
        """No public method gives a channel's target. Asking a closed channel for it crashes the process."""
        if self._core is None or self.state() is State.SHUTDOWN:
            return None
        target: bytes = self._core.target() if self._aio is None else self._core.target
        return target.decode().removeprefix("dns:///")

    def register(self, path: str) -> bool:
        """Register a generated stub's method now. False if the channel is closed, or its core is unknown.

        Registering one on a closed channel crashes the process, and `grpc.intercept_channel` leaves it until
        a call starts, which for an attempt may be after `close`. A method that is registered is safe.
        https://github.com/grpc/grpc/pull/43455
        """
        if self._core is None or self.state() is State.SHUTDOWN:
            return False
        if self._aio is None:
            self._core.get_registered_call_handle(path.encode())
        return True


def _captured(function: object, name: str) -> object:
    if not inspect.isfunction(function) or name not in (names := function.__code__.co_freevars):
        return None
    return (function.__closure__ or ())[names.index(name)].cell_contents


def register_behind(continuation: object, path: str) -> None:
    """`Core.register` for a blocking interceptor, which is not told its channel. Raises if that is closed."""
    thunk = getattr(_captured(continuation, "self"), "_thunk", None)
    if _captured(thunk, "_registered_method") and (channel := _captured(thunk, "self")) is not None:
        core = Core(channel)
        if not core.register(path) and core.state() is State.SHUTDOWN:
            raise ValueError(CLOSED_BLOCKING)


class InterceptorLists:
    """Generated Google clients append to these lists of grpcio's asyncio channel, so ours has them too."""

    def __init__(self) -> None:
        for name in _INTERCEPTOR_LISTS:
            setattr(self, name, [])

    def _share_interceptors(self, channel: AnyChannel) -> None:
        for name in _INTERCEPTOR_LISTS:
            theirs = getattr(channel, name, [])
            theirs.extend([each for each in getattr(self, name) if each not in theirs])


class WriteQueue(asyncio.Queue[object]):
    """Replaces the queue in which grpcio holds what is written to a call that has asyncio interceptors.

    Its own keeps the caller's object after `write` has returned, so that a caller who reuses it, as a plain
    channel allows, sends the wrong data. It also lets a write follow `done_writing`, and drops it.
    """

    ended = False

    def __init__(self, copy: Callable[[object], object]) -> None:
        super().__init__(maxsize=1)
        self._copy = copy

    @classmethod
    def behind(cls, requests: object, copy: Callable[[object], object]) -> "WriteQueue | None":
        """Install one, if `requests` is grpcio's iterator over a call's writes."""
        frame = requests.ag_frame if inspect.isasyncgen(requests) else None
        if frame is None or frame.f_code.co_name != "_proxy_writes_as_request_iterator":
            return None
        queue = frame.f_locals["self"]._write_to_iterator_queue = cls(copy)
        return queue

    async def put(self, item: object) -> None:
        if not self.ended:
            # `done_writing` queues a plain object, or one of a class of grpcio's own.
            self.ended = type(item) is object or type(item).__module__.startswith("grpc.")
            await super().put(item if self.ended else self._copy(item))


class HalfClosable:
    """grpcio's wrapper of an intercepted asyncio call reads this flag of the call before each write."""

    _half_closed: Callable[[], bool]

    @property
    def _done_writing_flag(self) -> bool:
        return self._half_closed()


def pass_for_grpcios(two_way_call: type) -> None:
    """Behind an interceptor that wraps the responses, grpcio reads that flag only of its own class."""
    getattr(sys.modules.get("grpc.aio._interceptor"), "StreamStreamCall", abc.ABC).register(two_way_call)
