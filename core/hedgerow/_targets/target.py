"""One dependency, found by name. It holds all that is learned, which outlives settings and replica sets."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hedgerow._base import chance, shared
from hedgerow._base.shared import kept
from hedgerow._policy.a6 import Throttle
from hedgerow._policy.settings import Breaker, Budget
from hedgerow._targets.budget import Account, new_account
from hedgerow._targets.latency import Latency
from hedgerow._targets.lines import Lines
from hedgerow._targets.replica import Replica

MOST_REPLICAS = 1024
_KEPT_LATENCIES = 1024
_KEPT_ACCOUNTS = 16
# Calls to one target that may hedge on threads at once, losers included. Further calls run unhedged.
THREADED_RACES = 64

# The second of two replicas is chosen only if it is this much better, so that equals share the load.
_MARGIN = 1.25
# A replica this many times slower than the target's usual is chosen only if all are.
_SLOW = 4.0
# A failure counts as an answer this many times slower than the target's usual, however fast it came.
_PENALTY = 4.0
# With every one of several breakers open, the first replica to return must not wait out a whole cooldown.
_ALL_OPEN_COOLDOWN = 5.0


class Choice(NamedTuple):
    replica: Replica
    epoch: int  # of its breaker


class Target:
    def __init__(self, name: str) -> None:
        self.name = name
        self.accounts: dict[Budget | Throttle, Account] = {}
        self.replicas: dict[str, Replica] = {}
        self._latencies: dict[tuple[str, float], Latency] = {}
        self.reset()

    def reset(self) -> None:
        """In place, because routes hold on to the parts."""
        self._lock = threading.Lock()
        self.lines = Lines()
        self.race_places = threading.Semaphore(THREADED_RACES)
        self.usual_latency = 0.0  # each answer moves it a step, so that it settles at the median
        parts: list[shared.Resettable] = [*self.accounts.values(), *self.replicas.values()]
        for part in (*parts, *self._latencies.values()):
            part.reset()

    def account(self, settings: Budget | Throttle) -> Account:
        return kept(self.accounts, settings, lambda: new_account(settings), _KEPT_ACCOUNTS)

    def latency(self, operation: str, percentile: float) -> Latency:
        return kept(self._latencies, (operation, percentile), lambda: Latency(percentile), _KEPT_LATENCIES)

    def replica(self, address: str) -> Replica:
        return kept(self.replicas, address, lambda: Replica(address), 2 * MOST_REPLICAS)

    def choose(
        self,
        replicas: Sequence[Replica],
        breaker: Breaker | None,
        is_ready: Callable[[str], bool],
        avoided: Sequence[Replica],
        now: float,
    ) -> Choice | None:
        """The better of two at random, which its caller must `release`. None if every breaker is open.

        `avoided` are those that this call has tried, the one to avoid most last.
        """
        with self._lock:
            # Most of the time any two will do, and the rest need not be looked at.
            pair, slow = _two_of(replicas), _SLOW * (self.usual_latency + 0.002)
            hopeless = all(replica.latency(now) > slow for replica in pair)
            if avoided or hopeless or not all(_is_well(replica, breaker, is_ready, now) for replica in pair):
                pair = _two_of(_best(replicas, breaker, is_ready, avoided, slow, now))
            if not pair:
                return None
            replica = pair[-1] if pair[-1].cost(now) * _MARGIN < pair[0].cost(now) else pair[0]
            replica.started(now)
            return Choice(replica, replica.circuit(breaker).admit(now) if breaker else 0)

    def release(self, replica: Replica, seconds: float, healthy: bool | None, now: float) -> None:
        with self._lock:
            if healthy is False:
                seconds = max(seconds, _PENALTY * (self.usual_latency + 0.001))
            replica.ended(seconds, healthy, now)


def _two_of(replicas: Sequence[Replica]) -> Sequence[Replica]:
    if (count := len(replicas)) < 2:
        return replicas
    first = int(chance.draw() * count)
    return replicas[first], replicas[(first + 1 + int(chance.draw() * (count - 1))) % count]


def _is_well(replica: Replica, breaker: Breaker | None, is_ready: Callable[[str], bool], now: float) -> bool:
    if (
        replica.failing
        or now < replica.held_until
        or (breaker and replica.circuit(breaker).state != "closed")
    ):
        return False
    return replica.ready and is_ready(replica.address)


def _best(
    replicas: Sequence[Replica],
    breaker: Breaker | None,
    is_ready: Callable[[str], bool],
    avoided: Sequence[Replica],
    slow: float,
    now: float,
) -> Sequence[Replica]:
    """Those that their breakers allow, and of them the ones with the least against them."""
    for replica in replicas:
        was_ready, replica.ready = replica.ready, is_ready(replica.address)
        if breaker and replica.ready and not was_ready:
            replica.circuit(breaker).probe_within(0)
    if breaker:
        if len(replicas) > 1 and all(replica.circuit(breaker).state != "closed" for replica in replicas):
            for replica in replicas:
                replica.circuit(breaker).probe_within(_ALL_OPEN_COOLDOWN)
        replicas = [replica for replica in replicas if replica.circuit(breaker).allows(now)]
    order = {replica: position for position, replica in enumerate(avoided)}
    ranks = [
        (
            now < each.held_until,
            not each.ready,
            each.left_out(now),
            order.get(each, -1),
            each.latency(now) > slow,
        )
        for each in replicas
    ]
    best = min(ranks, default=None)
    return [replica for replica, rank in zip(replicas, ranks, strict=True) if rank == best]


def target_named(name: str) -> Target:
    return shared.shared(Target, name)


def all_targets() -> list[Target]:
    return [state for state in shared.everything() if isinstance(state, Target)]
