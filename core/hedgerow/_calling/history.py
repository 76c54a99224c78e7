"""The engine's record of an attempt, and what the attempt teaches its target."""

from typing import Literal

from hedgerow._base.outcome import Outcome
from hedgerow._calling.route import Route
from hedgerow._targets.replica import Replica

Kind = Literal["first", "retry", "hedge"]

# A connection that fails after this long was more likely cut by a proxy than refused by the server.
_QUICK_LOSS = 1.0
# A failure is quick within this much more than twice the target's usual latency.
_QUICK = 0.25


class AttemptState:
    __slots__ = (
        *("number", "kind", "replica", "previous", "started", "limit", "expires", "waiting_since"),
        *("outcome", "healthy", "epoch", "responded_at", "ended_at"),
    )

    def __init__(
        self,
        number: int,
        kind: Kind,
        replica: Replica,
        previous: int,
        now: float,
        limit: float,
        deadline: float,
    ) -> None:
        self.number = number
        self.kind = kind
        self.replica = replica
        self.previous = previous  # earlier attempts, here or above
        self.started = now
        self.limit = limit  # its own, which the call's deadline may cut short
        self.expires = limit if limit < deadline else deadline
        # Since when it has waited for the server. None while it waits on our own side.
        self.waiting_since: float | None = now
        self.outcome: Outcome | None = None
        self.healthy: bool | None = None
        self.epoch: int | None = None  # of its replica's breaker; None if the target had no choice
        self.responded_at: float | None = None
        self.ended_at = now

    def nearly_expired(self, now: float) -> bool:
        """Each server below keeps back a little time, so its own timeout arrives a little early."""
        return self.expires - now <= min(0.3 * (self.expires - self.started), 0.1)

    def server_time(self, until: float) -> float:
        return 0.0 if self.waiting_since is None else until - self.waiting_since

    @property
    def may_still_run(self) -> bool:
        outcome = self.outcome
        assert outcome is not None
        cut = outcome.result == "lost" or outcome.status == 502
        return not outcome.did_nothing and (
            outcome.out_of_time or (cut and self.server_time(self.ended_at) > _QUICK_LOSS)
        )

    def was_a_blip(self, route: Route) -> bool:
        """A quick failure with no sign of overload."""
        outcome = self.outcome
        assert outcome is not None
        return (
            not (outcome.out_of_time or outcome.wait is not None or outcome.status in (429, 529))
            and self.server_time(self.ended_at) <= _QUICK + 2 * route.target.usual_latency
        )


def learn_from_success(route: Route, attempt: AttemptState, now: float) -> None:
    target, seconds = route.target, (attempt.responded_at or now) - attempt.started
    attempt.healthy = True
    usual = target.usual_latency or seconds  # a race loses one sample
    target.usual_latency = usual * 1.1 if seconds > usual else usual / 1.1
    if route.budget is not None:
        route.budget.succeeded(now)
    for latency in route.latencies:
        latency.answered(seconds)
    if attempt.epoch is not None:
        target.release(attempt.replica, seconds, True, now)
    lines = target.lines
    lines.served_at = now
    lines.under_way -= 1
    if lines.open:
        lines.succeeded(now)


def learn_from_failure(route: Route, attempt: AttemptState, outcome: Outcome, now: float) -> None:
    """Also for an attempt that was cancelled."""
    cancelled = outcome.result == "cancelled"
    route.target.lines.under_way -= 1
    if outcome.out_of_time or cancelled:
        for latency in route.latencies:
            latency.unanswered(now - attempt.started)
    # A limit that the engine does not know of, such as a client library's, may have cut it short.
    expired = attempt.nearly_expired(now)
    had = attempt.server_time(now if outcome.result == "timeout" and not expired else attempt.expires)
    if outcome.out_of_time or (cancelled and now >= attempt.expires):
        blamed = had >= route.fair_time
    else:
        # A server that sheds its excess is working, and one that fails as its time runs out was rushed.
        shed = outcome.unprocessed and outcome.wait is not None
        blamed = outcome.server_fault and not (shed or (expired and had < route.fair_time))
    if blamed:
        attempt.healthy = False
    if attempt.epoch is not None:
        # Any answer but a fault shows that the replica is there, though not that its breaker may close.
        answered = outcome.result == "status" and not (outcome.server_fault or outcome.out_of_time)
        healthy = True if answered and not outcome.rate_limited else attempt.healthy
        route.target.release(attempt.replica, attempt.server_time(now), healthy, now)
