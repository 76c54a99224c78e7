"""Whether Hedgerow lost a world by more than chance."""

import math
from typing import NamedTuple

from benchmarks.worlds.clients import Hedgerow, Loop, NoLibrary, Score
from benchmarks.worlds.world import World

# A difference in calls served counts from this much, plus three standard errors.
_POINT = 0.01
# A load is clearly lower than one that is this many times as high, plus three standard errors.
_CLEARLY = 1.2
# Above these shares of errors, and of requests over capacity, giving up is the budget's job.
_MOST_ERRORS, _MOST_OVER_CAPACITY = 0.3, 0.01


def serves_more(one, other):
    shares = [score.served / score.calls for score in (one, other)]
    error = math.sqrt(sum(share * (1 - share) for share in shares) / one.calls)
    return shares[0] - shares[1] > _POINT + 3 * error


def as_many_for_less(one, other):
    error = math.sqrt(abs(one.requests - one.calls) + abs(other.requests - other.calls))
    as_many = one.served >= other.served - _POINT * one.calls
    return as_many and other.requests > _CLEARLY * one.requests + 3 * error


class Verdict(NamedTuple):
    world: World
    plain: Score
    loop: Score
    ours: Score

    @property
    def lost_to_plain(self):
        return serves_more(self.plain, self.ours)

    @property
    def loop_is_compared(self):
        """`attempts=None` goes on past the budget, so it is compared everywhere."""
        overloaded = self.plain.over_capacity > _MOST_OVER_CAPACITY * self.plain.calls
        return self.world.policy.retry.attempts is None or not (
            overloaded or self.world.errors > _MOST_ERRORS
        )

    @property
    def lost_to_loop(self):
        worse = serves_more(self.loop, self.ours) or as_many_for_less(self.loop, self.ours)
        return self.loop_is_compared and worse

    def __str__(self):
        figures = (
            f"{name} {score.served / score.calls:.1%} at {score.requests / score.calls:.2f}x"
            for name, score in zip(("no library", "loop", "Hedgerow"), self[1:], strict=True)
        )
        return f"seed {self.world.seed}: {', '.join(figures)}\n    {self.world}"


def judge(world):
    return Verdict(world, *(player(world).play() for player in (NoLibrary, Loop, Hedgerow)))
