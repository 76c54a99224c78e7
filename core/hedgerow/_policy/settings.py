"""The public settings. They are frozen, safe to share, and checked when built. Times are seconds."""

import enum
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from hedgerow._base.errors import ConfigError
from hedgerow._base.outcome import GRPC_CODES, Status
from hedgerow._base.validation import check_choice, check_count, check_kind, check_limit, check_number

Safety = Literal["read", "idempotent", "keyed", "write"]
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
    """When to try again. `attempts` includes the first.

    Retry n waits up to `min(initial_backoff * multiplier ** (n - 1), max_backoff)`, or a little over the
    server's hint. A wait over `max_wait` ends the call. `on` replaces the statuses that are retried.
    """

    attempts: int = 3
    initial_backoff: float = 0.05
    max_backoff: float = 2.0
    multiplier: float = 2.0
    jitter: Jitter = "full"
    max_wait: float = 30.0
    on: Collection[int | str | enum.Enum] | None = None

    def __post_init__(self) -> None:
        check_count("Retry.attempts", self.attempts, least=1)
        check_number("Retry.initial_backoff", self.initial_backoff)
        check_number("Retry.max_backoff", self.max_backoff)
        self._check_multiplier()
        check_choice("Retry.jitter", self.jitter, Jitter)
        check_number("Retry.max_wait", self.max_wait)
        if self.on is not None:
            if isinstance(self.on, str | bytes) or not isinstance(self.on, Iterable):
                raise ConfigError(f"Retry.on must be a list of statuses, not {self.on!r}")
            object.__setattr__(self, "on", frozenset(map(_status, self.on)))

    def _check_multiplier(self) -> None:
        check_number("Retry.multiplier", self.multiplier, least=1)


@dataclass(frozen=True, kw_only=True)
class Hedge:
    """Send a slow read again after `delay`, or after the learned `percentile` of its latency."""

    delay: float | None = None
    percentile: float = 95
    attempts: int = 2

    def __post_init__(self) -> None:
        if self.delay is not None:
            check_number("Hedge.delay", self.delay)
        check_number("Hedge.percentile", self.percentile, above=True, most=99.99)
        check_count("Hedge.attempts", self.attempts, least=2)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Keep the retries and hedges of the last `window` within `ratio` x its successes + `reserve`."""

    ratio: float = 0.1
    reserve: int = 10
    window: float = 10.0

    def __post_init__(self) -> None:
        check_number("Budget.ratio", self.ratio)
        check_count("Budget.reserve", self.reserve, least=0)
        check_number("Budget.window", self.window, least=0.001)


@dataclass(frozen=True, kw_only=True)
class Breaker:
    """Stop calling a replica for `cooldown`, then send one probe.

    It opens after `consecutive` failures, or when `failure_ratio` of at least `min_calls` calls in the
    last `window` failed.
    """

    failure_ratio: float = 0.5
    min_calls: int = 20
    window: float = 10.0
    consecutive: int = 10
    cooldown: float = 30.0

    def __post_init__(self) -> None:
        check_number("Breaker.failure_ratio", self.failure_ratio, above=True, most=1)
        check_count("Breaker.min_calls", self.min_calls, least=1)
        check_number("Breaker.window", self.window, least=0.001)
        check_count("Breaker.consecutive", self.consecutive, least=1)
        check_number("Breaker.cooldown", self.cooldown, above=True)


@dataclass(frozen=True, kw_only=True)
class Shedding:
    """Refuse the requests that a server cannot carry. Without `max_concurrent`, the limit adapts."""

    max_concurrent: int | None = None

    def __post_init__(self) -> None:
        if self.max_concurrent is not None:
            check_count("Shedding.max_concurrent", self.max_concurrent, least=1)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How long a call may take, and when it is sent again.

    `timeout` covers the whole call, and `attempt_timeout` one attempt's wait for its first response.
    `fallback(error)` gives the result when the dependency failed. `safety` overrides what the method
    declares. `retry=None` and `budget=None` turn those off.
    """

    timeout: float | None = None
    attempt_timeout: float | None = None
    retry: Retry | None = Retry()
    hedge: Hedge | None = None
    budget: Budget | None = Budget()
    breaker: Breaker | None = None
    fallback: Callable[[Exception], Any] | None = None
    safety: Safety | None = None

    def __post_init__(self) -> None:
        check_limit("Policy.timeout", self.timeout)
        check_limit("Policy.attempt_timeout", self.attempt_timeout)
        check_kind("Policy.retry", self.retry, Retry)
        check_kind("Policy.hedge", self.hedge, Hedge)
        check_kind("Policy.budget", self.budget, Budget)
        check_kind("Policy.breaker", self.breaker, Breaker)
        if self.fallback is not None and not callable(self.fallback):
            raise ConfigError(f"Policy.fallback must be a function of the error, not {self.fallback!r}")
        if self.safety is not None:
            check_choice("Policy.safety", self.safety, Safety)
