"""What a method's handler and its .proto say about it."""

import functools
from collections.abc import Callable
from typing import Any

import grpc

from hedgerow.adapter import Safety
from hedgerow_grpc._declared import declared_levels

Behavior = Callable[..., Any]
Handler = Any  # grpcio's stubs make RpcMethodHandler generic, but it cannot be subscripted when running

_SHAPES: dict[tuple[bool, bool], tuple[str, Callable[..., Handler]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


def _shape(handler: Handler) -> tuple[str, Callable[..., Handler]]:
    # grpcio tests only the truth of these flags, so a handler written by hand may leave them None.
    return _SHAPES[bool(handler.request_streaming), bool(handler.response_streaming)]


def behavior_of(handler: Handler) -> Behavior:
    behavior: Behavior = getattr(handler, _shape(handler)[0])
    return behavior


def with_behavior(handler: Handler, behavior: Behavior) -> Handler:
    return _shape(handler)[1](behavior, handler.request_deserializer, handler.response_serializer)


@functools.lru_cache(1024)
def safety_of(name: str) -> Safety | None:
    """An undeclared method is a write where its service declares a level for another. Else it is unknown."""
    service, _, method = name.partition("/")
    levels = declared_levels(service)
    return levels.get(method, "write") if levels else None
