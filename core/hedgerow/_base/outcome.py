"""How an attempt or a call ended, in terms that no protocol owns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hedgerow._base.validation import check_choice

# An HTTP status number, or the name of a gRPC code.
Status = int | str

# In the order of their numbers.
GRPC_CODES = (
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
)

RETRIED_BY_DEFAULT: frozenset[Status] = frozenset({"UNAVAILABLE", 408, 429, 502, 503, 504, 529})
SERVER_FAULTS: frozenset[Status] = frozenset({"UNAVAILABLE", "INTERNAL", "UNKNOWN", *range(500, 1000)})
OUT_OF_TIME: frozenset[Status] = frozenset({"DEADLINE_EXCEEDED", 504})
RATE_LIMITED: frozenset[Status] = frozenset({"RESOURCE_EXHAUSTED", 429})
UNAVAILABLE: frozenset[Status] = frozenset({"UNAVAILABLE", 502, 503, 529})
STILL_RUNNING: frozenset[Status] = frozenset({"ABORTED", 409})
# Answers that blame the caller.
CALLERS_FAULT: set[Status] = {
    *(status for status in range(400, 500) if status not in (408, 424, 429)),
    *("INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "FAILED_PRECONDITION"),
    *("OUT_OF_RANGE", "UNIMPLEMENTED", "UNAUTHENTICATED", "ABORTED"),
}

Result = Literal[
    "ok",
    "status",  # the server answered with an error status
    "lost",  # the connection failed
    "raised",  # a protected function raised an error that its user calls transient
    "relayed",  # a protected function failed because a call inside it gave up on its dependency
    "timeout",  # no answer came in time
    "local",  # the caller's own mistake, or any error that says nothing about the dependency
    "cancelled",
]

StopReason = Literal[
    "ok",
    "not_retryable",
    "unsafe",
    "attempts",
    "deadline",
    "budget",
    "breaker",
    "server_stop",
    "upstream_retry",
    "committed",
    "line_full",
    "no_replica",
    "cancelled",
]


@dataclass(frozen=True, slots=True)
class Outcome:
    """What an adapter tells the engine about one attempt.

    Args:
        result: "ok"; "status" for an error that the server gave; "lost" for a failed connection; "timeout";
            "raised" for any other failure that may pass; "local" for one that says nothing of the server.
        status: The HTTP status number, or the name of the gRPC code.
        wait: The seconds that the server asked for before another attempt.
        stop: The server said not to retry.
        unprocessed: The server proved that it refused this request before any work.
        unsent: No byte of the request left.
        retry: The server said that a retry is worth it, whatever the status.
        replayed: The server gave the answer that it had stored under the request's idempotency key.
    """

    result: Result
    status: Status | None = None
    wait: float | None = None
    stop: bool = False
    unprocessed: bool = False
    unsent: bool = False
    retry: bool = False
    replayed: bool = False

    def __post_init__(self) -> None:
        check_choice("Outcome.result", self.result, Result)

    @property
    def server_fault(self) -> bool:
        return self.result in ("lost", "raised") or (self.result == "status" and self.status in SERVER_FAULTS)

    @property
    def did_nothing(self) -> bool:
        return self.unsent or self.unprocessed

    @property
    def rate_limited(self) -> bool:
        """Without a hint, RESOURCE_EXHAUSTED is as likely to mean a message over the size limit."""
        hinted = self.status in ("RESOURCE_EXHAUSTED", 403) or self.result == "raised"
        return self.status == 429 or (hinted and self.wait is not None)

    @property
    def out_of_time(self) -> bool:
        return self.result == "timeout" or self.status in OUT_OF_TIME


OK = Outcome("ok")
TIMEOUT = Outcome("timeout")
LOCAL = Outcome("local")
CANCELLED = Outcome("cancelled")

# What a server answers in place of an uncaught error: 504 or DEADLINE_EXCEEDED, 503 or UNAVAILABLE.
Trouble = Literal["deadline", "unavailable"]


class GiveUp(NamedTuple):
    """What a failed call leaves behind for the handler that made it."""

    reason: StopReason
    trouble: Trouble | None = None
    wait: float | None = None
    stop: bool = False
    write: bool = False  # another call in its place might repeat an effect
    at: float = 0.0
    status: Status | None = None  # of the last answer
    attempts: int = 0
    may_have_run: bool = False  # some attempt, whatever the last answer says of its own
    declined_to_wait: bool = False  # for longer than is reasonable, though no deadline forbade it


_MARK = "_hedgerow_give_up"


def mark(error_or_response: object, give_up: GiveUp) -> None:
    """An answer that takes no attributes, as a third party's may not, goes unmarked."""
    getattr(error_or_response, "__dict__", {})[_MARK] = give_up


def add_note(error: BaseException, note: str) -> None:
    """As `error.add_note`, but once, and also on an error that is frozen."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def marked(error: BaseException) -> GiveUp | None:
    """The give-up that `error` itself stands for. `raise_for_status()` errors carry it on their response."""
    for carrier in (error, vars(error).get("response")):
        give_up = getattr(carrier, _MARK, None)
        if isinstance(give_up, GiveUp):
            return give_up
    return None


def errors_behind(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, its causes and the members of its groups, the nearest first."""
    pending, seen = [error], set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            yield error
            pending.append(error.__cause__ or error.__context__)
            pending.extend(reversed(error.exceptions) if isinstance(error, BaseExceptionGroup) else ())


def give_up_behind(error: BaseException | None) -> GiveUp | None:
    return next(filter(None, map(marked, errors_behind(error))), None)
