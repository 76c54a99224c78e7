"""For `hedgerow.instrument`. A program that asked for no wrapper may rely on having grpcio's own channel."""

import copy
import functools
import weakref
from typing import Any

import grpc

from hedgerow.adapter import Policies
from hedgerow_grpc._client.channel import intercept_channel
from hedgerow_grpc._client.replicas import Ours, undo_instrument
from hedgerow_grpc._internals import layers
from hedgerow_grpc.aio._client.channel import intercept_channel as intercept_async_channel

_TAKEN_OVER = ("unary_unary", "unary_stream", "stream_unary", "stream_stream", "_hedgerow_describe")


def intercept(channel: Any, policy: Policies) -> None:
    """Its calls go through an intercepted copy, which shares its connections."""
    if _has_our_interceptor(channel):
        return
    inner: Any = copy.copy(channel)
    # The finalizer of either ends what they share, so the copy lives at least as long as the channel.
    weakref.finalize(channel, id, inner)
    ours: object
    if isinstance(channel, grpc.aio.Channel):
        ours = intercept_async_channel(inner, policy)
        vars(channel)["close"] = ours.close  # its grace must cover a call that waits to retry
        channel.__class__ = _without_finalizer(channel.__class__)
    else:
        ours = intercept_channel(inner, policy)
    vars(channel).update({name: getattr(ours, name) for name in _TAKEN_OVER})


def yield_to_interceptor(channel: Any, policy: Policies) -> None:
    """`grpc.intercept_channel` has made this one, perhaps with a `ClientInterceptor` and its policy."""
    if _has_our_interceptor(channel):
        undo_instrument(channel)


def _has_our_interceptor(channel: Any) -> bool:
    return any(isinstance(layer, Ours) for layer in layers(channel))


@functools.cache
def _without_finalizer(kind: type) -> Any:
    """An asyncio channel closes when it is dropped, and its stubs keep only the copy alive."""
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "__del__": lambda channel: None})
