"""What a call writes to the `hedgerow` logger: names and statuses, never a URL, header or message."""

import logging

from hedgerow._base.outcome import StopReason
from hedgerow._base.shared import shared

logger = logging.getLogger("hedgerow")

_EXPLANATIONS: dict[StopReason, str] = {
    "not_retryable": "this failure is not one that is retried",
    "unsafe": "the call is a write, and may have run",
    "attempts": "no attempts are left",
    "deadline": "time ran out, or the next wait is longer than the deadline or max_wait allows",
    "budget": "the retry budget is spent",
    "breaker": "the breaker is open",
    "server_stop": "the server said not to retry",
    "upstream_retry": "a caller further up is already retrying",
    "committed": "the response had begun, or the request cannot be sent again whole",
    "line_full": "too many calls are already waiting for the dependency",
    "no_replica": "no replica's address is known",
    "cancelled": "the call was cancelled",
}
_LEVELS = {"attempts": logging.WARNING, "deadline": logging.WARNING, "budget": logging.WARNING}


class _Warned:
    """The methods that were warned about. Past the limit, none are."""

    LIMIT = 1000

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.names: set[str] = set()


_warned = shared(_Warned)


def explain(reason: StopReason, attempts: int) -> str:
    return f"gave up after {attempts} attempt{'s' * (attempts != 1)} ({reason}): {_EXPLANATIONS[reason]}"


def retrying(name: str, target: str, number: int, failure: str | None, wait: float) -> None:
    logger.info(
        "%s to %s: attempt %d failed with %s; retrying in %.3f s", name, target, number, failure, wait
    )


def gave_up(name: str, target: str, reason: StopReason, attempts: int, failure: str | None) -> None:
    level = _LEVELS.get(reason, logging.INFO)
    if logger.isEnabledFor(level):
        logger.log(level, "%s to %s failed with %s; %s", name, target, failure, explain(reason, attempts))


def fell_back(name: str, target: str) -> None:
    logger.warning("%s to %s: served the fallback", name, target)


def undeclared(name: str, missed: str, fix: str) -> None:
    _warn_once(f"{name} is not {missed}, because nothing says that it is safe to repeat. {fix}", name)


def rate_limited_write(name: str, target: str) -> None:
    _warn_once(
        f"{name} to {target} was rate limited, and is not sent again, as it is a write that may have run. "
        "If the server limits before any work, say Policy(rate_limit=RateLimit()); "
        "if it honours idempotency keys, say safety='keyed'.",
        f"{name} {target}",
    )


def _warn_once(message: str, key: str) -> None:
    if key not in _warned.names and len(_warned.names) < _Warned.LIMIT:
        _warned.names.add(key)
        logger.warning("%s", message)
