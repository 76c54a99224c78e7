"""`intercept_channel` for blocking channels."""

from collections.abc import Callable, Sequence
from typing import Any

import grpc
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow.adapter import Call, Client, Policies, run
from hedgerow_grpc._client.call import OPTIONS, Endpoint, snapshot, winner
from hedgerow_grpc._client.errors import CLOSED, Finished, LocalRpcError
from hedgerow_grpc._client.methods import REPLAY_LIMIT, GrpcClient, as_replicas
from hedgerow_grpc._client.replicas import ChannelSet
from hedgerow_grpc._client.rpc import Progress, ResponseStream, Rpc
from hedgerow_grpc._client.senders import BlockingStreamSender, UnarySender


def start_stream(call: Call[BlockingStreamSender], live: set[Progress]) -> Rpc:
    return (ResponseStream if call.description.operation.response_streaming else Rpc)(call, live)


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
        return kind.call(
            self._endpoint, request, timeout, metadata, dict(zip(OPTIONS, args, strict=False), **options)
        )


class _UnaryUnary(_MultiCallable, grpc.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    def __call__(
        self, request: Any, timeout: float | None = None, metadata: Any = None, *args: Any, **options: Any
    ) -> Any:
        if args:
            options.update(zip(OPTIONS, args, strict=False))
        return run(UnarySender.call(self._endpoint, request, timeout, metadata, options))

    def with_call(self, request: Any, *args: Any, **kwargs: Any) -> tuple[Any, grpc.Call]:
        call = self._call(UnarySender, request, *args, **kwargs)
        call.sender.wants_call = True
        return run(call), winner(call) or Finished(grpc.StatusCode.OK)

    def future(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return Rpc(self._call(UnarySender, snapshot(request), *args, **kwargs), self._live)


class _UnaryStream(_MultiCallable, grpc.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return start_stream(self._call(BlockingStreamSender, request, *args, **kwargs), self._live)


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
        return start_stream(self._call(BlockingStreamSender, request_iterator, *args, **kwargs), self._live)


class _StreamStream(_MultiCallable, grpc.StreamStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        return start_stream(self._call(BlockingStreamSender, request_iterator, *args, **kwargs), self._live)


class _Channel(ChannelSet, grpc.Channel):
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
        self._client.client.close(lambda: LocalRpcError(grpc.StatusCode.CANCELLED, CLOSED))
        for progress in self.live.copy():
            progress.cancel(CLOSED, by_caller=False)
        for channel in self.channels:
            channel.close()

    def __enter__(self) -> "_Channel":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def intercept_channel(
    channel: grpc.Channel | Sequence[grpc.Channel],
    policy: Policies = None,
    *,
    target: str | None = None,
    replay_limit: int = REPLAY_LIMIT,
    call_spans: bool = True,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> grpc.Channel:
    """Apply a policy to every call on a channel, or on a list with one channel for each replica.

    `target` names the dependency, and `replay_limit` is how many bytes of a request stream are kept for a
    retry. Closing the result closes the channels.
    """
    replicas = as_replicas(channel, grpc.Channel)
    return _Channel(
        GrpcClient(
            Client(
                policy,
                blocking=True,
                target=target,
                call_spans=call_spans,
                tracer_provider=tracer_provider,
                meter_provider=meter_provider,
            ),
            replicas,
            replay_limit,
        ),
        replicas,
    )
