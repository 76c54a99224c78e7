"""Which of the limits on a call binds it, and what its server is told."""

from hedgerow._base import clock, wire
from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._calling.history import AttemptState
from hedgerow._calling.route import Route
from hedgerow._calling.sender import DEFAULT_TIMEOUT, Description
from hedgerow._runtime.hop import Source
from hedgerow._runtime.scope import Scope
from hedgerow._telemetry.log import LIMITS

# All that a call waits between its attempts, unless its user gave it a time to wait in.
LONGEST_WAIT = 30.0
# What it may always wait, however short the client library's timeout, or the time left of its request.
_SHORTEST_WAIT, _SHORTEST_WAIT_IN_A_REQUEST = 5.0, 2.0


class Limits:
    """`deadline` ends the wait for a response, and `body_deadline` what follows it. Both are hard.

    `own` is the part of them that cannot move. A `relayed` stream's library and server are given only that
    as hard, since the inherited deadline lapses if the handler passes the stream on to its caller.
    """

    def __init__(self, description: Description, route: Route, scope: Scope, now: float) -> None:
        own, timeout = description.not_after, description.timeout
        source: Source = "policy"
        if route.timeout is not None:
            own = min(own, min(description.began, now) + route.timeout)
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
        hop = scope.hop
        self._description = description
        self._route = route
        self._scope = scope
        self.started = now
        self._default = default
        self._own_source = self.source = source
        self.own = self.body_deadline = own
        self._soft = NEVER  # its server is only told of this one
        self._soft_source: Source = "caller"
        self.deadline = default if own == NEVER else own
        self.may_move = hop is not None or default < NEVER
        self.relayed = False
        if hop is not None:
            self.relayed = route.is_stream and hop.relays_streams and route.operation.protocol == "grpc"
            self.update(0.0)
            # It stands in for an inherited deadline that lapses, and must not be the sooner of the two.
            self._default = max(default, self.deadline)

    def update(self, paused: float) -> None:
        """`paused` is the time spent waiting on our own side, which the default limit does not count."""
        inherited = self._scope.limit_for(self._route.effect, self.started)
        hard, source, self._soft, self._soft_source = inherited.until(self.own, self._own_source)
        if hard < NEVER:
            self.deadline = self.body_deadline = min(hard, self.started + LONGEST)
            self.source = source
        else:
            self.deadline, self.body_deadline, self.source = self._default + paused, NEVER, "default"

    def sooner(self) -> tuple[float, Source, str]:
        """The deadline that spans and `explain` show, with its source, and whether it is hard or soft."""
        if self._soft < self.deadline:
            return self._soft, self._soft_source, "soft"
        return self.deadline, self.source, "hard"

    @property
    def wait_allowance(self) -> float:
        """The seconds that the waits between attempts may total. They must also fit the hard deadline."""
        route, scope, hop = self._route, self._scope, self._scope.hop
        inherits_time = hop is not None and hop.has_time_to_wait and not scope.detached
        if (route.timeout or NEVER) < NEVER or scope.limit < NEVER or inherits_time:
            return NEVER
        seconds = LONGEST_WAIT
        if route.expects_to_wait:
            return seconds
        if given := self._description.timeout or self._description.library_timeout:
            seconds = min(seconds, max(given, _SHORTEST_WAIT))
        if hop is not None and hop.holds_a_request():
            instant, _, _ = scope.visible_limit().sooner()
            left = instant - self.started if instant < NEVER else 0.0
            seconds = min(seconds, max(left, _SHORTEST_WAIT_IN_A_REQUEST))
        return seconds

    @property
    def delays_a_request(self) -> bool:
        """Whether a server's request waits with the call, and its user has not said that it may wait long."""
        hop, brief = self._scope.hop, self.wait_allowance < NEVER and not self._route.expects_to_wait
        return brief and hop is not None and hop.holds_a_request()

    def held_too_long(self, now: float) -> bool:
        """Where `source` is the default: whether nothing else limited the call, and it lasted long."""
        if not (self.started < self._soft < now or now - self.started > LONGEST_WAIT):
            return False
        given = self._description.library_timeout or NEVER
        return given >= DEFAULT_TIMEOUT and self._route.has_default_timeout

    def headers(self, attempt: AttemptState) -> dict[str, str]:
        now, hard, soft = clock.now(), self.body_deadline, self._soft
        if self.relayed:
            hard, soft = self.own, min(hard, soft)
        hard = min(hard, attempt.limit)
        if hard == NEVER and self._route.hedge is not None:
            # A server stops a read whose client leaves only if that client stated a time.
            seconds = self._description.library_timeout or self._route.timeout or DEFAULT_TIMEOUT
            hard = min(self.deadline, now + min(seconds, LONGEST))
        headers = {}
        if hard < NEVER:
            headers[wire.TIMEOUT] = str(int(max(hard - now, 0) * 1000))
        if soft < hard:
            headers[wire.SOFT_TIMEOUT] = str(int(max(soft - now, 0) * 1000))
        return headers

    def describe(self) -> str:
        """For the message of a timeout."""
        if self.source != "default":
            return f"; the limit was {LIMITS[self.source]}"
        return (
            " (Hedgerow's default limit of 5 minutes; give a timeout, or Policy(timeout=math.inf) for none)"
        )
