"""What a failed request is answered with, and which hints go with an answer."""

import traceback
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from hedgerow._base import chance, wire
from hedgerow._base.errors import DeadlineExceeded
from hedgerow._base.outcome import CALLERS_FAULT, RATE_LIMITED, Status, Trouble, give_up_behind, marked
from hedgerow._serving.deadlines import RequestDeadline
from hedgerow._telemetry import summaries
from hedgerow._telemetry.providers import type_name

Pairs = Sequence[tuple[str, str]]
Value = TypeVar("Value", bound=str | bytes)

HINTS = frozenset({wire.RETRY_AFTER, wire.RETRY_AFTER_MS, wire.PUSHBACK})
STOPS = frozenset({wire.SHOULD_RETRY, wire.PUSHBACK})
UNPROCESSED_HEADERS = frozenset({wire.UNPROCESSED, wire.REFUSED})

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


class Answers:
    """Of one request. `repeatable` says that its handler may safely run again."""

    refused = False  # the answer may say that nothing was done, since no handler ran

    def __init__(
        self, protocol: str, hop: RequestDeadline, method: str, path: str, *, repeatable: bool
    ) -> None:
        self._protocol = protocol
        self._hop = hop
        self._method = method
        self._path = path
        self._repeatable = repeatable

    def overloaded(self) -> ErrorAnswer:
        self.refused, wait = True, 0.1 + 0.2 * chance.draw()
        headers = [*wire.advice(self._protocol, wait, False), (wire.UNPROCESSED, "true")]
        return OVERLOADED.answer(self._protocol, self.own_headers(None, headers))

    def late(self) -> ErrorAnswer:
        return self._in_handlers_place(TOO_LATE, None)

    def for_error(self, error: BaseException) -> ErrorAnswer | None:
        """None if its cause is not known."""
        trouble = trouble_behind(error)
        if trouble is None:
            return None
        down = DEPENDENCY_DOWN if self._may_be_repeated() else WRITE_FAILED
        return self._in_handlers_place(TOO_LATE if trouble == "deadline" else down, error)

    def own_headers(
        self, status: Status | None, headers: Sequence[tuple[str, Value]], error: BaseException | None = None
    ) -> Sequence[tuple[str, Value | str]]:
        """The headers or trailers to send with the handler's own answer: `headers` itself if none changes.

        `status` is None while that is not known. `error` is the one that the handler is dealing with.
        """
        names = {name.lower() for name, _ in headers}
        dropped, added = names & UNPROCESSED_HEADERS, []
        # Unless we refused the request, such a header was relayed and says nothing of what was done here.
        if self.refused and wire.UNPROCESSED in names:
            added = [
                (wire.UNPROCESSED, "true"),
                (wire.REFUSED, wire.request_digest(self._method, self._path)),
            ]
        if status is not None and status != "OK" and not (isinstance(status, int) and status < 400):
            wait, stop = self._hints(status, error) if names.isdisjoint(HINTS) else (None, False)
            if status in RATE_LIMITED and self._hop.rate_limited and not self._may_be_repeated():
                # Callers take this status to mean that nothing was done, but the handler has run.
                dropped |= names & STOPS
                added += wire.advice("http", wait, False) if self._protocol == "http" else []
                added += wire.advice(self._protocol, None, True)
            else:
                added += wire.advice(self._protocol, wait, stop and names.isdisjoint(STOPS))
        if not (dropped or added):
            return headers
        return [*(pair for pair in headers if pair[0].lower() not in dropped), *added]

    def with_hints(
        self, headers: Sequence[tuple[str, Value]], hints: Pairs
    ) -> Sequence[tuple[str, Value | str]]:
        """An application's headers, with the hints of one of our answers unless it gave its own."""
        names = {name.lower() for name, _ in headers}
        return [*self.own_headers(None, headers), *(hints if names.isdisjoint(HINTS | STOPS) else ())]

    def _may_be_repeated(self) -> bool:
        hop = self._hop
        # A keyed handler runs once, however often it is called. A read that has written would write again.
        return hop.keyed or (self._repeatable and not (hop.declared_read and hop.is_write))

    def _hints(self, status: Status, error: BaseException | None) -> tuple[float | None, bool]:
        """The wait and the stop to pass on with a failed answer."""
        if status in CALLERS_FAULT:
            return None, False
        if cause := give_up_behind(error):
            return cause.wait, cause.stop
        if (latest := self._hop.latest) is None:
            return None, False
        # The latest call may have nothing to do with this failure, and its hint could be an hour long.
        same_status = _AS_HTTP.get(status, status) == _AS_HTTP.get(latest.status, latest.status)
        return latest.wait if status in RATE_LIMITED or same_status else None, latest.stop

    def _in_handlers_place(self, reason: Reason, error: BaseException | None) -> ErrorAnswer:
        answer = reason.answer(self._protocol, ())
        wait, stop = self._hints(answer.status, error) if self._may_be_repeated() else (None, True)
        return answer._replace(headers=wire.advice(self._protocol, wait, stop))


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


def log_out_of_time(name: str, error: BaseException) -> None:
    """The error's message is left out, as that may hold a URL or a body."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = "".join(
        f'\n  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    kind = type_name(error)
    message = "%s raised %s, because its caller's deadline ran out%s"
    summaries.warn((name, kind, frames), message, name, kind, frames, fields={"error.type": kind})
