"""Counts over a trailing period, in constant memory."""

from collections import deque

_SLICES = 20


class Window:
    """Counts `good` and `bad` events in slices of a twentieth of the period. Its owner holds the lock."""

    def __init__(self, period: float) -> None:
        self._width = period / _SLICES
        self._slices: deque[list[int]] = deque()  # [index, good, bad], oldest first
        self.good = 0
        self.bad = 0

    def add(self, now: float, good: int = 0, bad: int = 0) -> None:
        index = int(now // self._width)
        slices = self._slices
        if not slices or index > slices[-1][0]:
            slices.append([index, 0, 0])
            while slices[0][0] < index - _SLICES:
                _, old_good, old_bad = slices.popleft()
                self.good -= old_good
                self.bad -= old_bad
        newest = slices[-1]
        newest[1] += good
        newest[2] += bad
        self.good += good
        self.bad += bad

    def forgive(self, at: float) -> None:
        """Take back a bad event that was added at that instant, if it still counts."""
        index = int(at // self._width)
        for entry in reversed(self._slices):
            if entry[0] <= index and entry[2] > 0:
                entry[2] -= 1
                self.bad -= 1
                return

    def surely_good(self) -> int:
        """`good`, less the slice that reaches back past the start of the period."""
        index, good, _ = self._slices[0]
        return self.good - good if index == self._slices[-1][0] - _SLICES else self.good
