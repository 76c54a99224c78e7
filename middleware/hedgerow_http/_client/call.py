"""The part of an HTTP call that is the same for every client library. Each redirect hop is one call."""

import contextvars
import functools
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from hedgerow._base import clock, wire
from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._base.errors import DeadlineExceeded
from hedgerow._base.outcome import CANCELLED, TIMEOUT, Outcome
from hedgerow._calling.call import DEFAULT_TIMEOUT, Call
from hedgerow._calling.engine import Attempt
from hedgerow._runtime.scope import current_scope
from hedgerow._runtime.timers import from_finalizer
from hedgerow_http._client.client import HttpClient, Origin
from hedgerow_http._methods import redacted

# Libraries take zero to mean no limit, or no blocking.
_SHORTEST = 0.0001


class Exchange:
    """One `send` of a client: its redirects, its authentication round trips and its body."""

    __slots__ = ("client", "started", "limit", "sends")

    def __init__(self, client: HttpClient, method: str, path: Callable[[], str]) -> None:
        self.client = client
        self.started = clock.now()
        self.limit = self.started + (client.policy(method, path).timeout or NEVER)
        self.sends = 0


current_exchange: contextvars.ContextVar[Exchange | None] = contextvars.ContextVar(
    "hedgerow.http", default=None
)


def shrunk(own: float | None, instant: float) -> float | None:
    """A library's own limit, made to end by `instant`."""
    if instant == NEVER:
        return own
    left = instant - clock.now()
    if own is not None and own < left:
        return own
    return _SHORTEST if left < _SHORTEST else min(left, LONGEST)


_success = functools.lru_cache(400)(functools.partial(Outcome, "ok"))


class HttpCall(Call):
    protocol = "http"
    has_body = True

    def __init__(
        self,
        client: HttpClient,
        method: str,
        origin: Origin,
        path_and_query: str,
        headers: Mapping[str, str],
        *,
        read_limited: bool,
        in_memory: bool,
    ) -> None:
        """`read_limited`: the library has a read limit of its own. `in_memory`: so is the request's body."""
        self._path, _, self._query = path_and_query.partition("?")
        self.origin = origin
        name, route, self.origins, self._attributes, self.safety_fix = client.destination(
            method, origin, self._path
        )
        exchange = current_exchange.get()
        if exchange is None or exchange.client is not client:
            exchange = Exchange(client, method, lambda: self._path)
        self._exchange = exchange
        self._earlier_sends = exchange.sends
        self._scope = scope = current_scope.get()
        self._limit = min(exchange.limit, clock.now() + (route.policy.timeout or NEVER))

        deadline = self.body_deadline()
        # With no limit at all, the wait for a response is bounded, but no streamed upload or download is.
        self._by_default = deadline == NEVER and not (read_limited or route.policy.attempt_timeout)
        self.default_limit = DEFAULT_TIMEOUT if self._by_default and not in_memory else None
        if self._by_default and in_memory:
            deadline = exchange.started + DEFAULT_TIMEOUT
        super().__init__(name, route, client.telemetry, scope, deadline)
        self.engine.hedging &= in_memory
        # The draft makes the key a quoted string.
        keyed = route.safety == "keyed" and wire.IDEMPOTENCY_KEY not in headers
        self._key = f'"{uuid.uuid4()}"' if keyed else None

    def body_deadline(self) -> float:
        """Asked again and again, since an inherited deadline lapses when the handler starts its response."""
        return min(self._limit, self._scope.deadline())

    def own_headers(self, attempt: Attempt) -> dict[str, str]:
        """They replace the request's. Its own attempt count must go too, as a proxy may have copied it."""
        self._exchange.sends += 1
        ours = self.wire_headers(attempt, NEVER if self._by_default else attempt.expires - clock.now())
        if self._key is not None:
            ours[wire.IDEMPOTENCY_KEY] = self._key
        return ours

    def drop_unprocessed(self, attempt: Attempt) -> None:
        del attempt.value.headers[wire.UNPROCESSED]

    def answered(self, attempt: Attempt, status: int, headers: Any) -> Outcome:
        """Both libraries' headers ignore case and join repeated values."""
        if status >= 400:
            stop = wire.says(headers, wire.SHOULD_RETRY, "false")
            unprocessed = wire.says(headers, wire.UNPROCESSED, "true")
            return Outcome("status", status, wire.read_retry_after(headers), stop, unprocessed)
        if status >= 300 and (location := headers.get("location", "")):
            # A replica that names itself must not look like another origin, or credentials are dropped.
            replica = str(self.origins[attempt.replica])
            if location.startswith(replica) and location[len(replica) :][:1] in ("", "/", "?"):
                headers["location"] = f"{self.origin}{location[len(replica) :]}"
        return _success(status)

    def result(self) -> Any:
        try:
            return super().result()
        finally:
            # The response refers to the call. Without this, only the cycle collector would free it.
            if (last := self.engine.last) is not None and last.error is None:
                last.value = None

    def describe(self, attempt: Attempt | None) -> dict[str, Any]:
        attributes = self._attributes[attempt.replica if attempt else 0].copy()
        attributes["url.full"] += f"{self._path}?{redacted(self._query)}" if self._query else self._path
        if resends := self._earlier_sends + (attempt.number - 1 if attempt else 0):
            attributes["http.request.resend_count"] = resends
        return attributes

    def body_failed(self, error: BaseException) -> Exception | None:
        """End the call. If the deadline is the cause, give the error to raise in this one's place."""
        if not isinstance(error, Exception):
            self.settle(CANCELLED)
        elif isinstance(error, DeadlineExceeded) or self.body_deadline() <= clock.now():
            timeout = self.own_error(DeadlineExceeded, "the deadline passed while the body was being read")
            self.settle(TIMEOUT, timeout)
            return timeout
        else:
            self.settle(Outcome("lost"), error)
        return None


class Body:
    """Ends the call's spans if its response is dropped unread."""

    owner: tuple[HttpCall, Attempt] | None

    def _open_call(self) -> HttpCall | None:
        """None also for a response that was thrown away for a retry."""
        owner = self.owner
        return owner[0] if owner is not None and owner[1] in owner[0].unsettled else None

    def settle(self) -> None:
        if call := self._open_call():
            call.settle()

    def __del__(self) -> None:
        if self.owner is not None and (call := self._open_call()):
            from_finalizer(call.settle)
