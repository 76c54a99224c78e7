"""One policy for waiting and trying again, which holds across a chain of services."""

from hedgerow._config import load
from hedgerow._context import check, deadline, detached, override, remaining
from hedgerow._errors import CircuitOpen, ConfigError, DeadlineExceeded
from hedgerow._idempotency.release import release_key
from hedgerow._protect import protect
from hedgerow._settings import Breaker, Budget, Hedge, Policy, Retry, Shedding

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
