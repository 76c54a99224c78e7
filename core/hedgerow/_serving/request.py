"""The state and the decisions of one incoming request, for every kind of server."""

import asyncio
from typing import Any, TypedDict

from opentelemetry import context, propagate, trace
from opentelemetry.metrics import MeterProvider

from hedgerow._base import clock, wire
from hedgerow._base.clock import NEVER, kept_back
from hedgerow._base.errors import DeadlineExceeded
from hedgerow._base.outcome import GiveUp, Status, Trouble, give_up_behind, marked
from hedgerow._base.shared import shared
from hedgerow._base.validation import check_flag, check_kind, check_limit
from hedgerow._policy.settings import Shedding
from hedgerow._runtime.scope import Hop, Scope, current_scope, leave
from hedgerow._serving.shedding.limiter import Limiter, Permit
from hedgerow._telemetry.providers import Protocol, Telemetry, end_span, result_attributes, type_name

_SERVER = trace.SpanKind.SERVER
_GRPC_SERVER_ERRORS = {
    "UNKNOWN",
    "DEADLINE_EXCEEDED",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
}
# Answers that blame the caller. No call that the handler made explains them.
_CALLERS_FAULT: set[Status] = {
    *(status for status in range(400, 500) if status not in (408, 424, 429)),
    *("INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "FAILED_PRECONDITION"),
    *("OUT_OF_RANGE", "UNIMPLEMENTED", "UNAUTHENTICATED", "ABORTED"),
}


class ServerOptions(TypedDict, total=False):
    timeout: float | None
    shedding: Shedding | None
    trust_headers: bool
    tracer_provider: trace.TracerProvider | None
    meter_provider: MeterProvider | None


class Server:
    """What one server entry point shares between its requests."""

    def __init__(
        self,
        protocol: Protocol,
        *,
        timeout: float | None = None,
        shedding: Shedding | None = None,
        trust_headers: bool = True,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        check_limit("timeout", timeout)
        check_kind("shedding", shedding, Shedding)
        check_flag("trust_headers", trust_headers)
        self.protocol = protocol
        self.timeout = timeout or NEVER
        self.limiter = shared(Limiter, shedding, scope=object()) if shedding else None
        self.trust_headers = trust_headers
        self.telemetry = Telemetry(tracer_provider, meter_provider)


def uncaught(error: BaseException) -> Trouble | None:
    """What to answer in place of an error that left the handler. None leaves it to the framework."""
    if isinstance(error, BaseExceptionGroup):
        troubles = [uncaught(member) for member in error.exceptions]
        return None if None in troubles else troubles[0]
    if isinstance(error, DeadlineExceeded):
        return "deadline"
    give_up = marked(error)
    return give_up.trouble if give_up else None


class Request(Hop):
    """`deadline` is what the handler sees. `cutoff`, a little later, is when it may be cancelled.

    The time between them lets the handler turn a call that ran out of time into an answer.
    """

    __slots__ = (
        *("cutoff", "shed", "refused", "lifted", "replayed", "error", "_adopted"),
        *(
            "_server",
            "_headers",
            "_arrived",
            "_own_timeout",
            "_permit",
            "_span",
            "_attributes",
            "_tokens",
        ),
    )

    def __init__(self, server: Server, headers: wire.Headers, *, stream: bool = False) -> None:
        self._arrived = now = clock.now()
        trusted = server.trust_headers
        super().__init__(NEVER, wire.read_previous_attempts(headers) if trusted else 0, now)
        self.cutoff = NEVER
        self.shed = False
        self.refused = False  # the answer is Hedgerow's own, and no handler ran
        self.lifted = False
        self.replayed = False
        self.error: BaseException | None = None  # one that the framework caught before we could see it
        self._server = server
        self._headers = headers
        self._own_timeout = NEVER if stream else server.timeout
        self._permit: Permit | None = None
        self._span: trace.Span | None = None
        self._adopted: trace.Span | None = None
        self._attributes: dict[str, Any] | None = None
        self._tokens: tuple[Any, Any] | None = None
        self.shorten(min(self._own_timeout, wire.read_timeout(headers) if trusted else NEVER), now)

    def shorten(self, seconds: float, now: float) -> None:
        if now + seconds < self.cutoff:
            margin = kept_back(seconds)
            self.deadline = min(self.deadline, now + seconds - margin)
            self.cutoff = min(self.cutoff, now + seconds - margin / 2)

    def lapse(self) -> None:
        super().lapse()
        self.cutoff = NEVER

    def lift(self) -> None:
        """The handler must reach its end: only the server's own timeout limits its calls from now on."""
        self.lifted = True
        self.deadline = self._arrived + self._own_timeout
        self.cutoff = NEVER

    async def detached_work(self) -> None:
        """Wait until no `detached()` block of the handler is open. Threads may close them, so this polls."""
        while self.detached_blocks:
            await asyncio.sleep(0.005)

    def expired(self) -> bool:
        return self.deadline <= clock.now()

    def admit(self, route: str | None, *, pooled: bool = False) -> None:
        """Take a place, or set `shed`. A request that is out of time is refused anyway, and needs none."""
        limiter = self._server.limiter
        if limiter is not None and not self.expired():
            repeat = self.previous_attempts > 0
            self._permit = limiter.admit(
                clock.now(), route, repeat=repeat, pooled=pooled, deadline=self.deadline
            )
            self.shed = self.refused = self._permit is None

    async def admit_on_loop(self, route: str | None, *, pooled: bool = False) -> None:
        assert self._server.limiter is not None
        verdict = self._server.limiter.hold(repeat=self.previous_attempts > 0, deadline=self.deadline)
        if verdict is None or await verdict:
            self.admit(route, pooled=pooled)
        else:
            self.shed = self.refused = True

    def refusal(self) -> GiveUp | None:
        """Why the handler must not run, if so. Ask when it is about to."""
        if self._permit is not None and not self._permit.start(clock.now(), self.deadline):
            self.shed = self.refused = True
        if self.shed:
            assert self._server.limiter is not None
            return GiveUp("budget", "unavailable", self._server.limiter.wait_hint())
        return GiveUp("deadline", "deadline") if self.expired() else None

    def release(self) -> None:
        """Give back the place. A response that has begun to stream needs none."""
        permit, self._permit = self._permit, None
        if permit is not None:
            permit.release(clock.now(), timed_out=self.expired())

    def advice(self, status: Status, error: BaseException | None) -> tuple[float | None, bool]:
        """The wait and the stop to pass on with a failed answer."""
        if status in _CALLERS_FAULT:
            return None, False
        give_up = give_up_behind(error) or self.latest
        return (give_up.wait, give_up.stop) if give_up else (None, False)

    def observed(self) -> bool:
        return self._server.telemetry.active()

    def enter(self, name: str, attributes: dict[str, Any] | None) -> None:
        """Make this the ambient request. It starts afresh: servers carry context between requests."""
        self._attributes = attributes
        tracer = self._server.telemetry.tracer
        trace_context = None
        outer = trace.get_current_span()
        # Another instrumentation has already made the span of this request.
        if outer.is_recording() and getattr(outer, "kind", None) is _SERVER and self._is_new(outer):
            self._adopted = outer
        elif tracer is not None:
            trace_context = propagate.extract(self._headers)
            self._span = tracer.start_span(name, trace_context, _SERVER, attributes)
            trace_context = trace.set_span_in_context(self._span, trace_context)
        elif not self._headers.keys().isdisjoint(propagate.get_global_textmap().fields):
            trace_context = propagate.extract(self._headers)
        token = None if trace_context is None else context.attach(trace_context)
        self._tokens = (current_scope.set(Scope(NEVER, self)), token)

    @staticmethod
    def _is_new(span: trace.Span) -> bool:
        """Whether `span` is this request's, and not left in the context by an earlier one."""
        earlier = current_scope.get().hop
        return not (isinstance(earlier, Request) and earlier._span is span)

    def leave(self) -> None:
        if self._tokens is not None:
            (scope_token, trace_token), self._tokens = self._tokens, None
            if trace_token is not None:
                context.detach(trace_token)
            leave(scope_token)

    def mark_span(self) -> None:
        """Before the response is sent, since another instrumentation ends its span on that."""
        span = self._span or self._adopted
        if (self.shed or self.replayed) and span is not None and span.is_recording():
            span.set_attribute("hedgerow.request.shed" if self.shed else "hedgerow.request.replayed", True)

    def end(
        self,
        status: Status | None,
        error: BaseException | None = None,
        route: str | None = None,
        name: str | None = None,
    ) -> None:
        """Record how the request ended, once. `route` and `name` are for what routing found out."""
        self.release()
        attributes, self._attributes = self._attributes, None
        if attributes is None:
            return
        server = self._server
        failure = None
        if status in _GRPC_SERVER_ERRORS or (isinstance(status, int) and status >= 500):
            failure = str(status)
        elif error is not None:
            failure = type_name(error)
        result = result_attributes(server.protocol, status, failure)
        routed = {} if route is None else {"http.route": route}
        if (metrics := server.telemetry.metrics) is not None:
            labels = metrics.server_labels(attributes | routed)
            metrics.server[server.protocol].record(clock.now() - self._arrived, labels | result)
            if self.shed:
                metrics.shed.add(1, labels)
            if self.replayed:
                metrics.replays.add(1, labels)
        if self._span is not None:
            if name is not None:
                self._span.update_name(name)
            end_span(self._span, result | routed)


def current_request() -> Request | None:
    hop = current_scope.get().hop
    return hop if isinstance(hop, Request) else None
