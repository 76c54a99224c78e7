"""What a method's handler and its .proto say about it."""

import functools
from collections.abc import Callable
from typing import Any

import grpc

from hedgerow.adapter import Safety
from hedgerow_grpc._declared import declared_levels

Behavior = Callable[..., Any]
Handler = Any  # grpcio's stubs make RpcMethodHandler generic, but it cannot be subscripted when running


def _shape(handler: Handler) -> str:
    sides = handler.request_streaming, handler.response_streaming
    return "_".join(["stream" if streams else "unary" for streams in sides])


def behavior_of(handler: Handler) -> Behavior:
    behavior: Behavior = getattr(handler, _shape(handler))
    return behavior


def with_behavior(handler: Handler, behavior: Behavior) -> Handler:
    make = getattr(grpc, f"{_shape(handler)}_rpc_method_handler")
    return make(behavior, handler.request_deserializer, handler.response_serializer)


@functools.lru_cache(1024)
def safety_of(name: str) -> Safety | None:
    """An undeclared method is a write where its service declares a level for another. Else it is unknown."""
    service, _, method = name.partition("/")
    levels = declared_levels(service)
    return levels.get(method, "write") if levels else None
