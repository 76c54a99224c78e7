"""`intercept_channel` for asyncio channels."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

import grpc
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow.adapter import Client, Policies
from hedgerow_grpc._client.call import OPTIONS, Endpoint
from hedgerow_grpc._client.methods import REPLAY_LIMIT, GrpcClient, as_replicas
from hedgerow_grpc._client.replicas import ChannelSet
from hedgerow_grpc.aio._client import rpc
from hedgerow_grpc.aio._client.progress import StreamProgress, UnaryProgress
from hedgerow_grpc.aio._client.senders import AsyncStreamSender, UnarySender

_State = grpc.ChannelConnectivity
_BEST_FIRST = (_State.READY, _State.CONNECTING, _State.IDLE, _State.TRANSIENT_FAILURE, _State.SHUTDOWN)
_STREAMS = {(False, True): rpc.UnaryStream, (True, False): rpc.StreamUnary, (True, True): rpc.StreamStream}


def start(
    endpoint: Endpoint,
    live: set[Any],
    request: Any,
    timeout: float | None,
    metadata: Any,
    options: dict[str, Any],
) -> Any:
    stream = _STREAMS.get((endpoint.operation.request_streaming, endpoint.operation.response_streaming))
    if stream is None:
        call = UnarySender.call(endpoint, request, timeout, metadata, options)
        return rpc.UnaryUnary(UnaryProgress(call, live))
    return stream(StreamProgress(AsyncStreamSender.call(endpoint, request, timeout, metadata, options), live))


class _MultiCallable:
    def __init__(self, endpoint: Endpoint, live: set[Any]) -> None:
        self._endpoint = endpoint
        self._live = live


class _OneRequest(_MultiCallable):
    def __call__(
        self, request: Any, *, timeout: float | None = None, metadata: Any = None, **options: Any
    ) -> Any:
        return start(self._endpoint, self._live, request, timeout, metadata, options)


class _ManyRequests(_MultiCallable):
    def __call__(
        self,
        request_iterator: Any = None,
        timeout: float | None = None,
        metadata: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        options.update(zip(OPTIONS, args, strict=False))
        return start(self._endpoint, self._live, request_iterator, timeout, metadata, options)


class _UnaryUnary(_OneRequest, grpc.aio.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    pass


class _UnaryStream(_OneRequest, grpc.aio.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    pass


class _StreamUnary(_ManyRequests, grpc.aio.StreamUnaryMultiCallable):  # type: ignore[type-arg]
    pass


class _StreamStream(_ManyRequests, grpc.aio.StreamStreamMultiCallable):  # type: ignore[type-arg]
    pass


async def _first(waits: Iterable[Awaitable[None]]) -> None:
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for task in tasks:
            task.cancel()


class _Channel(ChannelSet, grpc.aio.Channel):
    """Its connectivity is that of its best replica."""

    multi_callables = (_UnaryUnary, _UnaryStream, _StreamUnary, _StreamStream)

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        states: list[_State] = [channel.get_state(try_to_connect) for channel in self.channels]
        return min(states, key=_BEST_FIRST.index)

    async def wait_for_state_change(self, last_observed_state: grpc.ChannelConnectivity) -> None:
        while True:
            states = [channel.get_state() for channel in self.channels]
            if min(states, key=_BEST_FIRST.index) != last_observed_state:
                return
            await _first(
                c.wait_for_state_change(state) for c, state in zip(self.channels, states, strict=True)
            )

    async def channel_ready(self) -> None:
        await _first(channel.channel_ready() for channel in self.channels)

    async def close(self, grace: float | None = None) -> None:
        try:
            if grace and self.live:
                await asyncio.wait([progress.end for progress in self.live], timeout=grace)
        finally:
            cancelled = [progress.end for progress in self.live.copy() if progress.cancel()]
            for channel in self.channels:
                await channel.close()
        if cancelled:
            await asyncio.wait(cancelled)

    async def __aenter__(self) -> "_Channel":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


def intercept_channel(
    channel: grpc.aio.Channel | Sequence[grpc.aio.Channel],
    policy: Policies = None,
    *,
    target: str | None = None,
    replay_limit: int = REPLAY_LIMIT,
    call_spans: bool = True,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> grpc.aio.Channel:
    """As `hedgerow_grpc.intercept_channel`, for `grpc.aio`."""
    replicas = as_replicas(channel, grpc.aio.Channel)
    return _Channel(
        GrpcClient(
            Client(
                policy,
                blocking=False,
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
