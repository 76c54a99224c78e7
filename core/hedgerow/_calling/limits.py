"""Which of the limits on a call binds it, and what its server is told."""

from hedgerow._base import wire
from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._calling.history import AttemptState
from hedgerow._calling.route import Route
from hedgerow._calling.sender import Description
from hedgerow._runtime.scope import Scope, Source
from hedgerow._telemetry.log import LIMITS


class Limits:
    """`deadline` ends the wait for a response, and `body_deadline` what follows it."""

    def __init__(self, description: Description, route: Route, scope: Scope, now: float) -> None:
        self._description = description
        self._route = route
        self._scope = scope
        self._started = now
        self._own = description.not_after
        self._own_source: Source = "policy"
        if route.timeout is not None and now + route.timeout < self._own:
            self._own = now + route.timeout
        timeout = description.timeout
        if timeout is not None and not now + timeout >= self._own:
            self._own, self._own_source = now + (timeout if timeout > 0 else 0.0), "call"
        self._default = NEVER
        if route.has_default_timeout and timeout is None and description.default_timeout is not None:
            self._default = now + description.default_timeout
        self.update(0.0)
        # It stands in for an inherited deadline that lapses, and must not be the sooner of the two.
        self._default = max(self._default, self.deadline)
        self.may_move = scope.hop is not None or self.source == "default"

    def update(self, paused: float) -> None:
        """`paused` is the time spent waiting on our own side, which the default limit does not count."""
        allowance = self._scope.allowance(self._route.effect, self._started).until(
            self._own, self._own_source
        )
        self._told, waited, self.source, self.grace_from = allowance
        # On gRPC the time told is also the time waited.
        deadline = self._told if self._route.operation.protocol == "grpc" else waited
        self.body_deadline = deadline = min(deadline, self._started + LONGEST) if deadline < NEVER else NEVER
        if deadline == NEVER:
            deadline, self.source = self._default + paused, "default"
        self.deadline = deadline

    def headers(self, attempt: AttemptState, now: float) -> dict[str, str]:
        told = min(self._told, attempt.limit)
        if told <= now < attempt.expires:  # a write that is still waited for, but only now gets to leave
            late = self._scope.allowance(self._route.effect, now)
            told, self.grace_from = min(late.told, attempt.expires), late.grace_from
        if told == NEVER and self._route.hedge is not None:
            # A server cancels a read whose client leaves only if that client stated a time.
            told = min(self.deadline, now + (self._description.library_timeout or LONGEST))
        if told == NEVER:
            return {}
        seconds = min(max(told - now, 0.0), LONGEST)
        headers = {wire.TIMEOUT: str(int(seconds * 1000))}
        if told > self.grace_from:
            headers[wire.GRACE] = str(int(min(told - self.grace_from, LONGEST) * 1000) + 1)
        return headers

    def describe(self) -> str:
        """For the message of a timeout."""
        if self.source != "default":
            return f"; the limit was {LIMITS[self.source]}"
        return " (Hedgerow's default limit of 30 s; give a timeout, or Policy(timeout=math.inf) for none)"
