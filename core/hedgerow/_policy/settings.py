"""The public settings. They are frozen, safe to share, and checked when built. Times are seconds."""

import enum
import inspect
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hedgerow._base import validation
from hedgerow._base.errors import ConfigError
from hedgerow._base.outcome import GRPC_CODES, Status

Safety = Literal["read", "idempotent", "keyed", "write"]
"""Whether a call may be repeated."""
Jitter = Literal["full", "equal", "grpc"]


def _status(value: object) -> Status:
    if isinstance(value, int) and not isinstance(value, bool):
        if 400 <= value <= 599:
            return int(value)
        if 0 < value < len(GRPC_CODES):
            return GRPC_CODES[value]
    else:
        name = value.name if isinstance(value, enum.Enum) else value
        if isinstance(name, str) and name.upper() in GRPC_CODES[1:]:
            return name.upper()
    raise ConfigError(
        f"Retry.on holds {value!r}; expected a gRPC error code or its name, such as 'UNAVAILABLE', "
        "or an HTTP status number from 400 to 599"
    )


@dataclass(frozen=True, kw_only=True)
class Retry:
    """When to try again.

    Args:
        attempts: How many, the first included. None tries for as long as the call may wait.
        initial_backoff: The ceiling of the first wait, in seconds.
        max_backoff: The highest ceiling of any wait, in seconds.
        multiplier: How much the ceiling grows with each retry.
        jitter: A wait is 0 to 1 times its ceiling ("full"), 0.5 to 1 ("equal") or 0.8 to 1.2 ("grpc").
        max_wait: A longer wait ends the call. None leaves that to the call's time limits.
        on: The gRPC codes and HTTP statuses to retry, in place of the default ones.
    """

    attempts: int | None = 3
    initial_backoff: float = 0.05
    max_backoff: float = 2.0
    multiplier: float = 2.0
    jitter: Jitter = "full"
    max_wait: float | None = None
    on: Collection[int | str | enum.Enum] | None = None
    _least_multiplier = 1

    def __post_init__(self) -> None:
        if self.attempts is not None:
            validation.check_count("Retry.attempts", self.attempts, least=1)
        validation.check_number("Retry.initial_backoff", self.initial_backoff)
        validation.check_number("Retry.max_backoff", self.max_backoff)
        validation.check_number("Retry.multiplier", self.multiplier, least=self._least_multiplier)
        validation.check_choice("Retry.jitter", self.jitter, Jitter)
        if self.max_wait is not None:
            validation.check_number("Retry.max_wait", self.max_wait)
        if self.on is not None:
            if isinstance(self.on, str | bytes) or not isinstance(self.on, Iterable):
                raise ConfigError(f"Retry.on must be a list of statuses, not {self.on!r}")
            object.__setattr__(self, "on", frozenset(map(_status, self.on)))


@dataclass(frozen=True, kw_only=True)
class Hedge:
    """Send a slow read again while it is still running, and take the first answer.

    Args:
        delay: The seconds to wait before a hedge. None learns it.
        percentile: The latency to learn as the delay.
        attempts: How many may run side by side, the first included.
    """

    delay: float | None = None
    percentile: float = 95
    attempts: int = 2

    def __post_init__(self) -> None:
        if self.delay is not None:
            validation.check_number("Hedge.delay", self.delay)
        validation.check_number("Hedge.percentile", self.percentile, above=True, most=99.99)
        validation.check_count("Hedge.attempts", self.attempts, least=2)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limit the retries and hedges of each target to a share of its recent successes.

    Args:
        ratio: A hard ceiling on that share. None adapts: a retry that cures a quick failure costs nothing.
        reserve: How many more are allowed, so that a quiet client can retry too.
        window: The seconds that count as recent.
    """

    ratio: float | None = None
    reserve: int = 10
    window: float = 10.0

    def __post_init__(self) -> None:
        if self.ratio is not None:
            validation.check_number("Budget.ratio", self.ratio)
        validation.check_count("Budget.reserve", self.reserve, least=0)
        validation.check_number("Budget.window", self.window, least=0.001)


@dataclass(frozen=True, kw_only=True)
class Breaker:
    """Fail calls at once while a replica keeps failing.

    Args:
        failure_ratio: It opens when this share of the calls in `window` failed.
        min_calls: The fewest calls that `failure_ratio` is judged on.
        window: The seconds that `failure_ratio` looks back.
        consecutive: It also opens after this many failures in a row.
        cooldown: The seconds until one probe goes through.
    """

    failure_ratio: float = 0.5
    min_calls: int = 20
    window: float = 10.0
    consecutive: int = 10
    cooldown: float = 30.0

    def __post_init__(self) -> None:
        validation.check_number("Breaker.failure_ratio", self.failure_ratio, above=True, most=1)
        validation.check_count("Breaker.min_calls", self.min_calls, least=1)
        validation.check_number("Breaker.window", self.window, least=0.001)
        validation.check_count("Breaker.consecutive", self.consecutive, least=1)
        validation.check_number("Breaker.cooldown", self.cooldown, above=True)


@dataclass(frozen=True, kw_only=True)
class Shedding:
    """Refuse the requests that a queue would make miss their deadline.

    Where neither the caller nor the server's `timeout` states one, 60 s is assumed.

    Args:
        max_concurrent: Admit exactly this many requests, running or waiting, and do nothing else.
    """

    max_concurrent: int | None = None

    def __post_init__(self) -> None:
        if self.max_concurrent is not None:
            validation.check_count("Shedding.max_concurrent", self.max_concurrent, least=1)


@dataclass(frozen=True, kw_only=True)
class RateLimit:
    """Declare that a rate limiter stands in front of the dependency's work.

    First attempts then wait their turn too, and a write that was rate limited is sent again.

    Args:
        rate: A known limit to pace to, in calls a second from this process.
        by: What tells tenants apart, in place of their credential: the name of a header, or a function of
            the headers. For `protect`, the function's arguments stand for the headers.
    """

    rate: float | None = None
    by: str | Callable[[Mapping[str, Any]], Hashable] | None = None

    def __post_init__(self) -> None:
        validation.check_limit("RateLimit.rate", self.rate)
        function = callable(self.by) and not inspect.iscoroutinefunction(self.by)
        if not (self.by is None or function or (isinstance(self.by, str) and self.by)):
            raise ConfigError(f"RateLimit.by must be a header's name or a plain function, not {self.by!r}")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How long a call may take, and when it is sent again.

    Args:
        timeout: The seconds for the whole call. `math.inf` also removes the default limit of 5 minutes.
        attempt_timeout: The seconds that one attempt waits for its first response. "auto" learns them.
        retry: When to try again. None leaves that to the caller.
        hedge: When to send a slow read again.
        budget: The limit on retries and hedges. None removes it.
        breaker: When to stop calling a replica.
        fallback: A function of the error that gives the result when the dependency failed.
        safety: Whether the call may be repeated, in place of what its method declares.
        rate_limit: Declares that the dependency has a rate limiter.
        baggage: Whether to send OpenTelemetry baggage. None sends it only to inside hosts and replicas.
    """

    timeout: float | None = None
    attempt_timeout: float | Literal["auto"] | None = None
    retry: Retry | None = Retry()
    hedge: Hedge | None = None
    budget: Budget | None = Budget()
    breaker: Breaker | None = None
    fallback: Callable[[Exception], Any] | None = None
    safety: Safety | None = None
    rate_limit: RateLimit | None = None
    baggage: bool | None = None

    def __post_init__(self) -> None:
        if self.timeout != math.inf:
            validation.check_limit("Policy.timeout", self.timeout)
        if self.attempt_timeout != "auto":
            validation.check_limit("Policy.attempt_timeout", self.attempt_timeout)
        validation.check_kind("Policy.rate_limit", self.rate_limit, RateLimit)
        validation.check_kind("Policy.retry", self.retry, Retry)
        validation.check_kind("Policy.hedge", self.hedge, Hedge)
        validation.check_kind("Policy.budget", self.budget, Budget)
        validation.check_kind("Policy.breaker", self.breaker, Breaker)
        if self.fallback is not None and not callable(self.fallback):
            raise ConfigError(f"Policy.fallback must be a function of the error, not {self.fallback!r}")
        if self.safety is not None:
            validation.check_choice("Policy.safety", self.safety, Safety)
        if self.baggage is not None:
            validation.check_flag("Policy.baggage", self.baggage)
