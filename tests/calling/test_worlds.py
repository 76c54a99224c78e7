"""A slice of `benchmarks.worlds`: generated troubles, beside a client with no library and a retry loop."""

import dataclasses

import pytest

from benchmarks.worlds.clients import Score
from benchmarks.worlds.judge import as_many_for_less, judge, serves_more
from benchmarks.worlds.world import draw
from hedgerow import Breaker


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_no_world_is_lost(first):
    verdicts = [judge(draw(seed)) for seed in range(first, first + 20)]
    assert not [str(each) for each in verdicts if each.lost_to_plain or each.lost_to_loop]


def test_the_judge_tells_a_loss_from_chance():
    assert serves_more(Score(1000, 900, 1000, 0), Score(1000, 840, 1000, 0))
    assert not serves_more(Score(1000, 900, 1000, 0), Score(1000, 860, 1000, 0))
    assert as_many_for_less(Score(1000, 900, 1100, 0), Score(1000, 905, 1500, 0))
    assert not as_many_for_less(Score(1000, 900, 1100, 0), Score(1000, 950, 1500, 0))


def test_a_harmful_policy_does_lose():
    world = dataclasses.replace(draw(0), arrivals="workers", workers=1, errors=0.2, errors_during=(0, 1e9))
    touchy = dataclasses.replace(world.policy, retry=dataclasses.replace(world.policy.retry, attempts=1))
    touchy = dataclasses.replace(touchy, breaker=Breaker(consecutive=1, cooldown=1e6))
    assert judge(dataclasses.replace(world, policy=touchy, quota=None)).lost_to_plain
