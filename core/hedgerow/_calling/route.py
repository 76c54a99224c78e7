"""Everything that the calls to one operation of one target have in common, worked out once."""

from typing import NamedTuple

from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._base.outcome import RETRIED_BY_DEFAULT, STILL_RUNNING, Outcome
from hedgerow._policy.a6 import A6Policy
from hedgerow._policy.patterns import Match
from hedgerow._policy.settings import Safety
from hedgerow._runtime.hop import Effect
from hedgerow._targets.discovery import Replicas
from hedgerow._targets.replica import Replica
from hedgerow._targets.target import target_named
from hedgerow._telemetry.propagation import is_inside
from hedgerow._telemetry.providers import Protocol

# `Retry(attempts=None)` still ends, whatever its deadline and its backoff.
MOST_ATTEMPTS = 10_000

# A learned attempt timeout is this multiple of this percentile, and never under the floor.
_AUTO_MULTIPLE, _AUTO_PERCENTILE, _AUTO_FLOOR = 3, 99, 0.05


class Operation(NamedTuple):
    """What is called. Calls with equal operations and patterns share what is worked out for them.

    Args:
        name: What patterns match and spans show: "pkg.Service/Method", or an HTTP method.
        target: The dependency's name, unless the client was given one.
        protocol: "grpc", "http", or "function" for anything else.
        declared: What the operation itself says of repeating it. None counts as a write, with a warning.
        replicas: Where attempts may go. None is the target itself.
        request_streaming: The request is a stream of messages.
        response_streaming: The response is one.
        known_write: Though it declares nothing, its neighbours do, so it must be a write.
        label: What telemetry calls it, where `name` may be any text.
        overridable: `override` blocks apply to it.
        inner_layers: Other code may run inside an attempt, and should find its span to be the current one.
    """

    name: str
    target: str
    protocol: Protocol = "function"
    declared: Safety | None = None
    replicas: Replicas | None = None
    request_streaming: bool = False
    response_streaming: bool = False
    known_write: bool = False
    label: str | None = None
    overridable: bool = True
    inner_layers: bool = True


def resolve_safety(match: Match, declared: Safety) -> Safety:
    """A catch-all pattern can only make a call less repeatable than its method declares."""
    stated = match.policy.safety
    if stated is None:
        return declared
    if not match.catch_all or stated == "write" or (stated, declared) == ("idempotent", "read"):
        return stated
    return declared


def _stays_inside(operation: Operation) -> bool:
    """Where no address is known, as in a gRPC interceptor, the host counts as an outside one."""
    replicas = operation.replicas
    if replicas is None:
        return operation.protocol == "http" and is_inside(operation.target)
    one_channel = operation.protocol == "grpc" and replicas.fixed and len(replicas.addresses) == 1
    return not one_channel or is_inside(replicas.addresses[0])


class Route:
    """Shared between calls. `overridden` names the settings that an `override` block gave."""

    def __init__(
        self, operation: Operation, match: Match, target: str, overridden: frozenset[str] = frozenset()
    ) -> None:
        self.operation = operation
        self.pattern = match.pattern
        self.policy = policy = match.policy
        self.a6 = a6 = policy if isinstance(policy, A6Policy) else None
        self.target = target_named(target)
        self.name = operation.label or operation.name
        if operation.protocol == "http" and not match.catch_all:
            self.name += f" {match.pattern.partition(' ')[2]}"
        self._work_out_safety(match, overridden)
        self.baggage = _stays_inside(operation) if policy.baggage is None else policy.baggage

        self.is_stream = stream = operation.request_streaming or operation.response_streaming
        self.retry = retry = policy.retry
        self.hedge = hedge = policy.hedge if self.safety == "read" and not stream else None
        self.non_fatal = a6.non_fatal if a6 and policy.hedge else None
        self.unlimited_attempts = retry is not None and retry.attempts is None
        self.expects_to_wait = self.unlimited_attempts or policy.rate_limit is not None
        self.wait_for_ready = a6.wait_for_ready if a6 else self.unlimited_attempts or None
        counted_hedge = hedge if self.non_fatal is None else policy.hedge
        retries = (retry.attempts or MOST_ATTEMPTS) if retry else 1
        self.attempts = max(retries, counted_hedge.attempts if counted_hedge else 1)
        # A fallback answers a write only if its pattern names that write.
        covered = self.safety == "read" or not match.catch_all or "fallback" in overridden
        covered |= not operation.overridable  # its policy was given for it alone
        self.fallback = policy.fallback if covered and not operation.response_streaming else None

        named = match.pattern == operation.name or a6 is not None or "timeout" in overridden
        self.timeout = policy.timeout if named or not stream else None
        stated = policy.attempt_timeout
        limit = NEVER if stated is None or isinstance(stated, str) else min(stated, LONGEST)
        # A stream's server is told the whole time, and only the wait for its first response is limited.
        self.attempt_timeout, self.first_response = (NEVER, limit) if stream else (limit, NEVER)
        self.has_default_timeout = not stream and self.timeout is None and limit == NEVER
        limit = min(limit, policy.timeout or NEVER)
        # A timeout blames the replica only after this long, so a caller in a hurry cannot open its breaker.
        self.fair_time = 1.0 if limit == NEVER else limit / 2

        settings = (a6.throttle if a6 else None) or policy.budget
        self.budget = self.target.account(settings) if settings else None
        key = match.pattern if operation.protocol == "http" else operation.name
        self.hedge_latency = self.tail_latency = None
        if hedge and hedge.delay is None:
            self.hedge_latency = self.target.latency(key, hedge.percentile)
        if stated == "auto" and not stream and self.safety != "write" and not self.idempotent_by_method:
            self.tail_latency = self.target.latency((key, "timeout"), _AUTO_PERCENTILE)
        self.latencies = tuple(filter(None, (self.hedge_latency, self.tail_latency)))

        only = operation.target if operation.protocol == "http" else target  # an origin is an address
        self.discovery = operation.replicas or Replicas([only if only.isprintable() else repr(only)])
        self._replicas: tuple[tuple[str, ...], tuple[Replica, ...]] = ((), ())
        # Where every attempt goes, if there is nothing to choose or to wait for.
        self.sole_replica: Replica | None = None
        fixed = self.discovery.fixed and len(self.discovery.addresses) == 1
        if fixed and not (policy.breaker or self.expects_to_wait):
            (self.sole_replica,) = self.replicas()

    def _work_out_safety(self, match: Match, overridden: frozenset[str]) -> None:
        operation, stated = self.operation, match.policy.safety
        by_name = "safety" in overridden and stated is not None
        declared = operation.declared or "write"
        self.safety = safety = stated if stated and by_name else resolve_safety(match, declared)
        self.safety_stated = stated == safety and (by_name or not match.catch_all or safety == "write")
        self.declared_repeatable = self.safety_stated and safety in ("read", "idempotent")
        # HTTP promises only that two such requests leave the state that one does, if they come in order.
        by_method = operation.protocol == "http" and not self.safety_stated
        self.idempotent_by_method = by_method and operation.declared == safety == "idempotent"
        known = self.safety_stated or operation.declared is not None or operation.known_write
        self.effect: Effect = "read" if safety == "read" else "write" if known else "unknown"
        self.safety_fix: str | None = None
        if operation.declared is None and not self.safety_stated:
            self.safety_fix = f"give the policy as {{{operation.name!r}: Policy(safety='read')}}"
            if operation.protocol == "grpc":
                proto = "set `option idempotency_level = NO_SIDE_EFFECTS` (or IDEMPOTENT) in its .proto"
                self.safety_fix = f"{proto}, or {self.safety_fix}"
            self.safety_fix = f"If it is, {self.safety_fix}. If not, say safety='write'."
        elif safety == "write" and stated not in (None, "write"):
            self.safety_fix = (
                f"The pattern '*' never makes a write safe: name it, as in '{self.name} /orders/*'."
            )

    def replicas(self) -> tuple[Replica, ...]:
        addresses, replicas = self._replicas
        if addresses is not (current := self.discovery.addresses):
            replicas = tuple(map(self.target.replica, current))
            self._replicas = (current, replicas)
        return replicas

    def allowed_replicas(self, now: float) -> list[Replica]:
        """By their breakers."""
        breaker = self.policy.breaker
        return [each for each in self.replicas() if breaker is None or each.circuit(breaker).allows(now)]

    def has_a_ready_replica(self) -> bool:
        return any(map(self.discovery.is_ready, self.discovery.addresses))

    def hedge_delay(self) -> float | None:
        if self.hedge_latency is not None:
            return self.hedge_latency.seconds
        return self.hedge.delay if self.hedge else None

    def learned_timeout(self) -> float | None:
        if self.tail_latency is None or self.tail_latency.seconds is None:
            return None
        return max(_AUTO_MULTIPLE * self.tail_latency.seconds, _AUTO_FLOOR)

    def transient(self, outcome: Outcome) -> bool:
        """Whether another attempt might end better, safe or not."""
        if outcome.result != "status":
            return outcome.result in ("lost", "raised", "timeout")
        if self.non_fatal is not None:
            return outcome.status in self.non_fatal
        if self.safety == "keyed" and outcome.status in STILL_RUNNING:
            # ABORTED is also how a transaction fails, which only a hint tells apart.
            return outcome.status == 409 or outcome.wait is not None
        statuses = RETRIED_BY_DEFAULT if self.retry is None or self.retry.on is None else self.retry.on
        # A list that only adds to the default keeps what the server says is worth a retry.
        hinted = (outcome.rate_limited or outcome.retry) and RETRIED_BY_DEFAULT.issubset(statuses)
        return hinted or outcome.status in statuses
