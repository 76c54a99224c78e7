"""Which of the limits on a call binds it, and what its server is told."""

from hedgerow._base import clock, wire
from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._calling.history import AttemptState
from hedgerow._calling.route import Route
from hedgerow._calling.sender import Description
from hedgerow._runtime.scope import Scope, Source
from hedgerow._telemetry.log import LIMITS


class Limits:
    """`deadline` ends the wait for a response, and `body_deadline` what follows it."""

    __slots__ = (
        *("deadline", "body_deadline", "source", "grace_from", "may_move"),
        *("_route", "_scope", "_started", "_own", "_own_source", "_default", "_told"),
    )

    def __init__(self, description: Description, route: Route, scope: Scope, now: float) -> None:
        own, timeout = description.not_after, description.timeout
        source: Source = "policy"
        if route.timeout is not None and now + route.timeout < own:
            own = now + route.timeout
        if timeout is not None and not now + timeout >= own:
            own, source = now + (timeout if timeout > 0 else 0.0), "call"
        if scope.limit <= own:
            own, source = scope.limit, "block"
        if now + LONGEST < own < NEVER:
            own = now + LONGEST
        default = NEVER
        if own == NEVER:
            source = "default"
            if route.has_default_timeout and timeout is None and description.default_timeout is not None:
                default = now + description.default_timeout
        self._route = route
        self._scope = scope
        self._started = now
        self._default = default
        self._own = self._told = self.body_deadline = own
        self._own_source = self.source = source
        self.deadline = default if own == NEVER else own
        self.grace_from = NEVER
        self.may_move = scope.hop is not None or default < NEVER
        if scope.hop is not None:
            self.update(0.0)
            # It stands in for an inherited deadline that lapses, and must not be the sooner of the two.
            self._default = max(default, self.deadline)

    def update(self, paused: float) -> None:
        """`paused` is the time spent waiting on our own side, which the default limit does not count."""
        allowance = self._scope.allowance(self._route.effect, self._started)
        self._told, waited, self.source, self.grace_from = allowance.until(self._own, self._own_source)
        # On gRPC the time told is also the time waited.
        deadline = self._told if self._route.operation.protocol == "grpc" else waited
        if deadline < NEVER:
            self.deadline = self.body_deadline = min(deadline, self._started + LONGEST)
        else:
            self.deadline, self.body_deadline, self.source = self._default + paused, NEVER, "default"

    def headers(self, attempt: AttemptState, library_timeout: float | None) -> dict[str, str]:
        now, told = clock.now(), self._told if self._told < attempt.limit else attempt.limit
        if told <= now < attempt.expires:  # a write that is still waited for, but only now gets to leave
            late = self._scope.allowance(self._route.effect, now)
            told, self.grace_from = min(late.told, attempt.expires), late.grace_from
        if told == NEVER:
            if self._route.hedge is None:
                return {}
            # A server cancels a read whose client leaves only if that client stated a time.
            told = min(self.deadline, now + min(library_timeout or LONGEST, LONGEST))
        headers = {wire.TIMEOUT: str(int((told - now) * 1000)) if told > now else "0"}
        if told > self.grace_from:
            headers[wire.GRACE] = str(int((told - self.grace_from) * 1000) + 1)
        return headers

    def describe(self) -> str:
        """For the message of a timeout."""
        if self.source != "default":
            return f"; the limit was {LIMITS[self.source]}"
        return " (Hedgerow's default limit of 30 s; give a timeout, or Policy(timeout=math.inf) for none)"
