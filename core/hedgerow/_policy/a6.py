"""Settings that only a gRPC service config can make. The engine gives them gRFC A6's meaning."""

from dataclasses import dataclass

from hedgerow._base.outcome import Status
from hedgerow._policy.settings import Policy, Retry


@dataclass(frozen=True, kw_only=True)
class Throttle:
    """`retryThrottling`, which stands in for the policy's budget."""

    max_tokens: float
    token_ratio: float


@dataclass(frozen=True, kw_only=True)
class A6Retry(Retry):
    """`retryPolicy`: pushback is exact and restarts the backoff, and the backoff may shrink."""

    _least_multiplier = 0


@dataclass(frozen=True, kw_only=True)
class A6Policy(Policy):
    """One `methodConfig` entry. Its `timeout` covers streams, whatever name it was found under."""

    throttle: Throttle | None = None
    wait_for_ready: bool | None = None
    # Set by a `hedgingPolicy`: these start the next attempt at once, and every other code is final.
    non_fatal: frozenset[Status] | None = None
