"""How long to wait before the next attempt. `chance` is a random number in [0, 1)."""

from hedgerow._policy.settings import Retry

# A rate limiter that names no wait is unlikely to relent within milliseconds.
_RATE_LIMIT_BACKOFF = 1.0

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
    """The wait after a 429 with no hint."""
    initial = max(retry.initial_backoff, _RATE_LIMIT_BACKOFF)
    return _ceiling(initial, retry.multiplier, retry_number, max(retry.max_backoff, _RATE_LIMIT_BACKOFF))


def above(least: float, room: float, chance: float) -> float:
    """Spread out callers that were given the same wait, without pushing it past `room` if it fitted."""
    return least + chance * max(min(max(least * 0.2, 0.01), (room - least) / 2), 0)
