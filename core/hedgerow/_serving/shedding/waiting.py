"""The queue in front of the handlers: the wait for a thread, or for a busy event loop."""

import math
from collections import deque

from hedgerow._serving.shedding.rules import SLOW, TARGET, Refusals

# However slow the handlers are, this share of a request's time may go to waiting, so that no worker idles.
_LEAST_WAIT = 0.125


class WaitLimit:
    """Sheds from the first deadline that is lost to waiting, until misses and refusals have ceased."""

    def __init__(self) -> None:
        self._refusals = Refusals()
        self._missed_at = self._joined_at = -math.inf
        self._slowest = 0.0  # the longest that a miss took, since shedding began
        self._joined = self._left = 0
        self._starts: deque[float] = deque(maxlen=32)

    def note_miss(self, now: float, took: float) -> None:
        self._slowest, self._missed_at = max(took, self._slowest if self.sheds(now) else 0), now

    def sheds(self, now: float) -> bool:
        return now - max(self._missed_at, self._refusals.latest) < 2 * self._slowest

    def admits(self, now: float, wait: float, work: float, allowed: float, *, repeat: bool) -> bool:
        """Whether a request may go on that waits `wait` seconds, for a handler that takes `work`."""
        if not self.sheds(now) or self._slowest <= SLOW * allowed:
            return True
        room = max(TARGET * allowed - work, _LEAST_WAIT * allowed)
        return self._refusals.fits(wait, room, now, repeat=repeat)

    def join(self, now: float) -> int:
        """A place in a thread pool's queue. They are numbered, since a pool may drop a call unseen."""
        self._joined, self._joined_at = self._joined + 1, now
        return self._joined

    def leave(self, number: int, now: float, *, runs: bool) -> None:
        self._left = max(self._left, number)
        if runs:
            self._starts.append(now)

    def expected_wait(self, now: float, allowed: float) -> float:
        """For a thread, at the pace of the latest starts. It errs high, as a refusal is cheapest now."""
        starts, ahead = self._starts, self._joined - self._left
        # If the pool dropped all that waited, only a new call can show that it is free.
        if not starts or now - self._joined_at > TARGET * allowed:
            return 0
        return 1.25 * ahead * (starts[-1] - starts[0]) / len(starts)
