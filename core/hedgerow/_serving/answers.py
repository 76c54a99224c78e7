"""What a failed request is answered with, and how an error that became an answer is logged."""

import traceback
from collections.abc import Sequence
from typing import NamedTuple

from hedgerow._base import wire
from hedgerow._base.errors import DeadlineExceeded
from hedgerow._base.outcome import Status, Trouble, marked
from hedgerow._telemetry import summaries
from hedgerow._telemetry.providers import type_name

Pairs = Sequence[tuple[str, str]]

HINTS = frozenset({wire.RETRY_AFTER, wire.RETRY_AFTER_MS, wire.PUSHBACK})
STOPS = frozenset({wire.SHOULD_RETRY, wire.PUSHBACK})
ABOUT_REFUSAL = frozenset({wire.UNPROCESSED, wire.REFUSED})

# A handler may relay a failure from one protocol to the other.
_AS_HTTP: dict[Status | None, int] = {
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
}

# The most exceptions of one chain of causes that are looked at.
_LONGEST_CHAIN = 16


class ErrorAnswer(NamedTuple):
    """An answer that Hedgerow gives in a handler's place."""

    status: Status  # an HTTP status number, or the name of a gRPC code
    detail: str
    headers: Pairs


class Reason(NamedTuple):
    http: int
    grpc: str
    detail: str

    def answer(self, protocol: str, headers: Pairs) -> ErrorAnswer:
        return ErrorAnswer(self.http if protocol == "http" else self.grpc, self.detail, headers)


TOO_LATE = Reason(504, "DEADLINE_EXCEEDED", "The deadline passed.")
OVERLOADED = Reason(503, "UNAVAILABLE", "The server is overloaded.")
DEPENDENCY_DOWN = Reason(503, "UNAVAILABLE", "A dependency is unavailable.")
# Proxies and gRPC's own retries resend on 503 and UNAVAILABLE, and not all of them read "stop".
WRITE_FAILED = Reason(500, "UNKNOWN", "A dependency is unavailable, and the request may have had effects.")


def advice(protocol: str, wait: float | None, stop: bool) -> list[tuple[str, str]]:
    return wire.http_advice(wait, stop) if protocol == "http" else wire.grpc_advice(wait, stop)


def same_status(answered: Status, below: Status | None) -> bool:
    return _AS_HTTP.get(answered, answered) == _AS_HTTP.get(below, below)


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while len(chain) < _LONGEST_CHAIN and (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    return chain


def trouble_behind(error: BaseException, depth: int = 0) -> Trouble | None:
    """What an error that left the handler stands for. None leaves it to the framework."""
    for cause in _causes(error):
        if isinstance(cause, BaseExceptionGroup) and depth < _LONGEST_CHAIN:
            troubles = [trouble_behind(member, depth + 1) for member in cause.exceptions]
            return None if None in troubles else troubles[0]
        if isinstance(cause, DeadlineExceeded):
            return "deadline"
        if give_up := marked(cause):
            return give_up.trouble
    return None


def log_uncaught(name: str, consequence: str, error: BaseException) -> None:
    """The framework would have logged this error. Its message is left out, as that may hold a URL or body."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = "".join(
        f'\n  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    kind = type_name(error)
    message = "%s raised %s, and %s%s"
    summaries.warn(
        (name, kind, consequence, frames),
        message,
        name,
        kind,
        consequence,
        frames,
        fields={"error.type": kind},
    )
