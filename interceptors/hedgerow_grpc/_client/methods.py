"""What the gRPC client entry points share: the channels' addresses and each method's route."""

import functools
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from google.protobuf import descriptor_pb2, descriptor_pool

from hedgerow._base.clock import NEVER
from hedgerow._base.errors import ConfigError
from hedgerow._base.validation import check_count
from hedgerow._calling.call import DEFAULT_TIMEOUT
from hedgerow._calling.client import KEPT_ROUTES, Client, ClientOptions
from hedgerow._calling.route import Route, resolve_safety
from hedgerow._policy.a6 import A6Policy
from hedgerow._policy.patterns import Policies
from hedgerow._policy.settings import Safety

SHAPES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
REPLAY_LIMIT = 256 * 1024
TWICE = "this channel is already intercepted by Hedgerow; a second layer would multiply its retries"

_LEVELS: dict[int, Safety] = {
    descriptor_pb2.MethodOptions.NO_SIDE_EFFECTS: "read",
    descriptor_pb2.MethodOptions.IDEMPOTENT: "idempotent",
}
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^]]+)]|(?P<host>[^:/,]+)):(?P<port>[0-9]+)")


class GrpcOptions(ClientOptions, total=False):
    replay_limit: int


class Ours:
    """Marks the channels and interceptors of this package."""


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


def _span_attributes(name: str, address: str | None) -> dict[str, Any]:
    attributes: dict[str, Any] = {"rpc.system.name": "grpc", "rpc.method": name}
    if parts := _HOST_AND_PORT.fullmatch(address or ""):
        attributes["server.address"] = parts["ipv6"] or parts["host"]
        attributes["server.port"] = int(parts["port"])
    elif address:
        attributes["server.address"] = address
    return attributes


class Method:
    """One method under one policy. Shared between its calls."""

    def __init__(
        self, client: "GrpcClient", path: str | bytes, stream: bool, changes: Mapping[str, Any] | None = None
    ) -> None:
        self.name = name = (path.decode() if isinstance(path, bytes) else path).removeprefix("/")
        match = client.table.for_grpc(name)
        if changes:
            match = client.overridden(match, changes, name)
        policy, declared = match.policy, declared_safety(name)

        known = [address for address in client.addresses if address]
        target = client.target or ",".join(sorted(set(known))) or name.partition("/")[0]
        replicas = [address or f"{target}#{index}" for index, address in enumerate(client.addresses)]
        safety = resolve_safety(match, declared or "write")
        self.route = Route(
            policy,
            safety,
            target=target,
            name=name,
            replicas=replicas if known or replicas[1:] else (),
            stream=stream,
        )
        self.attributes = [_span_attributes(name, address) for address in client.addresses]

        self.service_config = isinstance(policy, A6Policy)
        self.wait_for_ready = policy.wait_for_ready if isinstance(policy, A6Policy) else None
        timed = not stream or match.pattern == name or self.service_config or "timeout" in (changes or ())
        self.timeout = (policy.timeout if timed else None) or NEVER
        self.default_timeout = NEVER if stream or policy.attempt_timeout else DEFAULT_TIMEOUT

        self.safety_fix: str | None = None
        stated = policy.safety == "write" or (policy.safety is not None and not match.catch_all)
        if declared is None and not stated:
            self.safety_fix = (
                "If it is, set `option idempotency_level = NO_SIDE_EFFECTS` (or IDEMPOTENT) in its .proto, "
                f"or give the policy as {{{name!r}: Policy(safety='read')}}. If not, say safety='write'."
            )


class GrpcClient(Client):
    def __init__(
        self, policies: Policies, channels: Sequence[Any], *, blocking: bool, **options: Unpack[GrpcOptions]
    ) -> None:
        self.replay_limit = options.get("replay_limit", REPLAY_LIMIT)
        check_count("replay_limit", self.replay_limit, least=0)
        general: Any = {name: value for name, value in options.items() if name != "replay_limit"}
        super().__init__(policies, blocking=blocking, **general)
        self.addresses = [_address(channel) for channel in channels] or [None]
        self.closed = threading.Event()
        self.by_interceptors = not channels  # under asyncio, their continuation is a coroutine
        self.has_inner_layers = not channels or not all(map(_is_plain, channels))
        self.method = functools.lru_cache(KEPT_ROUTES)(functools.partial(Method, self))
