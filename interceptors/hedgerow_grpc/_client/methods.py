"""What the gRPC client entry points share: their channels' addresses, and what each method declares."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool

from hedgerow import ConfigError
from hedgerow.adapter import Client, Operation, Replicas, Safety, check_count

SHAPES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
REPLAY_LIMIT = 256 * 1024
TWICE = "this channel is already intercepted by Hedgerow; a second layer would multiply its retries"

_KEPT_METHODS = 1024
_LEVELS: dict[int, Safety] = {
    descriptor_pb2.MethodOptions.NO_SIDE_EFFECTS: "read",
    descriptor_pb2.MethodOptions.IDEMPOTENT: "idempotent",
}
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^]]+)]|(?P<host>[^:/,]+)):(?P<port>[0-9]+)")


class Ours:
    """Marks the channels and interceptors of this package."""


def _declared_levels(service: str) -> dict[str, Safety]:
    try:
        methods = descriptor_pool.Default().FindServiceByName(service).methods
    except KeyError:
        return {}
    levels = {method.name: method.GetOptions().idempotency_level for method in methods}
    return {name: _LEVELS[level] for name, level in levels.items() if level in _LEVELS}


def declared_safety(name: str) -> Safety | None:
    service, _, method = name.partition("/")
    try:
        descriptor = descriptor_pool.Default().FindServiceByName(service).methods_by_name[method]
    except KeyError:
        return None
    return _LEVELS.get(descriptor.GetOptions().idempotency_level)


def _address(channel: Any) -> str | None:
    """grpcio has no public way to ask a channel for its target or its interceptors."""
    while channel is not None:
        interceptors = (
            getattr(channel, "_interceptor", None),
            *getattr(channel, "_unary_unary_interceptors", ()),
        )
        if any(isinstance(layer, Ours) for layer in (channel, *interceptors)):
            raise ConfigError(TWICE)
        target = getattr(channel, "target", None)  # a method in one API, and a field in the other
        if isinstance(target := target() if callable(target) else target, bytes):
            return target.decode().removeprefix("dns:///")
        channel = getattr(channel, "_channel", None)
    return None


def _is_plain(channel: Any) -> bool:
    intercepted = any(getattr(channel, f"_{shape}_interceptors", None) for shape in SHAPES)
    return type(channel).__module__ in ("grpc._channel", "grpc.aio._channel") and not intercepted


def as_replicas(channels: Any, kind: type) -> list[Any]:
    replicas = list(channels) if isinstance(channels, list | tuple) else [channels]
    if not replicas or not all(isinstance(replica, kind) for replica in replicas):
        wanted = "grpc.aio.Channel" if ".aio" in kind.__module__ else "grpc.Channel"
        raise ConfigError(
            f"channel must be a {wanted}, or a list with one for each replica, not {channels!r}"
        )
    return replicas


@functools.lru_cache(_KEPT_METHODS)
def span_attributes(name: str, address: str | None) -> dict[str, Any]:
    attributes: dict[str, Any] = {"rpc.system.name": "grpc", "rpc.method": name}
    if parts := _HOST_AND_PORT.fullmatch(address or ""):
        attributes["server.address"] = parts["ipv6"] or parts["host"]
        attributes["server.port"] = int(parts["port"])
    elif address:
        attributes["server.address"] = address
    return attributes


def _operation(target: str, replicas: Replicas | None, path: str | bytes, *streaming: bool) -> Operation:
    name = (path.decode() if isinstance(path, bytes) else path).removeprefix("/")
    service, _, method = name.partition("/")
    levels = _declared_levels(service)
    return Operation(
        name,
        target or service,
        "grpc",
        levels.get(method),
        replicas,
        streaming[0],
        streaming[1],
        bool(levels),
    )


class GrpcClient:
    def __init__(self, client: Client, channels: Sequence[Any], replay_limit: int) -> None:
        check_count("replay_limit", replay_limit, least=0)
        self.client = client
        self.replay_limit = replay_limit
        self.by_interceptors = not channels  # under asyncio, their continuation is a coroutine
        self.has_inner_layers = not channels or not all(map(_is_plain, channels))
        addresses = [_address(channel) for channel in channels]
        # The name of each replica, and its position. Two channels may have one address, or none.
        self.positions: dict[str, int] = {}
        self.addresses: dict[str | None, str | None] = {}
        for position, address in enumerate(addresses):
            name = address if address and address not in self.positions else f"{address or ''}#{position}"
            self.positions[name], self.addresses[name] = position, address
        replicas = Replicas(list(self.positions)) if any(addresses) or addresses[1:] else None
        target = ",".join(sorted(set(filter(None, addresses))))
        self.operation = functools.lru_cache(_KEPT_METHODS)(functools.partial(_operation, target, replicas))
