"""`intercept_channel` for blocking channels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import grpc

from hedgerow.adapter import Call, Client, Policies, Resolver, run
from hedgerow.adapter._toolkit import ClientOptions, check_keywords, in_thread
from hedgerow_grpc._client.base_channel import BaseChannel
from hedgerow_grpc._client.call import snapshot, winner
from hedgerow_grpc._client.errors import CLOSED, Finished, LocalRpcError
from hedgerow_grpc._client.methods import REPLAY_LIMIT, Endpoint
from hedgerow_grpc._client.replicas import ChannelPool
from hedgerow_grpc._client.rpc import ResponseStream, Rpc
from hedgerow_grpc._client.senders import BlockingGrpcSender, BlockingStreamSender, UnarySender
from hedgerow_grpc._internals import CLOSED_BLOCKING

Subscriber = Callable[[grpc.ChannelConnectivity], None]


class _Pool(ChannelPool[grpc.Channel]):
    kind = grpc.Channel
    subscribers: tuple[tuple[Subscriber, bool], ...] = ()

    def opened(self, channel: grpc.Channel) -> None:
        for callback, try_to_connect in self.subscribers:
            channel.subscribe(callback, try_to_connect=try_to_connect)

    def dispose(self, channel: grpc.Channel) -> None:
        in_thread(channel.close)  # it waits for grpcio's own thread, which may be this one


class _MultiCallable:
    """The methods of a subclass take what `GrpcSender` takes."""

    _sender: type[BlockingGrpcSender] = BlockingStreamSender

    def __init__(self, endpoint: Endpoint, pool: _Pool) -> None:
        self._endpoint = endpoint
        self._pool = pool

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call[Any]:
        if self._pool.closed:
            raise ValueError(CLOSED_BLOCKING)
        return self._sender(self._endpoint, *args, **kwargs).call()


class _UnaryUnary(_MultiCallable, grpc.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    _sender = UnarySender

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        return run(self._call(args, kwargs))

    def with_call(self, *args: Any, **kwargs: Any) -> tuple[object, grpc.Call]:
        call = self._call(args, kwargs)
        call.sender.wants_call = True
        return run(call), winner(call) or Finished(grpc.StatusCode.OK)

    def future(self, request: object, *args: Any, **kwargs: Any) -> Rpc:  # type: ignore[override]
        return Rpc(self._call((snapshot(request), *args), kwargs))


class _UnaryStream(_MultiCallable, grpc.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, *args: Any, **kwargs: Any) -> ResponseStream:  # type: ignore[override]
        return ResponseStream(self._call(args, kwargs))


class _StreamUnary(_MultiCallable, grpc.StreamUnaryMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request_iterator: object, *args: Any, **kwargs: Any) -> object:
        return self.with_call(request_iterator, *args, **kwargs)[0]

    def with_call(self, request_iterator: object, *args: Any, **kwargs: Any) -> tuple[object, grpc.Call]:
        rpc = self.future(request_iterator, *args, **kwargs)
        try:
            return rpc.result(), rpc
        finally:
            rpc.cancel()

    def future(self, request_iterator: object, *args: Any, **kwargs: Any) -> Rpc:  # type: ignore[override]
        return Rpc(self._call((request_iterator, *args), kwargs))


class _StreamStream(_MultiCallable, grpc.StreamStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request_iterator: object, *args: Any, **kwargs: Any) -> ResponseStream:  # type: ignore[override]
        return ResponseStream(self._call((request_iterator, *args), kwargs))


class _Channel(BaseChannel[grpc.Channel], grpc.Channel):
    _pool: _Pool
    unary_unary: Any = functools.partialmethod(BaseChannel.multi_callable, _UnaryUnary, "unary_unary")
    unary_stream: Any = functools.partialmethod(BaseChannel.multi_callable, _UnaryStream, "unary_stream")
    stream_unary: Any = functools.partialmethod(BaseChannel.multi_callable, _StreamUnary, "stream_unary")
    stream_stream: Any = functools.partialmethod(BaseChannel.multi_callable, _StreamStream, "stream_stream")

    def subscribe(self, callback: Subscriber, try_to_connect: bool = False) -> None:
        """The callback hears of every replica's changes, so `channel_ready_future` waits for any one."""
        with self._pool.lock:
            self._pool.subscribers += ((callback, try_to_connect),)
            for subchannel in self._pool.current.values():
                subchannel.channel.subscribe(callback, try_to_connect=try_to_connect)

    def unsubscribe(self, callback: Subscriber) -> None:
        with self._pool.lock:
            self._pool.subscribers = tuple(each for each in self._pool.subscribers if each[0] != callback)
            for subchannel in self._pool.current.values():
                subchannel.channel.unsubscribe(callback)

    def close(self) -> None:
        channels = self._pool.shut_down()
        self._client.client.close(functools.partial(LocalRpcError, grpc.StatusCode.CANCELLED, CLOSED))
        for progress in self._live.copy():
            progress.cancel("closed")
        for channel in channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def intercept_channel(
    channel: grpc.Channel | Sequence[grpc.Channel] | Callable[[str], grpc.Channel],
    policy: Policies = None,
    *,
    replicas: Sequence[str] | Resolver | None = None,
    target: str | None = None,
    replay_limit: int = REPLAY_LIMIT,
    **options: Unpack[ClientOptions],
) -> grpc.Channel:
    """Apply a policy to every call on a blocking channel. Closing the result closes the channels under it.

    Args:
        channel: A channel, or a list with one for each replica. With `replicas`, a function that opens a
            channel to an address.
        policy: One `Policy`, or a mapping from a pattern such as "pkg.Service/*" to a `Policy`.
        replicas: The addresses, or a function that gives the current ones, such as `hedgerow.dns(...)`.
        target: The dependency's name. By default it is the channel's address, or the name given to `dns`, or
            else each method's service.
        replay_limit: The bytes of a request stream that each call keeps for a retry.
        options: The keywords that every client takes, such as `tracer_provider`.
    """
    check_keywords("intercept_channel", options, ClientOptions)
    client = Client(policy, blocking=True, target=target, **options)
    return _Channel(client, _Pool(channel, replicas), replay_limit)
