"""Hedgerow as a stock interceptor of blocking channels."""

import collections
import functools
import types
from collections.abc import Callable
from typing import Any, Unpack

import grpc

from hedgerow import ConfigError, Policy
from hedgerow.adapter import Client, Policies
from hedgerow.adapter._toolkit import ClientOptions, check_keywords, repairs
from hedgerow_grpc._client.call import snapshot
from hedgerow_grpc._client.methods import REPLAY_LIMIT, Endpoint, GrpcClient
from hedgerow_grpc._client.replicas import Ours
from hedgerow_grpc._client.rpc import ResponseStream, Rpc
from hedgerow_grpc._client.senders import BlockingRpc, BlockingStreamSender, UnarySender
from hedgerow_grpc._internals import register_behind

Continuation = Callable[[grpc.ClientCallDetails, Any], BlockingRpc]

_CANNOT_HEDGE = (
    "ClientInterceptor cannot hedge, because grpcio gives it no way to cancel the loser; "
    "use hedgerow_grpc.intercept_channel"
)
_Fields = collections.namedtuple("_Fields", "method timeout metadata credentials wait_for_ready compression")


class _Details(_Fields, grpc.ClientCallDetails):
    """A named tuple, like grpcio's own, because inner interceptors call `_replace`."""


class ClientInterceptor(
    Ours,
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """For `grpc.intercept_channel`, where `hedgerow_grpc.intercept_channel` cannot be used.

    It neither hedges nor uses replicas. It is not told the host, so it sends baggage only under
    `Policy(baggage=True)`. It is not told the serializer, so it can replay only protobuf messages and bytes.

    It cannot cancel a blocking call, and is not told that its channel has closed. A call that is waiting
    to retry then ends as `CANCELLED` when its wait is over, and a finished stream still gives the message
    that was read ahead.

    Args:
        policy: One `Policy`, or a mapping from a pattern such as "pkg.Service/*" to a `Policy`. A hedge in it
            is a `ConfigError`. One from an `override` or a watched file is ignored.
        target: The dependency's name. By default it is each method's service.
        replay_limit: The bytes of a request stream that each call keeps for a retry.
        options: The keywords that every client takes, such as `tracer_provider`.
    """

    def __init__(
        self,
        policy: Policies = None,
        *,
        target: str | None = None,
        replay_limit: int = REPLAY_LIMIT,
        **options: Unpack[ClientOptions],
    ) -> None:
        repairs.works("grpc channel")
        repairs.works("grpc closed channel")
        check_keywords("ClientInterceptor", options, ClientOptions)
        client = Client(policy, blocking=True, target=target, **options)
        # A watched file is exempt: a hedge that is added in an incident must not stop processes starting.
        if isinstance(policy, Policy | dict) and any(each.hedge for each in client.policies().values()):
            raise ConfigError(_CANNOT_HEDGE)
        self._client = GrpcClient(client, replay_limit)
        self._hedgerow_describe = self._client.describe

    def _start(
        self, continuation: Continuation, details: grpc.ClientCallDetails, request: object, shape: str
    ) -> BlockingRpc:
        def send(request: object, **attempt: Any) -> BlockingRpc:
            """It blocks unless the caller asked for a future."""
            return continuation(_Details(details.method, **attempt), request)

        register_behind(continuation, details.method)
        operation = self._client.operation(details.method, shape)
        start = send if operation.response_streaming else types.SimpleNamespace(future=send)
        arguments: Any = (getattr(details, name, None) for name in _Fields._fields[1:])
        sender = UnarySender if shape == "unary_unary" else BlockingStreamSender
        request = snapshot(request) if sender is UnarySender else request  # a stream's sender takes its own
        endpoint = Endpoint(self._client, operation, lambda attempt: start, set())
        # A request that is only rewindable is retried, and never hedged.
        call = sender(endpoint, request, *arguments).call("rewindable")
        return (ResponseStream if operation.response_streaming else Rpc)(call)

    intercept_unary_unary: Any = functools.partialmethod(_start, shape="unary_unary")
    intercept_unary_stream: Any = functools.partialmethod(_start, shape="unary_stream")
    intercept_stream_unary: Any = functools.partialmethod(_start, shape="stream_unary")
    intercept_stream_stream: Any = functools.partialmethod(_start, shape="stream_stream")
