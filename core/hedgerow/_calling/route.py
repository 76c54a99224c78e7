"""Everything that the calls to one method of one target have in common, worked out once."""

import itertools
from collections.abc import Collection, Sequence

from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._base.outcome import RETRIED_BY_DEFAULT, STILL_RUNNING, Outcome
from hedgerow._base.shared import shared
from hedgerow._policy.a6 import A6Policy, A6Retry
from hedgerow._policy.patterns import Match
from hedgerow._policy.settings import Policy, Safety
from hedgerow._targets.breaker import Circuit
from hedgerow._targets.budget import Account, BudgetAccount, ThrottleAccount
from hedgerow._targets.latency import Latency


class Rotation:
    """Spreads first attempts over a target's replicas."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.turns = itertools.count()


def resolve_safety(match: Match, declared: Safety) -> Safety:
    """A catch-all pattern can only make a call less repeatable than its method declares."""
    stated = match.policy.safety
    if stated is None:
        return declared
    if not match.catch_all or stated == "write" or (stated, declared) == ("idempotent", "read"):
        return stated
    return declared


class Route:
    """Shared between calls and never changed. `name` is the gRPC method or the matched HTTP pattern."""

    def __init__(
        self,
        policy: Policy,
        safety: Safety,
        *,
        target: str,
        name: str,
        replicas: Sequence[str] = (),
        stream: bool = False,
    ) -> None:
        self.policy = policy
        self.safety = safety
        self.target = target
        self.name = name
        self.replicas = tuple(replicas) or (target,)
        self.retry = retry = policy.retry
        self.hedge = hedge = policy.hedge if safety == "read" and not stream else None
        # A stream's adapter times the first response itself, as only it knows when the wait begins.
        self.attempt_timeout = (
            NEVER if stream or not policy.attempt_timeout else min(policy.attempt_timeout, LONGEST)
        )
        self.exact_pushback = isinstance(retry, A6Retry)

        a6 = policy if isinstance(policy, A6Policy) else None
        self.non_fatal = a6.non_fatal if a6 and policy.hedge else None
        counted_hedge = hedge if self.non_fatal is None else policy.hedge
        self.attempts = max(retry.attempts if retry else 1, counted_hedge.attempts if counted_hedge else 1)

        self.budget: Account | None = None
        if a6 and a6.throttle:
            self.budget = shared(ThrottleAccount, target, a6.throttle)
        elif policy.budget:
            self.budget = shared(BudgetAccount, target, policy.budget)
        self.circuits = (
            [shared(Circuit, target, replica, policy.breaker) for replica in self.replicas]
            if policy.breaker
            else []
        )
        self.rotation = shared(Rotation, scope=(target, name)) if len(self.replicas) > 1 else None
        self.latency = (
            shared(Latency, hedge.percentile, scope=(target, name)) if hedge and hedge.delay is None else None
        )

        limit = min(policy.attempt_timeout or NEVER, policy.timeout or NEVER)
        # A timeout blames the replica only after this long, so an impatient caller cannot open its breaker.
        self.fair_time = 1.0 if limit == NEVER else limit / 2

    def hedge_delay(self) -> float | None:
        if self.latency is not None:
            return self.latency.delay
        return self.hedge.delay if self.hedge else None

    def transient(self, outcome: Outcome) -> bool:
        """Whether another attempt might end better, safe or not."""
        if outcome.result != "status":
            return outcome.result in ("lost", "raised", "timeout")
        if self.non_fatal is not None:
            return outcome.status in self.non_fatal
        hinted = outcome.wait is not None
        if hinted and self.safety == "keyed" and outcome.status in STILL_RUNNING:
            return True
        listed: Collection[object] | None = self.retry.on if self.retry else None
        if listed is not None:
            return outcome.status in listed
        return outcome.status in RETRIED_BY_DEFAULT or (hinted and outcome.status == "RESOURCE_EXHAUSTED")
