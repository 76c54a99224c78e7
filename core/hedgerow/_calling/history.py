"""The engine's record of an attempt, and what the attempt teaches its target."""

import dataclasses
from typing import Literal

from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import Outcome
from hedgerow._calling.route import Route
from hedgerow._targets.replica import Replica

Kind = Literal["first", "retry", "hedge"]

# A connection that fails after this long was more likely cut by a proxy than refused by the server.
_QUICK_LOSS = 1.0
# A failure is quick within this much more than twice the target's usual latency.
_QUICK = 0.25


@dataclasses.dataclass(eq=False, slots=True)
class AttemptState:
    number: int
    kind: Kind
    replica: Replica
    epoch: int | None  # of its replica's breaker; None if the target had no choice
    previous: int  # earlier attempts, here or above
    started: float
    limit: float  # its own
    expires: float  # that, or the call's deadline if it is sooner
    waiting_since: float | None  # for the server; None while it waits on our own side
    paused: float = 0.0  # the seconds that it has waited on our side, before `paused_at`
    paused_at: float = 0.0
    ended_at: float = NEVER
    responded_at: float | None = None
    outcome: Outcome | None = None
    healthy: bool | None = None  # what it tells its replica's breaker

    def nearly_expired(self, now: float) -> bool:
        """A server answers a little before its deadline, so its timeout arrives before ours."""
        return self.expires - now <= min(0.3 * (self.expires - self.started), 0.1)

    def server_time(self, until: float) -> float:
        return 0.0 if self.waiting_since is None else until - self.waiting_since

    @property
    def latency(self) -> float:
        return (self.responded_at or self.ended_at) - self.started

    def paused_for(self, now: float) -> float:
        return self.paused + (now - self.paused_at if self.waiting_since is None else 0.0)

    def waits_for_a_pool(self) -> bool:
        return self.outcome is None and self.waiting_since is None

    @property
    def may_still_run(self) -> bool:
        outcome = self.outcome
        assert outcome is not None
        cut = outcome.result == "lost" or outcome.status == 502
        return not outcome.did_nothing and (
            outcome.out_of_time or (cut and self.server_time(self.ended_at) > _QUICK_LOSS)
        )

    def failed_quickly(self, route: Route) -> bool:
        """Whether it failed fast and with no sign of overload, which suggests a random error."""
        outcome = self.outcome
        assert outcome is not None
        overloaded = outcome.out_of_time or outcome.wait is not None or outcome.status in (429, 529)
        return not overloaded and self.server_time(self.ended_at) <= _QUICK + 2 * route.target.usual_latency


def learn_from_success(route: Route, attempt: AttemptState, now: float, streaming: bool) -> None:
    """A stream is in flight at its replica until its body ends, and succeeds there only if that is whole."""
    target, seconds = route.target, (attempt.responded_at or now) - attempt.started
    attempt.healthy = True
    usual = target.usual_latency or seconds  # a race loses one sample
    target.usual_latency = usual * 1.1 if seconds > usual else usual / 1.1
    target.lines.served_at = now
    target.lines.in_flight -= 1
    if route.budget is not None:
        route.budget.succeeded(now)
    for latency in route.latencies:
        latency.answered(seconds)
    if attempt.epoch is not None and not streaming:
        target.release(attempt.replica, True, seconds)


def learn_from_failure(route: Route, attempt: AttemptState, outcome: Outcome, now: float) -> None:
    """Also for an attempt that was cancelled."""
    cancelled = outcome.result == "cancelled"
    route.target.lines.in_flight -= 1
    if route.hedge_latency is not None and (outcome.out_of_time or cancelled):
        route.hedge_latency.unanswered(now - attempt.started)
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
        # An attempt that was cut short shows only that its answer would have taken longer.
        seconds = attempt.server_time(now)
        slow = (outcome.out_of_time or cancelled) and seconds > attempt.replica.latency
        ours = cancelled or outcome.result == "local" or attempt.waiting_since is None
        route.target.release(attempt.replica, None if ours else False, seconds if slow else None)
