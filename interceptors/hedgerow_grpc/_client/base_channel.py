"""The half of an intercepted channel that is the same for both of grpcio's APIs."""

import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, Generic

from hedgerow.adapter import Attempt, Client
from hedgerow_grpc._client.methods import Endpoint, GrpcClient, Serializer
from hedgerow_grpc._client.replicas import Channel, ChannelPool, Ours, Subchannel
from hedgerow_grpc._internals import holds_interceptors


class BaseChannel(Ours, Generic[Channel]):
    def __init__(self, client: Client, pool: ChannelPool[Channel], replay_limit: int) -> None:
        super().__init__()
        self._pool = pool
        # Calls that have not ended. One that waits to retry is on no inner channel, yet `close` must end it.
        self._live: set[Any] = set()
        nameless = pool.addresses == ("#0",)  # one channel that grpcio did not make
        self._client = GrpcClient(client, replay_limit, pool.name, None if nameless else pool)
        self._hedgerow_describe = self._client.describe

    def _prepare(self, channel: Channel) -> None:
        """A method is about to be made on this replica's channel."""

    def multi_callable(
        self,
        kind: Callable[[Endpoint, Any], object],
        shape: str,
        method: str,
        request_serializer: Serializer | None = None,
        response_deserializer: Callable[[bytes], object] | None = None,
        *registered: object,
        **options: object,
    ) -> Any:
        """`registered` and `options` hold a generated stub's private hint to register the method."""
        pool = self._pool
        wants_registering = any((*registered, *options.values()))
        # Made at a replica's first use. A channel of `grpc.intercept_channel` asks for a method at each call.
        callables: MutableMapping[Subchannel[Channel], object] = (
            {} if pool.fixed else weakref.WeakKeyDictionary()
        )

        def lease(attempt: Attempt) -> object:
            subchannel = pool.lease(attempt)
            if (made := callables.get(subchannel)) is None:
                make = getattr(subchannel.channel, shape)
                with pool.lock:  # it must not be closed in between
                    self._prepare(subchannel.channel)
                    arguments = method, request_serializer, response_deserializer
                    if wants_registering and not pool.closed and subchannel.core.register(method):
                        made = make(*arguments, *registered, **options)
                    else:
                        made = make(*arguments)
                    callables[subchannel] = made
            return made

        operation = self._client.operation(method, shape)
        if pool.fixed and not (pool.has_inner_layers or holds_interceptors(self)):
            operation = operation._replace(inner_layers=False)
        endpoint = Endpoint(
            self._client, operation, lease, self._live, pool.release, pool.may_block, request_serializer
        )
        return kind(endpoint, pool)
