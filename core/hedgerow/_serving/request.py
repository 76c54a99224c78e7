"""One incoming request, from its arrival to its end, for every kind of server."""

from collections.abc import Callable, Sequence
from contextvars import Token
from typing import TypeVar

from opentelemetry import context

from hedgerow._base import clock, wire
from hedgerow._base.clock import NEVER
from hedgerow._base.errors import ConfigError
from hedgerow._base.outcome import CALLERS_FAULT, OUT_OF_TIME, RATE_LIMITED, Status, give_up_behind
from hedgerow._policy.settings import Safety
from hedgerow._runtime.scope import Scope, current_scope, leave
from hedgerow._serving import answers, spans
from hedgerow._serving.answers import ErrorAnswer
from hedgerow._serving.deadlines import HandlerTime, Phase
from hedgerow._serving.headers import read_grace, read_timeouts
from hedgerow._serving.idempotency.release import current_release
from hedgerow._serving.server import Server
from hedgerow._serving.shedding.limiter import Permit

Value = TypeVar("Value", bound=str | bytes)


class Request(HandlerTime):
    """Decides everything about one request. An adapter takes it through these steps, in this order.

    1. `admit` or `admit_on_loop` takes a place under the server's limit.
    2. `begin` makes it the ambient request. `start` may then give a refusal, which is the answer.
    3. The handler runs. Its own answer goes through `answer_headers`, an error through `answer_for`, and at
       the cutoff `answer_late` stands in for it. `responding` comes just before the first of them is sent.
    4. `record` ends the span. `end` says that the handler is over, and `leave` undoes `begin`.

    Args:
        server: The server that it came to.
        headers: What `read_headers` gives.
        method: The HTTP method. gRPC uses POST.
        path: The decoded path without its query, or "/pkg.Service/Method".
        prefix: The start of `path` that the application is served under, and `safety` patterns leave out.
        declared: What the method says of its own safety, or None if nothing is known.
        stream: Whether this is a gRPC stream. The server's and Envoy's timeouts do not apply to one.
        has_body: Whether a body is still to come. If so, call `body_ended` when it has.
    """

    __slots__ = (
        *("refusal", "refused", "replayed", "error", "_shed", "_repeatable", "_headers", "_method", "_path"),
        *("_arrived", "_proxy_timeout", "_name", "_permit", "_telemetry", "_scope_token", "_trace_token"),
    )

    def __init__(
        self,
        server: Server,
        headers: wire.Headers,
        *,
        method: str = "POST",
        path: str = "/",
        prefix: str = "",
        declared: Safety | None = None,
        stream: bool = False,
        has_body: bool = False,
    ) -> None:
        self._arrived = now = clock.now()
        trusted = headers if server.trust_headers else {}
        safety = server.configured_safety(method, path.removeprefix(prefix)) or declared
        super().__init__(server, safety, wire.read_previous_attempts(trusted), now, stream=stream)
        self.refusal: ErrorAnswer | None = None
        self.refused = False  # the answer may say that nothing was done, since no handler ran
        self.replayed = False
        self.error: BaseException | None = None  # one that the framework caught before we could see it
        self._shed = False
        self._repeatable = safety in ("read", "idempotent") or wire.says(trusted, wire.REPEATABLE, "true")
        self._headers = headers
        self._method = self._name = method
        self._path = path
        self._permit: Permit | None = None
        self._telemetry: spans.RequestTelemetry | None = None
        self._scope_token: Token[Scope] | None = None
        self._trace_token: Token[context.Context] | None = None
        self._grace_spent = read_grace(trusted)
        stated, proxys = read_timeouts(trusted)
        self._caller_stated = stated < NEVER
        self._proxy_timeout = proxys if has_body else NEVER
        self._limit("caller", stated if has_body or stream else min(stated, proxys), now)

    @property
    def awaits_body(self) -> bool:
        """Whether `body_ended` would change anything."""
        return self._proxy_timeout < NEVER

    def body_ended(self) -> None:
        """Envoy starts its timeout only now, so an upload may take longer than that."""
        seconds, self._proxy_timeout, now = self._proxy_timeout, NEVER, clock.now()
        before = self.deadline
        self._limit("caller", seconds, now)
        if self._telemetry is not None and self.deadline < before:
            self._telemetry.limited(self.deadline, self.source, now)

    def admit(self, *, pooled: bool = False) -> None:
        """Take a place under the server's limit, or be refused.

        Args:
            pooled: Whether the handler will wait for a thread of a pool.
        """
        limiter = self._server.limiter
        if limiter is not None and not self.expired():  # one that is out of time is refused anyway
            route = f"{self._method} {self._path}" if self._server.protocol == "http" else self._path[1:]
            self._permit = limiter.admit(
                clock.now(),
                None if self._stream else route,
                repeat=self.previous_attempts > 0,
                pooled=pooled,
                deadline=self.deadline,
            )
            if self._permit is None:
                self._refuse_for_overload()

    async def admit_on_loop(self, *, pooled: bool = False) -> None:
        """As `admit`, for a request that arrived on an event loop, whose backlog counts too.

        Args:
            pooled: Whether the handler will wait for a thread of a pool.
        """
        if (limiter := self._server.limiter) is not None:
            if (held := limiter.hold(deadline=self.deadline)) is not None:
                await held
            self.admit(pooled=pooled)

    def _refuse_for_overload(self) -> None:
        protocol, limiter = self._server.protocol, self._server.limiter
        assert limiter is not None
        self._shed = self.refused = True
        headers = [*answers.advice(protocol, limiter.wait_hint(), False), (wire.UNPROCESSED, "true")]
        self.refusal = answers.OVERLOADED.answer(protocol, self.answer_headers(None, headers))

    def begin(self, name: str, describe: Callable[[], spans.Attributes]) -> None:
        """Make this the ambient request, and start its span.

        Args:
            name: The span's name.
            describe: Gives the span's attributes. It is called only if there is an SDK.
        """
        if self._server.protocol == "grpc" and (release_key := current_release.get()):
            release_key()  # it is set only while a keyed handler runs, so this server is inside that
            raise ConfigError("IdempotencyInterceptor must be after ServerInterceptor")
        self._name, server, earlier = name, self._server, current_request()
        foreign = spans.foreign_span(earlier._telemetry if earlier else None)
        if server.telemetry.active() or foreign is not None:
            telemetry = spans.RequestTelemetry(
                server, self._headers, name, describe(), self._arrived, foreign
            )
            telemetry.limited(self.deadline, self.source, self._arrived)
            self._telemetry, trace_context = telemetry, telemetry.context
        else:
            trace_context = spans.callers_context(self._headers)
        if trace_context is not None:
            self._trace_token = context.attach(trace_context)
        # A new scope, since servers carry context from one request to the next.
        self._scope_token = current_scope.set(Scope(NEVER, self))
        self.phase = Phase.RUNNING

    def start(self) -> ErrorAnswer | None:
        """Give the refusal, if the handler must not run. Ask in its own task: a busy loop delays that."""
        if self._permit is not None and not self._permit.start(clock.now(), self.deadline):
            self._refuse_for_overload()
        if self.refusal is None and self.expired():
            self.refusal = answers.TOO_LATE.answer(self._server.protocol, ())
        if self._stream:
            self._release()
        return self.refusal

    def _release(self) -> None:
        permit, self._permit = self._permit, None
        if permit is not None:
            permit.release(clock.now(), timed_out=self.expired())

    def answer_headers(
        self, status: Status | None, headers: Sequence[tuple[str, Value]], error: BaseException | None = None
    ) -> Sequence[tuple[str, Value | str]]:
        """The headers or trailers to send with the handler's own answer: `headers` itself if none changes.

        Args:
            status: The answer's, or None while that is not known.
            headers: Those that the handler set.
            error: The one that the handler is dealing with, if any.
        """
        names = {name.lower() for name, _ in headers}
        dropped, added = names & answers.ABOUT_REFUSAL, []
        # Unless we refused the request, such a header was relayed and says nothing of what was done here.
        if self.refused and wire.UNPROCESSED in names:
            added = [
                (wire.UNPROCESSED, "true"),
                (wire.REFUSED, wire.request_digest(self._method, self._path)),
            ]
        if status is not None and status != "OK" and not (isinstance(status, int) and status < 400):
            protocol = self._server.protocol
            wait, stop = self._advice(status, error) if names.isdisjoint(answers.HINTS) else (None, False)
            if status in RATE_LIMITED and self.rate_limited and not self._may_be_repeated():
                # Callers take this status to mean that nothing was done, but the handler has run.
                dropped |= names & answers.STOPS
                added += wire.http_advice(wait, False) if protocol == "http" else []
                added += answers.advice(protocol, None, True)
            else:
                added += answers.advice(protocol, wait, stop and names.isdisjoint(answers.STOPS))
        if not (dropped or added):
            return headers
        return [*(pair for pair in headers if pair[0].lower() not in dropped), *added]

    def _may_be_repeated(self) -> bool:
        return self._repeatable or self.lifted  # a keyed handler runs once, however often it is called

    def _advice(self, status: Status, error: BaseException | None) -> tuple[float | None, bool]:
        """The wait and the stop to pass on with a failed answer."""
        if status in CALLERS_FAULT:
            return None, False
        if cause := give_up_behind(self.error or error):
            return cause.wait, cause.stop
        if (latest := self.latest) is None:
            return None, False
        # The latest call may have nothing to do with this failure, and its hint could be an hour long.
        related = status in RATE_LIMITED or answers.same_status(status, latest.status)
        return latest.wait if related else None, latest.stop

    def recognizes(self, error: BaseException) -> bool:
        """Whether `answer_for` would give an answer.

        Args:
            error: One that left the handler.
        """
        return answers.trouble_behind(error) is not None

    def answer_for(self, error: BaseException) -> ErrorAnswer | None:
        """The answer to give for an uncaught error, which is logged. None leaves it to the framework.

        Args:
            error: One that left the handler.
        """
        trouble = answers.trouble_behind(error)
        if trouble is None:
            return None
        down = answers.DEPENDENCY_DOWN if self._may_be_repeated() else answers.WRITE_FAILED
        answer = self._in_handlers_place(answers.TOO_LATE if trouble == "deadline" else down, error)
        if not (trouble == "deadline" and self.left_early):  # as every hedge's loser does
            answers.log_uncaught(self._name, f"its answer is {answer.status}", error)
        return answer

    def log_unheard(self, error: BaseException) -> None:
        """Log an error that the handler raised after the framework had stopped waiting for it.

        Args:
            error: One that left the handler.
        """
        answers.log_uncaught(self._name, "its caller was no longer waiting", error)

    def answer_late(self) -> ErrorAnswer:
        """The answer to give at the cutoff, while the handler is still running. A refusal stands."""
        return self.refusal or self._in_handlers_place(answers.TOO_LATE, None)

    def _in_handlers_place(self, reason: answers.Reason, error: BaseException | None) -> ErrorAnswer:
        protocol = self._server.protocol
        answer = reason.answer(protocol, ())
        wait, stop = self._advice(answer.status, error) if self._may_be_repeated() else (None, True)
        return answer._replace(headers=answers.advice(protocol, wait, stop))

    def responding(self, *, own: bool) -> None:
        """An answer is about to be sent.

        Args:
            own: Whether it is the handler's. The deadline then lapses, so its body may take any time.
        """
        if self._telemetry is not None:
            self._telemetry.mark(shed=self._shed, replayed=self.replayed)
        self._release()
        if own:
            self.lapse()

    @property
    def observed(self) -> bool:
        """Whether `record` has any use for a route."""
        return self._telemetry is not None

    def record(
        self,
        status: Status | None,
        error: BaseException | None = None,
        route: str | None = None,
        name: str | None = None,
    ) -> None:
        """End the span and count the request, once.

        Args:
            status: The answer's, or None if there was none.
            error: One that was left to the framework.
            route: The template of the route that matched.
            name: A better name for the span, now that the route is known.
        """
        if self._telemetry is not None:
            if status in OUT_OF_TIME and self.left_early:
                status = "CANCELLED" if self._server.protocol == "grpc" else 499
            self._telemetry.end(status, error, route, name, shed=self._shed, replayed=self.replayed)

    def end(self, status: Status | None, *, cancelled: bool = False) -> None:
        """The handler is over, and the deadline lapses: at once, unless it timed out or was cancelled.

        Args:
            status: The answer's, or None if there was none.
            cancelled: Whether the handler was cancelled, or its caller answered for it.
        """
        self._release()
        if self.phase in (Phase.ARRIVED, Phase.RUNNING):
            if self.deadline < NEVER and (cancelled or (status in OUT_OF_TIME and self.nearly_expired())):
                self.phase = Phase.ABANDONED
            else:
                self.lapse()

    def leave(self) -> None:
        """Restore the context as it was before `begin`."""
        if self._trace_token is not None:
            context.detach(self._trace_token)
        if self._scope_token is not None:
            leave(self._scope_token)
        self._trace_token = self._scope_token = None


def current_request() -> Request | None:
    """The request whose handler is running here, if there is one."""
    hop = current_scope.get().hop
    return hop if isinstance(hop, Request) else None
