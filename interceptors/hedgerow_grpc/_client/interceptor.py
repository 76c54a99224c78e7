"""Hedgerow as a stock interceptor of blocking channels."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Unpack

import grpc

from hedgerow._base.errors import ConfigError
from hedgerow._policy.patterns import Policies
from hedgerow_grpc._client.call import OPTIONS, Endpoint, snapshot
from hedgerow_grpc._client.channel import start_stream
from hedgerow_grpc._client.methods import GrpcClient, GrpcOptions, Ours
from hedgerow_grpc._client.rpc import Rpc
from hedgerow_grpc._client.senders import StreamCall, UnaryCall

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

    def __init__(self, policy: Policies = None, **options: Unpack[GrpcOptions]) -> None:
        self._client = GrpcClient(policy, (), blocking=True, **options)
        if any(match.policy.hedge for match in self._client.table.matches.values()):
            raise ConfigError(_CANNOT_HEDGE)

    def _call(self, kind: Any, continuation: Any, details: Any, request: Any, *streaming: bool) -> Any:
        callables = [_Continuation(continuation, details.method)]
        endpoint = Endpoint(self._client, details.method, callables, streaming[0], streaming[1])
        options = {name: getattr(details, name, None) for name in OPTIONS}
        call = kind(endpoint, request, details.timeout, details.metadata, options)
        if call.engine.route.policy.hedge is not None:  # from an override
            raise ConfigError(_CANNOT_HEDGE)
        return call

    def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return Rpc(
            self._call(UnaryCall, continuation, client_call_details, snapshot(request), False, False), set()
        )

    def intercept_unary_stream(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return start_stream(
            self._call(StreamCall, continuation, client_call_details, request, False, True), set()
        )

    def intercept_stream_unary(
        self, continuation: Any, client_call_details: Any, request_iterator: Iterator[Any]
    ) -> Any:
        call = self._call(StreamCall, continuation, client_call_details, request_iterator, True, False)
        return start_stream(call, set())

    def intercept_stream_stream(
        self, continuation: Any, client_call_details: Any, request_iterator: Iterator[Any]
    ) -> Any:
        call = self._call(StreamCall, continuation, client_call_details, request_iterator, True, True)
        return start_stream(call, set())
