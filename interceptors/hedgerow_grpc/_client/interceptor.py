"""Hedgerow as a stock interceptor of blocking channels."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow import ConfigError
from hedgerow.adapter import Client, Policies
from hedgerow_grpc._client.call import OPTIONS, Endpoint, snapshot
from hedgerow_grpc._client.channel import start_stream
from hedgerow_grpc._client.methods import REPLAY_LIMIT, GrpcClient, Ours
from hedgerow_grpc._client.rpc import Rpc
from hedgerow_grpc._client.senders import BlockingStreamSender, UnarySender

_CANNOT_HEDGE = (
    "ClientInterceptor cannot hedge, because grpcio gives it no way to cancel the loser; "
    "use hedgerow_grpc.intercept_channel"
)


class _Fields(NamedTuple):
    method: str
    timeout: Any
    metadata: Any
    credentials: Any
    wait_for_ready: Any
    compression: Any


class _Details(_Fields, grpc.ClientCallDetails):
    """A named tuple, like grpcio's own, because inner interceptors call `_replace`."""


class _Continuation:
    """Makes a `continuation` look like a multi-callable. It blocks unless the caller asked for a future."""

    def __init__(self, continuation: Callable[..., Any], method: str) -> None:
        self._continuation = continuation
        self._method = method

    def __call__(self, request: Any, **details: Any) -> Any:
        return self._continuation(_Details(self._method, **details), request)

    future = __call__


class ClientInterceptor(
    Ours,
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """For `grpc.intercept_channel`. It does all that `intercept_channel` does but hedge and use replicas."""

    def __init__(
        self,
        policy: Policies = None,
        *,
        target: str | None = None,
        replay_limit: int = REPLAY_LIMIT,
        call_spans: bool = True,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        self._client = GrpcClient(
            Client(
                policy,
                blocking=True,
                target=target,
                call_spans=call_spans,
                tracer_provider=tracer_provider,
                meter_provider=meter_provider,
            ),
            (),
            replay_limit,
        )
        if any(each.hedge for each in self._client.client.policies().values()):
            raise ConfigError(_CANNOT_HEDGE)

    def _call(self, kind: Any, continuation: Any, details: Any, request: Any, *streaming: bool) -> Any:
        callables = [_Continuation(continuation, details.method)]
        endpoint = Endpoint(self._client, self._client.operation(details.method, *streaming), callables)
        options = {name: getattr(details, name, None) for name in OPTIONS}
        call = kind.call(endpoint, request, details.timeout, details.metadata, options)
        if call.policy.hedge is not None:  # from an override
            raise ConfigError(_CANNOT_HEDGE)
        return call

    def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return Rpc(
            self._call(UnarySender, continuation, client_call_details, snapshot(request), False, False), set()
        )

    def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return start_stream(
            self._call(BlockingStreamSender, continuation, client_call_details, request, False, True), set()
        )

    def intercept_stream_unary(
        self, continuation: Any, client_call_details: Any, request_iterator: Iterator[Any]
    ) -> Any:
        call = self._call(
            BlockingStreamSender, continuation, client_call_details, request_iterator, True, False
        )
        return start_stream(call, set())

    def intercept_stream_stream(
        self, continuation: Any, client_call_details: Any, request_iterator: Iterator[Any]
    ) -> Any:
        call = self._call(
            BlockingStreamSender, continuation, client_call_details, request_iterator, True, True
        )
        return start_stream(call, set())
