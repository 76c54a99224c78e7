"""Hedgerow as the stock interceptors of an asyncio channel."""

import functools
from collections.abc import Callable
from typing import Any, Unpack

import grpc
from grpc.aio import ClientCallDetails

from hedgerow.adapter import Client, Policies
from hedgerow.adapter._toolkit import ClientOptions, check_keywords, repairs
from hedgerow_grpc._client.call import snapshot
from hedgerow_grpc._client.methods import REPLAY_LIMIT, Endpoint, GrpcClient
from hedgerow_grpc._client.replicas import Ours
from hedgerow_grpc._internals import WriteQueue
from hedgerow_grpc.aio._client.channel import start
from hedgerow_grpc.aio._client.senders import AsyncRpc

Continuation = Callable[[ClientCallDetails, Any], Any]


class _Interceptor(Ours):
    def __init__(self, client: GrpcClient) -> None:
        self._client = client
        self._hedgerow_describe = client.describe
        self._live: set[object] = set()  # the event loop holds the tasks of calls only weakly

    async def start(
        self, continuation: Continuation, details: ClientCallDetails, request: object, shape: str
    ) -> AsyncRpc:
        """Returns at once: a caller's `write` waits for the interceptor."""

        def send(request: object, compression: None, **attempt: Any) -> AsyncRpc:
            return continuation(ClientCallDetails(details.method, **attempt), request)

        operation = self._client.operation(details.method, shape)
        endpoint = Endpoint(self._client, operation, lambda attempt: send, self._live)
        arguments = request, details.timeout, details.metadata, details.credentials, details.wait_for_ready
        call = start(endpoint, arguments, {})
        if operation.request_streaming:
            call.queue = WriteQueue.behind(request, snapshot)
        return call


class _UnaryUnary(_Interceptor, grpc.aio.UnaryUnaryClientInterceptor):
    intercept_unary_unary: Any = functools.partialmethod(_Interceptor.start, shape="unary_unary")


class _UnaryStream(_Interceptor, grpc.aio.UnaryStreamClientInterceptor):
    intercept_unary_stream: Any = functools.partialmethod(_Interceptor.start, shape="unary_stream")


class _StreamUnary(_Interceptor, grpc.aio.StreamUnaryClientInterceptor):
    intercept_stream_unary: Any = functools.partialmethod(_Interceptor.start, shape="stream_unary")


class _StreamStream(_Interceptor, grpc.aio.StreamStreamClientInterceptor):
    intercept_stream_stream: Any = functools.partialmethod(_Interceptor.start, shape="stream_stream")


def client_interceptors(
    policy: Policies = None,
    *,
    target: str | None = None,
    replay_limit: int = REPLAY_LIMIT,
    **options: Unpack[ClientOptions],
) -> list[grpc.aio.ClientInterceptor]:
    """For a channel's `interceptors=`, where `intercept_channel` cannot be used.

    There are four, as grpcio registers an object for one shape of call only. They hedge, but use no
    replicas. They treat baggage and replays as `hedgerow_grpc.ClientInterceptor` does.

    `write()` copies only protobuf messages, and only if no interceptor outside replaces the request
    iterator. Otherwise do not change a message after writing it, as with any async interceptor.

    Args:
        policy: One `Policy`, or a mapping from a pattern such as "pkg.Service/*" to a `Policy`.
        target: The dependency's name. By default it is each method's service.
        replay_limit: The bytes of a request stream that each call keeps for a retry.
        options: The keywords that every client takes, such as `tracer_provider`.
    """
    check_keywords("client_interceptors", options, ClientOptions)
    client = Client(policy, blocking=False, target=target, **options)
    shared = GrpcClient(client, replay_limit)
    if not repairs.works("grpc.aio request streams"):
        return [_UnaryUnary(shared), _UnaryStream(shared)]
    return [_UnaryUnary(shared), _UnaryStream(shared), _StreamUnary(shared), _StreamStream(shared)]
