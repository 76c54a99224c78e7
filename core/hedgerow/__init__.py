"""One policy for waiting and trying again, which holds across a chain of services."""

from hedgerow._base.errors import CircuitOpen, ConfigError, DeadlineExceeded
from hedgerow._policy.files import load
from hedgerow._policy.settings import Breaker, Budget, Hedge, Policy, Retry, Shedding
from hedgerow._protect import protect
from hedgerow._runtime.scope import check, deadline, detached, override, remaining
from hedgerow._serving.idempotency.release import release_key

__all__ = [
    "Breaker",
    "Budget",
    "CircuitOpen",
    "ConfigError",
    "DeadlineExceeded",
    "Hedge",
    "Policy",
    "Retry",
    "Shedding",
    "check",
    "deadline",
    "detached",
    "load",
    "override",
    "protect",
    "release_key",
    "remaining",
]
