"""A world is callers, a dependency, its troubles and a policy. One seed draws each independently."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

from hedgerow import Hedge, Policy, RateLimit, Retry

SICKNESSES = ("dead", "hung", "slow", "flaky", "503", "429", "404", "breaks bodies")


class Item(NamedTuple):
    """What one call asks for."""

    at: float  # workers ignore it
    write: bool
    stream: bool
    always_refused: bool
    slow: float  # the seconds that it takes on any replica, or 0 for an ordinary item


class Quota(NamedTuple):
    rate: float
    burst: float  # of a token bucket
    window: float  # the seconds after which it starts afresh, or 0 for a bucket


@dataclass(frozen=True)
class World:
    seed: int
    # The callers.
    arrivals: str  # "steady", "bursts", "batch" or "workers"
    rate: float
    workers: int
    timeout: float
    long_polls: int
    items: tuple[Item, ...]
    # The dependency.
    latency: float  # the median of an answer
    spread: float  # the standard deviation of its logarithm
    round_trip: float  # of a refusal
    replicas: tuple[str, ...]  # the sickness of each, or ""
    sick_during: tuple[float, float]
    capacity: float  # calls a second for each replica; the excess gets 503
    quota: Quota | None
    hints: str  # "exact", "rounded" or "none"
    errors: float  # the share of attempts that get 503
    errors_during: tuple[float, float]
    hangs: float  # the share of attempts that are never answered
    policy: Policy

    def __str__(self):
        policy, count = self.policy, len(self.items)
        shares = {
            name: sum(bool(getattr(item, name)) for item in self.items) / count for name in Item._fields[1:]
        }
        sick = ", ".join(filter(None, self.replicas))
        parts = [
            f"{count} calls",
            {"workers": f"{self.workers} workers", "batch": "one batch"}.get(
                self.arrivals, f"{self.arrivals} at {self.rate:.3g}/s"
            ),
            f"timeout {self.timeout:.3g}, latency {self.latency:.2g}, refusals {self.round_trip:.2g}",
            *(f"{share:.0%} {name.replace('_', ' ')}" for name, share in shares.items() if share),
            self.long_polls and f"{self.long_polls} long polls",
            f"{len(self.replicas)} replicas" + (sick and f" ({sick}{_span(self.sick_during)})"),
            self.capacity < math.inf and f"capacity {self.capacity:.3g}/s each",
            self.quota and "quota {:.3g}/s, burst {:.3g}, window {:g}".format(*self.quota),
            f"hints {self.hints}",
            self.errors and f"{self.errors:.0%} errors{_span(self.errors_during)}",
            self.hangs and f"{self.hangs:.1%} hang",
            policy.rate_limit and "RateLimit()",
            policy.retry.attempts is None and "attempts=None",
            policy.attempt_timeout,
            policy.hedge and "Hedge()",
        ]
        return "; ".join(filter(None, parts))


def _span(during):
    return "" if during[1] == math.inf else " from {:.3g} to {:.3g} s".format(*during)


class _Dice(random.Random):
    def scale(self, low, high):
        """Each order of magnitude is as likely."""
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def sometimes(self, chance, value, otherwise=0):
        return value if self.random() < chance else otherwise

    def period(self, seconds):
        start = self.uniform(0, 0.6) * seconds
        return self.sometimes(0.5, (start, start + self.uniform(0.05, 0.5) * seconds), (0, math.inf))


def _instants(dice, arrivals, rate, calls):
    burst, at = dice.randint(5, 60) if arrivals == "bursts" else 1, 0.0
    for number in range(calls):
        if arrivals != "batch" and number % burst == 0:
            at += dice.expovariate(rate / burst)
        yield at


def _quota(dice):
    rate = dice.scale(2, 200)
    small, large = Quota(rate, dice.randint(1, 5), 0), Quota(rate, rate * dice.uniform(1, 10), 0)
    return dice.choice([small, large, Quota(rate, 0, dice.choice([1, 1, 10, 60]))])


def draw(seed):
    dice = _Dice(seed)
    arrivals = dice.choice(["steady", "bursts", "batch", "workers"])
    rate, workers, timeout = dice.scale(0.1, 200), round(dice.scale(1, 50)), dice.scale(1, 60)
    calls = round(min(max(30 * rate, 200), 1000))
    latency = dice.scale(0.005, min(timeout / 8, 1))
    if arrivals == "workers":
        rate = workers / latency
    seconds = 2 * latency if arrivals == "batch" else calls / rate

    writes, streams = dice.choice([0, 0, 0.3, 1]), dice.sometimes(0.2, dice.random())
    quota = dice.sometimes(0.5, _quota(dice), None)
    refused = dice.sometimes(0.2, dice.uniform(0, 0.05))
    slow, slow_seconds = dice.sometimes(0.2, dice.uniform(0, 0.03)), dice.uniform(0.1, 0.9) * timeout
    items = tuple(
        Item(
            at,
            *(dice.random() < each for each in (writes, streams, refused)),
            dice.sometimes(slow, slow_seconds),
        )
        for at in _instants(dice, arrivals, rate, calls)
    )
    count = dice.sometimes(0.7, dice.randint(2, 10), 1)
    sick = [dice.choice(SICKNESSES) for _ in range(dice.randint(0, count // 2))]
    return World(
        seed=seed,
        arrivals=arrivals,
        rate=rate,
        workers=workers,
        timeout=timeout,
        long_polls=dice.sometimes(0.2, dice.randint(1, 3)),
        items=items,
        latency=latency,
        spread=dice.uniform(0.05, 0.6),
        round_trip=min(dice.scale(0.001, 0.2), latency),
        replicas=tuple(dice.sample(sick + [""] * (count - len(sick)), count)),
        sick_during=dice.period(seconds),
        capacity=dice.sometimes(0.15, rate / count * dice.scale(0.5, 5), math.inf),
        quota=quota,
        hints=dice.choice(["exact", "rounded", "none"]),
        errors=dice.sometimes(0.35, dice.sometimes(0.15, 1, dice.uniform(0, 0.5))),
        errors_during=dice.period(seconds),
        hangs=dice.sometimes(0.2, dice.uniform(0, 0.05)),
        policy=Policy(
            timeout=timeout,
            rate_limit=dice.sometimes(0.3, RateLimit(), None),
            retry=Retry(attempts=dice.sometimes(0.25, None, 3)),
            attempt_timeout=dice.sometimes(0.2, "auto", None),
            hedge=dice.sometimes(0.2, Hedge(), None),
        ),
    )
