"""Virtual time. It takes over Hedgerow's clock and chance, so a simulation needs a process to itself."""

import gc
import heapq
import itertools
import logging
import random

from hedgerow._base import chance, clock
from hedgerow.testing import reset


class Simulation:
    def __init__(self, *, jittered=True):
        self.now = 0.0
        self._events, self._order = [], itertools.count()
        logging.getLogger("hedgerow").disabled = True
        clock.now = lambda: self.now
        chance.draw = random.Random(1).random if jittered else lambda: 1.0
        reset()
        gc.set_threshold(100_000)  # the many waiting calls would be scanned over and over

    def at(self, instant, action, *arguments):
        heapq.heappush(self._events, (instant, next(self._order), action, arguments))

    def run(self, arrive, rate, end):
        """Calls `arrive` at random, `rate` times a second, until `end`. Calls then get 2 s to finish."""
        gaps = random.Random(2)

        def arrival():
            if self.now < end:
                self.at(self.now + gaps.expovariate(rate), arrival)
                arrive()

        self.at(gaps.expovariate(rate), arrival)
        while self._events and self.now < end + 2:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
