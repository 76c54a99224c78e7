"""One policy for waiting and trying again, which holds across a chain of services."""

from hedgerow._base.errors import CircuitOpen, ConfigError, DeadlineExceeded
from hedgerow._base.outcome import RETRIED_BY_DEFAULT
from hedgerow._calling.explain import explain
from hedgerow._instrument import instrument, uninstrument
from hedgerow._policy.settings import Breaker, Budget, Hedge, Policy, RateLimit, Retry, Shedding
from hedgerow._protect import protect
from hedgerow._runtime.executor import ThreadPoolExecutor
from hedgerow._runtime.scope import check, deadline, detached, override, remaining
from hedgerow._runtime.watch import load
from hedgerow._serving.job import job
from hedgerow._serving.release import release_key
from hedgerow._targets.discovery import dns

__all__ = [
    "RETRIED_BY_DEFAULT",
    "Breaker",
    "Budget",
    "CircuitOpen",
    "ConfigError",
    "DeadlineExceeded",
    "Hedge",
    "Policy",
    "RateLimit",
    "Retry",
    "Shedding",
    "ThreadPoolExecutor",
    "check",
    "deadline",
    "detached",
    "dns",
    "explain",
    "instrument",
    "job",
    "load",
    "override",
    "protect",
    "release_key",
    "remaining",
    "uninstrument",
]
