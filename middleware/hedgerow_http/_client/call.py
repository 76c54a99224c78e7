"""The part of an HTTP call that is the same for every client library. Each redirect hop is one call."""

import contextvars
import functools
import math
import urllib.parse
from collections.abc import Mapping
from typing import Any, Literal, Self

from hedgerow import DeadlineExceeded
from hedgerow.adapter import (
    DEFAULT_TIMEOUT,
    Attempt,
    Call,
    Description,
    Failure,
    GiveUp,
    Outcome,
    Sender,
    from_finalizer,
    now,
    wire,
)
from hedgerow_http._client.client import HttpClient, Origin
from hedgerow_http._methods import method_attributes, redacted

# Libraries take zero to mean no limit, or no blocking.
_SHORTEST = 0.0001
# Longer limits overflow a socket's.
_LONGEST = 9_999_999.0


class Exchange:
    """One `send` of a client: its redirects, its authentication round trips and its body."""

    __slots__ = ("client", "own", "started", "limit", "sends")

    def __init__(self, client: HttpClient, method: str, origin: Origin, path_and_query: str) -> None:
        self.client = client
        self.own = (method, origin, path_and_query.partition("?")[0])
        self.started = now()
        policy = client.client.policy_for(client.operation(method, origin), self.own[2])
        self.limit = self.started + (policy.timeout or math.inf)
        self.sends = 0


current_exchange: contextvars.ContextVar[Exchange | None] = contextvars.ContextVar(
    "hedgerow.http", default=None
)


def shrunk(own: float | None, left: float) -> float | None:
    """A library's own limit, made to end within `left` seconds."""
    if left == math.inf or (own is not None and own < left):
        return own
    return min(max(left, _SHORTEST), _LONGEST)


_success = functools.lru_cache(400)(functools.partial(Outcome, "ok"))


class HttpSender(Sender):
    def __init__(
        self, client: HttpClient, method: str, origin: Origin, path_and_query: str, headers: Mapping[str, str]
    ) -> None:
        self._client = client
        self._method = method
        self._headers = headers
        self._path, _, self._query = path_and_query.partition("?")
        self.origin = origin
        exchange = current_exchange.get()
        if exchange is None or exchange.client is not client:
            exchange = Exchange(client, method, origin, self._path)
        self._exchange = exchange
        self._earlier_sends = exchange.sends

    def call(
        self, body: Literal["memory", "rewindable", "once"], read_limit: float | None, *, by_default: bool
    ) -> Call[Self]:
        """`read_limit` is the library's own. `by_default`: nobody has said anything about limits."""
        exchange = self._exchange
        description = Description(
            self._client.operation(self._method, self.origin),
            self._path,
            default_timeout=DEFAULT_TIMEOUT - (now() - exchange.started) if by_default else None,
            body=body,
            not_after=exchange.limit,
            library_timeout=read_limit,
            incidental=exchange.own != (self._method, self.origin, self._path),
            foreign=exchange.sends > 0 and self.origin != exchange.own[1],
        )
        return Call(self._client.client, description, self)

    def replica_of(self, replica: str | None) -> Origin:
        return self._client.origins.get(replica or "", self.origin)

    def own_headers(self, attempt: Attempt) -> dict[str, str]:
        self._exchange.sends += 1
        return attempt.headers()

    def request_headers(self) -> Mapping[str, str]:
        return self._headers

    def amend(self, answer: Any, give_up: GiveUp) -> Any:
        """A refusal is true of its own attempt, but an earlier one may have run."""
        if give_up.may_have_run and not isinstance(answer, Exception):
            answer.headers.pop(wire.UNPROCESSED, None)
        return answer

    def outcome(self, attempt: Attempt, status: int, headers: Any) -> Outcome:
        """Both libraries' headers ignore case and join repeated values."""
        if status >= 400:
            stop = wire.says(headers, wire.SHOULD_RETRY, "false")
            unprocessed = wire.proves_unprocessed(headers, self._method, urllib.parse.unquote(self._path))
            return Outcome("status", status, wire.read_retry_after(headers), stop, unprocessed)
        if status >= 300 and (location := headers.get("location", "")):
            # A replica that names itself must not look like another origin, or credentials are dropped.
            replica = str(self.replica_of(attempt.replica))
            if location.startswith(replica) and location[len(replica) :][:1] in ("", "/", "?"):
                headers["location"] = f"{self.origin}{location[len(replica) :]}"
        return _success(status)

    def describe(self, replica: str | None, number: int) -> dict[str, Any]:
        attributes = _attributes(self._method, self.replica_of(replica)).copy()
        attributes["url.full"] += f"{self._path}?{redacted(self._query)}" if self._query else self._path
        if resends := self._earlier_sends + number - 1:
            attributes["http.request.resend_count"] = resends
        return attributes

    def body_failed(self, attempt: Attempt, error: BaseException) -> Exception | None:
        """End the call. If the deadline is the cause, give the error to raise in this one's place."""
        if not isinstance(error, Exception):
            attempt.finish(Outcome("cancelled"))
        elif isinstance(error, DeadlineExceeded) or attempt.time_left() <= 0:
            timeout = self.own_error(DeadlineExceeded, "the deadline passed while the body was being read")
            attempt.finish(Failure(Outcome("timeout"), timeout))
            return timeout
        else:
            attempt.finish(Failure(Outcome("lost"), error))
        return None


@functools.lru_cache(1024)
def _attributes(method: str, origin: Origin) -> dict[str, Any]:
    address = {"server.address": origin.host, "server.port": origin.port, "url.full": str(origin)}
    return method_attributes(method) | address


class Body:
    """Ends the call's spans if its response is dropped unread."""

    attempt: Attempt | None

    def settle(self) -> None:
        attempt, self.attempt = self.attempt, None
        if attempt is not None:
            attempt.finish()

    def __del__(self) -> None:
        if self.attempt is not None:
            from_finalizer(self.attempt.finish)
