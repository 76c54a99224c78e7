"""One dependency, found by name. It holds all that is learned, which outlives settings and replica sets."""

import threading
from collections.abc import Callable, Hashable, Sequence

from hedgerow._base import chance, shared
from hedgerow._base.shared import kept
from hedgerow._policy.a6 import Throttle
from hedgerow._policy.settings import Breaker, Budget
from hedgerow._targets.budget import Account, new_account
from hedgerow._targets.latency import Latency
from hedgerow._targets.line import Lines
from hedgerow._targets.replica import Replica

MOST_REPLICAS = 1024
_KEPT_LATENCIES = 1024
_KEPT_ACCOUNTS = 16
# Calls to one target that may hedge on threads at once, losers included. Further calls run unhedged.
THREADED_RACES = 64

# Costs within this factor count as equal, so that equals share the load.
_MARGIN = 1.6
# It is added to the calls in flight, so that a long poll or two do not take a replica out of use.
_IDLE_LOAD = 4
# If the better of two has a higher penalty than this, both may be sick, and all are looked at.
_SUSPECT = 2.0
# The weight of the latest attempt in the target's share of failures.
_FAILURE_WEIGHT = 0.02
# With every one of several breakers open, the first replica to return must not wait out a whole cooldown.
_ALL_OPEN_COOLDOWN = 5.0


class Target:
    def __init__(self, name: str) -> None:
        self.name = name
        self.accounts: dict[Budget | Throttle, Account] = {}
        self.replicas: dict[str, Replica] = {}
        self._latencies: dict[tuple[Hashable, float], Latency] = {}
        self.reset()

    def reset(self) -> None:
        """In place, because routes hold on to the parts."""
        self._lock = threading.Lock()
        self.lines = Lines()
        self.race_places = threading.Semaphore(THREADED_RACES)
        self.usual_latency = 0.0  # each answer moves it a step, so that it settles at the median
        self._usual_failures = 0.0  # the share of recent attempts
        self._rounds = 0.0  # the calls so far, for each replica
        parts: list[shared.Resettable] = [*self.accounts.values(), *self.replicas.values()]
        for part in (*parts, *self._latencies.values()):
            part.reset()

    def account(self, settings: Budget | Throttle) -> Account:
        return kept(self.accounts, settings, lambda: new_account(settings), _KEPT_ACCOUNTS)

    def latency(self, purpose: Hashable, percentile: float) -> Latency:
        return kept(self._latencies, (purpose, percentile), lambda: Latency(percentile), _KEPT_LATENCIES)

    def replica(self, address: str) -> Replica:
        return kept(self.replicas, address, lambda: Replica(address), 2 * MOST_REPLICAS)

    def choose(
        self,
        replicas: Sequence[Replica],
        breaker: Breaker | None,
        is_ready: Callable[[str], bool],
        avoided: Sequence[Replica],
        now: float,
    ) -> tuple[Replica, int] | None:
        """A replica, which its caller must `release`, and its breaker's epoch. None if every breaker is open.

        `avoided` are those that this call has tried, the one to avoid most last.
        """
        with self._lock:
            # Most of the time any two will do, and the rest need not be looked at.
            pair = _two_of(replicas)
            usable = not avoided and all(_usable(replica, breaker, is_ready, now) for replica in pair)
            cheap = self._cheapest(pair) if usable else []
            if cheap and self._penalty(cheap[0]) < _SUSPECT:
                replica = cheap[0]
            elif cheap := self._cheapest(_best(replicas, breaker, is_ready, avoided, now)):
                replica = cheap[int(chance.draw() * len(cheap))]
            else:
                return None
            replica.in_flight += 1
            self._rounds += 1 / len(replicas)
            return replica, replica.circuit(breaker).admit(now) if breaker else 0

    def release(self, replica: Replica, succeeded: bool | None, seconds: float | None) -> None:
        """Either is None if the attempt says nothing of it."""
        with self._lock:
            replica.in_flight = max(replica.in_flight - 1, 0)
            if succeeded is not None or seconds is not None:
                replica.learn(succeeded, seconds, (self.usual_latency, self._usual_failures), self._rounds)
            if succeeded is not None:
                self._usual_failures += _FAILURE_WEIGHT * ((not succeeded) - self._usual_failures)

    def _penalty(self, replica: Replica) -> float:
        return replica.penalty(self.usual_latency, self._usual_failures, self._rounds)

    def _cheapest(self, replicas: Sequence[Replica]) -> list[Replica]:
        costs = [self._penalty(replica) * (replica.in_flight + _IDLE_LOAD) for replica in replicas]
        most = _MARGIN * min(costs, default=0.0)
        return [replica for replica, cost in zip(replicas, costs, strict=True) if cost <= most]


def _two_of(replicas: Sequence[Replica]) -> Sequence[Replica]:
    if (count := len(replicas)) < 2:
        return replicas
    first = int(chance.draw() * count)
    return replicas[first], replicas[(first + 1 + int(chance.draw() * (count - 1))) % count]


def _usable(replica: Replica, breaker: Breaker | None, is_ready: Callable[[str], bool], now: float) -> bool:
    if now < replica.held_until or (breaker and replica.circuit(breaker).state != "closed"):
        return False
    return replica.ready and is_ready(replica.address)


def _best(
    replicas: Sequence[Replica],
    breaker: Breaker | None,
    is_ready: Callable[[str], bool],
    avoided: Sequence[Replica],
    now: float,
) -> list[Replica]:
    """Those that their breakers allow, and of them the ones with the least against them."""
    for replica in replicas:
        was_ready, replica.ready = replica.ready, is_ready(replica.address)
        if breaker and replica.ready and not was_ready:
            replica.circuit(breaker).probe_within(0)
    if breaker and len(replicas) > 1 and all(each.circuit(breaker).state != "closed" for each in replicas):
        for replica in replicas:
            replica.circuit(breaker).probe_within(_ALL_OPEN_COOLDOWN)
    replicas = [each for each in replicas if breaker is None or each.circuit(breaker).allows(now)]
    order = {replica: position for position, replica in enumerate(avoided)}
    held = {each for each in replicas if now < each.held_until}
    # A wait that another call was told is no reason to use only replicas that fail.
    if all(each in held or each in order or each.failing for each in replicas):
        held &= order.keys()
    ranks = [(each in held, not each.ready, order.get(each, -1)) for each in replicas]
    best = min(ranks, default=None)
    return [replica for replica, rank in zip(replicas, ranks, strict=True) if rank == best]


def target_named(name: str) -> Target:
    return shared.shared(Target, name)


def all_targets() -> list[Target]:
    return [state for state in shared.everything() if isinstance(state, Target)]
