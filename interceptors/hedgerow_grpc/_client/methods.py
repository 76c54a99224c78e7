"""What the gRPC client entry points share: their settings, and what each method declares."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

from google.protobuf import descriptor_pb2

from hedgerow import ConfigError
from hedgerow.adapter import Attempt, Client, Description, Operation, Replicas
from hedgerow.adapter._toolkit import check_count
from hedgerow_grpc._client.replicas import address_of
from hedgerow_grpc._declared import declared_levels, methods_of

REPLAY_LIMIT = 256 * 1024

Serializer = Callable[[Any], bytes]

_KEPT_METHODS = 1024
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^]]+)]|(?P<host>[^:/,]+)):(?P<port>[0-9]+)")
_METHOD_NAME = re.compile(r"/?[^/\s*]+/[^/\s*]+")


@functools.lru_cache(_KEPT_METHODS)
def span_attributes(name: str, replica: str | None) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {"rpc.system.name": "grpc", "rpc.method": name}
    address = address_of(replica or "")
    if parts := _HOST_AND_PORT.fullmatch(address):
        attributes["server.address"] = parts["ipv6"] or parts["host"]
        attributes["server.port"] = int(parts["port"])
    elif address:
        attributes["server.address"] = address
    return attributes


def _operation(target: str, replicas: Replicas | None, path: str | bytes, shape: str) -> Operation:
    """`shape` is in grpcio's words, such as "unary_stream"."""
    name = (path.decode() if isinstance(path, bytes) else path).removeprefix("/")
    service, _, method = name.partition("/")
    levels = declared_levels(service)
    return Operation(
        name,
        target or service or name,
        "grpc",
        declared=levels.get(method),
        replicas=replicas,
        request_streaming=shape.startswith("stream"),
        response_streaming=shape.endswith("stream"),
        known_write=bool(levels),
    )


class GrpcClient:
    """`name` is the default target. Without one, it is each method's service."""

    def __init__(
        self, client: Client, replay_limit: int, name: str = "", replicas: Replicas | None = None
    ) -> None:
        check_count("replay_limit", replay_limit, least=0)
        self.client = client
        self.replay_limit = replay_limit
        self.operation = functools.lru_cache(_KEPT_METHODS)(functools.partial(_operation, name, replicas))

    def describe(self, method: str) -> tuple[Client, Description]:
        """For `hedgerow.explain`. A method whose `.proto` has not been imported counts as unary."""
        if not (isinstance(method, str) and _METHOD_NAME.fullmatch(method)):
            raise ConfigError(f"a gRPC call is named as 'package.Service/Method', not {method!r}")
        service, _, name = method.removeprefix("/").partition("/")
        proto = descriptor_pb2.MethodDescriptorProto()
        if (descriptor := methods_of(service).get(name)) is not None:
            descriptor.CopyToProto(proto)
        sides = ("stream" if each else "unary" for each in (proto.client_streaming, proto.server_streaming))
        return self.client, Description(self.operation(method, "_".join(sides)))


@dataclasses.dataclass(slots=True)
class Endpoint:
    """A method, and how to start an attempt of it.

    `lease` gives grpcio's multi-callable for an attempt's replica, or a stand-in for it, until `release`.
    `may_block` says whether starting one runs an interceptor, which may wait for its call.
    """

    client: GrpcClient
    operation: Operation
    lease: Callable[[Attempt], Any]
    live: set[Any]  # holds the state of each call until it ends
    release: Callable[[Attempt], None] = lambda attempt: None
    may_block: Callable[[], bool] = lambda: True
    serializer: Serializer | None = None
