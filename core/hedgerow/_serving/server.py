"""What one server entry point shares between its requests."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, TypedDict

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow._base.clock import LONGEST
from hedgerow._base.errors import ConfigError
from hedgerow._base.shared import shared
from hedgerow._base.validation import check_choice, check_flag, check_kind, check_limit, check_number
from hedgerow._policy.patterns import PolicyTable
from hedgerow._policy.settings import Policy, Safety, Shedding
from hedgerow._serving.shedding.limiter import Limiter
from hedgerow._telemetry.providers import Telemetry

DEFAULT_GRACE = 10.0


class ServerOptions(TypedDict, total=False):
    """The keywords that every server takes.

    Args:
        timeout: A hard limit in seconds until an HTTP response starts, or on a unary gRPC call.
        grace: How many seconds past `timeout` the calls of a write, and clean-up, may run. 10 by default.
        safety: Maps a pattern such as "POST /search" to its handlers' level, in place of what they declare.
        cancel_writes: Keep hard deadlines hard for writes too, and cancel any handler whose time is up.
        cancel_on_disconnect: Cancel a read whose client leaves, even if that client stated no timeout.
        shedding: Refuse the requests that the server cannot carry.
        trust_headers: False ignores what callers' headers say of time, attempts and safety.
        tracer_provider: Makes the spans. None uses the global one.
        meter_provider: Makes the metrics. None uses the global one.
    """

    timeout: float | None
    grace: float
    safety: Mapping[str, Safety] | None
    cancel_writes: bool
    cancel_on_disconnect: bool
    shedding: Shedding | None
    trust_headers: bool
    tracer_provider: TracerProvider | None
    meter_provider: MeterProvider | None


@dataclasses.dataclass(eq=False)
class Server:
    """The `ServerOptions` of one server, checked. An adapter makes one, and a `Request` for each request.

    Args:
        protocol: Which statuses and headers the server speaks.
    """

    protocol: Literal["grpc", "http"]
    _: dataclasses.KW_ONLY
    timeout: float | None = None
    grace: float = DEFAULT_GRACE
    safety: Mapping[str, Safety] | None = None
    cancel_writes: bool = False
    cancel_on_disconnect: bool = False
    shedding: Shedding | None = None
    trust_headers: bool = True
    tracer_provider: TracerProvider | None = None
    meter_provider: MeterProvider | None = None

    def __post_init__(self) -> None:
        check_choice("protocol", self.protocol, Literal["grpc", "http"])
        check_limit("timeout", self.timeout)
        check_number("grace", self.grace, most=LONGEST)
        check_flag("cancel_writes", self.cancel_writes)
        check_flag("cancel_on_disconnect", self.cancel_on_disconnect)
        check_kind("shedding", self.shedding, Shedding)
        check_flag("trust_headers", self.trust_headers)
        self.limiter = shared(Limiter, self.shedding, scope=object()) if self.shedding else None
        self.telemetry = Telemetry(self.tracer_provider, self.meter_provider)
        self._safety = None if self.safety is None else _safety_table(self.safety)

    def configured_safety(self, method: str, path: str) -> Safety | None:
        if self._safety is None:
            return None
        if self.protocol == "grpc":
            return self._safety.for_grpc(path.removeprefix("/")).policy.safety
        return self._safety.for_http(method, path).policy.safety


def _safety_table(safety: Mapping[str, Safety]) -> PolicyTable:
    if not isinstance(safety, Mapping):
        raise ConfigError(
            f"safety must map patterns to levels, as {{'POST /search': 'read'}} does, not {safety!r}"
        )
    for pattern, level in safety.items():
        check_choice(f"safety[{pattern!r}]", level, Safety)
    try:
        table = PolicyTable({pattern: Policy(safety=level) for pattern, level in safety.items()})
    except ConfigError as error:
        raise ConfigError(f"safety: {error}") from None
    if table.names_a_host:
        raise ConfigError("safety: a server's patterns cannot name a host; start each path with '/'")
    return table
