"""The part of an HTTP call that is the same for every client library."""

import abc
import functools
import math
import ssl
from collections.abc import Mapping
from typing import Any, Literal, Self

from hedgerow import DeadlineExceeded
from hedgerow.adapter import Attempt, Call, Description, Failure, GiveUp, Outcome, OwnError, Sender, now
from hedgerow.adapter._toolkit import DEFAULT_TIMEOUT, from_finalizer, wire
from hedgerow_http._client import vendors
from hedgerow_http._client.client import HttpClient
from hedgerow_http._client.exchange import Exchange, current_exchange
from hedgerow_http._client.origins import KEPT_ORIGINS, Endpoint, Origin
from hedgerow_http._client.progress import AttemptProgress
from hedgerow_http._methods import method_attributes, redacted, redacted_path

# How much of a failed response's body is read ahead, so that it holds no connection while its call waits.
READ_AHEAD_BYTES = 64 * 1024
READ_AHEAD_SECONDS = 1.0

BodyKind = Literal["memory", "rewindable", "once"]
ErrorKind = Literal["timeout", "lost", "local"]

_LONGEST_CHAIN = 8

_success = functools.lru_cache(400)(functools.partial(Outcome, "ok"))


def is_signed(headers: Mapping[str, Any]) -> bool:
    if (value := headers.get("authorization")) is None:
        return "signature" in headers
    scheme = (value.decode("latin-1") if isinstance(value, bytes) else value).partition(" ")[0]
    return scheme.lower() not in ("bearer", "basic") or "signature" in headers


class HttpSender(Sender):
    """`identity` is what `Exchange.is_own` compares. Lookups in `headers` must ignore case."""

    def __init__(
        self, client: HttpClient, identity: object, endpoint: Endpoint, query: str, headers: Mapping[str, str]
    ) -> None:
        self.client = client
        self.endpoint = endpoint
        self._query = query
        self._headers = headers
        self.signed = is_signed(headers)
        # A handler may have forwarded these from its own request. A signature may cover them, though.
        self.stale_headers = frozenset[str]() if self.signed else wire.OF_ONE_ATTEMPT
        exchange = current_exchange.get()
        if exchange is None or exchange.client is not client or exchange.ended:
            exchange = Exchange(client, lambda: endpoint)
        self.exchange = exchange
        self._own = exchange.is_own(identity, endpoint)
        self._operation = client.operation(endpoint.method, endpoint.origin)
        self._earlier_sends = exchange.sends
        self._running: dict[int, AttemptProgress] = {}

    # What each library supplies

    @abc.abstractmethod
    def error_kind(self, error: Exception) -> tuple[ErrorKind, bool]:
        """What an error of the library's means, and whether its type shows that nothing was sent."""

    @abc.abstractmethod
    def own_error(self, kind: OwnError, message: str, stage: str = "unknown") -> Exception:
        """A `kind` that is also the library's connect error, or its timeout for that stage of an attempt."""

    def edit_headers(self, response: Any, changes: Mapping[str, str | None]) -> None:
        for name, value in changes.items():
            if value is None:
                response.headers.pop(name, None)
            else:
                response.headers[name] = value

    # What each library uses

    def new_call(
        self, body: BodyKind, read_limit: float | None, *, total: float | None = None, unlimited: bool = False
    ) -> Call[Self]:
        """`read_limit` and `total` are the library's timeouts. `unlimited` asks for Hedgerow's default."""
        exchange, is_first = self.exchange, self._own and not self._earlier_sends
        previous_attempts, timeout = vendors.sdk_attempts(self._headers, self.endpoint)
        description = Description(
            self._operation,
            self.endpoint.path,
            timeout=total if timeout is None else timeout,
            default_timeout=DEFAULT_TIMEOUT - (now() - exchange.started) if unlimited else None,
            body=body,
            not_after=math.inf if is_first else exchange.limit(),
            began=exchange.started if is_first else math.inf,
            library_timeout=read_limit,
            previous_attempts=previous_attempts,
            incidental=not self._own,
            foreign=exchange.redirected and exchange.is_foreign(self.endpoint),
        )
        return Call(self.client.core, description, self)

    def begin(self, progress: AttemptProgress) -> dict[str, str]:
        """Give the attempt's headers. They replace the request's, and `stale_headers` are to go."""
        if self.signed:
            progress.signed_headers = self._headers
        self._running[progress.attempt.number] = progress
        self._has_deadline = progress.attempt.time_left() < math.inf
        self.exchange.sends += 1
        return progress.headers()

    def replica_of(self, replica: str | None) -> Origin:
        origin = self.endpoint.origin
        found = Origin.parse(replica) if replica and self._operation.replicas else None
        return origin if found is None else found._replace(scheme=origin.scheme)

    def answered(self, progress: AttemptProgress, status: int) -> bool:
        """Its response has begun. Say whether it is a failed one."""
        progress.stage = "answered"
        # A failed response stays under the attempt's own limit, so that one which stalls is retried.
        if status < 400:
            progress.attempt.responded()
            for other in tuple(self._running.values()):
                other.overtaken = True
        return status >= 400

    def outcome(self, attempt: Attempt, response: Any, status: int, error_body: bytes = b"") -> Outcome:
        """For a response that `send` is about to return."""
        self._running.pop(attempt.number, None)
        if status >= 400:
            return vendors.failed_outcome(self.endpoint, status, response.headers, error_body)
        if status >= 300 and (location := response.headers.get("location", "")):
            # A replica that names itself must not look like another origin, or credentials are dropped.
            replica = str(self.replica_of(attempt.replica))
            if location.startswith(replica) and location[len(replica) :][:1] in ("", "/", "?"):
                location = f"{self.endpoint.origin}{location[len(replica) :]}"
                self.edit_headers(response, {"location": location})
            self.exchange.redirected = True
            if self._own and status in (307, 308):
                self.exchange.moved(self.endpoint, location)
        return _success(status)

    def body_failed(self, attempt: Attempt, error: BaseException) -> Exception | None:
        """End a streamed call. If the deadline is the cause, give the error to raise in this one's place."""
        if not isinstance(error, Exception):
            attempt.finish(Outcome("cancelled"))
        elif isinstance(error, DeadlineExceeded) or attempt.time_left() <= 0:
            timeout = self.own_error(DeadlineExceeded, "the deadline passed while the body was being read")
            attempt.finish(Failure(Outcome("timeout"), timeout))
            return timeout
        else:
            attempt.finish(Failure(Outcome("lost"), error))
        return None

    # What the call asks

    def classify(self, attempt: Attempt, error: Exception) -> Failure:
        kind, unsent = self.error_kind(error)
        late = type(error) is DeadlineExceeded or (kind != "local" and attempt.time_left() <= 0)
        if late or (kind == "timeout" and attempt.nearly_expired()):
            failure = self.timed_out(attempt, "no response came in time", unsent)
            failure.error.__cause__ = error
            return failure
        progress = self._running.pop(attempt.number, None)
        if kind == "lost" and self._operation.replicas is None and _is_bad_certificate(error):
            kind = "local"  # it will be as bad the next time
        return Failure(Outcome(kind, unsent=unsent or (progress is not None and progress.unsent)), error)

    def timed_out(self, attempt: Attempt, message: str, unsent: bool = False) -> Failure:
        progress = self._running.pop(attempt.number, None)
        stage = "unknown" if progress is None else progress.stage
        stage = "connecting" if unsent and stage == "unknown" else stage
        if unsent := stage in ("queued", "connecting"):
            message = "no connection was made in time"
        return Failure(Outcome("timeout", unsent=unsent), self.own_error(DeadlineExceeded, message, stage))

    def amend(self, answer: Any, give_up: GiveUp) -> Any:
        if isinstance(answer, Exception):
            if give_up.reason == "deadline" and isinstance(answer, DeadlineExceeded):
                vendors.ran_out_of_time(self._headers, self.endpoint)
            return answer
        changes: dict[str, str | None] = {}
        # The server said that this attempt did no work, but an earlier one may have.
        if give_up.may_have_run and wire.UNPROCESSED in answer.headers:
            changes[wire.UNPROCESSED] = None
        # An SDK is told to stop, unless Hedgerow made no decision about a retry, as for a write.
        no_time = give_up.reason == "deadline" and self._has_deadline
        tried = give_up.attempts > 1 or no_time or give_up.reason in ("budget", "breaker", "line_full")
        if tried and not give_up.declined_to_wait:
            changes |= vendors.stop_headers(self._headers)
        if changes:
            self.edit_headers(answer, changes)
        return answer

    def request_headers(self) -> Mapping[str, str]:
        return self._headers

    def describe(self, replica: str | None, number: int) -> dict[str, Any]:
        attributes = _attributes(self.endpoint.method, self.replica_of(replica)).copy()
        path = redacted_path(self.endpoint.path)
        attributes["url.full"] += f"{path}?{redacted(self._query)}" if self._query else path
        if resends := self._earlier_sends + number - 1:
            attributes["http.request.resend_count"] = resends
        return attributes


@functools.lru_cache(KEPT_ORIGINS)
def _attributes(method: str, origin: Origin) -> dict[str, Any]:
    address = {"server.address": origin.host, "server.port": origin.port, "url.full": str(origin)}
    return method_attributes(method) | address


def _is_bad_certificate(error: BaseException) -> bool:
    """Each library wraps the error of the one below in a way of its own."""
    for _ in range(_LONGEST_CHAIN):
        if isinstance(error, ssl.SSLCertVerificationError):
            return True
        inner = (getattr(error, "reason", None), *error.args, error.__cause__)
        error = next((each for each in inner if isinstance(each, BaseException)), error)
    return False


class StreamedBody:
    """Ends the call's spans when it is closed, or dropped unread."""

    unfinished: Attempt | None = None

    def settle(self) -> None:
        attempt, self.unfinished = self.unfinished, None
        if attempt is not None:
            attempt.finish()

    def __del__(self) -> None:
        if self.unfinished is not None:
            from_finalizer(self.unfinished.finish)
