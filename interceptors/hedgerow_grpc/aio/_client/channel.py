"""`intercept_channel` for asyncio channels."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import grpc

from hedgerow import ConfigError
from hedgerow.adapter import Client, Policies, Resolver
from hedgerow.adapter._toolkit import ClientOptions, check_keywords
from hedgerow_grpc._client.base_channel import BaseChannel
from hedgerow_grpc._client.methods import REPLAY_LIMIT, Endpoint
from hedgerow_grpc._client.replicas import ChannelPool, Channels
from hedgerow_grpc._internals import CLOSED_ASYNC, InterceptorLists, State
from hedgerow_grpc.aio._client import rpc
from hedgerow_grpc.aio._client.progress import StreamCallState, UnaryCallState
from hedgerow_grpc.aio._client.senders import AsyncRpc, AsyncStreamSender, UnarySender

_STREAMS = {(False, True): rpc.UnaryStream, (True, False): rpc.StreamUnary, (True, True): rpc.StreamStream}
# How often the states of several replicas are polled. grpcio's own watch cannot be withdrawn, so
# watching them all would leave one behind on each steady replica whenever another changes.
_LOOK_AGAIN = 0.02


def start(endpoint: Endpoint, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AsyncRpc:
    """The arguments are those of `GrpcSender`."""
    uploads, downloads = endpoint.operation.request_streaming, endpoint.operation.response_streaming
    if not (uploads or downloads):
        return rpc.UnaryUnary(UnaryCallState(UnarySender(endpoint, *args, **kwargs).call()))
    return _STREAMS[uploads, downloads](StreamCallState(AsyncStreamSender(endpoint, *args, **kwargs).call()))


class _Pool(ChannelPool[grpc.aio.Channel]):
    """An asyncio channel belongs to the loop on which it is made, so changes are made there."""

    kind = grpc.aio.Channel
    closing = False  # it takes no new call, though those that run may still retry

    def __init__(
        self, channel: Channels[grpc.aio.Channel], replicas: Sequence[str] | Resolver | None
    ) -> None:
        self.disposing: set[asyncio.Task[None]] = set()
        if callable(replicas):
            try:
                self._loop = asyncio.get_running_loop()
            except RuntimeError:
                raise ConfigError("with replicas that change, intercept in the running event loop") from None
        super().__init__(channel, replicas)

    def changed(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self.update)

    def dispose(self, channel: grpc.aio.Channel) -> None:
        self.disposing.add(task := self._loop.create_task(channel.close(None)))
        task.add_done_callback(self.disposing.discard)


class _MultiCallable:
    def __init__(self, endpoint: Endpoint, pool: _Pool) -> None:
        self._endpoint = endpoint
        self._pool = pool

    def __call__(self, *args: Any, **kwargs: Any) -> AsyncRpc:
        if self._pool.closing:
            raise grpc.aio.UsageError(CLOSED_ASYNC)
        return start(self._endpoint, args, kwargs)


class _ManyRequests(_MultiCallable):
    def __call__(self, request_iterator: object = None, *args: Any, **kwargs: Any) -> AsyncRpc:
        return super().__call__(request_iterator, *args, **kwargs)


class _UnaryUnary(_MultiCallable, grpc.aio.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    pass


class _UnaryStream(_MultiCallable, grpc.aio.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    pass


class _StreamUnary(_ManyRequests, grpc.aio.StreamUnaryMultiCallable):  # type: ignore[type-arg]
    pass


class _StreamStream(_ManyRequests, grpc.aio.StreamStreamMultiCallable):  # type: ignore[type-arg]
    pass


class _Channel(BaseChannel[grpc.aio.Channel], InterceptorLists, grpc.aio.Channel):
    """Its connectivity is that of its best replica."""

    _pool: _Pool
    unary_unary: Any = functools.partialmethod(BaseChannel.multi_callable, _UnaryUnary, "unary_unary")
    unary_stream: Any = functools.partialmethod(BaseChannel.multi_callable, _UnaryStream, "unary_stream")
    stream_unary: Any = functools.partialmethod(BaseChannel.multi_callable, _StreamUnary, "stream_unary")
    stream_stream: Any = functools.partialmethod(BaseChannel.multi_callable, _StreamStream, "stream_stream")

    def _prepare(self, channel: grpc.aio.Channel) -> None:
        self._share_interceptors(channel)

    def get_state(self, try_to_connect: bool = False) -> State:
        return self._pool.state(try_to_connect)

    async def wait_for_state_change(self, last_observed_state: State) -> None:
        if self._pool.closing:
            raise grpc.aio.UsageError(CLOSED_ASYNC)
        if self._pool.fixed and len(self._pool.current) == 1:
            [only] = self._pool.current.values()
            return await only.channel.wait_for_state_change(last_observed_state)
        while self.get_state() is last_observed_state:
            await asyncio.sleep(_LOOK_AGAIN)

    async def channel_ready(self) -> None:
        while (state := self.get_state(try_to_connect=True)) is not State.READY:
            await self.wait_for_state_change(state)

    async def close(self, grace: float | None = None) -> None:
        if grace and grace < 0 and not self._pool.closed:
            raise ValueError(f"grace must be non-negative, got {grace}.")
        self._pool.closing = True
        try:
            if grace and self._live:
                await asyncio.wait([progress.end for progress in self._live], timeout=grace)
        finally:
            ending = [progress.end for progress in self._live.copy() if progress.cancel()]
            for channel in self._pool.shut_down():
                await channel.close(None)
        if ending := [*ending, *self._pool.disposing]:
            await asyncio.wait(ending)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


def intercept_channel(
    channel: grpc.aio.Channel | Sequence[grpc.aio.Channel] | Callable[[str], grpc.aio.Channel],
    policy: Policies = None,
    *,
    replicas: Sequence[str] | Resolver | None = None,
    target: str | None = None,
    replay_limit: int = REPLAY_LIMIT,
    **options: Unpack[ClientOptions],
) -> grpc.aio.Channel:
    """Apply a policy to every call on an asyncio channel. Closing the result closes the channels under it.

    Args:
        channel: A channel, or a list with one for each replica. With `replicas`, a plain function that opens
            a channel to an address. It is called on the event loop.
        policy: One `Policy`, or a mapping from a pattern such as "pkg.Service/*" to a `Policy`.
        replicas: The addresses, or a function that gives the current ones, such as `hedgerow.dns(...)`.
        target: The dependency's name. By default it is the channel's address, or the name given to `dns`, or
            else each method's service.
        replay_limit: The bytes of a request stream that each call keeps for a retry.
        options: The keywords that every client takes, such as `tracer_provider`.
    """
    check_keywords("intercept_channel", options, ClientOptions)
    client = Client(policy, blocking=False, target=target, **options)
    return _Channel(client, _Pool(channel, replicas), replay_limit)
