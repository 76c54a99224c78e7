"""What a call writes to the `hedgerow` logger: names and statuses, never a URL, header or message."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

from opentelemetry import context
from opentelemetry.context import Context

from hedgerow._base.outcome import StopReason
from hedgerow._base.shared import shared
from hedgerow._telemetry import summaries
from hedgerow._telemetry.summaries import Fields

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
_WARNED_OF = ("attempts", "deadline", "budget", "line_full", "no_replica")
LIMITS = {
    "caller": "the deadline of this request's caller",
    "server": "this server's timeout",
    "block": "a deadline() block",
    "policy": "the policy's timeout",
    "call": "the call's own timeout",
    "default": "Hedgerow's default",
}

# Advice, for `advise`.
UNDECLARED_CUT = (
    "{name} was stopped by an inherited deadline, as nothing says that it is a write. If it is one, give the "
    "policy as {{{name!r}: Policy(safety='write')}}, or declare an idempotency_level for its service's reads "
    "in the .proto."
)
NO_LIMIT_OF_ITS_OWN = (
    "{name} to {target} outlasted a soft deadline or 30 s, and has no time limit of its own. "
    "Give its policy, or this server, a timeout. If the handler that made it only reads, "
    "say so with the server's safety=, and its caller's deadline will stop it."
)
RATE_LIMITED_WRITE = (
    "{name} to {target} was rate limited, and is not sent again, as it is a write that may have run. "
    "If the server limits before any work, say Policy(rate_limit=RateLimit()); "
    "if it honours idempotency keys, say safety='keyed'."
)
RANDOM_KEY = (
    "{name} to {target} gets a random idempotency key, so another delivery of its job would repeat it. "
    "Its body cannot be read twice, or the job has made too many different requests. "
    "Give it an idempotency-key header of your own."
)
KEY_LEFT_TO_SDK = (
    '"{pattern}" says safety="keyed", but instrument() adds no key to the requests of an SDK with '
    "retries of its own, such as those to {target}. Give the SDK an idempotency key yourself."
)
HELD_BACK_BAGGAGE = (
    "baggage is not sent to {target}, which is not known to be an inside host. "
    "Say Policy(baggage=True) to send it, or baggage=False to hold it back without this warning."
)


class Subject(NamedTuple):
    """The call that a record is about."""

    name: str
    target: str
    context: Context | None  # holds its span

    @contextlib.contextmanager
    def fields(self, more: Fields) -> Iterator[Fields]:
        """Within the block its span is current, which is where handlers look for a record's trace."""
        token = None if self.context is None else context.attach(self.context)
        try:
            yield {"hedgerow.operation": self.name, "hedgerow.target": self.target, **more}
        finally:
            if token is not None:
                context.detach(token)


class _Warned(set[str]):
    """The keys of the warnings that are given once. Past the limit, no more are given."""

    LIMIT = 1000
    reset = set.clear


_warned = shared(_Warned)


def explain(reason: StopReason, attempts: int) -> str:
    return f"gave up after {attempts} attempt{'s' * (attempts != 1)} ({reason}): {_EXPLANATIONS[reason]}"


def retrying(call: Subject, number: int, replica: str, failure: str | None, wait: float) -> None:
    if logger.isEnabledFor(logging.INFO):
        attempt = {"hedgerow.attempt.number": number, "hedgerow.replica": replica, "error.type": failure}
        with call.fields(attempt) as fields:
            message = "%s to %s: attempt %d failed with %s; retrying in %.3f s"
            logger.info(message, call.name, call.target, number, failure, wait, extra=fields)


def gave_up(call: Subject, reason: StopReason, attempts: int, failure: Fields) -> None:
    """`failure` holds the attributes that say more of it, as the call's span does."""
    if not logger.isEnabledFor(logging.WARNING if reason in _WARNED_OF else logging.INFO):
        return
    why = explain(reason, attempts)
    if source := failure.get("hedgerow.deadline.source"):
        why += f"; the limit was {LIMITS[str(source)]}"
    record = ("%s to %s failed with %s; %s", call.name, call.target, failure.get("error.type"), why)
    with call.fields(
        {"hedgerow.call.stop_reason": reason, "hedgerow.call.attempts": attempts, **failure}
    ) as fields:
        if reason in _WARNED_OF:
            summaries.warn((call.name, call.target, reason, *failure.values()), *record, fields=fields)
        else:
            logger.info(*record, extra=fields)


def fell_back(call: Subject) -> None:
    with call.fields({"hedgerow.call.fallback": True}) as fields:
        key = (call.name, call.target, "fallback")
        summaries.warn(key, "%s to %s: served the fallback", call.name, call.target, fields=fields)


def undeclared(call: Subject, missed: str, fix: str) -> None:
    message = f"{call.name} is not {missed}, because nothing says that it is safe to repeat. {fix}"
    warn_once(call, message, call.name)


def advise(call: Subject, advice: str) -> None:
    warn_once(call, advice.format(name=call.name, target=call.target))


def overran(call: Subject, seconds: float) -> None:
    message = (
        "%s ran %.1f s past its deadline. Nothing can interrupt a blocking function: "
        "intercept the client inside it, or give that client remaining() as its timeout"
    )
    with call.fields({}) as fields:
        summaries.warn((call.name, call.target, "overran"), message, call.name, seconds, fields=fields)


def warn_once(call: Subject, message: str, key: str = "") -> None:
    """Once for each message, or for all the messages with one `key`."""
    key = key or message
    if key not in _warned and len(_warned) < _Warned.LIMIT:
        _warned.add(key)
        with call.fields({}) as fields:
            logger.warning("%s", message, extra=fields)
