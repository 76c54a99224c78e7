"""The servers of a world. They decide each answer as its request arrives, and count the requests."""

import math
import random
from typing import NamedTuple

from hedgerow.adapter import Outcome

OK = Outcome("ok", 200)
UNAVAILABLE = Outcome("status", 503)
NOT_FOUND = Outcome("status", 404)
NO_CONNECTION = Outcome("lost", unsent=True)

# How many times its usual latency a slow replica takes, and a streamed body.
_SLOWER, _BODY = 20, 5


class Answer(NamedTuple):
    seconds: float
    outcome: Outcome
    body_seconds: float = 0.0
    body_breaks: bool = False


class Limiter:
    """A token bucket or, given a `window`, a count that starts afresh that often."""

    def __init__(self, rate, burst, window=0):
        self._rate, self._window = rate, window
        self._size = self._tokens = math.floor(rate * window) if window else burst
        self._filled_at = 0.0

    def take(self, now):
        """0 if the request is let in, or else the seconds until one would be."""
        if not self._window:
            self._tokens = min(self._tokens + (now - self._filled_at) * self._rate, self._size)
        elif now // self._window > self._filled_at // self._window:
            self._tokens = self._size
        self._filled_at = now
        if self._tokens >= 1:
            self._tokens -= 1
            return 0
        return self._window - now % self._window if self._window else (1 - self._tokens) / self._rate


class Dependency:
    def __init__(self, world):
        self._world, self._dice = world, random.Random(f"servers {world.seed}")
        self._quota = world.quota and Limiter(*world.quota)
        self._capacities = [
            world.capacity < math.inf and Limiter(world.capacity, max(world.capacity / 2, 3))
            for _ in world.replicas
        ]
        self.requests = self.over_capacity = 0

    def answer(self, item, replica, now):
        world, dice = self._world, self._dice
        self.requests += 1
        sickness = world.replicas[replica] if world.sick_during[0] <= now < world.sick_during[1] else ""
        if refusal := self._refusal(item, replica, sickness, now):
            return Answer(world.round_trip * dice.uniform(0.8, 1.2), refusal)
        if sickness == "hung" or dice.random() < world.hangs:
            return Answer(math.inf, OK)
        seconds = (
            world.latency * dice.lognormvariate(0, world.spread) * (_SLOWER if sickness == "slow" else 1)
        )
        if not item.stream:
            return Answer(item.slow or seconds, OK)
        return Answer(
            item.slow or seconds, OK, min(_BODY * seconds, world.timeout / 4), sickness == "breaks bodies"
        )

    def _refusal(self, item, replica, sickness, now):
        world, dice = self._world, self._dice
        if sickness in ("dead", "404"):
            return NO_CONNECTION if sickness == "dead" else NOT_FOUND
        errors = world.errors if world.errors_during[0] <= now < world.errors_during[1] else 0
        if sickness == "503" or (sickness == "flaky" and dice.random() < 0.5) or dice.random() < errors:
            return UNAVAILABLE
        if wait := 1.0 if sickness == "429" or item.always_refused else self._quota and self._quota.take(now):
            hints = {"exact": wait, "rounded": math.ceil(wait), "none": None}
            return Outcome("status", 429, wait=hints[world.hints])
        if self._capacities[replica] and self._capacities[replica].take(now):
            self.over_capacity += 1
            return UNAVAILABLE
        return None
