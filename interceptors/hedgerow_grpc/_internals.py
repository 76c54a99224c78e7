"""Every use that the clients make of grpcio's private parts, each with its reason.

`probe` checks them when a channel is intercepted, so that a grpcio that has changed fails no call.
"""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Literal

import grpc
from grpc._cython import cygrpc

from hedgerow import ConfigError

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
    return type(channel).__module__ in _PLAIN_MODULES and not holds_interceptors(channel)


class Core:
    """The C channel under a channel. One that grpcio did not make has none, and is always ready."""

    def __init__(self, channel: object) -> None:
        *_, bottom = _wrappers(channel)
        self._core: Any = bottom if isinstance(bottom, (cygrpc.Channel, cygrpc.AioChannel)) else None

    def state(self, try_to_connect: bool = False) -> State:
        """A blocking channel tells its state only to subscribers, at the cost of a thread."""
        if self._core is None:
            return State.READY
        try:
            return _STATES[self._core.check_connectivity_state(try_to_connect)]
        except ValueError:
            return State.SHUTDOWN

    def address(self) -> str | None:
        """No channel tells its target. Asking a closed one crashes the process."""
        if self._core is None or self.state() is State.SHUTDOWN:
            return None
        target: bytes = self._core.target() if isinstance(self._core, cygrpc.Channel) else self._core.target
        return target.decode().removeprefix("dns:///")

    def register(self, path: str) -> bool:
        """Register a generated stub's method now. False if the channel is closed.

        Registering one on a closed channel crashes the process, and `grpc.intercept_channel` leaves it until
        a call starts, which for an attempt may be after `close`. A method that is registered is safe.
        """
        if self.state() is State.SHUTDOWN:
            return False
        if isinstance(self._core, cygrpc.Channel):
            self._core.get_registered_call_handle(path.encode())
        return True


def _captured(function: object, name: str) -> object:
    if not inspect.isfunction(function) or name not in (names := function.__code__.co_freevars):
        return None
    return (function.__closure__ or ())[names.index(name)].cell_contents


def channel_to_register_on(continuation: object) -> object:
    """For `Core.register`: a blocking interceptor is not told its channel. None if there is no need."""
    thunk = getattr(_captured(continuation, "self"), "_thunk", None)
    return _captured(thunk, "self") if _captured(thunk, "_registered_method") else None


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
        if frame is None or frame.f_code is not _writes_as_iterator():
            return None
        queue = frame.f_locals["self"]._write_to_iterator_queue = cls(copy)
        return queue

    async def put(self, item: object) -> None:
        if not self.ended:
            self.ended = type(item) is _end_of_writes()
            await super().put(item if self.ended else self._copy(item))


class HalfClosable:
    """grpcio's wrapper of an intercepted asyncio call reads this flag of the call before each write."""

    def _half_closed(self) -> bool:
        raise NotImplementedError

    @property
    def _done_writing_flag(self) -> bool:
        return self._half_closed()


def _writes_as_iterator() -> CodeType:
    mixin = vars(grpc.aio)["_interceptor"]._InterceptedStreamRequestMixin
    code: CodeType = mixin._proxy_writes_as_request_iterator.__code__
    return code


@functools.cache
def _end_of_writes() -> type:
    """The type of what `done_writing` queues. In grpcio 1.84 that is a plain object."""
    module = vars(grpc.aio)["_interceptor"]
    kind: type | None = getattr(module, "_FinishIteratorSentinel", None)
    return kind or type(module._InterceptedStreamRequestMixin._FINISH_ITERATOR_SENTINEL)


class _Probe(grpc.UnaryUnaryClientInterceptor):
    def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return channel_to_register_on(continuation)


def _reaches_the_channel() -> bool:
    inner: Any = object()
    channel: Any = grpc.intercept_channel(inner, _Probe())
    return inner in _wrappers(channel.unary_unary("/", _registered_method=True).future(b""))


Part = Literal["channel", "interceptor", "asyncio interceptor"]

_CHECKS: dict[Part, Callable[[], object]] = {
    "channel": lambda: (
        cygrpc.Channel.get_registered_call_handle
        and all(kind.check_connectivity_state and kind.target for kind in (cygrpc.Channel, cygrpc.AioChannel))
    ),
    "interceptor": _reaches_the_channel,
    "asyncio interceptor": lambda: (
        "_write_to_iterator_queue" in _writes_as_iterator().co_names and _end_of_writes()
    ),
}


@functools.cache
def probe(*parts: Part) -> None:
    """Makes no real channel, since that would start grpcio's threads before a server forks."""
    for part in parts:
        try:
            found = _CHECKS[part]()
        except (AttributeError, KeyError, TypeError):
            found = False
        if not found:
            raise ConfigError(f"grpcio {grpc.__version__} is not supported: its {part} is built differently")
