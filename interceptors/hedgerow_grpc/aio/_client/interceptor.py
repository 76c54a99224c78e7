"""Hedgerow as the stock interceptors of an asyncio channel."""

from typing import Any

import grpc
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow.adapter import Client, Policies
from hedgerow_grpc._client.call import Endpoint
from hedgerow_grpc._client.methods import REPLAY_LIMIT, GrpcClient, Ours
from hedgerow_grpc.aio._client.channel import start


class _Interceptor(Ours):
    def __init__(self, client: GrpcClient) -> None:
        self._client = client
        self._live: set[Any] = set()

    def _start(self, continuation: Any, details: Any, request: Any, *streaming: bool) -> Any:
        """Returns at once: a caller's `write` waits for the interceptor."""

        def send(request: Any, **attempt: Any) -> Any:
            return continuation(grpc.aio.ClientCallDetails(details.method, **attempt), request)

        endpoint = Endpoint(self._client, self._client.operation(details.method, *streaming), [send])
        options = {"credentials": details.credentials, "wait_for_ready": details.wait_for_ready}
        return start(endpoint, self._live, request, details.timeout, details.metadata, options)


class _UnaryUnary(_Interceptor, grpc.aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return self._start(continuation, client_call_details, request, False, False)


class _UnaryStream(_Interceptor, grpc.aio.UnaryStreamClientInterceptor):
    async def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return self._start(continuation, client_call_details, request, False, True)


class _StreamUnary(_Interceptor, grpc.aio.StreamUnaryClientInterceptor):
    async def intercept_stream_unary(
        self, continuation: Any, client_call_details: Any, request_iterator: Any
    ) -> Any:
        return self._start(continuation, client_call_details, request_iterator, True, False)


class _StreamStream(_Interceptor, grpc.aio.StreamStreamClientInterceptor):
    async def intercept_stream_stream(
        self, continuation: Any, client_call_details: Any, request_iterator: Any
    ) -> Any:
        return self._start(continuation, client_call_details, request_iterator, True, True)


def client_interceptors(
    policy: Policies = None,
    *,
    target: str | None = None,
    replay_limit: int = REPLAY_LIMIT,
    call_spans: bool = True,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> list[grpc.aio.ClientInterceptor]:
    """For a channel's `interceptors=`. There are four, as grpcio registers an object for one shape only."""
    client = GrpcClient(
        Client(
            policy,
            blocking=False,
            target=target,
            call_spans=call_spans,
            tracer_provider=tracer_provider,
            meter_provider=meter_provider,
        ),
        (),
        replay_limit,
    )
    return [_UnaryUnary(client), _UnaryStream(client), _StreamUnary(client), _StreamStream(client)]
