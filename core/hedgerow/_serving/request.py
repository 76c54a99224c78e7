"""One incoming request, from its arrival to its end, for every kind of server and consumer."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Self

from opentelemetry import context

from hedgerow._base import clock, wire
from hedgerow._base.clock import NEVER
from hedgerow._base.errors import ConfigError
from hedgerow._base.outcome import OUT_OF_TIME, Status
from hedgerow._base.shared import notice_fork
from hedgerow._policy.settings import Safety
from hedgerow._runtime.scope import Scope, current_scope, leave
from hedgerow._serving import answers, spans
from hedgerow._serving.answers import Answers, ErrorAnswer, Value
from hedgerow._serving.deadlines import RequestDeadline
from hedgerow._serving.release import current_release
from hedgerow._serving.server import Server
from hedgerow._serving.shedding.limiter import Permit

_current: ContextVar["Request | None"] = ContextVar("hedgerow.request", default=None)


class Request:
    """Decides everything about one request. Run its handler in a `with` block, unless it has a `refusal`.

    Inside the block, calls inherit its `deadline` and its span. Both end with the block, and an error passes
    through. If the work goes on in steps, as a streamed response's does, set `keep_open`, run each step in
    a block of its own, and call `close` at the end.

    Args:
        server: The server that it came to.
        headers: What `read_headers` gives.
        name: The name of its span.
        describe: Gives the span's attributes. It is called only if there is an SDK.
        method: The HTTP method. gRPC uses POST.
        path: The decoded path without its query, or "/pkg.Service/Method".
        prefix: The start of `path` that the application is served under, and `safety` patterns leave out.
        declared: What the method says of its own safety, or None if nothing is known.
        stream: Whether this is a gRPC stream. The server's and Envoy's timeouts do not apply to one.
        has_body: Whether a body is still to come. If so, call `body_ended` when it has.
        sheddable: False for a health check, which is never shed.
    """

    refusal: ErrorAnswer | None = None  # the answer, if the handler must not run
    status: Status | None = None  # of the answer, for the span
    error: BaseException | None = None  # one that the framework caught before we could see it
    keep_open = False
    replayed = False
    _started = _shed = False
    _permit: Permit | None = None
    _telemetry: spans.RequestTelemetry | None = None
    _trace: context.Context | None = None
    _raised: BaseException | None = None

    def __init__(
        self,
        server: Server,
        headers: wire.Headers,
        *,
        name: str = "request",
        describe: Callable[[], spans.Attributes] = dict,
        method: str = "POST",
        path: str = "/",
        prefix: str = "",
        declared: Safety | None = None,
        stream: bool = False,
        has_body: bool = False,
        sheddable: bool = True,
    ) -> None:
        notice_fork()
        self._arrived = now = clock.now()
        trusted = headers if server.trust_headers else {}
        configured = server.configured_safety(method, path.removeprefix(prefix))
        self.deadline = deadline = RequestDeadline(
            server,
            declared=declared,
            configured=configured,
            previous_attempts=wire.read_previous_attempts(trusted),
            now=now,
            stream=stream,
        )
        soft = wire.read_milliseconds(trusted, wire.SOFT_TIMEOUT)
        envoy = wire.read_milliseconds(trusted, wire.ENVOY_TIMEOUT)
        deadline.caller_allows(wire.read_timeout(trusted), now)
        deadline.add("caller", NEVER if has_body or stream else envoy, now, soft=soft)
        self._envoy_timeout = envoy if has_body else NEVER
        repeatable = (configured or declared) in ("read", "idempotent")
        repeatable = repeatable or wire.says(trusted, wire.REPEATABLE, "true")
        self.answers = Answers(server.protocol, deadline, method, path, repeatable=repeatable)
        self._server = server
        self._headers = headers
        self._name = name
        self._describe: Callable[[], spans.Attributes] = describe
        self._stream = stream
        self._route = f"{method} {path}" if server.protocol == "http" else path[1:]
        self._limiter = server.limiter if sheddable else None  # until it has been asked
        # A new scope, since servers carry context from one request to the next.
        self._scope = Scope(NEVER, deadline)

    # Before the handler

    @property
    def awaits_body(self) -> bool:
        """Whether `body_ended` would change anything."""
        return self._envoy_timeout < NEVER

    def body_ended(self) -> None:
        """Envoy starts its timeout only now, so an upload may take longer than that."""
        seconds, self._envoy_timeout, now = self._envoy_timeout, NEVER, clock.now()
        before = self.deadline.limit()
        self.deadline.add("caller", seconds, now)
        if self._telemetry is not None and self.deadline.limit().hard < before.hard:
            self._telemetry.limited(self.deadline, now)

    def admit(self, *, pooled: bool = False) -> None:
        """Ask the shedder before the request is queued. A `pooled` handler will wait for a thread."""
        limiter, self._limiter = self._limiter, None
        if limiter is not None and not self.deadline.is_too_late():  # a late one is refused anyway
            self._permit = limiter.admit(
                clock.now(),
                None if self._stream else self._route,
                repeat=self.deadline.previous_attempts > 0,
                pooled=pooled,
                deadline=self._answer_by(),
            )
            if self._permit is None:
                self._refuse_for_overload()

    async def admit_on_loop(self, *, pooled: bool = False) -> None:
        """As `admit`, for a request that arrived on an event loop, whose backlog counts too."""
        if self._limiter is not None:
            if (held := self._limiter.hold(deadline=self._answer_by())) is not None:
                await held
            self.admit(pooled=pooled)

    def _answer_by(self) -> float:
        """What the shedder judges by. A soft deadline that had run out on arrival counts as not stated."""
        limit = self.deadline.limit()
        return min(limit.hard, limit.soft) if limit.soft > self._arrived else limit.hard

    def _refuse_for_overload(self) -> None:
        self._shed = True
        self.refusal = self.answers.overloaded()

    # The block

    def __enter__(self) -> Self:
        if not self._started:
            self._start()
        self._trace_token = None if self._trace is None else context.attach(self._trace)
        self._tokens = current_scope.set(self._scope), _current.set(self)
        return self

    def _start(self) -> None:
        server, deadline, earlier = self._server, self.deadline, _current.get()
        if server.protocol == "grpc" and (release_key := current_release.get()):
            release_key()  # this is set only inside IdempotencyInterceptor, whose handler will not run
            raise ConfigError("IdempotencyInterceptor must be after ServerInterceptor")
        foreign = spans.foreign_span(earlier._telemetry if earlier else None)
        if server.telemetry.active() or foreign is not None:
            self._telemetry = spans.RequestTelemetry(
                server, self._headers, self._name, self._describe(), self._arrived, foreign
            )
            self._telemetry.limited(deadline, self._arrived)
            self._trace = self._telemetry.context
        else:
            self._trace = spans.callers_context(self._headers)
        self._describe = dict  # the adapter's function may hold this request in a cycle
        self._started, deadline.phase = True, "running"
        self.admit()
        if self._permit is not None and not self._permit.start(clock.now(), self._answer_by()):
            self._refuse_for_overload()
        if self.refusal is None and deadline.is_too_late():
            self.refusal = answers.TOO_LATE.answer(server.protocol, ())
        if self.refusal is not None:
            self._answered(self.refusal.status)
        elif self._stream:
            self._release()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._raised = self._raised or error
        if self.keep_open:  # a generator may hold a span or a `deadline()` open from one step to the next
            self._scope, self._trace = current_scope.get(), context.get_current()
        else:
            self.close()
        if self._trace_token is not None:
            context.detach(self._trace_token)
        for token in self._tokens:
            leave(token)
        # They hold what was ambient before, which on a kept connection is the request before this one.
        del self._tokens, self._trace_token

    def close(self) -> None:
        """The handler is over: end the span, give the shedder its place back, and let the deadline lapse."""
        self.record()
        self._release()
        self._end_deadline(self._raised)
        self._raised = None  # its traceback may hold this request in a cycle

    def _end_deadline(self, error: BaseException | None) -> None:
        cancelled = error is not None and not isinstance(error, Exception)
        self.deadline.end(interrupted=cancelled or (error is not None and self.deadline.time_is_up()))

    def _release(self) -> None:
        permit, self._permit = self._permit, None
        if permit is not None:
            permit.release(clock.now(), timed_out=self.deadline.expired())

    # The answer

    def respond(
        self, status: Status, headers: Sequence[tuple[str, Value]], error: BaseException | None = None
    ) -> tuple[Status, Sequence[tuple[str, Value | str]]]:
        """The application begins its response, so the deadline lapses. Give the status and headers to send.

        `error` is one that the application is dealing with. The framework's 500 for `self.error` gets the
        status of its cause. If no header changes, the same `headers` come back.
        """
        if status == 500 and self.error is not None and (answer := self.answers.for_error(self.error)):
            status, sent = answer.status, self.answers.with_hints(headers, answer.headers)
        else:
            sent = self.answers.own_headers(status, headers, self.error or error)
        self._answered(status)
        self._end_deadline(self.error)
        return status, sent

    def answer_for(self, error: BaseException) -> ErrorAnswer | None:
        """The answer to give for an uncaught error whose cause is known. None leaves it to the framework.

        Raise the error on afterwards, unless `absorbs` says not to.
        """
        if answer := self.answers.for_error(error):
            self._answered(answer.status)
        return answer

    def absorbs(self, error: BaseException) -> bool:
        """True if the handler failed only because its caller's time ran out. The error is then logged."""
        if not (self.deadline.cut_by_caller and answers.trouble_behind(error) == "deadline"):
            return False
        self._end_deadline(error)
        if not self.deadline.left_early:  # the loser of every hedge leaves early, and is no fault
            answers.log_out_of_time(self._name, error)
        return True

    def answer_late(self) -> ErrorAnswer:
        """The answer to give at the cutoff, while the handler is still running. A refusal stands."""
        answer = self.refusal or self.answers.late()
        self.deadline.caller_left()
        self._answered(answer.status)
        return answer

    def _answered(self, status: Status) -> None:
        if self.status is None:
            self.status = status
            if self._telemetry is not None:
                self._telemetry.mark(self.deadline, shed=self._shed, replayed=self.replayed)
        self._release()

    # The span

    @property
    def observed(self) -> bool:
        """Whether there is a span or a metric to use a route for."""
        return self._telemetry is not None

    def routed(self, route: str, name: str) -> None:
        """Give the template of the route that matched, and the span's `name` now that this is known."""
        if self._telemetry is not None:
            self._telemetry.route, self._telemetry.name = route, name

    def record(self) -> None:
        """End the span and count the request, once. An adapter does so early if background work follows."""
        if self._telemetry is not None:
            status, on_grpc = self.status, self._server.protocol == "grpc"
            if status in OUT_OF_TIME and self.deadline.left_early:
                status = "CANCELLED" if on_grpc else 499
            # On gRPC every failure has its status, and an abort is raised too.
            error = self._raised if isinstance(self._raised, Exception) and not on_grpc else None
            self._telemetry.mark(self.deadline, shed=self._shed, replayed=self.replayed)
            self._telemetry.end(status, error, shed=self._shed, replayed=self.replayed)


def current_request() -> Request | None:
    """The request whose handler is running here, if there is one."""
    return _current.get()
