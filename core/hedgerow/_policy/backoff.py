"""How long to wait before the next attempt. `chance` is a random number in [0, 1)."""

import math

from hedgerow._policy.settings import Retry

# A rate limiter that names no wait is unlikely to relent within milliseconds.
RATE_LIMIT_BACKOFF = 1.0
_FIRST_PROBE, _LATEST_PROBE = 0.05, 1.0
_LATE_TIMER = 0.05

# The share of the ceiling that each kind of jitter starts at, and the share that it spans.
_JITTER = {"full": (0.0, 1.0), "equal": (0.5, 0.5), "grpc": (0.8, 0.4)}


def _ceiling(initial: float, multiplier: float, retry_number: int, cap: float) -> float:
    try:
        return min(initial * float(multiplier) ** (retry_number - 1), cap)
    except OverflowError:
        return cap if initial else 0.0


def backoff(retry: Retry, retry_number: int, chance: float) -> float:
    start, span = _JITTER[retry.jitter]
    ceiling = _ceiling(retry.initial_backoff, retry.multiplier, retry_number, retry.max_backoff)
    return ceiling * (start + span * chance)


def rate_limit_backoff(retry: Retry, retry_number: int) -> float:
    """The least wait after a 429 with no hint."""
    initial = max(retry.initial_backoff, RATE_LIMIT_BACKOFF)
    return _ceiling(initial, retry.multiplier, retry_number, max(retry.max_backoff, RATE_LIMIT_BACKOFF))


def rate_limit_waits(retry: Retry, hint: float | None, retries: int) -> float:
    """The longest that one call alone would wait over its retries, if each were rate limited."""
    waits = (rate_limit_backoff(retry, n + 1) if hint is None else hint for n in range(min(retries, 100)))
    return sum(above(wait, math.inf, 1.0) + _LATE_TIMER for wait in waits)


def probe_backoff(retry: Retry, probe_number: int, chance: float) -> float:
    """Many calls wait behind one probe, so it is cheap, and never long in coming."""
    initial = max(retry.initial_backoff, _FIRST_PROBE)
    return _ceiling(initial, 2, probe_number, max(initial, _LATEST_PROBE)) * (0.5 + chance / 2)


def above(least: float, room: float, chance: float) -> float:
    """Spread out callers that were given the same wait, without pushing it past `room` if it fitted."""
    return least + chance * max(min(max(least * 0.2, 0.01), (room - least) / 2), 0)
