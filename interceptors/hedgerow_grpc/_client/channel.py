"""`intercept_channel` for blocking channels."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import grpc

from hedgerow._calling import thread_driver
from hedgerow._policy.patterns import Policies
from hedgerow_grpc._client.call import OPTIONS, Endpoint, snapshot
from hedgerow_grpc._client.errors import CLOSED, Finished
from hedgerow_grpc._client.methods import GrpcClient, GrpcOptions, as_replicas
from hedgerow_grpc._client.replicas import Replicas
from hedgerow_grpc._client.rpc import Progress, ResponseStream, Rpc
from hedgerow_grpc._client.senders import StreamCall, UnaryCall


def start_stream(call: StreamCall, live: set[Progress]) -> Rpc:
    call.prepare()
    return (ResponseStream if call.endpoint.response_streaming else Rpc)(call, live)


class _MultiCallable:
    def __init__(self, endpoint: Endpoint, live: set[Progress]) -> None:
        self._endpoint = endpoint
        self._live = live

    def _call(
        self,
        kind: Any,
        request: Any,
        timeout: float | None = None,
        metadata: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        return kind(
            self._endpoint, request, timeout, metadata, dict(zip(OPTIONS, args, strict=False), **options)
        )


class _UnaryUnary(_MultiCallable, grpc.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    def __call__(
        self, request: Any, timeout: float | None = None, metadata: Any = None, *args: Any, **options: Any
    ) -> Any:
        if args:
            options.update(zip(OPTIONS, args, strict=False))
        return thread_driver.run(UnaryCall(self._endpoint, request, timeout, metadata, options))

    def with_call(self, request: Any, *args: Any, **kwargs: Any) -> tuple[Any, grpc.Call]:
        call = self._call(UnaryCall, request, *args, **kwargs)
        call.wants_call = True
        return thread_driver.run(call), call.winner() or Finished(grpc.StatusCode.OK)

    def future(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return Rpc(self._call(UnaryCall, snapshot(request), *args, **kwargs), self._live)


class _UnaryStream(_MultiCallable, grpc.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return start_stream(self._call(StreamCall, request, *args, **kwargs), self._live)


class _StreamUnary(_MultiCallable, grpc.StreamUnaryMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        return self.with_call(request_iterator, *args, **kwargs)[0]

    def with_call(self, request_iterator: Any, *args: Any, **kwargs: Any) -> tuple[Any, grpc.Call]:
        rpc = self.future(request_iterator, *args, **kwargs)
        try:
            return rpc.result(), rpc
        finally:
            rpc.cancel()

    def future(self, request_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        return start_stream(self._call(StreamCall, request_iterator, *args, **kwargs), self._live)


class _StreamStream(_MultiCallable, grpc.StreamStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        return start_stream(self._call(StreamCall, request_iterator, *args, **kwargs), self._live)


class _Channel(Replicas, grpc.Channel):
    multi_callables = (_UnaryUnary, _UnaryStream, _StreamUnary, _StreamStream)

    def subscribe(
        self, callback: Callable[[grpc.ChannelConnectivity], None], try_to_connect: bool = False
    ) -> None:
        """The callback hears of every replica's changes, so `channel_ready_future` waits for any one."""
        for channel in self.channels:
            channel.subscribe(callback, try_to_connect=try_to_connect)

    def unsubscribe(self, callback: Callable[[grpc.ChannelConnectivity], None]) -> None:
        for channel in self.channels:
            channel.unsubscribe(callback)

    def close(self) -> None:
        self._client.closed.set()
        for progress in self.live.copy():
            progress.cancel(CLOSED, by_caller=False)
        for channel in self.channels:
            channel.close()

    def __enter__(self) -> "_Channel":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def intercept_channel(
    channel: grpc.Channel | Sequence[grpc.Channel], policy: Policies = None, **options: Unpack[GrpcOptions]
) -> grpc.Channel:
    """Apply a policy to every call on a channel, or on a list with one channel for each replica.

    `target` names the dependency, and `replay_limit` is how many bytes of a request stream are kept for a
    retry. Closing the result closes the channels.
    """
    replicas = as_replicas(channel, grpc.Channel)
    return _Channel(GrpcClient(policy, replicas, blocking=True, **options), replicas)
